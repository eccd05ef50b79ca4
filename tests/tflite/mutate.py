"""Mutates the fields of a TFLite file: shapes, indices, strides, scales, types and op codes."""

import numpy as np

from tests.tflite import make

_INTEGERS = [0, 0, 1, 1, -1, 2, 3, 4, 5, -2, 7, 64, 127, 255, 1000, 65536, 2**31 - 1, -(2**31)]
_FLOATS = [0, -1, 2.5, 1e38, 1e-44, np.nan, np.inf]
_ENUM_SIZES = {"builtinCode": 162, "deprecatedBuiltinCode": 162, "type": 20}
_STRUCTURAL_FIELDS = ("version", "offset", "size", "builtinOptionsType", "builtinOptions2Type")
_RESIZE_PROBABILITY = 0.4


def mutate_fields(content, rng):
    """Return a well-formed flatbuffer in which 1 to 3 fields of `content` are replaced."""
    model = make.parse_model(content)
    fields = list(_find_fields(model))
    for table, name in rng.choices(fields, k=rng.choice([1, 1, 2, 3])):
        setattr(table, name, _mutate_field(name, getattr(table, name), rng))
    try:
        return make.serialize_model(model)
    except AttributeError, TypeError, ValueError, OverflowError:
        return mutate_fields(content, rng)  # A new value does not fit its field's type.


def _find_fields(table):
    """Yield `(table, name)` for each scalar or vector field, in nested tables too."""
    for name, value in vars(table).items():
        items = value if isinstance(value, list) else [value]
        if items and hasattr(items[0], "Pack"):
            for item in items:
                yield from _find_fields(item)
        elif isinstance(value, int | float | list | np.ndarray) and name not in _STRUCTURAL_FIELDS:
            yield table, name


def _mutate_field(name, value, rng):
    if name in _ENUM_SIZES:
        return rng.randrange(_ENUM_SIZES[name])
    if isinstance(value, int | float):
        return _mutate_scalar(value, rng)
    return _mutate_vector(np.array(value), rng, is_buffer=name == "data")


def _mutate_scalar(value, rng):
    if isinstance(value, bool):
        return not value
    if isinstance(value, float):
        return rng.choice(_FLOATS)
    return rng.choice([*_INTEGERS, value + 1, value - 1])


def _mutate_vector(array, rng, *, is_buffer):
    """Replace one element, or change the length or order. A buffer is treated as int32 values."""
    should_resize = rng.random() < _RESIZE_PROBABILITY and not is_buffer
    if not array.size:
        return np.int32([1])
    elements = array.view(np.int32) if is_buffer and array.size % 4 == 0 else array
    index = rng.randrange(elements.size)
    if should_resize:
        return rng.choice([np.delete(array, index), np.append(array, array[-1:]), array[::-1]])
    elements[index] = np.array(_mutate_scalar(elements[index].item(), rng)).astype(elements.dtype)
    return array
