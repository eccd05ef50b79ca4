"""A shape requirement is either checked immediately or recorded as a guard."""

import pytest

from ulna.errors import ShapeError
from ulna.ir import guards
from ulna.ir.dims import DimEvaluator, make_symbol, minimum

SIZE = make_symbol("size", 1)


def test_static_requirement_is_checked_immediately():
    with pytest.raises(ShapeError, match="too small"):
        guards.require_at_least(2, 3, "too small")


@pytest.mark.parametrize(("size", "expected"), [(2, False), (3, True), (4, False), (5, True)])
def test_dynamic_requirement_is_recorded_as_a_guard(size, expected):
    with guards.record_guards({"size": 5}) as recorded_guards:
        guards.require_at_least(SIZE, 3, "too small")
        assert not guards.specialize_condition(SIZE, "==", 4)
    evaluator = DimEvaluator({"size": size})
    assert all(guard.is_satisfied(evaluator) for guard in recorded_guards) == expected


def test_equality_returns_the_dimension_that_is_not_clamped():
    with guards.record_guards({}):
        assert guards.require_equal(minimum(SIZE, 512), SIZE, "differ") == SIZE
        assert guards.require_equal(SIZE, minimum(SIZE, 512), "differ") == SIZE


def test_guard_without_a_recorder_is_an_error():
    with pytest.raises(RuntimeError, match="outside `record_guards`"):
        guards.require_at_least(SIZE, 3, "too small")
