"""Maps machine code into executable memory. No thread can both write and execute it."""

import ctypes
import mmap
import os
import sys
import weakref
from typing import Final

from ulna.errors import BackendError
from ulna.platform.libraries import load_system_library

_MAP_JIT: Final = 0x800
_MEM_COMMIT_AND_RESERVE: Final = 0x3000
_MEM_RELEASE: Final = 0x8000
_PAGE_READWRITE: Final = 0x04
_PAGE_EXECUTE_READ: Final = 0x20
_CURRENT_PROCESS: Final = -1


class ExecutableMemory:
    """A page-aligned copy of `code` at `address`, which stays mapped while this object lives."""

    def __init__(self, code: bytes) -> None:
        try:
            self.address = self._map_code(code)
        except OSError as error:
            raise BackendError(
                f"this system denies executable memory: {error.strerror}\n"
                "  help: allow executable memory for Python, or use backend='reference'"
            ) from error

    if sys.platform == "win32":

        def _map_code(self, code: bytes) -> int:
            kernel32 = load_system_library()
            size = ctypes.c_size_t(len(code))
            kernel32.VirtualAlloc.restype = ctypes.c_void_p
            address: int = kernel32.VirtualAlloc(
                None, size, _MEM_COMMIT_AND_RESERVE, _PAGE_READWRITE
            )
            if not address:
                raise ctypes.WinError(ctypes.get_last_error())
            pointer = ctypes.c_void_p(address)
            release_arguments = pointer, ctypes.c_size_t(0), _MEM_RELEASE
            weakref.finalize(self, kernel32.VirtualFree, *release_arguments).atexit = False
            ctypes.memmove(address, code, len(code))
            old_protection = ctypes.byref(ctypes.c_uint32())
            if not kernel32.VirtualProtect(pointer, size, _PAGE_EXECUTE_READ, old_protection):
                raise ctypes.WinError(ctypes.get_last_error())
            kernel32.FlushInstructionCache(ctypes.c_void_p(_CURRENT_PROCESS), pointer, size)
            return address

    elif sys.platform == "darwin":

        def _map_code(self, code: bytes) -> int:
            """The hardened runtime allows only `MAP_JIT`, whose write access is per thread."""
            libc = load_system_library()
            protection = mmap.PROT_READ | mmap.PROT_WRITE | mmap.PROT_EXEC
            self._mapping = mmap.mmap(-1, len(code), mmap.MAP_PRIVATE | _MAP_JIT, protection)
            address = ctypes.addressof(ctypes.c_char.from_buffer(self._mapping))
            libc.pthread_jit_write_protect_np(0)
            try:
                self._mapping.write(code)
            finally:
                libc.pthread_jit_write_protect_np(1)
            libc.sys_icache_invalidate(ctypes.c_void_p(address), ctypes.c_size_t(len(code)))
            return address

    else:

        def _map_code(self, code: bytes) -> int:
            """Linux synchronizes the instruction cache when a page becomes executable."""
            self._mapping = mmap.mmap(-1, len(code), mmap.MAP_PRIVATE)
            self._mapping.write(code)
            address = ctypes.addressof(ctypes.c_char.from_buffer(self._mapping))
            pages = ctypes.c_void_p(address), ctypes.c_size_t(len(code))
            if load_system_library().mprotect(*pages, mmap.PROT_READ | mmap.PROT_EXEC):
                error_number = ctypes.get_errno()
                raise OSError(error_number, os.strerror(error_number))
            return address


def check_executable_memory() -> None:
    """Raise `BackendError` if the system's policy denies executable memory."""
    ExecutableMemory(bytes(1))
