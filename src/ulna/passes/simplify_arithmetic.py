"""Replaces arithmetic by a cheaper or a more accurate equivalent."""

from typing import Final

from ulna.ir.nodes import Constant, Node
from ulna.ir.patterns import match_scalar_constant
from ulna.ir.rewrite import Rule, UseCounts
from ulna.ops.elementwise import Add, Cast, Compare, Function, Mul, Sub
from ulna.ops.reduction import Reduce


def expand_small_power(node: Node, uses: UseCounts) -> Node | None:
    """x ** 2  ->  x * x, and likewise for the exponents -1, -0.5, 0.5, 1 and 3."""
    match node:
        case Node(Function("power"), [x, exponent]) if x.shape == node.shape:
            match match_scalar_constant(exponent):
                case -1 if x.dtype.kind == "f":
                    return Function("reciprocal")(x)
                case -0.5:
                    return Function("reciprocal")(Function("sqrt")(x))
                case 0.5:
                    return Function("sqrt")(x)
                case 1:
                    return x
                case 2:
                    return Mul()(x, x)
                case 3:
                    return Mul()(Mul()(x, x), x)
    return None


def convert_log_sum_exp_to_log1p(node: Node, uses: UseCounts) -> Node | None:
    """log(sum(exp(x - max(x))))  ->  log1p(sum(exp(x - max(x))) - 1).

    The maximum contributes exactly 1. That term is removed before the summation, where it would
    absorb the small terms.
    """
    match node:
        case Node(Function("log"), [Node(Reduce("sum", axes) as reduce_sum, [exponentials])]):
            pass
        case _:
            return None
    match exponentials:
        case Node(Function("exp"), [Node(Sub(), [x, maximum]) as shifted]):
            if maximum.op == Reduce("max", axes) and maximum.inputs == (x,):
                is_maximum = Cast(node.dtype)(Compare("==")(shifted, Constant(0, node.dtype)))
                tie_count = Sub()(reduce_sum(is_maximum), Constant(1, node.dtype))
                small_term_sum = reduce_sum(Sub()(exponentials, is_maximum))
                return Function("log1p")(Add()(small_term_sum, tie_count))
    return None


RULES: Final[tuple[Rule, ...]] = (expand_small_power, convert_log_sum_exp_to_log1p)
