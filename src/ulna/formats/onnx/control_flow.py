"""Readers of `If`, `Loop` and `Scan`, which also need the enclosing `Scope`."""

from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from typing import Final, Literal

import numpy as np
from onnx import GraphProto, ValueInfoProto, helper

from ulna.errors import ModelError, ShapeError, UnsupportedError
from ulna.formats.nested import infer_loop_types, join_branch_types
from ulna.formats.onnx.node_context import NodeContext, ReaderResult
from ulna.formats.onnx.scope import Scope
from ulna.formats.onnx.subgraph import Closure, SubgraphSource
from ulna.ir.dims import Dim, Expr, make_data_dependent_dim
from ulna.ir.guards import NotStaticError
from ulna.ir.nodes import Constant, Node, unpack_tuple
from ulna.ir.source import Subgraph
from ulna.ir.types import BOOL, INT64, OpaqueType, TensorType
from ulna.ops import build
from ulna.ops.control import If, to_bool
from ulna.ops.loops import Loop, Scan, ScanAxis


def read_if(context: NodeContext, scope: Scope) -> ReaderResult:
    """Inline the taken branch if the condition depends only on shapes or one-element inputs."""
    branches = {True: context.get_graph("then_branch"), False: context.get_graph("else_branch")}
    for branch in branches.values():
        if len(branch.output) != len(context.node.output):
            raise ModelError(
                f"a branch has {len(branch.output)} outputs, but the node has"
                f" {len(context.node.output)}"
            )

    condition = context.get_input(0)
    condition_folder = context.import_context.condition_folder
    if context.folder.is_foldable(condition):
        with suppress(NotStaticError):
            return scope.inline_graph(branches[to_bool(context.folder.fold_to_array(condition))])
    elif condition_folder.is_foldable(condition):
        # Before the first call the input has an example value, whose branch may be invalid for
        # the shapes of the other inputs.
        with suppress(NotStaticError, ShapeError):
            return scope.inline_graph(branches[to_bool(condition_folder.fold_to_array(condition))])

    closure = Closure(scope, *branches.values())
    sources = [SubgraphSource(branch, [], closure) for branch in branches.values()]
    op = If(join_branch_types(sources), *map(Subgraph, sources))
    return unpack_tuple(op(condition, *closure.operands.values()))


def read_loop(context: NodeContext, scope: Scope) -> ReaderResult:
    body = context.get_graph("body")
    initial_values = _get_stored_inputs(context, start=2)
    max_trip_count = context.get_optional_input(0) or Constant(np.iinfo(INT64).max)
    condition = context.get_optional_input(1) or Constant(True)
    closure = Closure(scope, body)
    if len(body.input) < 2:
        raise ModelError(
            f"the body has {len(body.input)} inputs, but its first two must be the iteration"
            " number and the condition"
        )

    # Exporters declare the iteration number either as a scalar or as a one-element vector.
    counter_shape = (1,) if len(body.input[0].type.tensor_type.shape.dim) == 1 else ()
    counter_type = TensorType(counter_shape, INT64)
    source, carried_types, item_types = infer_loop_types(
        lambda types: SubgraphSource(body, [counter_type, *types], closure),
        [condition.type.with_dtype(BOOL), *(x.type for x in initial_values)],
    )
    trip_count = make_data_dependent_dim()
    stacked_types = [_infer_stacked_type(item_type, 0, trip_count) for item_type in item_types]
    result_types = (*carried_types[1:], *stacked_types)
    op = Loop(result_types, Subgraph(source), len(initial_values), counter_shape)
    return unpack_tuple(op(max_trip_count, condition, *initial_values, *closure.operands.values()))


