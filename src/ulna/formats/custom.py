"""Custom ops that users define in Python, for both ONNX and TFLite files."""

import operator
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, Final, NamedTuple, SupportsIndex

import numpy as np

from ulna.errors import InputError, ModelError, UlnaError
from ulna.ir.dims import Dim, Expr, make_data_dependent_dim
from ulna.ir.guards import require_at_least
from ulna.ir.nodes import Node, Op, unpack_tuple
from ulna.ir.types import OpaqueType, TensorType, TupleType

HELP: Final = "help: define it in Python with ulna.register_op"


class _Definition(NamedTuple):
    """The arguments of one `register_op` call."""

    function: Callable[..., Any]
    infer: Callable[..., Any] | None


_registered: Final[dict[str, _Definition]] = {}


def register_op(
    name: str, function: Callable[..., Any], *, infer: Callable[..., Any] | None = None
) -> None:
    """Define an op that Ulna does not support, for all models that are loaded after this call.

    `name` is a TFLite custom code, or an ONNX op type: `domain::type`, or `type` for any domain.
    `function(*arrays, **attributes)` returns an array or a tuple of arrays. `infer` is called with
    the same attributes and an object with `shape` and `dtype` for each array. It returns a list
    with `(shape, dtype)` for each result, where `None` is a data-dependent dimension. Without
    `infer`, the results have the types that the file declares.
    """
    if not isinstance(name, str) or not callable(function) or not callable(infer or function):
        raise InputError(
            "register_op requires a str name, a callable function and a callable or None for"
            f" infer, but got name={name!r}, function={function!r} and infer={infer!r}"
        )
    _registered[name] = _Definition(function, infer)


def is_registered(name: str) -> bool:
    return name in _registered


def apply_custom_op(
    name: str,
    operands: Sequence[Node | None],
    attributes: Mapping[str, Any],
    declared_types: Sequence[TensorType],
) -> list[Node]:
    """Return the results of the registered op `name`, whose file declares `declared_types`."""
    function, infer = _registered[name]
    result_types = list(declared_types)
    if infer:
        operand_types = [operand.type if operand else None for operand in operands]
        with attribute_errors_to(f"the infer function of {name}"):
            result_types = [
                TensorType(tuple(map(_convert_inferred_dim, shape)), np.dtype(dtype))
                for shape, dtype in infer(*operand_types, **attributes)
            ]
        if len(result_types) != len(declared_types):
            raise ModelError(
                f"{name} has {len(declared_types)} results in the file,"
                f" but infer returned {len(result_types)}"
            )
    op = Custom(
        name=name,
        function=function,
        attributes=attributes,
        is_operand_present=tuple(operand is not None for operand in operands),
        result_types=tuple(result_types),
    )
    return unpack_tuple(op(*filter(None, operands)))


@dataclass(frozen=True, eq=False)
class Custom(Op):
    """Call a function that was passed to `register_op`, and validate its results."""

    name: str
    function: Callable[..., Any] = field(repr=False)
    attributes: Mapping[str, Any] = field(repr=False)
    is_operand_present: tuple[bool, ...] = field(repr=False)
    """Whether the file provides each operand. `function` receives `None` for an omitted one."""
    result_types: tuple[TensorType, ...] = field(repr=False)
    foldable = False

    def infer(self, *operands: TensorType) -> TensorType:
        return TupleType.from_members(*self.result_types)

    def evaluate(self, *operands: Any) -> tuple[Any, ...]:
        arrays = map(make_read_only, operands)
        arguments = [next(arrays) if is_present else None for is_present in self.is_operand_present]
        with attribute_errors_to(f"the custom op {self.name}"):
            results = self.function(*arguments, **self.attributes)
        if not isinstance(results, tuple):
            results = (results,)
        return validate_results(self.name, results, self.result_types)


def validate_results(
    name: str, results: Sequence[Any], expected_types: Sequence[TensorType]
) -> tuple[Any, ...]:
    """Return the `results` of external code, or raise if they do not have `expected_types`."""
    if len(results) != len(expected_types):
        raise ModelError(
            f"{name} gave {len(results)} results, where {len(expected_types)} were expected"
        )
    for result, expected in zip(results, expected_types, strict=True):
        if isinstance(expected, OpaqueType):
            continue
        if not isinstance(result, np.ndarray | np.generic):
            raise ModelError(
                f"{name} gave a {type(result).__name__}, where {expected} was expected"
            )
        actual = TensorType(result.shape, result.dtype)
        if not _is_compatible_type(actual, expected):
            raise ModelError(f"{name} gave {actual}, where {expected} was expected")
    return tuple(results)


def make_read_only(value: Any) -> Any:
    """Return a read-only view of `value`, which may be an input, a weight or a shared operand."""
    if not isinstance(value, np.ndarray | np.generic):
        return value
    view = np.asarray(value).view()
    view.flags.writeable = False
    return view


@contextmanager
def attribute_errors_to(function_description: str) -> Iterator[None]:
    """Convert an exception from external code into a `ModelError` that names the code."""
    try:
        yield
    except UlnaError:
        raise
    except Exception as error:
        message = f"{function_description} failed: {type(error).__name__}: {error}"
        raise ModelError(message) from error


def _is_compatible_type(actual: TensorType, expected: TensorType) -> bool:
    """Return whether the types are equal, where a dynamic expected dimension matches any size."""
    if actual.rank != expected.rank or actual.dtype != expected.dtype:
        return False
    return all(
        size == expected_dim or isinstance(expected_dim, Expr)
        for size, expected_dim in zip(actual.shape, expected.shape, strict=True)
    )


def _convert_inferred_dim(value: SupportsIndex | Expr | None) -> Dim:
    """Validate one dimension of a shape that an `infer` function returned."""
    if value is None:
        return make_data_dependent_dim()
    dim = value if isinstance(value, Expr) else operator.index(value)
    require_at_least(dim, 0, f"infer returned the negative size {dim}")
    return dim
