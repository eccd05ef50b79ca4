"""The arithmetic that exporters emit for an activation is fused into one op."""

import pytest

from tests.passes.support import make_float, optimize_and_compare
from ulna.ops.activation import RELU, RELU6, HardSigmoid, Sigmoid
from ulna.ops.elementwise import Add, Div, Function, Mul


def build_hard_swish_from_relu6(x):
    return Div()(Mul()(x, RELU6(Add()(x, make_float(3)))), make_float(6))


def build_gelu_scaled_last(x):
    gate = Add()(Function("erf")(Div()(x, make_float(2**0.5))), make_float(1))
    return Mul()(Mul()(x, gate), make_float(0.5))


def build_gelu_scaled_first(x):
    gate = Add()(make_float(1), Function("erf")(Mul()(x, make_float(0.5**0.5))))
    return Mul()(Mul()(x, make_float(0.5)), gate)


def build_tanh_gelu_with_power(x, cubic_factor=0.044715):
    cubic = Add()(x, Mul()(make_float(cubic_factor), Function("power")(x, make_float(3))))
    gate = Add()(make_float(1), Function("tanh")(Mul()(make_float(0.7978846), cubic)))
    return Mul()(Mul()(make_float(0.5), x), gate)


def build_factored_tanh_gelu(x):
    quadratic = Add()(make_float(1), Mul()(Mul()(make_float(0.044715), x), x))
    gate = Add()(Function("tanh")(Mul()(Mul()(x, make_float(0.7978846)), quadratic)), make_float(1))
    return Mul()(x, Mul()(make_float(0.5), gate))


def test_tanh_of_another_polynomial_is_not_gelu():
    result = optimize_and_compare(lambda x: build_tanh_gelu_with_power(x, cubic_factor=0.045))
    assert "Gelu" not in result.op_labels


@pytest.mark.parametrize(
    ("build_graph", "expected_op"),
    [
        (lambda x: RELU6(RELU(x)), "Clip"),
        (lambda x: Mul()(HardSigmoid()(x), x), "HardSwish"),
        (lambda x: Mul()(x, Sigmoid()(x)), "Silu"),
        (build_hard_swish_from_relu6, "HardSwish"),
        (build_gelu_scaled_last, "Gelu"),
        (build_gelu_scaled_first, "Gelu"),
        (build_tanh_gelu_with_power, "Gelu"),
        (build_factored_tanh_gelu, "Gelu"),
    ],
)
def test_activation_is_fused(build_graph, expected_op):
    assert optimize_and_compare(build_graph) == (expected_op, [])
