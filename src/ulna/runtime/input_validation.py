"""Validates the caller's inputs against the model's tensor specs."""

import dataclasses
from collections.abc import Mapping, Sequence
from numbers import Integral

import numpy as np

from ulna.backends.protocol import Value
from ulna.errors import InputError
from ulna.ir.types import Array, TensorSpec


def order_inputs(specs: Sequence[TensorSpec], feed: Mapping[str, Value]) -> list[Value]:
    """Return the values of `feed` in the order of `specs`, whose names it must match exactly."""
    if not isinstance(feed, (dict, Mapping)):  # The test for `dict` is much faster.
        raise InputError(f"the inputs must be a dict from name to array, not {type(feed).__name__}")
    values = [feed[spec.name] for spec in specs if spec.name in feed]
    if not len(feed) == len(values) == len(specs):
        raise InputError(f"the model takes the inputs {_get_names(specs)}, but got {list(feed)}")
    return values


def validate_inputs(specs: Sequence[TensorSpec], values: Sequence[Value]) -> list[Value]:
    """Return `values` as C-ordered arrays of exactly the declared dtypes and shapes."""
    if len(values) != len(specs):
        raise InputError(
            f"the model takes {len(specs)} inputs, {_get_names(specs)}, but got {len(values)}"
        )
    return [_validate_input(spec, value) for spec, value in zip(specs, values, strict=True)]


def to_contiguous_array(value: Value) -> Value:
    """Convert an array to C order and native byte order, if necessary. Return others unchanged."""
    if not isinstance(value, np.ndarray | np.generic):
        return value
    dtype = value.dtype if value.dtype.isnative else value.dtype.newbyteorder()
    return np.asarray(value, dtype, order="C")


def override_shapes(
    specs: Sequence[TensorSpec], shapes: Mapping[str, Sequence[int | str | None]]
) -> tuple[TensorSpec, ...]:
    """Return `specs` with the declared shapes replaced by the entries of `shapes`."""
    input_names = _get_names(specs)
    if unknown_names := [name for name in shapes if name not in input_names]:
        raise InputError(f"shapes names {unknown_names}, but the model's inputs are {input_names}")
    return tuple(
        dataclasses.replace(spec, shape=tuple(map(_parse_dim, shapes[spec.name])), opaque=False)
        if spec.name in shapes
        else spec
        for spec in specs
    )


def _parse_dim(dim: object) -> int | str | None:
    """Parse a dimension of the `shapes` option, in which a negative size means dynamic."""
    if isinstance(dim, Integral):
        return int(dim) if int(dim) >= 0 else None
    if dim is None or isinstance(dim, str):
        return dim
    raise InputError(f"a dimension in shapes must be an integer, a name or None, not {dim!r}")


def _validate_input(spec: TensorSpec, value: Value) -> Value:
    if spec.opaque and (value is None or isinstance(value, list | dict)):
        return value  # An optional, a sequence or a map.
    array = _convert_to_array(spec, value)
    is_shape_valid = len(spec.shape) == array.ndim and all(
        not isinstance(declared, int) or declared == actual
        for declared, actual in zip(spec.shape, array.shape, strict=True)
    )
    if not is_shape_valid and not spec.opaque:
        raise InputError(f"input {spec.name!r} must have shape {spec.shape}, but has {array.shape}")
    return array


def _convert_to_array(spec: TensorSpec, value: Value) -> Array:
    try:
        array: Array = to_contiguous_array(np.asarray(value))
    except (TypeError, ValueError) as error:
        raise InputError(f"input {spec.name!r} is not an array: {error}") from error
    if array.dtype == spec.dtype:
        return array
    if spec.dtype.hasobject and array.dtype.kind in "US":
        return array.astype(object)
    # Python numbers have no dtype, so they are cast to the declared one if it represents them.
    if isinstance(value, list | tuple | int | float) and array.dtype.kind in "biuf":
        with np.errstate(all="ignore"):
            converted = array.astype(spec.dtype)
        if _is_value_preserving(array, converted):
            return converted
    raise InputError(
        f"input {spec.name!r} must be {spec.dtype}, but is {array.dtype}\n"
        f"  help: scale it as the model expects, and convert it with .astype('{spec.dtype}')"
    )


def _is_value_preserving(original: Array, converted: Array) -> bool:
    """A cast between floating-point dtypes may round, but not overflow. Others must be exact."""
    if original.dtype.kind == converted.dtype.kind == "f":
        return np.array_equal(np.isfinite(original), np.isfinite(converted))
    return np.array_equal(original, converted)


def _get_names(specs: Sequence[TensorSpec]) -> list[str]:
    return [spec.name for spec in specs]
