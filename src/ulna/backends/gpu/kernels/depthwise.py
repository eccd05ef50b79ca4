"""Depthwise convolution. Consecutive invocations take consecutive `vec4`s of channels."""

import itertools
from collections import defaultdict
from collections.abc import Sequence
from typing import Final

from ulna.backends.gpu.kernels.context import KernelContext, KernelLabel
from ulna.backends.gpu.kernels.images import Coordinates, Image, OutputTiling
from ulna.backends.gpu.kernels.rows import Row, emit_clamped_channels
from ulna.backends.gpu.kernels.shader import ShaderBuilder
from ulna.backends.gpu.kernels.views import View
from ulna.backends.gpu.kernels.weights import get_constant_weights
from ulna.codegen.wgsl.builder import Variable
from ulna.codegen.wgsl.values import LANE_COUNT, Index, Value
from ulna.ir.dims import get_size_hint, multiply_dims
from ulna.ops.linear import Conv
from ulna.ops.window import Window

_MAX_UNROLLED_KERNEL_SIZE: Final = 5
_MAX_UNROLLED_STRIDE: Final = 3
_MAX_TALL_TILE_KERNEL_SIZE: Final = 3
_TALL_TILE: Final = (3, 4)
"""Tile shapes are `(height, width)`."""
_FLAT_TILES: Final = ((1, 4), (1, 2))
_TUNED_TILES: Final = ((1, 1), (2, 2), (1, 2), (1, 4), (2, 4), (3, 4), (4, 4))


def emit_depthwise_conv(context: KernelContext) -> KernelLabel:
    """Unroll a small window over a tile of outputs. Loop over the taps of any other window."""
    assert isinstance(context.node.op, Conv)
    window = context.node.op.window
    is_unrolled = (
        max(window.kernel) <= _MAX_UNROLLED_KERNEL_SIZE
        and max(window.strides) <= _MAX_UNROLLED_STRIDE
        and window.dilations == (1, 1)
    )
    tile_shape = (1, 1)
    if is_unrolled:
        default_shape = _select_tile_shape(context, window)
        tile_shape = context.select_parameter("tile", default_shape, lambda _: _TUNED_TILES)
    tiling = OutputTiling(context.output, *tile_shape)
    with context.emit_shader() as builder:
        *tile, vec4_index = builder.emit_launch(*tiling.tile_counts, context.output.vec4_count)
        depthwise_tile = _DepthwiseTile(context, builder, tiling, tile, vec4_index)
        if is_unrolled:
            depthwise_tile.accumulate_unrolled(window)
        else:
            depthwise_tile.accumulate_in_loop()
        values = [accumulator.load() for accumulator in depthwise_tile.accumulators.values()]
        context.store_results(builder, tiling.make_results(builder, tile, vec4_index, values))
    return KernelLabel("depthwise", f"{tiling.width}x{tiling.height}" if is_unrolled else "")


def _select_tile_shape(context: KernelContext, window: Window) -> tuple[int, int]:
    """Select the largest tile that occupies the device. A tall one needs overlapping windows."""
    tile_shapes: list[tuple[int, int]] = list(_FLAT_TILES)
    if window.strides == (1, 1) and max(window.kernel) <= _MAX_TALL_TILE_KERNEL_SIZE:
        tile_shapes.insert(0, _TALL_TILE)
    for tile_shape in tile_shapes:
        tile_count = multiply_dims(OutputTiling(context.output, *tile_shape).tile_counts)
        invocation_count = get_size_hint(tile_count * context.output.vec4_count)
        if invocation_count >= context.target.min_invocation_count:
            return tile_shape
    return tile_shapes[-1]


class _DepthwiseTile:
    """The accumulators of one tile of pixels, for the four filters at `vec4_index`."""

    def __init__(
        self,
        context: KernelContext,
        builder: ShaderBuilder,
        tiling: OutputTiling,
        tile: Sequence[Index],
        vec4_index: Index,
    ) -> None:
        conv = context.node.op
        assert isinstance(conv, Conv)
        source = context.ensure_uniform_rows(context.get_operand(0))
        self._image = Image(builder, source, conv.window, conv.zero_point)
        weights = get_constant_weights(context.node)
        filter_count = len(weights)
        weights_by_tap = weights.reshape(filter_count, -1).T.astype(context.node.dtype)
        self._weights = Row.from_index(builder, View.from_array(weights_by_tap))
        self._batch, tile_y, tile_x = tile
        self._origin = tile_y * tiling.height, tile_x * tiling.width
        self._vec4_index = vec4_index
        self._input_channels = _emit_input_channels(builder, vec4_index, filter_count, conv.groups)
        bias = Row.from_index(builder, context.get_operand(2)).load_vec4(vec4_index)
        positions = itertools.product(range(tiling.height), range(tiling.width))
        self.accumulators = {position: Variable(bias) for position in positions}

    def accumulate_unrolled(self, window: Window) -> None:
        """Load each input pixel once, in row-major order, and update every output that uses it."""
        stride_y, stride_x = window.strides
        tap_offsets = list(itertools.product(*map(range, window.kernel)))
        uses_by_offset = defaultdict(list)
        for (y, x), accumulator in self.accumulators.items():
            for tap, (tap_y, tap_x) in enumerate(tap_offsets):
                offset = y * stride_y + tap_y, x * stride_x + tap_x
                uses_by_offset[offset].append((accumulator, tap))
        for offset in sorted(uses_by_offset):
            inputs = self._load_inputs(offset)
            for accumulator, tap in uses_by_offset[offset]:
                accumulator.add_product(inputs, self._load_weights(tap))

    def accumulate_in_loop(self) -> None:
        (accumulator,) = self.accumulators.values()
        for tap, offset in self._image.emit_tap_loop():
            accumulator.add_product(self._load_inputs(offset), self._load_weights(tap))

    def _load_weights(self, tap: Index) -> Value:
        return self._weights.advance_rows(tap).load_vec4(self._vec4_index)

    def _load_inputs(self, offset: Coordinates) -> Value:
        pixel = self._image.locate_pixel(self._batch, self._origin, offset)
        if self._input_channels is None:
            return pixel.load_centered(self._vec4_index)
        return pixel.center_vec4(pixel.row.gather_channels(self._input_channels))


def _emit_input_channels(
    builder: ShaderBuilder, vec4_index: Index, filter_count: int, channel_count: int
) -> Index | None:
    """Return the channels that four filters read, or `None` if the depth multiplier is 1."""
    multiplier = filter_count // channel_count
    if multiplier == 1:
        return None
    if multiplier % LANE_COUNT == 0:
        return builder.emit_divmod(vec4_index, multiplier // LANE_COUNT)[0]
    filter_indices = emit_clamped_channels(builder, vec4_index, filter_count)
    return builder.emit_divmod(filter_indices, multiplier)[0]
