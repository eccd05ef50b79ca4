"""The shared state of the process-wide thread pool, and the entry point into generated code.

`compiler.dispatcher` generates all code that accesses the state. That code also starts the workers,
when a program first needs them. It knows nothing of the interpreter or the operating system except
what `load_dispatcher` writes into the state.
"""

import ctypes
import enum
import os
import sys
from collections.abc import Callable
from functools import cache
from typing import Final

from ulna.backends.cpu.runtime.elf_loader import Library
from ulna.ir.types import INT64, Array
from ulna.platform.libraries import get_function_address
from ulna.platform.memory import allocate_aligned
from ulna.platform.threads import count_available_cores

DISPATCHER_ABI_VERSION: Final = 1
"""Identifies the layouts of the pool state and the command buffer that stored code expects."""
MAX_THREADS: Final = 255
MAX_JOBS: Final = 16
"""The number of concurrent calls that can share the workers. Further calls run serially."""
THREAD_SLOT_BYTES: Final = 128
"""The stride of per-thread state: two cache lines, which some cores fetch together."""
ENTRY_SYMBOL: Final = "dispatch_arrays"
WINDOWS_ENTRY_SYMBOL: Final = "dispatch_arrays_win64"
POOL_ADDRESS_SYMBOL: Final = "pool_address"
IMPORTS: Final = (
    "PyEval_SaveThread",
    "PyEval_RestoreThread",
    "PyBool_FromLong",
    "PyThread_start_new_thread",
    "PyThread_allocate_lock",
    "PyThread_acquire_lock",
    "PyThread_release_lock",
    "sched_yield",
    "getpid",
    "sched_getaffinity",
    "pthread_setaffinity_np",
)
"""The functions that the dispatcher calls through `PoolState.IMPORTS`. Python's are stable ABI."""
_METH_FASTCALL: Final = 0x80

type DispatchFunction = Callable[..., bool]
"""Takes `(function_table, command_buffer, weights, arena, *inputs, *outputs)`, which are arrays.

Returns whether a kernel failed.
"""


class WorkerState(enum.IntEnum):
    """Byte offsets in each element of `PoolState.WORKERS`."""

    IS_STARTED = 0
    IS_SLEEPING = 8
    JOB_INDEX = 16
    """The job that the worker polls. Callers write it."""
    WORKER_INDEX = 24
    SEMAPHORE = 64


class TaskQueue(enum.IntEnum):
    """Byte offsets in each element of `JobState.QUEUES`, which has one per thread of the job."""

    CLAIMED_GENERATION = 0
    """The last generation in which some thread claimed this thread's initial tasks."""
    RANGE = 8
    """From high to low bits: 32 of the generation, and 16 each of the first and the end task."""


class JobState(enum.IntEnum):
    """Byte offsets in each element of `PoolState.JOBS`. A job is one call of the dispatcher."""

    GENERATION = 0
    """Counts the pipelines that were published."""
    DESCRIPTOR = 8
    """From high to low bits: 32 of the generation, and one byte per `DescriptorField`."""
    PIPELINE = 16
    FUNCTION_TABLE = 24
    BASE_ADDRESSES = 32
    """A pointer to the base address of each memory space."""
    COMPLETED_TASK_COUNT = 128
    QUEUES = 256
    END = QUEUES + MAX_THREADS * THREAD_SLOT_BYTES


class DescriptorField(enum.IntEnum):
    """Bit offsets in `JobState.DESCRIPTOR`, which is readable without holding a task."""

    THREAD_COUNT = 0
    FIRST_WORKER = 8
    """The worker that is thread 1 of the job. Thread 0 is the caller."""
    COLD_START_COST = 16


class PoolState(enum.IntEnum):
    """Byte offsets in the pool state. Words with different writers are on separate cache lines."""

    IMPORTS = 0
    CORE_COUNT = 104
    ARRAY_DATA_OFFSET = 112
    """The offset of the data pointer in a NumPy array object."""
    IS_WINDOWS = 120
    """Whether `IMPORTS` and thread entry points have the Windows calling convention."""
    ACTIVE_JOBS = 128
    """A bit mask. It and all that follows is zero in a new pool."""
    WORKERS = 256
    JOBS = WORKERS + MAX_THREADS * THREAD_SLOT_BYTES
    END = JOBS + MAX_JOBS * JobState.END


class _PyMethodDef(ctypes.Structure):
    _fields_ = (
        ("name", ctypes.c_char_p),
        ("function", ctypes.c_void_p),
        ("flags", ctypes.c_int),
        ("doc", ctypes.c_char_p),
    )


@cache
def load_dispatcher(dispatcher_code: bytes) -> DispatchFunction:
    """Load the dispatcher as a built-in function, which is far cheaper to call than `ctypes`."""
    pool_state = _create_pool_state()
    library = Library(dispatcher_code, {POOL_ADDRESS_SYMBOL: pool_state.ctypes.data})
    entry_symbol = WINDOWS_ENTRY_SYMBOL if sys.platform == "win32" else ENTRY_SYMBOL
    definition = _PyMethodDef(b"dispatch", library.addresses[entry_symbol], _METH_FASTCALL, None)
    # Workers still use these while the interpreter shuts down, so they are never freed.
    ctypes.pythonapi.Py_IncRef(ctypes.py_object((pool_state, library, definition)))
    prototype = ctypes.PYFUNCTYPE(ctypes.py_object, *[ctypes.c_void_p] * 3)
    create_function = prototype(("PyCFunction_NewEx", ctypes.pythonapi))
    dispatch: DispatchFunction = create_function(ctypes.addressof(definition), None, None)
    return dispatch


def _create_pool_state() -> Array:
    state = allocate_aligned(PoolState.END, huge_pages=False)
    state[PoolState.IMPORTS :].view(INT64)[: len(IMPORTS)] = [*map(get_function_address, IMPORTS)]
    settings = {
        PoolState.CORE_COUNT: count_available_cores(),
        PoolState.ARRAY_DATA_OFFSET: object.__basicsize__,  # It follows the object header.
        PoolState.IS_WINDOWS: sys.platform == "win32",
    }
    for offset, value in settings.items():
        state[offset:].view(INT64)[0] = value
    if hasattr(os, "register_at_fork"):  # A forked child has no workers and no call in progress.
        os.register_at_fork(after_in_child=lambda: state[PoolState.ACTIVE_JOBS :].fill(0))
    return state
