"""The base class of the dispatcher's functions: atomics, and the services of the host."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Final

from ulna.backends.cpu.runtime.command_buffer import WORD_BYTES, Header
from ulna.backends.cpu.runtime.program import MemorySpace
from ulna.backends.cpu.targets.thread_control import THREAD_CONTROLS, ThreadControl
from ulna.codegen.llvm.builder import IRBuilder
from ulna.codegen.llvm.target import Target
from ulna.codegen.llvm.values import SCALAR, Argument, Index, Pointer, Value
from ulna.ir.types import BOOL, INT32, INT64

_AFFINITY_MASK_BYTES: Final = 1024
"""Linux supports at most 8,192 CPUs."""


class DispatcherBuilder(IRBuilder, ABC):
    """Builds a function of the dispatcher. A subclass calls the threading API of one host."""

    def __init__(
        self,
        target: Target,
        parameter_types: Sequence[str],
        return_type: str = "void",
        qualifiers: str = "internal",
    ) -> None:
        super().__init__(target, parameter_types, return_type)
        self.qualifiers = qualifiers

    @property
    def thread_control(self) -> ThreadControl:
        return THREAD_CONTROLS[self.target.architecture](self)

    def get_pointer_parameter(self, index: int) -> Pointer:
        return Pointer(self, f"%p{index}")

    def get_integer_parameter(self, index: int) -> Value:
        return Value(self, f"%p{index}", INT64)

    def emit_local_call(self, name: str, *arguments: Index | Pointer) -> None:
        """Call a function without a result that the same module defines."""
        operands = [
            argument.emit_operand() if isinstance(argument, Pointer) else self.make_index(argument)
            for argument in arguments
        ]
        self.emit_statement(f"call void @{name}({', '.join(map(str, operands))})")

    def emit_load_acquire(self, pointer: Pointer) -> Value:
        address = pointer.emit_operand()
        return self.emit_value(INT64, SCALAR, f"load atomic i64, {address} acquire, align 8")

    def emit_store_release(self, pointer: Pointer, value: Index) -> None:
        address = pointer.emit_operand()
        self.emit_statement(f"store atomic {self.make_index(value)}, {address} release, align 8")

    def emit_atomic_add(self, pointer: Pointer, value: Index) -> None:
        """Add `value`, and release this thread's earlier writes to threads that acquire the sum."""
        address = pointer.emit_operand()
        self.emit_instruction(f"atomicrmw add {address}, {self.make_index(value)} release")

    def emit_compare_exchange(self, pointer: Pointer, expected: Index, desired: Index) -> Value:
        """Atomically replace `expected` by `desired`, and return whether that succeeded."""
        result = self.emit_instruction(
            f"cmpxchg {pointer.emit_operand()}, {self.make_index(expected)},"
            f" {self.make_index(desired)} acq_rel acquire"
        )
        return self.emit_value(BOOL, SCALAR, f"extractvalue {{i64, i1}} {result}, 1")

    def emit_set_process_affinity(self, thread_id: Value) -> None:
        """Give a thread the process's affinity mask, instead of that of its creator."""
        mask = self.allocate_stack(_AFFINITY_MASK_BYTES)
        size = self.make_index(_AFFINITY_MASK_BYTES)
        process_id = Value(self, self.emit_host_call("getpid", return_type="i32"), INT32)
        status = self.emit_host_call("sched_getaffinity", process_id, size, mask, return_type="i32")
        with self.emit_if(Value(self, status, INT32) == 0):
            self.emit_host_call("pthread_setaffinity_np", thread_id, size, mask, return_type="i32")

    @abstractmethod
    def get_pool(self) -> Pointer:
        """Return the address of the pool state."""

    @abstractmethod
    def emit_host_call(self, name: str, *arguments: Argument, return_type: str = "void") -> str:
        """Call a function of the host, and return the name of its result."""

    @abstractmethod
    def emit_start_thread(self, function: str, argument: Pointer) -> None:
        """Run `function(argument)` on a new detached thread, unless the system refuses one."""

    @abstractmethod
    def emit_create_semaphore(self, semaphore: Pointer) -> None:
        """Initialize a semaphore with the value 0, in a cache line at `semaphore`."""

    @abstractmethod
    def emit_wait_for_semaphore(self, semaphore: Pointer) -> None: ...

    @abstractmethod
    def emit_post_semaphore(self, semaphore: Pointer) -> None: ...


def load_base_address(base_addresses: Pointer, space: MemorySpace) -> Pointer:
    return (base_addresses + WORD_BYTES * space).load_pointer()


def load_header(commands: Pointer, field: Header) -> Value:
    return (commands + WORD_BYTES * field).load()
