"""The spelling of types and literals in LLVM IR."""

import struct
from functools import cache
from typing import Final

from ulna.ir.types import BOOL, DType

SCALAR: Final = 0
"""The lane count of a value that is not a vector."""
_FLOAT_NAMES: Final = {2: "half", 4: "float", 8: "double"}


@cache
def get_type_name(dtype: DType, lane_count: int = SCALAR) -> str:
    """Return the LLVM type, such as `<8 x float>`. LLVM's integer types have no sign."""
    if dtype == BOOL:
        element = "i1"
    elif dtype.kind == "f":
        element = _FLOAT_NAMES[dtype.itemsize]
    else:
        element = f"i{8 * dtype.itemsize}"
    return f"<{lane_count} x {element}>" if lane_count else element


@cache
def get_overload_suffix(dtype: DType, lane_count: int) -> str:
    """Return the suffix that selects an overloaded intrinsic's instance, such as `v8f32`."""
    element = f"f{8 * dtype.itemsize}" if dtype.kind == "f" else get_type_name(dtype)
    return f"v{lane_count}{element}" if lane_count else element


def format_literal(value: float, dtype: DType) -> str:
    """Format a scalar constant. LLVM spells a float of any width as the bits of a double."""
    if dtype.kind == "f":
        return "0x" + struct.pack(">d", float(dtype.type(value))).hex()
    return str(int(value))
