"""Compiles the dispatcher for use from Python, behind a thin built-in function.

There is one object per architecture. It serves every operating system and interpreter, since it
reads their functions and their object layout from the pool state.
"""

import dataclasses
from functools import cache
from typing import Final

from ulna.backends.cpu.compiler.dispatcher import pool
from ulna.backends.cpu.compiler.dispatcher.builder import (
    DispatcherBuilder,
    load_base_address,
    load_header,
)
from ulna.backends.cpu.runtime.command_buffer import WORD_BYTES, Header
from ulna.backends.cpu.runtime.program import MemorySpace
from ulna.backends.cpu.runtime.thread_pool import (
    ENTRY_SYMBOL,
    IMPORTS,
    POOL_ADDRESS_SYMBOL,
    WINDOWS_ENTRY_SYMBOL,
    PoolState,
)
from ulna.backends.cpu.targets.registry import TARGETS
from ulna.codegen.llvm import jit
from ulna.codegen.llvm.target import Target
from ulna.codegen.llvm.values import Argument, Pointer, Value
from ulna.ir.types import INT64

_WAIT_LOCK: Final = "i32 1"
"""The argument with which `PyThread_acquire_lock` blocks."""
_INVALID_THREAD_ID: Final = -1
_WINDOWS_ARCHITECTURE: Final = "x86_64"
"""The only architecture on which Windows has a calling convention of its own."""
_WINDOWS_SUFFIX: Final = "_win64"
_ENTRY_PARAMETERS: Final = ("ptr", "ptr", "i64")


def compile_dispatcher(target: Target) -> bytes:
    """Return an ELF object that defines `ENTRY_SYMBOL`, for every target of the architecture."""
    return _compile_for_architecture(target.architecture)


@cache
def _compile_for_architecture(architecture: str) -> bytes:
    oldest_target = next(x for x in TARGETS.values() if x.architecture == architecture)
    target = dataclasses.replace(oldest_target, features=())
    functions = pool.emit_functions(_InterpreterBuilder, target)
    functions[ENTRY_SYMBOL] = _emit_entry(target)
    if architecture == _WINDOWS_ARCHITECTURE:
        functions[WINDOWS_ENTRY_SYMBOL] = _emit_windows_entry(target)
        functions[pool.RUN_WORKER + _WINDOWS_SUFFIX] = _emit_windows_worker(target)
    return jit.emit_object(functions, target)


class _InterpreterBuilder(DispatcherBuilder):
    """Uses Python's portable threads and locks, through the imports in the pool state."""

    def get_pool(self) -> Pointer:
        # The loader overwrites this constant, so the load is volatile.
        self.declarations[f"@{POOL_ADDRESS_SYMBOL} = hidden constant ptr null"] = None
        return Pointer(
            self, self.emit_instruction(f"load volatile ptr, ptr @{POOL_ADDRESS_SYMBOL}")
        )

    def emit_host_call(self, name: str, *arguments: Argument, return_type: str = "void") -> str:
        function = self._get_import_slot(name).load_pointer()
        if self.target.architecture != _WINDOWS_ARCHITECTURE:
            return self.emit_call(function.name, *arguments, return_type=return_type)
        # Every result fits the register of a pointer, so both branches store that register.
        result = self.allocate_slot("ptr")
        is_windows = self._emit_is_windows()
        for condition, convention in (is_windows, "win64cc"), (~is_windows, "ccc"):
            with self.emit_if(condition):
                value = self.emit_call(function.name, *arguments, return_type=f"{convention} ptr")
                result.store(Pointer(self, value))
        if return_type == "void":
            return ""
        return self.emit_instruction(f"load {return_type}, {result.emit_operand()}")

    def emit_start_thread(self, function: str, argument: Pointer) -> None:
        entry_point = Pointer(self, f"@{function}")
        if self.target.architecture == _WINDOWS_ARCHITECTURE:
            windows_entry_point = Pointer(self, f"@{function}{_WINDOWS_SUFFIX}")
            entry_point = windows_entry_point.select_or(self._emit_is_windows(), entry_point)
        result = self.emit_host_call(
            "PyThread_start_new_thread", entry_point, argument, return_type="i64"
        )
        thread_id = Value(self, result, INT64)
        has_affinity = self._get_import_slot("pthread_setaffinity_np").load() != 0
        with self.emit_if(has_affinity & (thread_id != _INVALID_THREAD_ID)):
            self.emit_set_process_affinity(thread_id)

    def emit_create_semaphore(self, semaphore: Pointer) -> None:
        lock = self.emit_host_call("PyThread_allocate_lock", return_type="ptr")
        semaphore.store(Pointer(self, lock))
        self.emit_wait_for_semaphore(semaphore)

    def emit_wait_for_semaphore(self, semaphore: Pointer) -> None:
        self.emit_host_call("PyThread_acquire_lock", semaphore.load_pointer(), _WAIT_LOCK)

    def emit_post_semaphore(self, semaphore: Pointer) -> None:
        self.emit_host_call("PyThread_release_lock", semaphore.load_pointer())

    def _get_import_slot(self, name: str) -> Pointer:
        return self.get_pool() + PoolState.IMPORTS + WORD_BYTES * IMPORTS.index(name)

    def _emit_is_windows(self) -> Value:
        return (self.get_pool() + PoolState.IS_WINDOWS).load() != 0


