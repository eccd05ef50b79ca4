"""An output depends only on its own terms, for any values of the other inputs."""

import dataclasses
from types import SimpleNamespace

import numpy as np
import pytest

from tests import harness
from tests.cpu.test_locality import PADDED_3X3, assert_local, draw_weights
from tests.gpu.harness import (
    LARGE_GPU,
    SMALL_GPU,
    get_steps,
    make_engine,
    run_poisoned,
)
from ulna.ir.nodes import Constant
from ulna.ops import build
from ulna.ops.activation import RELU
from ulna.ops.elementwise import Add
from ulna.ops.linear import Conv
from ulna.ops.window import Window

MEDIUM_GPU = dataclasses.replace(SMALL_GPU, accumulator_count=16, min_invocation_count=256)
"""Large enough that several invocations share each Winograd tile's guard."""


@pytest.mark.parametrize(
    ("op", "shape", "target", "kernel"),
    [
        (Conv(PADDED_3X3), (4, 5, 6, 70), SMALL_GPU, "winograd 2x2"),
        (Conv(PADDED_3X3), (2, 15, 18, 70), SMALL_GPU, "winograd 4x4"),
        (Conv(Window.create((3, 3))), (2, 17, 20, 70), MEDIUM_GPU, "winograd 4x4"),
        (
            Conv(Window.create((3, 2), (2, 1), pads=[(2, 1), (0, 1)])),
            (2, 7, 6, 9),
            LARGE_GPU,
            "convolution",
        ),
        (Conv(Window.create((1, 1))), (1, 5, 7, 7), SMALL_GPU, "pointwise"),
        (Conv(PADDED_3X3, groups=70), (1, 7, 9, 70), SMALL_GPU, "depthwise"),
    ],
    ids=["2x2", "4x4", "4x4-shared", "direct", "pointwise", "depthwise"],
)
def test_convolution_outputs_depend_only_on_their_terms(op, shape, target, kernel):
    weights = draw_weights(70, *op.window.kernel, shape[-1] // op.groups)
    weights[2] = 0
    weights[1, 0, 0, 0] = 0
    weights[4, :, :, -1] = 0

    def build_layer(x):
        return op(x, Constant(weights), build.make_zeros(x, len(weights)))

    arrays = [np.zeros(shape, np.float32)]
    engine = make_engine(harness.FunctionSource(build_layer, arrays), target)

    assert kernel in [step.kernel for step in get_steps(engine, arrays)]
    poisoned_engine = SimpleNamespace(run=lambda x: run_poisoned(engine, [x]))
    assert_local(poisoned_engine, op, weights, shape)


def test_only_the_tiles_that_fail_the_guard_are_recomputed():
    """The two algorithms round differently, so the bits show which one computed a tile."""
    rng = np.random.default_rng(1)
    weights = draw_weights(70, 3, 3, 70)
    bias = rng.standard_normal(70, np.float32)
    image, residual = rng.standard_normal((2, 1, 15, 18, 70), np.float32)
    corrupted = image.copy()
    corrupted[0, 5, 5] = -9999

    def build_layer(x, residual):  # The residual takes the last of the four storage bindings.
        return RELU(Add()(Conv(PADDED_3X3)(x, Constant(weights), Constant(bias)), residual))

    source = harness.FunctionSource(build_layer, [image, residual], [(1, 2), (1, 2)])
    engine = make_engine(source)
    (clean_output,) = run_poisoned(engine, [image, residual])
    (corrupted_output,) = run_poisoned(engine, [corrupted, residual])

    is_recomputed = np.zeros((15, 18), bool)
    is_recomputed[4:8, 4:8] = True
    np.testing.assert_array_equal((clean_output != corrupted_output).any((0, 3)), is_recomputed)
    (expected,) = harness.make_engine(source).run(corrupted, residual)
    np.testing.assert_allclose(corrupted_output[0, 7], expected[0, 7], rtol=0, atol=2e-5)
