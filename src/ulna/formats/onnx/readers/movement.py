"""Ops that rearrange elements."""

from collections.abc import Callable, Sequence
from typing import Final, Literal

from ulna.errors import ShapeError
from ulna.formats.onnx.attributes import get_literal_choices
from ulna.formats.onnx.node_context import NodeContext, Reader, ReaderTable
from ulna.formats.onnx.readers.elementwise import require_static_broadcast
from ulna.ir.dims import Dim, ceil_div, maximum, minimum, multiply_dims
from ulna.ir.guards import NotStaticError, get_example_value, require_at_least, specialize_condition
from ulna.ir.nodes import Node
from ulna.ops import build, decompositions
from ulna.ops.elementwise import broadcast_shapes
from ulna.ops.movement import Broadcast, Concat, Pad, Slice

type _PadMode = Literal["constant", "edge", "reflect", "wrap"]
_PAD_MODES: Final = get_literal_choices(_PadMode)


def read_reshape(context: NodeContext) -> Node:
    x = context.get_input(0)
    copies_zero_dims = not context.get_bool("allowzero")
    dims = context.get_partial_dims(context.get_input(1))
    if copies_zero_dims and not _is_size_preserving(x, dims):
        dims = [
            None if dim is None else _resolve_zero(x, axis, dim) for axis, dim in enumerate(dims)
        ]
    context.expected_shape = [None if dim == -1 else dim for dim in dims]
    if None in dims:
        raise NotStaticError("the input `shape` depends on the data")
    shape = [dim for dim in dims if dim is not None]
    if -1 in shape and 0 in shape:
        raise ShapeError(f"the shape {shape} has a 0, so its -1 cannot be inferred")
    return build.reshape(x, *shape)


def _is_size_preserving(x: Node, dims: Sequence[Dim | None]) -> bool:
    """Return whether `dims` has one dynamic entry and always as many elements as `x`.

    If that entry is 0 then `x` is empty, and only a copied size of 0 would be valid.
    """
    shape = [dim for dim in dims if dim is not None]
    if len(shape) < len(dims) or 0 in shape:
        return False
    dynamic_dims = [dim for dim in shape if not isinstance(dim, int)]
    return len(dynamic_dims) == 1 and multiply_dims(shape) == x.type.size


def _resolve_zero(x: Node, axis: int, size: Dim) -> Dim:
    """Return `x.shape[axis]` if `size` is 0, whether it is a constant or computed."""
    if isinstance(size, int):
        return size or x.shape[build.normalize_axis(x.rank, axis)]
    if axis >= x.rank or size == x.shape[axis]:
        return size
    try:
        return x.shape[axis] if specialize_condition(size, "==", 0) else size
    except NotStaticError:
        require_at_least(size, 0, f"the computed size {size} is negative")
        return size + x.shape[axis] * (1 - minimum(size, 1))


def read_flatten(context: NodeContext) -> Node:
    x = context.get_input(0)
    axis = context.get_int("axis", 1)
    if axis != x.rank:
        axis = build.normalize_axis(x.rank, axis)
    return build.reshape(x, multiply_dims(x.shape[:axis]), multiply_dims(x.shape[axis:]))


def read_squeeze(context: NodeContext) -> Node:
    x = context.get_input(0)
    axes = context.get_static_dims(1, "axes")
    if not axes:
        axes = [axis for axis, dim in enumerate(x.shape) if specialize_condition(dim, "==", 1)]
    return build.squeeze(x, axes)


def read_unsqueeze(context: NodeContext) -> Node:
    return build.unsqueeze(context.get_input(0), context.get_static_dims(1, "axes"))


def read_transpose(context: NodeContext) -> Node:
    x = context.get_input(0)
    permutation = context.get_ints("perm") or reversed(range(x.rank))
    return build.transpose(x, *permutation)


def read_concat(context: NodeContext) -> Node:
    """Exporters start a concatenation from an empty tensor whose other dimensions do not match."""
    operands = context.operands
    rank = max(x.rank for x in operands)
    axis = context.get_axis(rank)

    def get_example_cross_section(x: Node) -> tuple[Dim, ...]:
        values = ((dim, get_example_value(dim)) for dim in x.type.with_axis(axis, 1).shape)
        return tuple(dim if value is None else value for dim, value in values)

    is_consistent = len({(x.rank, get_example_cross_section(x)) for x in operands}) == 1

    def is_ignored(x: Node) -> bool:
        length = x.shape[axis] if x.rank == rank else x.type.size
        if isinstance(length, int) or is_consistent:
            return length == 0
        return get_example_value(length) == 0 and specialize_condition(length, "==", 0)

    kept_operands = [x for x in operands if not is_ignored(x)]
    if not kept_operands:
        kept_operands = [next(x for x in operands if x.rank == rank)]
    return Concat(axis)(*kept_operands)


def read_split(context: NodeContext) -> list[Node]:
    x = context.get_input(0)
    axis = context.get_axis(x.rank, 0)
    output_count = len(context.node.output)
    declared_count = context.get_int("num_outputs", output_count)
    if declared_count != output_count:
        raise ShapeError(
            f"num_outputs is {declared_count}, but the node has {output_count} outputs"
        )
    default_sizes = [ceil_div(x.shape[axis], output_count)] * output_count
    if context.opset >= 18:  # The last output may be smaller.
        default_sizes[-1] = x.shape[axis] - default_sizes[0] * (output_count - 1)
    context.expected_shape = [*x.shape[:axis], None, *x.shape[axis + 1 :]]
    sizes = context.get_dims(1, "split") or default_sizes
    if len(sizes) != output_count:
        raise ShapeError(f"split has {len(sizes)} sizes, but the node has {output_count} outputs")
    return build.split(x, axis, sizes)