def _emit_entry(target: Target) -> DispatcherBuilder:
    """Emit `PyObject *dispatch_arrays(self, arrays, count)`, which is a `DispatchFunction`."""
    builder = _InterpreterBuilder(target, _ENTRY_PARAMETERS, "ptr", qualifiers="hidden")
    arrays = builder.get_pointer_parameter(1)
    array_count = builder.get_integer_parameter(2)
    data_offset = (builder.get_pool() + PoolState.ARRAY_DATA_OFFSET).load()
    addresses = Pointer(builder, builder.emit_instruction(f"alloca ptr, {array_count}"))
    for offset in builder.emit_for(0, array_count * WORD_BYTES, WORD_BYTES):
        array = (arrays + offset).load_pointer()
        (addresses + offset).store((array + data_offset).load_pointer())
    base_addresses = addresses + WORD_BYTES
    commands = load_base_address(base_addresses, MemorySpace.COMMAND_BUFFER)

    releases_gil = load_header(commands, Header.RELEASES_GIL) != 0
    thread_state = builder.make_variable(Pointer(builder, "null"))
    with builder.emit_if(releases_gil):
        saved_state = builder.emit_host_call("PyEval_SaveThread", return_type="ptr")
        thread_state.value = Pointer(builder, saved_state)
    builder.emit_local_call(pool.DISPATCH, addresses.load_pointer(), base_addresses)
    with builder.emit_if(releases_gil):
        builder.emit_host_call("PyEval_RestoreThread", thread_state.value)
    error_flag = load_base_address(base_addresses, MemorySpace.ARENA).load()
    has_error = builder.emit_host_call("PyBool_FromLong", error_flag, return_type="ptr")
    builder.emit_statement(f"ret ptr {has_error}")
    return builder


def _emit_windows_entry(target: Target) -> DispatcherBuilder:
    builder = _InterpreterBuilder(target, _ENTRY_PARAMETERS, "ptr", qualifiers="hidden win64cc")
    result = builder.emit_instruction(f"call ptr @{ENTRY_SYMBOL}(ptr %p0, ptr %p1, i64 %p2)")
    builder.emit_statement(f"ret ptr {result}")
    return builder


def _emit_windows_worker(target: Target) -> DispatcherBuilder:
    builder = _InterpreterBuilder(target, ["ptr"], qualifiers="internal win64cc")
    builder.emit_local_call(pool.RUN_WORKER, builder.get_pointer_parameter(0))
    return builder
