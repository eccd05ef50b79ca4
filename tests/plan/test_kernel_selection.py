"""The kernel registry, and disabling kernels and lowering rules with `ULNA_DISABLE`."""

import numpy as np
import pytest

from tests import harness
from tests.plan.helpers import TARGET, build_plan, make_depthwise_conv, make_input
from ulna.backends.cpu.compiler.kernel_selection import select_kernel
from ulna.backends.cpu.compiler.support import get_unsupported_reason
from ulna.ir.nodes import Constant
from ulna.ir.types import FLOAT32
from ulna.ops.linear import Conv
from ulna.ops.movement import Transpose
from ulna.ops.pooling import MaxPool
from ulna.ops.reduction import Softmax
from ulna.ops.window import Window


def make_max_pool(image):
    return MaxPool(Window.create((2, 2)))(image)


def test_view_has_no_kernel():
    assert select_kernel(Transpose((1, 0))(make_input(4, 8)), TARGET) is None


@pytest.mark.parametrize(
    ("build", "preferred", "fallback"),
    [
        (make_depthwise_conv, "DepthwiseKernel", "GemmKernel"),
        (make_max_pool, "PoolingKernel", "LargePoolingKernel"),
    ],
)
def test_disabled_kernel_falls_back_to_the_next(monkeypatch, build, preferred, fallback):
    image = harness.make_integer_sampler()(1, 6, 6, 8)
    node = build(make_input(*image.shape))
    assert select_kernel(node, TARGET).__name__ == preferred
    monkeypatch.setenv("ULNA_DISABLE", preferred)
    assert select_kernel(node, TARGET).__name__ == fallback
    harness.compare_with_reference(build, [image])


def test_op_whose_only_kernel_is_disabled_is_unsupported(monkeypatch):
    node = Softmax(1)(make_input(4, 8))
    assert get_unsupported_reason(node, TARGET) is None
    monkeypatch.setenv("ULNA_DISABLE", "SoftmaxKernel")
    assert get_unsupported_reason(node, TARGET) == "ULNA_DISABLE disables SoftmaxKernel"


@pytest.mark.parametrize("name", ["WinogradKernel", "convert_to_winograd"])
def test_winograd_can_be_disabled(monkeypatch, name):
    x = make_input(1, 34, 34, 64)
    weights = np.random.default_rng(0).standard_normal((64, 3, 3, 64), FLOAT32)
    conv = Conv(Window.create((3, 3)))(x, Constant(weights), Constant(np.zeros(64, FLOAT32)))
    assert "WinogradKernel" in str(build_plan([x], [conv]))
    monkeypatch.setenv("ULNA_DISABLE", name)
    assert "WinogradKernel" not in str(build_plan([x], [conv]))


def test_required_lowering_rule_cannot_be_disabled(monkeypatch):
    monkeypatch.setenv("ULNA_DISABLE", "move_softmax_axis_last")
    x = harness.make_integer_sampler()(5, 9)
    harness.compare_with_reference(Softmax(0), [x], tolerance=1e-6)
