"""Simplification of arithmetic, pooling and data movement."""

from tests.passes.support import make_float, optimize_and_compare
from ulna.ops import build
from ulna.ops.activation import RELU
from ulna.ops.elementwise import Function
from ulna.ops.movement import Concat
from ulna.ops.pooling import AveragePool
from ulna.ops.window import Window


def test_square_becomes_a_multiplication():
    assert optimize_and_compare(lambda x: Function("power")(x, make_float(2))) == ("Mul", [])


def test_global_average_pool_becomes_a_mean():
    assert optimize_and_compare(AveragePool(Window.create((5, 6)))) == ("Reduce", [])


def test_slice_of_a_concat_becomes_the_operand():
    def build_graph(x):
        return build.split(Concat(1)(RELU(x), x), 1, [5, 5])[0]

    assert optimize_and_compare(build_graph) == ("Clip", [])
