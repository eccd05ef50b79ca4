"""Tests the selection of GEMM weight formats, and that one registration adds a format."""

import numpy as np
import pytest

from tests.harness import TARGETS, compare_with_reference, make_integer_sampler
from ulna.backends.cpu.kernels.gemm.strategies import dense
from ulna.backends.cpu.kernels.gemm.weights import registry
from ulna.backends.cpu.kernels.gemm.weights.float16 import Float16Format
from ulna.backends.cpu.kernels.gemm.weights.int8 import WidenedInt8Format
from ulna.backends.cpu.kernels.gemm.weights.native import NativeFormat
from ulna.backends.cpu.kernels.gemm.weights.packing import PackedWeights
from ulna.backends.cpu.kernels.gemm.weights.unpacked import UnpackedFormat
from ulna.ir.nodes import Constant
from ulna.ir.types import FLOAT32, INT8
from ulna.ops.activation import RELU
from ulna.ops.linear import Dense

K_BLOCK_SIZE = 16


class BlockQuantizedFormat:
    """A format that the kernel does not know: int8, with a scale per filter and block of K."""

    allows_k_split = False

    def __init__(self):
        self.pack_count = 0

    def is_applicable(self, problem):
        return problem.constant_weights is not None and problem.run_length % K_BLOCK_SIZE == 0

    def pack(self, problem, config):
        self.pack_count += 1
        return BlockQuantizedWeights(problem.kernel.allocator, config, problem.constant_weights)


class BlockQuantizedWeights:
    varies_by_row = False

    def __init__(self, allocator, config, weights):
        blocks = weights.reshape(*weights.shape[:-1], -1, K_BLOCK_SIZE)
        scales = np.abs(blocks).max(-1) / 127
        quantized = np.rint(blocks / scales[..., None]).reshape(weights.shape)
        self.quantized = PackedWeights(allocator, config, weights.shape, INT8, lambda: quantized)
        self.scales = PackedWeights(allocator, config, scales.shape, FLOAT32, lambda: scales)
        self.nbytes = self.quantized.nbytes + self.scales.nbytes

    def get_panel(self, builder, filters, *, row=0, pixel_count=1):
        quantized_panel = self.quantized.get_panel(builder, filters)
        scale_panel = self.scales.get_panel(builder, filters)

        def make_loader(step):
            load_quantized = quantized_panel(step)

            def load_vector(step_offset, vector_index):
                load_scales = scale_panel((step + step_offset) // K_BLOCK_SIZE)
                return load_quantized(step_offset, vector_index) * load_scales(0, vector_index)

            return load_vector

        return make_loader


def draw_block_quantized_weights(filter_count, block_count):
    """Draw weights that `BlockQuantizedFormat` represents exactly."""
    quantized = make_integer_sampler(0, -127, 127)(filter_count, block_count, K_BLOCK_SIZE)
    quantized[..., 0] = 127
    scales = np.exp2(make_integer_sampler(1, -2, 2)(filter_count, block_count, 1))
    return (quantized * scales).reshape(filter_count, -1)


@pytest.mark.parametrize(
    ("target_name", "is_rectified", "expected_label"),
    [("avx2", False, "pointwise"), ("avx2", True, "sparse"), ("cortex-a76", False, "pointwise")],
)
def test_registered_format_is_used_by_the_unmodified_kernel(
    monkeypatch, target_name, is_rectified, expected_label
):
    weight_format = BlockQuantizedFormat()
    monkeypatch.setattr(registry, "WEIGHT_FORMATS", [weight_format, *registry.WEIGHT_FORMATS])
    draw_array = make_integer_sampler()
    weights = Constant(draw_block_quantized_weights(filter_count=37, block_count=5))
    bias = Constant(draw_array(37))

    def build_graph(x):
        return Dense()(RELU(x) if is_rectified else x, weights, bias)

    steps = compare_with_reference(build_graph, [draw_array(13, 80)], TARGETS[target_name])

    assert weight_format.pack_count > 0
    assert steps[-1].kernel == expected_label


@pytest.fixture
def selected_format_types(monkeypatch):
    """The types of the formats that the dense strategy selects during the test."""
    format_types = set()

    def record_selection(problem):
        weight_format = registry.select_weight_format(problem)
        format_types.add(type(weight_format))
        return weight_format

    monkeypatch.setattr(dense, "select_weight_format", record_selection)
    return format_types


@pytest.mark.parametrize(
    ("pixel_count", "dtype", "weight_offset", "expected"),
    [
        (7, np.float32, 0, Float16Format),
        (7, np.float32, 4000, NativeFormat),
        (8, np.float32, 0, NativeFormat),
        (7, np.int16, 0, WidenedInt8Format),
        (7, np.int16, 200, NativeFormat),
        (8, np.int16, 0, NativeFormat),
    ],
)
def test_narrow_formats_require_exact_values_and_few_pixels(
    selected_format_types, pixel_count, dtype, weight_offset, expected
):
    target = TARGETS["avx2"]
    if expected is Float16Format and not target.has_float16_conversion:
        pytest.skip("the host has no float16 conversion")
    draw_array = make_integer_sampler(dtype=dtype)
    weights = Constant(draw_array(20, 24) + weight_offset)
    bias = Constant(draw_array(20), np.int32 if dtype == np.int16 else dtype)

    compare_with_reference(
        lambda x: Dense()(x, weights, bias), [draw_array(pixel_count, 24)], target
    )

    assert selected_format_types == {expected}


def test_runtime_weights_are_not_packed(selected_format_types):
    draw_array = make_integer_sampler()

    compare_with_reference(Dense(), [draw_array(3, 24), draw_array(20, 24), draw_array(20)])

    assert selected_format_types == {UnpackedFormat}
