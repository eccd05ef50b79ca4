"""The fused layer and RMS normalization kernel."""

import numpy as np
import pytest

from tests import harness
from tests.gpu.harness import LARGE_GPU, SMALL_GPU, compare_with_reference, make_engine
from ulna.ir.nodes import Constant
from ulna.ir.types import FLOAT32
from ulna.ops.elementwise import Add, Div, Function, Mul, Sub
from ulna.ops.reduction import Reduce

RNG = np.random.default_rng(0)
EPSILON = 1e-5


def build_normalization(x, subtracts_mean=True):
    compute_mean = Reduce("mean", (1,))
    centered = Sub()(x, compute_mean(x)) if subtracts_mean else x
    variance = compute_mean(Mul()(centered, centered))
    return Div()(centered, Function("sqrt")(Add()(variance, Constant(EPSILON, FLOAT32))))


@pytest.mark.parametrize("target", [SMALL_GPU, LARGE_GPU], ids=["small", "large"])
@pytest.mark.parametrize(("subtracts_mean", "kernel"), [(True, "layer norm"), (False, "rms norm")])
@pytest.mark.parametrize("width", [3, 130])
def test_normalization_with_scale_and_shift_is_one_step(target, subtracts_mean, kernel, width):
    scale, shift = RNG.standard_normal((2, width), FLOAT32)
    shift[0] = 1e-33  # Trained parameters hold such values, which are not epsilons.

    def build(x):
        normalized = build_normalization(x, subtracts_mean)
        return Add()(Mul()(normalized, Constant(scale)), Constant(shift))

    x = RNG.standard_normal((70, width), FLOAT32)
    (step,) = compare_with_reference(build, [x], target=target, tolerance=1e-5)
    assert step.kernel == kernel


def test_a_large_mean_costs_no_precision():
    x = RNG.standard_normal((3, 384), FLOAT32) + np.float32(10_000)
    (actual,) = make_engine(harness.FunctionSource(build_normalization, [x])).run(x)
    centered = x - x.mean(1, np.float64, keepdims=True)
    expected = centered / np.sqrt(centered.var(1, keepdims=True) + EPSILON)
    np.testing.assert_allclose(actual, expected, rtol=0, atol=1e-5)


def test_a_dynamic_width_is_not_fused():
    x = RNG.standard_normal((3, 9), FLOAT32)
    steps = compare_with_reference(build_normalization, [x], dynamic_axes=[(1,)], tolerance=1e-5)
    assert "layer norm" not in [step.kernel for step in steps]
