"""The modes without calibration, which quantize the weights of matrix products and embeddings."""

from collections.abc import Sequence
from typing import Final

import numpy as np
from onnx import TensorProto, helper

from ulna.ir.types import Array
from ulna.quantization.graph import OnnxGraph, get_attributes, get_op_type
from ulna.quantization.layers import Layer, group_by_input
from ulna.quantization.progress import track_progress
from ulna.quantization.qdq import WEIGHT_ZERO_POINT, to_unsigned_weights
from ulna.quantization.ranges import MAX_WEIGHT

_MIN_EMBEDDING_SIZE: Final = 2**16
"""Smaller tables, such as anchors or token types, are not worth any error."""
_RANGE_FRACTIONS: Final = {4: np.linspace(1, 0.8, 9), 8: np.ones(1)}
"""The fractions of a block's range that are tried, by bit width. Clipping pays only at 4 bits."""
_CHUNK_SIZE: Final = 2**16
"""Blocks are searched in chunks of this many weights, which stay in the cache."""


def quantize_dynamic(float_graph: OnnxGraph, layers: Sequence[Layer]) -> OnnxGraph:
    """Use 8-bit weights with a scale for each filter, and quantize activations at run time."""
    graph = float_graph.copy()
    zero_point_name = graph.add_constant("weight_zero_point", WEIGHT_ZERO_POINT)
    for members in track_progress(group_by_input(layers), "Rounding weights"):
        input_name = members[0].input_name
        input_names = [
            graph.make_name(f"{input_name}_{x}") for x in ("quantized", "scale", "zero_point")
        ]
        graph.insert_node(helper.make_node("DynamicQuantizeLinear", [input_name], input_names))
        quantized_input, input_scale, input_zero_point = input_names
        for layer in members:
            prefix = layer.output_name
            values, scales = _quantize_rows(layer.weights[0, :, :, 0])
            weights = graph.add_constant(f"{prefix}_weights", to_unsigned_weights(values).T)
            operands = [quantized_input, weights, input_zero_point, zero_point_name]
            sums = graph.add_node("MatMulInteger", operands, f"{prefix}_sums")
            float_sums = graph.add_node("Cast", [sums], f"{prefix}_cast", to=TensorProto.FLOAT)
            weight_scales = graph.add_constant(f"{prefix}_weights_scale", scales.ravel())
            sum_scales = graph.add_node("Mul", [input_scale, weight_scales], f"{prefix}_scale")
            layer.emit_bias(graph, helper.make_node("Mul", [float_sums, sum_scales], [prefix]))
    _quantize_embeddings(graph)
    return graph


def quantize_blockwise(
    float_graph: OnnxGraph, layers: Sequence[Layer], bits: int, block_size: int
) -> OnnxGraph:
    """Use `bits`-bit weights with a scale and a zero point for each block of a filter."""
    graph = float_graph.copy()
    graph.opsets.setdefault("com.microsoft", 1)
    for layer in track_progress(layers, "Rounding weights"):
        filters = layer.weights[0, :, :, 0]
        filter_count, channel_count = filters.shape
        blocks = np.pad(filters, ((0, 0), (0, -channel_count % block_size))).reshape(-1, block_size)
        chunks = np.array_split(blocks, 1 + blocks.size // _CHUNK_SIZE)
        results = zip(*(_quantize_blocks(chunk, bits) for chunk in chunks), strict=True)
        values, scales, zero_points = (np.concatenate(parts) for parts in results)
        constants = {
            "weights": _pack_bits(values.reshape(filter_count, -1, block_size), bits),
            "weights_scale": scales.reshape(filter_count, -1),
            "weights_zero_point": _pack_bits(zero_points.reshape(filter_count, -1), bits),
        }
        names = [graph.add_constant(f"{layer.output_name}_{x}", y) for x, y in constants.items()]
        product = helper.make_node(
            "MatMulNBits",
            [layer.input_name, *names],
            [layer.output_name],
            domain="com.microsoft",
            K=channel_count,
            N=filter_count,
            bits=bits,
            block_size=block_size,
        )
        layer.emit_bias(graph, product)
    _quantize_embeddings(graph)
    return graph


def _quantize_rows(rows: Array) -> tuple[Array, Array]:
    """Return symmetric int8 values, and a column of scales."""
    scales = _replace_tiny_scales(np.abs(rows).max(1, keepdims=True) / MAX_WEIGHT)
    return np.rint(rows / scales).astype(np.int8), scales


def _quantize_blocks(blocks: Array, bits: int) -> tuple[Array, Array, Array]:
    """Return the values, scales and zero points with the least squared error for each row."""
    max_value = 2**bits - 1
    lows = blocks.min(1, keepdims=True, initial=0)
    highs = blocks.max(1, keepdims=True, initial=0)
    fractions = _RANGE_FRACTIONS[bits].astype(np.float32).reshape(-1, 1, 1)
    scales = _replace_tiny_scales((highs / max_value - lows / max_value) * fractions)
    zero_points = np.rint(-lows * fractions / scales).clip(0, max_value)
    values = (np.rint(blocks / scales) + zero_points).clip(0, max_value)
    errors = np.square((values - zero_points) * scales - blocks).sum(2)
    best = errors.argmin(0), np.arange(len(blocks))
    return values[best].astype(np.uint8), scales[best], zero_points[best].astype(np.uint8)


def _replace_tiny_scales(scales: Array) -> Array:
    return np.where(scales >= np.finfo(np.float32).tiny, scales, np.float32(1))


def _pack_bits(values: Array, bits: int) -> Array:
    """Pack the last axis into bytes, with the first 4-bit value in the low half."""
    if bits == 8:
        return values
    padded = np.pad(values, [(0, 0)] * (values.ndim - 1) + [(0, values.shape[-1] % 2)])
    packed: Array = padded[..., ::2] | (padded[..., 1::2] << 4)
    return packed


def _quantize_embeddings(graph: OnnxGraph) -> None:
    """gather(table, ids)  ->  cast(gather(int8_table, ids)) * gather(row_scales, ids)."""
    for name, readers in graph.index_consumers().items():
        table = graph.constants.get(name)
        if table is None or table.dtype != np.float32 or table.ndim != 2:
            continue
        gathers = [
            node
            for node in readers
            if node and get_op_type(node) == "Gather" and not get_attributes(node).get("axis")
        ]
        if table.size < _MIN_EMBEDDING_SIZE or gathers != readers or not np.isfinite(table).all():
            continue
        values, scales = _quantize_rows(table)
        values_name = graph.add_constant(f"{name}_quantized", values)
        scales_name = graph.add_constant(f"{name}_scale", scales)
        for node in gathers:
            indices = node.input[1]
            prefix = node.output[0]
            rows = graph.add_node("Gather", [values_name, indices], f"{prefix}_quantized")
            float_rows = graph.add_node("Cast", [rows], f"{prefix}_cast", to=TensorProto.FLOAT)
            row_scales = graph.add_node("Gather", [scales_name, indices], f"{prefix}_scale")
            graph.insert_node(helper.make_node("Mul", [float_rows, row_scales], [prefix]))