def _read_axes(context: NodeContext, index: int, default_count: int) -> list[int]:
    """Return the axes in the optional input `index`, or else the first `default_count` axes."""
    axes = context.get_static_dims(index, "axes") or range(default_count)
    return [build.normalize_axis(context.get_input(0).rank, axis) for axis in axes]


def read_slice(context: NodeContext) -> Node:
    x = context.get_input(0)
    context.expected_shape = [None] * x.rank
    if starts_input := context.get_optional_input(1):
        axis_count = len(context.get_partial_dims(starts_input))
    else:
        axis_count = len(context.get_ints("starts"))
    axes = _read_axes(context, 3, axis_count)
    context.expected_shape = [None if axis in axes else dim for axis, dim in enumerate(x.shape)]
    starts = context.get_dims(1, "starts")
    ends = context.get_dims(2, "ends")
    steps = context.get_static_dims(4) or [1] * len(axes)
    for axis, start, end, step in zip(axes, starts, ends, steps, strict=True):
        if step < 0 and start != -1 and not specialize_condition(start, ">=", 0):
            # ONNX clamps a start below `-size` to index 0, where Python's slice would be empty.
            start = maximum(start + x.shape[axis], 0)
        x = build.slice_axis(x, axis, start, end, step)
    return x


def read_expand(context: NodeContext) -> Node:
    x = context.get_input(0)
    target_dims = context.get_partial_dims(context.get_input(1))
    rank = max(x.rank, len(target_dims))
    target_dims = [1] * (rank - len(target_dims)) + target_dims
    input_dims = build.expand_to_rank(x, rank).shape
    context.expected_shape = list(map(_infer_expanded_dim, input_dims, target_dims, strict=True))
    shape = tuple(context.get_dims(1))
    require_static_broadcast(x.shape, shape)
    shape = broadcast_shapes(x.shape, shape)
    return x if shape == x.shape else Broadcast(shape)(x)


def _infer_expanded_dim(input_dim: Dim, target_dim: Dim | None) -> Dim | None:
    """Return the broadcast of two dimensions. `None` is a dimension that depends on the data."""
    if input_dim == 1:
        return target_dim
    if isinstance(input_dim, int) or target_dim in (1, input_dim):
        return input_dim
    return None


def read_tile(context: NodeContext) -> Node:
    x = context.get_input(0)
    repeats = context.get_partial_dims(context.get_input(1))
    context.expected_shape = [
        None if count is None else dim * count for dim, count in zip(x.shape, repeats, strict=True)
    ]
    return decompositions.tile(x, context.get_dims(1))


def read_pad(context: NodeContext) -> Node:
    x = context.get_input(0)
    mode = context.get_choice("mode", "constant", _PAD_MODES)
    default_value = "" if x.dtype.hasobject else context.get_float("value", 0)
    fill_value: Node = build.make_constant_like(x, default_value)
    if context.has_input(2) and context.get_input(2).type.size != 0:
        fill_value = context.get_scalar_input(2)

    context.expected_shape = [None] * x.rank
    axes = _read_axes(context, 3, x.rank)
    amounts = context.get_dims(1, "pads")
    if len(amounts) != 2 * len(axes):
        raise ShapeError(
            f"pads has {len(amounts)} values, but must have {2 * len(axes)} for {len(axes)} axes"
        )
    pads: list[tuple[Dim, Dim]] = [(0, 0)] * x.rank
    for index, axis in enumerate(axes):
        pads[axis] = amounts[index], amounts[index + len(axes)]
    pad = Pad(tuple((maximum(before, 0), maximum(after, 0)) for before, after in pads), mode)
    if mode == "constant":
        # A negative pad may exceed the input's size, and then crops the opposite padding too.
        return _crop_negative_pads(pad(x, fill_value), pads)
    # The other modes copy elements, and must not copy those that are cropped.
    return pad(_crop_negative_pads(x, pads), fill_value)


def _crop_negative_pads(x: Node, pads: Sequence[tuple[Dim, Dim]]) -> Node:
    for axis, (before, after) in enumerate(pads):
        crop_before = maximum(-before, 0)
        crop_after = maximum(-after, 0)
        if crop_before != 0 or crop_after != 0:
            x = Slice(axis, crop_before, x.shape[axis] - crop_before - crop_after)(x)
    return x


def _make_block_reader(rearrange_blocks: Callable[[Node, int, bool], Node]) -> Reader:
    """Return a reader for `DepthToSpace` or `SpaceToDepth`."""

    def read_block_op(context: NodeContext) -> Node:
        # Channels last, so that the transposes cancel against those of adjacent convolutions.
        image = build.to_channels_last(context.get_input(0))
        block_size = context.get_int("blocksize")
        is_channel_major = context.get_choice("mode", "DCR", {"DCR": False, "CRD": True})
        return build.to_channels_first(rearrange_blocks(image, block_size, is_channel_major))

    return read_block_op


READERS: Final[ReaderTable] = {
    "Concat": read_concat,
    "DepthToSpace": _make_block_reader(decompositions.depth_to_space),
    "Expand": read_expand,
    "Flatten": read_flatten,
    "Pad": read_pad,
    "Reshape": read_reshape,
    "Slice": read_slice,
    "SpaceToDepth": _make_block_reader(decompositions.space_to_depth),
    "Split": read_split,
    "Squeeze": read_squeeze,
    "Tile": read_tile,
    "Transpose": read_transpose,
    "Unsqueeze": read_unsqueeze,
}