def read_scan(context: NodeContext, scope: Scope) -> ReaderResult:
    if context.opset < 9:
        return _read_batched_scan(context, scope)
    body = context.get_graph("body")
    operands = _get_stored_inputs(context, start=0)
    scan_count = context.get_int("num_scan_inputs")
    if not 0 < scan_count <= len(operands):
        raise ModelError(f"num_scan_inputs is {scan_count}, but must be from 1 to {len(operands)}")
    state_types = [x.type for x in operands[:-scan_count]]
    scanned_types = [x.type for x in operands[-scan_count:]]
    closure = Closure(scope, body)

    input_axes = _read_scan_axes(context, "input", scan_count)
    lengths, slice_types = zip(
        *map(_remove_scan_axis, scanned_types, input_axes, strict=True), strict=True
    )
    source, carried_types, item_types = infer_loop_types(
        lambda types: SubgraphSource(body, [*types, *slice_types], closure), state_types
    )
    output_axes = _read_scan_axes(context, "output", len(item_types))
    stacked_types = [
        _infer_stacked_type(item_type, scan_axis.axis, lengths[0])
        for item_type, scan_axis in zip(item_types, output_axes, strict=True)
    ]
    result_types = (*carried_types, *stacked_types)
    op = Scan(result_types, Subgraph(source), len(state_types), input_axes, output_axes)
    return unpack_tuple(op(*operands, *closure.operands.values()))


def _read_batched_scan(context: NodeContext, scope: Scope) -> ReaderResult:
    """Read the opset 8 form, in which every operand has a batch axis, as two nested scans."""
    if context.get_optional_input(0):
        raise UnsupportedError("Scan of opset 8 with sequence_lens")
    node = context.node
    item_inputs = [f"{name}/item" for name in node.input[1:]]
    item_outputs = [f"{name}/item" for name in node.output]
    sequence_scan = helper.make_node(
        "Scan",
        item_inputs,
        item_outputs,
        body=context.get_graph("body"),
        num_scan_inputs=context.get_int("num_scan_inputs"),
        scan_input_directions=context.get_ints("directions") or None,
    )
    body = GraphProto(
        node=[sequence_scan],
        input=_make_untyped_values(item_inputs),
        output=_make_untyped_values(item_outputs),
    )
    batch_scan = helper.make_node(
        "Scan", node.input[1:], node.output, body=body, num_scan_inputs=len(item_inputs)
    )
    graph = GraphProto(node=[batch_scan], output=_make_untyped_values(node.output))
    return scope.inline_graph(graph, {**context.opsets, "": 9})


def _make_untyped_values(names: Iterable[str]) -> list[ValueInfoProto]:
    return [ValueInfoProto(name=name) for name in names]


def _infer_stacked_type(item_type: TensorType, axis: int, item_count: Dim) -> TensorType:
    """Return the type of `item_count` items stacked along `axis`.

    The items' dynamic dimensions become data-dependent, because zero iterations do not define them.
    """
    if isinstance(item_type, OpaqueType):
        return OpaqueType((), item_type.dtype)
    shape = [make_data_dependent_dim() if isinstance(dim, Expr) else dim for dim in item_type.shape]
    shape.insert(build.normalize_axis(item_type.rank + 1, axis), item_count)
    return item_type.with_shape(*shape)


def _remove_scan_axis(input_type: TensorType, scan_axis: ScanAxis) -> tuple[Dim, TensorType]:
    """Return the length of the scanned axis and the type of one slice."""
    if isinstance(input_type, OpaqueType):
        return make_data_dependent_dim(), input_type
    shape = list(input_type.shape)
    length = shape.pop(build.normalize_axis(input_type.rank, scan_axis.axis))
    return length, input_type.with_shape(*shape)


def _read_scan_axes(
    context: NodeContext, role: Literal["input", "output"], count: int
) -> tuple[ScanAxis, ...]:
    axes = context.get_ints(f"scan_{role}_axes") or [0] * count
    directions = context.get_ints(f"scan_{role}_directions") or [0] * count
    if len(axes) != count:
        raise ModelError(f"scan_{role}_axes has {len(axes)} values, but must have {count}")
    return tuple(map(ScanAxis, axes, map(bool, directions), strict=True))


def _get_stored_inputs(context: NodeContext, start: int) -> list[Node]:
    return [context.get_stored_input(index) for index in range(start, len(context.inputs))]


CONTROL_FLOW_READERS: Final[Mapping[str, Callable[[NodeContext, Scope], ReaderResult]]] = {
    "If": read_if,
    "Loop": read_loop,
    "Scan": read_scan,
}
