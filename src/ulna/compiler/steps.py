"""Converts a backend's tasks to steps, which refer to the layers of the model file."""

from collections.abc import Iterator, Mapping, Sequence
from itertools import islice

from ulna.backends.protocol import Plan, Task
from ulna.compiler.specialization import Step
from ulna.ir.nodes import Node, SourceLocation
from ulna.ir.types import TupleType

type ProducerIds = Mapping[Node, frozenset[int]]
"""The ids of the steps that write each node's value. An in-place concatenation has several."""


def find_producer_ids(
    plan: Plan, first_id: int, input_producer_ids: Sequence[frozenset[int]]
) -> ProducerIds:
    """Return the producers of each node of `plan`, whose first task has the step id `first_id`."""
    producer_ids: dict[Node, frozenset[int]] = dict(
        zip(plan.graph.inputs, input_producer_ids, strict=True)
    )
    for step_id, task in enumerate(plan.tasks, first_id):
        producer_ids.update(dict.fromkeys(task.nodes, frozenset({step_id})))
    for node in plan.graph.nodes:
        if node not in producer_ids:
            producer_ids[node] = frozenset(_collect_producer_ids(node.inputs, producer_ids))
    return producer_ids


def make_steps(
    plan: Plan,
    backend_name: str,
    first_id: int,
    fallback_reasons: Mapping[Node, str],
    producer_ids: ProducerIds,
) -> Iterator[Step]:
    """Yield one step per task of `plan`, with ids from `first_id`."""
    task_layers = _assign_layers_to_tasks(plan)
    reasons_by_layer = {
        layer: reason
        for node, reason in fallback_reasons.items()
        for layer in node.source_locations
    }
    for task_index, task in enumerate(plan.tasks):
        nodes = task.nodes
        layers = sorted(task_layers[task_index])
        # If the backend has rewritten the nodes, use their layers' reason, or else the partition's.
        reasons = [
            *map(fallback_reasons.get, nodes),
            *map(reasons_by_layer.get, layers),
            *islice(fallback_reasons.values(), 1),
        ]
        operands = list(
            dict.fromkeys(value for node in nodes for value in node.inputs if value not in nodes)
        )
        result_type = nodes[0].type if isinstance(nodes[0].type, TupleType) else nodes[-1].type
        source_ids = _collect_producer_ids(operands, producer_ids)
        if task.sources is not None:
            source_ids = {step_id for step_id in source_ids if step_id < first_id}
            source_ids.update(first_id + index for index in task.sources)
        yield Step(
            id=first_id + task_index,
            name=_select_step_name(task, layers),
            backend=backend_name,
            layers=tuple(layers),
            reason=next(filter(None, reasons), None),
            kernel=task.kernel,
            tile=task.tile,
            stage=task.stage,
            parameters=tuple(repr(node.op) for node in nodes),
            inputs=tuple(operand.type for operand in operands),
            outputs=result_type.members if isinstance(result_type, TupleType) else (result_type,),
            multiply_adds=sum(node.op.count_macs(node) for node in nodes),
            sources=tuple(sorted(source_ids)),
        )


def _collect_producer_ids(nodes: Sequence[Node], producer_ids: ProducerIds) -> set[int]:
    return {step_id for node in nodes for step_id in producer_ids.get(node, ())}


def _select_step_name(task: Task, layers: Sequence[SourceLocation]) -> str:
    """Prefer a layer with multiply-adds, and then one that does not quantize or dequantize."""
    layers_with_macs = [
        layer
        for node in task.nodes
        if node.op.count_macs(node) != 0
        for layer in node.source_locations
    ]
    candidates = layers_with_macs or layers
    for layer in candidates:
        if "quantize" not in layer.op_type.lower():
            return layer.name
    return candidates[0].name if candidates else task.kernel


def _assign_layers_to_tasks(plan: Plan) -> list[set[SourceLocation]]:
    """Return the layers of each task.

    A node without a task, such as a reshape, belongs to its first consumer's task, or else to its
    last producer's.
    """
    tasks = plan.tasks
    if not tasks:
        return []
    graph = plan.graph
    task_indices = {node: index for index, task in enumerate(tasks) for node in task.nodes}
    task_layers = [
        {layer for node in task.nodes for layer in node.source_locations} for task in tasks
    ]

    def get_task_indices(nodes: Sequence[Node]) -> list[int]:
        return [task_indices[node] for node in nodes if node in task_indices]

    for node in reversed(graph.nodes):
        if node not in task_indices and (consumers := get_task_indices(graph.consumers[node])):
            task_indices[node] = min(consumers)
    for node in graph.nodes:
        if node not in task_indices:
            task_indices[node] = max(get_task_indices(node.inputs), default=len(tasks) - 1)
        task_layers[task_indices[node]].update(node.source_locations)
    return task_layers
