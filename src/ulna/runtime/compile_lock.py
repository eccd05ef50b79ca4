"""The process-wide lock that serializes compilation. `fork` and interpreter exit also acquire it.

A forked child must not inherit a partly imported module or LLVM's lock in the held state. At exit,
LLVM destroys its globals, which crashes a daemon thread that is still inside LLVM.
"""

import atexit
import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Final

_LOCK: Final = threading.RLock()
_EXITING: Final = threading.Event()


@contextmanager
def hold_compile_lock() -> Iterator[None]:
    """Hold the lock. Once the interpreter is exiting, terminate any thread except the main one."""
    with _LOCK:
        if _EXITING.is_set() and threading.current_thread() is not threading.main_thread():
            raise SystemExit  # Terminates only this thread, without a traceback.
        yield


@atexit.register
def _wait_for_compilation() -> None:
    _EXITING.set()
    with hold_compile_lock():
        pass


if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_LOCK.acquire,
        after_in_parent=_LOCK.release,
        after_in_child=_LOCK._at_fork_reinit,  # type: ignore[attr-defined]
    )
