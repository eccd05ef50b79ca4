"""Symbolic dimension arithmetic agrees with integer arithmetic."""

import operator

from hypothesis import given, settings
from hypothesis import strategies as st

from ulna.ir.dims import (
    DimEvaluator,
    depends_on_data,
    is_nonnegative,
    make_data_dependent_dim,
    make_input_value_symbol,
    make_symbol,
    maximum,
    minimum,
)

A = make_symbol("a", 1)
B = make_symbol("b", 1)
INTEGER_FUNCTIONS = {
    "+": operator.add,
    "-": operator.sub,
    "*": operator.mul,
    "//": operator.floordiv,
    "%": operator.mod,
    "min": min,
    "max": max,
}
SYMBOLIC_FUNCTIONS = INTEGER_FUNCTIONS | {"min": minimum, "max": maximum}
EXPRESSION_TREES = st.recursive(
    st.sampled_from(["a", "b"]) | st.integers(-9, 9),
    lambda subtrees: st.tuples(st.sampled_from(list(INTEGER_FUNCTIONS)), subtrees, subtrees),
    max_leaves=10,
)


def evaluate_tree(tree, variables, functions):
    if not isinstance(tree, tuple):
        return variables.get(tree, tree)
    name, *subtrees = tree
    return functions[name](*(evaluate_tree(subtree, variables, functions) for subtree in subtrees))


@settings(max_examples=1000)
@given(EXPRESSION_TREES, st.integers(0, 50), st.integers(0, 50))
def test_simplification_preserves_the_value(tree, a, b):
    bindings = {"a": a, "b": b}
    try:
        expected = evaluate_tree(tree, bindings, INTEGER_FUNCTIONS)
    except ZeroDivisionError:
        return
    dim = evaluate_tree(tree, {"a": A, "b": B}, SYMBOLIC_FUNCTIONS)
    assert DimEvaluator(bindings)(dim) == expected
    assert expected >= 0 or not is_nonnegative(dim)


def test_equivalent_expressions_compare_equal():
    assert (A + 1) * (B + 2) == 2 + B + B * A + A * 2
    assert (A * B * 384) // (A * B) == 384
    assert (A * 2 + 1) // 2 == A


def test_nested_divisions_are_merged():
    size = A
    for _ in range(5):
        size = (size + 1) // 2
    assert size == (A + 31) // 32


def test_symbol_properties_depend_on_the_origin_and_not_on_the_name():
    assert depends_on_data([make_data_dependent_dim() + A])
    assert not depends_on_data([make_symbol("#items", 1)])
    assert not is_nonnegative(make_input_value_symbol(0))
    assert is_nonnegative(make_symbol("$0", 1))
