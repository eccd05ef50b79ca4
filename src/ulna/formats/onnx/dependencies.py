"""Data dependencies between the nodes of an ONNX graph."""

from collections.abc import Iterable, Mapping, Sequence

from onnx import GraphProto, NodeProto

from ulna.errors import ModelError


def get_subgraphs(node: NodeProto) -> list[GraphProto]:
    return [attribute.g for attribute in node.attribute if attribute.HasField("g")]


def index_producers(nodes: Sequence[NodeProto], defined_names: Iterable[str]) -> dict[str, int]:
    """Return the index of the node that produces each tensor, and reject redefinitions."""
    producers: dict[str, int] = {}
    reserved_names = set(defined_names)
    for index, node in enumerate(nodes):
        for name in filter(None, node.output):
            if name in producers or name in reserved_names:
                raise ModelError(f"the tensor {name!r} is defined twice")
            producers[name] = index
    return producers


def sort_required_nodes(
    nodes: Sequence[NodeProto], producers: Mapping[str, int], output_names: Sequence[str]
) -> list[int]:
    """Return the indices of the nodes that `output_names` depend on, in topological order."""
    finished: dict[int, None] = {}
    visited: set[int] = set()
    stack = [(producers[name], False) for name in reversed(output_names) if name in producers]
    while stack:
        index, are_inputs_finished = stack.pop()
        if are_inputs_finished:
            finished[index] = None
        elif index not in visited:
            visited.add(index)
            stack.append((index, True))
            names = reversed(get_used_names(nodes[index]))
            stack += [(producers[name], False) for name in names if name in producers]
        elif index not in finished:
            raise ModelError(f"the graph has a cycle, through {list(nodes[index].output)}")
    return list(finished)


def get_used_names(node: NodeProto) -> list[str]:
    """Return the names of the inputs of `node` and of the tensors that its subgraphs capture."""
    captured_names = (name for graph in get_subgraphs(node) for name in get_captured_names(graph))
    return [*filter(None, node.input), *captured_names]


def get_captured_names(graph: GraphProto) -> list[str]:
    """Return the names that the subgraph `graph` takes from enclosing graphs."""
    local_names = {value.name for value in (*graph.input, *graph.initializer)}
    local_names |= {tensor.values.name for tensor in graph.sparse_initializer}
    local_names |= {name for node in graph.node for name in node.output}
    used_names = [name for node in graph.node for name in get_used_names(node)]
    used_names += [output.name for output in graph.output]
    return [name for name in dict.fromkeys(used_names) if name not in local_names]
