"""Packs constant weights in the order in which a GEMM's invocations read them."""

from collections.abc import Callable
from typing import Final

import numpy as np

from ulna.backends.gpu.kernels.gemm_config import GemmConfig, GemmShape, Microkernel
from ulna.backends.gpu.kernels.shader import ShaderBuilder
from ulna.backends.gpu.kernels.views import ConstantBuffer
from ulna.codegen.wgsl import storage
from ulna.codegen.wgsl.values import LANE_COUNT, Index, Value
from ulna.errors import UnsupportedError
from ulna.ir.dims import ceil_div, require_static
from ulna.ir.nodes import Constant, Node
from ulna.ir.types import FLOAT16, FLOAT32, INT8, INT16, INT32, Array, DType

_SWIZZLE: Final = "xyzw"

type RhsLoader = Callable[[Index, int, int], Value]
"""Loads four columns of a GEMM's right operand, given `(k_vec4_index, k_lane, tile_column)`."""


def get_constant_weights(node: Node) -> Array:
    weights = node.inputs[1]
    if not isinstance(weights, Constant):
        raise UnsupportedError("the weights are not constant")
    return weights.value


def select_weight_dtype(weights: Array, *, use_float16_storage: bool) -> DType:
    """Return the narrowest storage type whose range contains `weights`."""
    minimum = weights.min()
    maximum = weights.max()
    if weights.dtype.kind == "f":
        fits_float16 = max(-minimum, maximum) <= np.finfo(FLOAT16).max
        return FLOAT16 if use_float16_storage and fits_float16 else FLOAT32
    for dtype in INT8, INT16:
        if np.iinfo(dtype).min <= minimum and maximum <= np.iinfo(dtype).max:
            return dtype
    return INT32


class PackedWeights:
    """For each `vec4` of the depth, consecutive invocations load consecutive 16-byte blocks.

    A block holds four columns at as many depths as fit. Its columns are innermost, except for
    `I8_DOT4`, where each word holds four depths of one column. `compute_weights` returns
    `[batch, columns, taps, depth]`.
    """

    def __init__(
        self,
        compute_weights: Callable[[], Array],
        storage_dtype: DType,
        shape: GemmShape,
        config: GemmConfig,
    ) -> None:
        self._storage_dtype = storage_dtype
        self._config = config
        batch_count, self._panel_count, self._k_vec4_count = require_static(
            [shape.batch_count, config.count_panels(shape), ceil_div(shape.depth, LANE_COUNT)]
        )
        self._k_stride = config.nr_vectors * storage_dtype.itemsize * config.panel_width
        self._panel_stride = shape.tap_count * self._k_vec4_count * self._k_stride
        block_count = batch_count * self._panel_count * self._panel_stride
        self._buffer = ConstantBuffer(INT32, block_count, lambda: self._pack(compute_weights()))

    def make_loader(
        self, builder: ShaderBuilder, panel_index: Index, panel_column: Index, tap: Index
    ) -> RhsLoader:
        """Return one invocation's loader. For `I8_DOT4`, that returns the block's raw words."""
        array_name, first_block = builder.bind_buffer(self._buffer)
        start = builder.load_dim(first_block) + panel_index * self._panel_stride + panel_column
        start += tap * (self._k_vec4_count * self._k_stride)
        itemsize = self._storage_dtype.itemsize

        def load_columns(k_vec4_index: Index, k_lane: int, tile_column: int) -> Value:
            block_index, first_word = divmod(k_lane * itemsize, LANE_COUNT)
            block_offset = (tile_column * itemsize + block_index) * self._config.panel_width
            index = start + k_vec4_index * self._k_stride + block_offset
            block = builder.emit_pure(f"{array_name}[{index}]", INT32)
            if self._config.microkernel is Microkernel.I8_DOT4:
                return block
            words = f"{block}.{_SWIZZLE[first_word : first_word + itemsize]}"
            return storage.unpack_vec4(builder, self._storage_dtype, words)

        return load_columns

    def _pack(self, weights: Array) -> Array:
        config = self._config
        itemsize = self._storage_dtype.itemsize
        batch_count, column_count, tap_count, depth = weights.shape
        padded_column_count = (
            self._panel_count * config.nr_vectors * config.panel_width * LANE_COUNT
        )
        padded_shape = batch_count, padded_column_count, tap_count, self._k_vec4_count * LANE_COUNT
        padded = np.zeros(padded_shape, self._storage_dtype)
        padded[:, :column_count, :, :depth] = weights
        column_axes = config.nr_vectors, config.panel_width, LANE_COUNT
        depth_axes = tap_count * self._k_vec4_count, itemsize, LANE_COUNT // itemsize
        blocks = padded.reshape(-1, *column_axes, *depth_axes)
        # The order is: panel, k vec4, tile column, block, panel column, and the axes of a block.
        block_axes = (3, 6) if config.microkernel is Microkernel.I8_DOT4 else (6, 3)
        return blocks.transpose(0, 4, 1, 5, 2, *block_axes).ravel().view(INT32)
