"""The floating-point mode, spin-wait hint and cycle counter of each architecture."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import ClassVar, Final

from ulna.codegen.llvm.builder import IRBuilder
from ulna.codegen.llvm.values import SCALAR, Value
from ulna.ir.types import INT32, INT64


@dataclass(frozen=True)
class ThreadControl(ABC):
    """Emits the instructions that read or change the state of the running thread."""

    builder: IRBuilder
    flush_bits: ClassVar[int]
    """The bits of the mode register that flush denormal inputs and results to zero."""
    rounding_bits: ClassVar[int]
    """The bits of the mode register that are clear when rounding is to nearest."""

    def flush_denormals(self) -> Value:
        """Round to nearest and flush denormals from now on, and return the previous mode."""
        mode = self.read_float_mode()
        self.write_float_mode((mode | self.flush_bits) & ~self.rounding_bits)
        return mode

    @contextmanager
    def preserve_denormals(self) -> Iterator[None]:
        """Disable flushing for the code that is emitted in the `with` block."""
        mode = self.read_float_mode()
        self.write_float_mode(mode & ~self.flush_bits)
        yield
        self.write_float_mode(mode)

    @abstractmethod
    def read_float_mode(self) -> Value: ...

    @abstractmethod
    def write_float_mode(self, mode: Value) -> None: ...

    @abstractmethod
    def emit_pause(self) -> None:
        """Hint to the core that this thread is in a spin-wait loop."""

    @abstractmethod
    def read_cycle_counter(self) -> Value:
        """Read a constant-rate counter that is synchronized across cores."""


class X86ThreadControl(ThreadControl):
    flush_bits = 0x8040
    rounding_bits = 0x6000

    def read_float_mode(self) -> Value:
        slot = self.builder.allocate_slot("i32")
        self.builder.emit_call("@llvm.x86.sse.stmxcsr", slot)
        return slot.load(INT32)

    def write_float_mode(self, mode: Value) -> None:
        slot = self.builder.allocate_slot("i32")
        slot.store(mode)
        self.builder.emit_call("@llvm.x86.sse.ldmxcsr", slot)

    def emit_pause(self) -> None:
        self.builder.emit_call("@llvm.x86.sse2.pause")

    def read_cycle_counter(self) -> Value:
        return self.builder.emit_typed_intrinsic("readcyclecounter", INT64, SCALAR)


class ArmThreadControl(ThreadControl):
    flush_bits = 1 << 24
    rounding_bits = 3 << 22

    def read_float_mode(self) -> Value:
        return self.builder.emit_typed_intrinsic("aarch64.get.fpcr", INT64, SCALAR)

    def write_float_mode(self, mode: Value) -> None:
        self.builder.emit_call("@llvm.aarch64.set.fpcr", mode)

    def emit_pause(self) -> None:
        self.builder.emit_call("@llvm.aarch64.hint", "i32 1")

    def read_cycle_counter(self) -> Value:
        register = 'metadata !{!"cntvct_el0"}'
        return self.builder.emit_typed_intrinsic(
            "read_volatile_register.i64", INT64, SCALAR, register
        )


THREAD_CONTROLS: Final[Mapping[str, type[ThreadControl]]] = {
    "x86_64": X86ThreadControl,
    "aarch64": ArmThreadControl,
}
