"""Assigns each node to the first backend that supports it, and splits the graph accordingly."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from ulna.backends.protocol import Backend
from ulna.errors import ModelError
from ulna.ir.dims import Symbol, collect_symbols
from ulna.ir.graph import Graph, substitute_nodes
from ulna.ir.nodes import Constant, Input, Node, Placeholder, TupleGetItem
from ulna.ir.types import OpaqueType, TupleType
from ulna.ops.elementwise import Copy


@dataclass
class Partition:
    """Nodes that one backend computes in one call."""

    backend: Backend
    nodes: list[Node] = field(default_factory=list)
    fallback_reasons: dict[Node, str] = field(default_factory=dict)
    """For each node, the reasons that the preferred backends do not compute it."""
    operands: list[Node] = field(default_factory=list)
    results: list[Node] = field(default_factory=list)

    def extract_graph(self) -> tuple[Graph, dict[Node, str]]:
        """Return the partition as a standalone graph, and `fallback_reasons` by its new nodes."""
        inputs = [
            operand if isinstance(operand, Input) else Input(f"%{index}", operand.type)
            for index, operand in enumerate(self.operands)
        ]
        new_nodes = substitute_nodes(self.results, dict(zip(self.operands, inputs, strict=True)))
        reasons = {new_nodes[node]: reason for node, reason in self.fallback_reasons.items()}
        return Graph(inputs, [new_nodes[node] for node in self.results]), reasons


class _Assignment(NamedTuple):
    backend_index: int
    fallback_reasons: list[str]
    """One reason for each backend before `backend_index`."""


class _PartitionKey(NamedTuple):
    """Identifies a partition. Partitions run in the order of their keys."""

    transfer_count: int
    """The host-device transfers before the partition. It is odd while data is on the device."""
    level: int
    backend_index: int


def copy_placeholder_outputs(graph: Graph) -> Graph:
    """Copy each output that is an input or a constant, so that the caller owns every output."""
    outputs = [Copy()(node) if isinstance(node.op, Placeholder) else node for node in graph.outputs]
    return Graph(graph.inputs, outputs)


def partition_graph(
    graph: Graph, backends: Sequence[Backend], unavailable_reasons: Sequence[str]
) -> list[Partition]:
    """Return the partitions of `graph` in execution order.

    `unavailable_reasons` describes the preferred backends that this machine lacks.
    """
    assignments = _assign_backends(graph, backends)
    keys, dim_producers = _schedule_nodes(graph, assignments, backends)
    partitions: dict[_PartitionKey, Partition] = {}
    for node, assignment in assignments.items():
        partition = partitions.setdefault(keys[node], Partition(backends[assignment.backend_index]))
        partition.nodes.append(node)
        if reasons := [*unavailable_reasons, *assignment.fallback_reasons]:
            partition.fallback_reasons[node] = "; ".join(reasons)

    live_out_nodes = [*graph.outputs, *dim_producers]
    for key, partition in partitions.items():
        operands = dict.fromkeys(operand for node in partition.nodes for operand in node.inputs)
        partition.operands = [
            operand
            for operand in operands
            if keys.get(operand) != key and not isinstance(operand, Constant)
        ]
        live_out_nodes += partition.operands
    for node in dict.fromkeys(live_out_nodes):
        if node in keys:
            partitions[keys[node]].results.append(node)

    if len(partitions) == 1:  # If it takes all inputs in order, the model can call it directly.
        (partition,) = partitions.values()
        partition.operands = [
            node
            for node in graph.inputs
            if not isinstance(node.type, OpaqueType) or graph.consumers[node]
        ]
    return [partitions[key] for key in sorted(partitions)]


def collect_input_symbols(graph: Graph) -> set[Symbol]:
    """Return the dynamic dimensions that the shapes of the inputs bind."""
    return set(collect_symbols(dim for node in graph.inputs for dim in node.shape))


def _assign_backends(graph: Graph, backends: Sequence[Backend]) -> dict[Node, _Assignment]:
    """Return the assignment of each node, in a valid execution order."""
    assignments = {
        node: _select_backend(node, graph, backends) for node in _sort_by_dim_dependencies(graph)
    }
    for node in _find_host_resident_nodes(graph, assignments, backends):
        backend_index, reasons = assignments[node]
        name = backends[backend_index].name
        reason = f"{name}: the node has too little work to justify a host-device transfer"
        assignments[node] = _select_backend(node, graph, backends, [*reasons, reason])
    for node in assignments:
        if isinstance(node.op, TupleGetItem):  # A tuple cannot cross a partition boundary.
            assignments[node] = assignments[node.inputs[0]]
    return assignments


def _select_backend(
    node: Node, graph: Graph, backends: Sequence[Backend], earlier_reasons: Sequence[str] = ()
) -> _Assignment:
    """Select the first backend that supports `node`, skipping one per earlier reason.

    The backend must also support the `TupleGetItem` nodes that read a tuple result.
    """
    reasons = list(earlier_reasons)
    projections = graph.consumers[node] if isinstance(node.type, TupleType) else ()
    has_opaque_value = any(
        isinstance(value.type, OpaqueType) for value in (node, *node.inputs, *projections)
    )
    for backend_index, backend in enumerate(backends[len(reasons) :], len(reasons)):
        reason = backend.validate(node)
        for projection in projections:
            reason = reason or backend.validate(projection)
        if reason is None and has_opaque_value and backend.name != "reference":
            reason = "only tensors of known rank are supported"
        if reason is None:
            return _Assignment(backend_index, reasons)
        reasons.append(f"{backend.name}: {reason}")
    raise AssertionError("the reference backend supports every node")


def _schedule_nodes(
    graph: Graph, assignments: Mapping[Node, _Assignment], backends: Sequence[Backend]
) -> tuple[dict[Node, _PartitionKey], list[Node]]:
    """Schedule each node as early as possible, which groups the nodes of each backend.

    Also return the nodes whose results bind data-dependent dimensions.
    """
    keys: dict[Node, _PartitionKey] = {}
    bound_symbols = collect_input_symbols(graph)
    dim_producers: dict[Symbol, Node] = {}
    for node, (backend_index, _) in assignments.items():
        lower_bounds = [(0, 0)]
        for operand in node.inputs:
            if key := keys.get(operand):
                level = key.level if key.backend_index == backend_index else key.level + 1
                lower_bounds.append((key.transfer_count, level))
        if dim_producers and not isinstance(node.op, TupleGetItem):
            # A partition is bound before it runs, so it must follow its dimensions' producers.
            dims = [dim for value in (node, *node.inputs) for dim in value.shape]
            for symbol in collect_symbols([*dims, *node.op.get_dynamic_dims()]):
                if symbol in dim_producers:
                    key = keys[dim_producers[symbol]]
                    lower_bounds.append((key.transfer_count, key.level + 1))
        transfer_count, level = max(lower_bounds)
        if _is_on_device(transfer_count) != _is_remote(backends[backend_index]):
            transfer_count += 1
            level = 0
        keys[node] = _PartitionKey(transfer_count, level, backend_index)
        new_symbols = collect_symbols(node.shape) - bound_symbols
        dim_producers.update(dict.fromkeys(new_symbols, node))
        bound_symbols |= new_symbols
    return keys, list(dict.fromkeys(dim_producers.values()))


def _find_host_resident_nodes(
    graph: Graph, assignments: Mapping[Node, _Assignment], backends: Sequence[Backend]
) -> set[Node]:
    """Return the cheap nodes that would add host-device transfers on a remote backend.

    A node is cheap if it has no multiply-adds. It stays on the host only if the user listed another
    backend after the remote one. A model with only cheap nodes still makes one round trip.
    """
    remote_indices = [index for index, backend in enumerate(backends[:-2]) if _is_remote(backend)]
    remote_nodes = [node for node, (index, _) in assignments.items() if index in remote_indices]
    expensive_nodes = [node for node in remote_nodes if node.op.count_macs(node) != 0]
    cheap_nodes = set(remote_nodes).difference(expensive_nodes or remote_nodes[:1])
    transfer_counts: dict[Node, int] = {}
    for node, (backend_index, _) in assignments.items():
        count = max((transfer_counts.get(operand, 0) for operand in node.inputs), default=0)
        if node not in cheap_nodes and _is_on_device(count) != _is_remote(backends[backend_index]):
            count += 1
        transfer_counts[node] = count

    # A cheap node with operands on the host joins the next device partition, unless there is none
    # or the host needs the node's result earlier.
    host_resident: set[Node] = set()
    final_count = max(transfer_counts.values(), default=0)
    for node, count in reversed(transfer_counts.items()):
        if node not in cheap_nodes or _is_on_device(count):
            continue
        has_host_consumer = any(
            consumer in host_resident or consumer not in cheap_nodes
            for consumer in graph.consumers[node]
            if transfer_counts[consumer] == count
        )
        if count == final_count or has_host_consumer:
            host_resident.add(node)
    return host_resident


def _is_on_device(transfer_count: int) -> bool:
    return transfer_count % 2 == 1


def _is_remote(backend: Backend) -> bool:
    return getattr(backend, "remote", False)  # Plug-in backends may omit the attribute.


def _sort_by_dim_dependencies(graph: Graph) -> Iterator[Node]:
    """Yield the nodes topologically, each after the producers of the dimensions that it uses.

    A node can use a data-dependent dimension without having that dimension's producer as an input.
    """
    bound_symbols = collect_input_symbols(graph)
    pending = graph.nodes
    while pending:
        deferred: dict[Node, None] = {}
        for node in pending:
            are_dims_bound = collect_symbols(node.op.get_dynamic_dims()) <= bound_symbols
            if are_dims_bound and deferred.keys().isdisjoint(node.inputs):
                bound_symbols |= collect_symbols(node.shape)
                yield node
            else:
                deferred[node] = None
        if len(deferred) == len(pending):
            raise ModelError("the graph uses a dimension of a tensor that is never computed")
        pending = list(deferred)
