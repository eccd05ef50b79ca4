"""The functions of the operating system and of the interpreter, for `ctypes` and generated code."""

import ctypes
import sys
from functools import cache
from typing import Final

_WINDOWS_EQUIVALENTS: Final = {"sched_yield": "SwitchToThread"}


@cache
def load_system_library() -> ctypes.CDLL:
    """Return `kernel32` on Windows, and elsewhere the process's symbols, which include libc's."""
    if sys.platform == "win32":
        return ctypes.WinDLL("kernel32", use_last_error=True)
    return ctypes.CDLL(None, use_errno=True)


def get_function_address(name: str) -> int:
    """Return the address of an interpreter or POSIX function, or 0 if the system lacks it."""
    if sys.platform == "win32":
        name = _WINDOWS_EQUIVALENTS.get(name, name)
    library = ctypes.pythonapi if name.startswith("Py") else load_system_library()
    return ctypes.cast(getattr(library, name, 0), ctypes.c_void_p).value or 0


def read_sysctl(name: str) -> int:
    """Return an integer `sysctl` of macOS, or 0 if it does not exist."""
    value = ctypes.c_int64()  # A 32-bit result fills its low half.
    size = ctypes.c_size_t(ctypes.sizeof(value))
    load_system_library().sysctlbyname(
        name.encode(), ctypes.byref(value), ctypes.byref(size), None, ctypes.c_size_t()
    )
    return value.value
