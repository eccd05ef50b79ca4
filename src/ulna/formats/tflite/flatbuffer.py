"""Checked access to a flatbuffer that may be corrupt. The `tflite` package validates nothing."""

import struct
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, Final

import numpy as np

from ulna.errors import ModelError
from ulna.ir.types import Array

type Table = Any
"""An object of the untyped `tflite` package, which has an accessor method for each field."""

EMPTY_VECTOR: Final = np.zeros(0, np.int32)
_MAX_COPY_BYTES_PER_FILE_BYTE: Final = 4
_TABLE_COST_BYTES: Final = 16


@contextmanager
def report_invalid_offsets() -> Iterator[None]:
    """Convert the errors that `struct`, NumPy and `flatbuffers` raise for an invalid offset."""
    try:
        yield
    except (struct.error, TypeError, ValueError) as error:
        raise ModelError(
            "the file refers to data past its end, so it is truncated or corrupt\n"
            "  help: download it again"
        ) from error


def convert_to_vector(field: Array | int) -> Array:
    """Return the result of an `AsNumpy` accessor as an array. An absent field is read as 0."""
    return EMPTY_VECTOR if isinstance(field, int) else field


def get_checked_item[Item](items: Sequence[Item], index: int, description: str) -> Item:
    """Return `items[index]`, where `index` comes from the file and must not be negative."""
    if not 0 <= index < len(items):
        raise ModelError(f"the file refers to {description} {index}, but there are {len(items)}")
    return items[index]


def get_enum_names(enum_class: type) -> dict[int, str]:
    """Return the member names of one of the schema's enumerations, by value."""
    return {value: name for name, value in vars(enum_class).items() if not name.startswith("_")}


class BoundedReader:
    """Copies fields out of a file, up to a total that is proportional to the file's size.

    Many fields may point to one vector, so a small file could otherwise exhaust memory.
    """

    def __init__(self, content: bytes) -> None:
        self._file_bytes = len(content)
        self._remaining_bytes = _MAX_COPY_BYTES_PER_FILE_BYTE * len(content)

    def read_tables(self, get_table: Callable[[int], Table], count: int) -> Iterator[Table]:
        self._consume_bytes(_TABLE_COST_BYTES * count)
        return map(get_table, range(count))

    def read_numbers(self, field: Array | int) -> tuple[int, ...]:
        values = convert_to_vector(field)
        self._consume_bytes(values.size)
        return tuple(values.tolist())

    def read_bytes(self, data: Array) -> bytes:
        self._consume_bytes(data.size)
        return data.tobytes()

    def read_string(self, field: bytes | None) -> str:
        encoded = field or b""
        self._consume_bytes(len(encoded))
        return encoded.decode(errors="backslashreplace")

    def _consume_bytes(self, byte_count: int) -> None:
        self._remaining_bytes -= byte_count
        if self._remaining_bytes < 0:
            raise ModelError(
                f"the file lists more entries than its {self._file_bytes} bytes can hold"
            )
