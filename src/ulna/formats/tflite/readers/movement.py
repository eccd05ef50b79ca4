"""Readers of data movement operators, which ignore quantization parameters as LiteRT's do."""

from collections.abc import Mapping
from typing import Final

import tflite

from ulna.formats.tflite.context import NodeContext, Reader, apply_fused_activation
from ulna.formats.tflite.flatbuffer import convert_to_vector
from ulna.formats.tflite.readers.indexing import gather
from ulna.formats.tflite.readers.tensor_lists import convert_concat_to_row_update
from ulna.ir.dims import Dim
from ulna.ir.guards import specialize_condition
from ulna.ir.nodes import Constant, Node
from ulna.ir.types import INT32
from ulna.ops import build, decompositions
from ulna.ops.elementwise import Add
from ulna.ops.generators import Iota
from ulna.ops.movement import Broadcast, Concat, Pad, Slice

_REMAINING_SIZE: Final = -1
"""In the sizes of `SLICE` and `SPLIT_V`, this value selects the remainder of the axis."""


def read_reshape(context: NodeContext) -> Node:
    """Older files have the shape in an option, and the oldest encode a scalar's shape as `[0]`."""
    x = context.get_operand(0)
    shape_operand = context.get_operand(1) if context.has_operand(1) else None
    if shape_operand and shape_operand.rank == 1 and shape_operand.dtype == INT32:
        return build.reshape(x, *context.get_dims(1))
    options = context.get_options(tflite.ReshapeOptions)
    shape = convert_to_vector(options.NewShapeAsNumpy()).tolist()
    if not shape and shape_operand:
        shape = context.get_dims(1)
    return build.reshape(x) if shape == [0] else build.reshape(x, *shape)


def read_squeeze(context: NodeContext) -> Node:
    x = context.get_operand(0)
    options = context.get_options(tflite.SqueezeOptions)
    axes = convert_to_vector(options.SqueezeDimsAsNumpy()).tolist()
    if not axes:
        axes = [axis for axis, dim in enumerate(x.shape) if specialize_condition(dim, "==", 1)]
    return build.squeeze(x, axes)


def read_expand_dims(context: NodeContext) -> Node:
    return build.unsqueeze(context.get_operand(0), context.get_integers(1, count=1))


def read_transpose(context: NodeContext) -> Node:
    x = context.get_operand(0)
    permutation = context.get_integers(1, count=x.rank)
    return build.transpose(x, *(build.normalize_axis(x.rank, axis) for axis in permutation))


def read_broadcast_to(context: NodeContext) -> Node:
    return Broadcast(tuple(context.get_dims(1)))(context.get_operand(0))


def read_tile(context: NodeContext) -> Node:
    return decompositions.tile(context.get_operand(0), context.get_dims(1))


def read_reverse_v2(context: NodeContext) -> Node:
    x = context.get_operand(0)
    for axis in {build.normalize_axis(x.rank, axis) for axis in context.get_integers(1)}:
        x = build.slice_axis(x, axis, None, None, -1)
    return x


def read_concatenation(context: NodeContext) -> Node:
    """Unlike the other movement operators, this one requantizes operands to the output's scale."""
    options = context.get_options(tflite.ConcatenationOptions)
    tensors = [context.output, *map(context.get_tensor, context.operand_indices)]
    quantizations = {tensor.valid_quantization for tensor in tensors}
    needs_requantization = len(quantizations) > 1 and None not in quantizations
    axis = build.normalize_axis(context.get_operand(0).rank, options.Axis())
    if needs_requantization or options.FusedActivationFunction():
        operands = [context.get_numeric(index) for index in context.operand_indices]
    else:
        operands = context.get_operands()
    row_update = convert_concat_to_row_update(operands) if axis == 0 else None
    return apply_fused_activation(row_update or Concat(axis)(*operands), options)


def read_pack(context: NodeContext) -> Node:
    output_rank = context.get_operand(0).rank + 1
    axis = build.normalize_axis(output_rank, context.get_options(tflite.PackOptions).Axis())
    return Concat(axis)(*(build.unsqueeze(operand, [axis]) for operand in context.get_operands()))


def read_unpack(context: NodeContext) -> list[Node]:
    axis = context.get_options(tflite.UnpackOptions).Axis()
    slices = build.split(context.get_operand(0), axis, [1] * len(context.operator.outputs))
    return [build.squeeze(unit_slice, [axis]) for unit_slice in slices]


