"""The fused attention kernel, against the op's decomposition on the reference backend."""

import dataclasses

import numpy as np
import pytest

from tests.gpu.harness import LARGE_GPU, SMALL_GPU, compare_with_reference
from ulna.ir.types import FLOAT32
from ulna.ops import build
from ulna.ops.attention import Attention, KeyWindow

RNG = np.random.default_rng(0)
FULL_WINDOW = KeyWindow()


def draw_operands(query_count, key_count, head_size=6, value_size=5, key_head_count=2):
    shapes = [
        (2, 2, query_count, head_size),
        (2, key_head_count, key_count, head_size),
        (2, key_head_count, key_count, value_size),
    ]
    return [RNG.standard_normal(shape, FLOAT32) for shape in shapes]


def compare_attention(op, *feeds, window=FULL_WINDOW, **options):
    def build_attention(query, key, value, *modifiers):
        return op(query, key, value, *window.build_range(query.shape[2], key.shape[2]), *modifiers)

    steps = compare_with_reference(build_attention, *feeds, tolerance=1e-5, **options)
    assert "attention" in [step.kernel for step in steps]


@pytest.mark.parametrize("target", [SMALL_GPU, LARGE_GPU], ids=["small", "large"])
def test_lengths_under_at_and_over_a_block_match_the_reference(target):
    feeds = [draw_operands(length, length) for length in (5, 2, 31, 32, 33, 70)]
    compare_attention(Attention(0.4), *feeds, dynamic_axes=[(2,)] * 3, target=target)


@pytest.mark.parametrize(("head_size", "value_size"), [(1, 1), (32, 32), (12, 70)])
def test_head_sizes_and_a_shared_key_head_match_the_reference(head_size, value_size):
    operands = draw_operands(3, 9, head_size, value_size, key_head_count=1)
    compare_attention(Attention(0.2, softcap=1.5), operands)


@pytest.mark.parametrize("window", [KeyWindow(after=0), KeyWindow(2, 1)], ids=["causal", "local"])
def test_key_windows_match_the_reference(window):
    feeds = [draw_operands(length, length) for length in (3, 40)]
    compare_attention(Attention(1), *feeds, window=window, dynamic_axes=[(2,)] * 3)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize(
    "op",
    [
        Attention(1),
        Attention(1, zero_rows="masked"),
        Attention(1, zero_rows="undefined"),
        Attention(1, mask_value=float(np.finfo(FLOAT32).min)),
    ],
    ids=["nan", "masked", "undefined", "finite"],
)
def test_masked_and_undefined_rows_match_the_reference(op):
    mask = RNG.random((2, 1, 4, 37)) < 0.7
    mask[0, 0, 1] = False
    mask[1, 0, 2, :33] = False
    bias = RNG.standard_normal((1, 2, 4, 1), FLOAT32)
    bias[0, 0, 3] = np.nan
    compare_attention(op, [*draw_operands(4, 37), bias, mask])


def test_strided_operands_and_the_adapter_binding_limit_match_the_reference(adapter):
    def build_attention(x, mask):
        heads = build.transpose(build.reshape(x, 2, 9, 2, 8), 0, 2, 1, 3)
        return Attention(0.5)(heads, heads, heads, *FULL_WINDOW.build_range(9, 9), mask)

    target = dataclasses.replace(SMALL_GPU, max_storage_buffers=adapter.target.max_storage_buffers)
    arrays = [RNG.standard_normal(shape, FLOAT32) for shape in [(2, 9, 16), (2, 1, 1, 9)]]
    compare_with_reference(build_attention, arrays, tolerance=1e-5, target=target)
    compare_attention(Attention(1), [*draw_operands(4, 9), arrays[1]], target=target)