def read_split(context: NodeContext) -> list[Node]:
    x = context.get_operand(1)
    axis = context.get_axis(0, rank=x.rank)
    output_count = len(context.operator.outputs)
    return build.split(x, axis, [x.shape[axis] // output_count] * output_count)


def read_split_v(context: NodeContext) -> list[Node]:
    x = context.get_operand(0)
    sizes = context.get_dims(1, count=len(context.operator.outputs))
    axis = context.get_axis(2, rank=x.rank)
    remainder = x.shape[axis] - sum(size for size in sizes if size != _REMAINING_SIZE)
    return build.split(x, axis, [remainder if size == _REMAINING_SIZE else size for size in sizes])


def read_slice(context: NodeContext) -> Node:
    x = context.get_operand(0)
    sizes = context.get_dims(2, count=x.rank)
    has_static_begin = context.import_context.folder.is_foldable(context.get_operand(1))
    if x.rank and not has_static_begin and _REMAINING_SIZE not in sizes:
        return _slice_at_dynamic_offset(x, context.get_indices(1), sizes)
    starts = context.get_dims(1, count=x.rank)
    for axis, (start, size) in enumerate(zip(starts, sizes, strict=True)):
        length = x.shape[axis] - start if size == _REMAINING_SIZE else size
        if start != 0 or length != x.shape[axis]:
            x = Slice(axis, start, length)(x)
    return x


def read_strided_slice(context: NodeContext) -> Node:
    """Index as NumPy does. The masks make an entry open-ended, `...`, `None` or a single index."""
    options = context.get_options(tflite.StridedSliceOptions)
    x = context.get_operand(0)
    steps = context.get_integers(3)
    entry_count = len(steps)
    begins = context.get_dims(1, count=entry_count)
    ends = context.get_dims(2, count=entry_count)
    axis = 0
    for entry, (begin, end, step) in enumerate(zip(begins, ends, steps, strict=True)):
        start = None if _is_bit_set(options.BeginMask(), entry) else begin
        if _is_bit_set(options.EllipsisMask(), entry):
            indexing_entries = [
                later_entry
                for later_entry in range(entry + 1, entry_count)
                if not _is_bit_set(options.NewAxisMask(), later_entry)
            ]
            axis = x.rank - len(indexing_entries)
        elif _is_bit_set(options.NewAxisMask(), entry):
            x = build.unsqueeze(x, [axis])
            axis += 1
        elif _is_bit_set(options.ShrinkAxisMask(), entry):
            x = _select_index(x, build.normalize_axis(x.rank, axis), start or 0)
        else:
            absolute_end = begin + end if options.Offset() else end
            stop = None if _is_bit_set(options.EndMask(), entry) else absolute_end
            x = build.slice_axis(x, axis, start, stop, step)
            axis += 1
    return x


def read_pad(context: NodeContext) -> Node:
    x = context.get_operand(0)
    if context.has_operand(2):
        fill_value = build.reshape(context.get_operand(2))
    else:
        fill_value = Constant(context.output.quantized_zero)
    return Pad(get_paddings(context, 1, axis_count=x.rank))(x, fill_value)


def read_mirror_pad(context: NodeContext) -> Node:
    x = context.get_operand(0)
    is_reflect = context.get_options(tflite.MirrorPadOptions).Mode() == tflite.MirrorPadMode.REFLECT
    pad = Pad(get_paddings(context, 1, axis_count=x.rank), "reflect" if is_reflect else "symmetric")
    return pad(x, build.make_constant_like(x, 0))


def get_paddings(
    context: NodeContext, index: int, *, axis_count: int
) -> tuple[tuple[Dim, Dim], ...]:
    """Return operand `index` as one `(before, after)` pair for each of `axis_count` axes."""
    sizes = context.get_dims(index, count=2 * axis_count)
    return tuple(zip(sizes[::2], sizes[1::2], strict=True))


def _slice_at_dynamic_offset(x: Node, begin: Node, sizes: list[Dim]) -> Node:
    """Express a slice with static `sizes` and a data-dependent `begin` as gathers."""
    starts = build.split(begin, 0, [1] * x.rank)
    sliced_axes = [axis for axis, size in enumerate(sizes) if size != x.shape[axis]] or [0]
    for axis in range(x.rank):
        if axis not in sliced_axes:
            # A full axis must start at 0. This checks that, without a gather along the axis.
            checked_zero = gather(Iota(1)(), starts[axis])
            starts[sliced_axes[0]] = Add()(starts[sliced_axes[0]], checked_zero)
    for axis in sliced_axes:
        x = gather(x, Add()(Iota(sizes[axis])(), starts[axis]), axis)
    return x


def _select_index(x: Node, axis: int, index: Dim) -> Node:
    """Select `index` along `axis` and remove the axis. A negative index counts from the end."""
    start = index if specialize_condition(index, ">=", 0) else index + x.shape[axis]
    return build.squeeze(Slice(axis, start, 1)(x), [axis])


def _is_bit_set(mask: int, bit_index: int) -> bool:
    return bool(mask & (1 << bit_index))


READERS: Final[Mapping[str, Reader]] = {
    "BROADCAST_TO": read_broadcast_to,
    "CONCATENATION": read_concatenation,
    "EXPAND_DIMS": read_expand_dims,
    "MIRROR_PAD": read_mirror_pad,
    "PACK": read_pack,
    "PAD": read_pad,
    "PADV2": read_pad,
    "RESHAPE": read_reshape,
    "REVERSE_V2": read_reverse_v2,
    "SLICE": read_slice,
    "SPLIT": read_split,
    "SPLIT_V": read_split_v,
    "SQUEEZE": read_squeeze,
    "STRIDED_SLICE": read_strided_slice,
    "TILE": read_tile,
    "TRANSPOSE": read_transpose,
    "UNPACK": read_unpack,
}
