"""Compiles LLVM IR to an object file. This is the only module that imports llvmlite."""

import ctypes
import threading
from collections.abc import Mapping
from functools import cache
from typing import Final, Self

from llvmlite import binding
from llvmlite.binding import ffi

from ulna._diagnostics import write_dump
from ulna.codegen.llvm.builder import IRBuilder
from ulna.codegen.llvm.target import Target
from ulna.ir.switches import is_verification_enabled
from ulna.platform.background import BackgroundCall
from ulna.platform.threads import count_available_cores

_MIN_BATCH_CHARACTERS: Final = 200_000
"""The size of the IR of one object. A smaller one would not amortize LLVM's setup."""


def emit_object(functions: Mapping[str, IRBuilder], target: Target) -> bytes:
    """Return a relocatable ELF object that defines `functions`, whatever the host's format."""
    return _Module(functions, target).emit_object()


def emit_assembly(functions: Mapping[str, IRBuilder], target: Target) -> str:
    return _Module(functions, target).emit_assembly()


class ParallelCompiler:
    """Compiles batches of independent functions on all cores, while the caller emits more.

    The batches do not depend on the core count. Leaving a `with` block waits for LLVM.
    """

    def __init__(self, target: Target) -> None:
        self._target = target
        self._batch: dict[str, IRBuilder] = {}
        self._batch_characters = 0
        self._calls: list[BackgroundCall[bytes]] = []
        self._idle_cores = threading.Semaphore(count_available_cores())

    def add_function(self, name: str, builder: IRBuilder, character_count: int) -> None:
        """Add a function whose definition has `character_count` characters."""
        self._batch[name] = builder
        self._batch_characters += character_count
        if self._batch_characters >= _MIN_BATCH_CHARACTERS:
            self.start_batch()

    def start_batch(self) -> None:
        """Start to compile the functions that have been added, once a core is idle."""
        if not self._batch:
            return
        # Each call into LLVM must reacquire the GIL, so the many short ones stay on this thread.
        module = _Module(self._batch, self._target)
        self._batch = {}
        self._batch_characters = 0

        def emit_batch() -> bytes:
            try:
                return module.emit_object()
            finally:
                self._idle_cores.release()

        self._idle_cores.acquire()
        self._calls.append(BackgroundCall(emit_batch))

    def collect_objects(self) -> tuple[bytes, ...]:
        """Return the ELF objects that together define all functions."""
        self.start_batch()
        return tuple(call.get_result() for call in self._calls)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        for call in self._calls:
            call.wait()


def get_host_features() -> set[str]:
    """Return the features that the processor has and the system enables. Incomplete on Arm."""
    return {name for name, is_present in binding.get_host_cpu_features().items() if is_present}


def get_host_cpu_name() -> str:
    return str(binding.get_host_cpu_name())


def format_module(functions: Mapping[str, IRBuilder], target: Target) -> str:
    """Return the IR of a module that defines `functions` under their keys."""
    definitions = [builder.format_definition(name) for name, builder in functions.items()]
    declarations = {line: None for builder in functions.values() for line in builder.declarations}
    attributes = (
        f'nounwind noredzone "no-builtins" "tune-cpu"="{target.tune_cpu}"'
        ' "min-legal-vector-width"="512"'
    )
    if target.architecture == "x86_64":  # Windows has no red zone, and commits its stack in order.
        attributes += ' "probe-stack"="inline-asm"'
    return "\n".join([*definitions, *declarations, f"attributes #0 = {{ {attributes} }}"])


class _Module:
    """Optimized IR with its own context and target machine, which is emitted once."""

    def __init__(self, functions: Mapping[str, IRBuilder], target: Target) -> None:
        text = format_module(functions, target)
        write_dump("module.ll", lambda: text)
        self._machine = _create_target_machine(target.architecture, target.features)
        self._context = binding.create_context()
        self._module = binding.parse_assembly(text, self._context)
        self._module.triple = self._machine.triple
        self._module.data_layout = str(self._machine.target_data)
        if is_verification_enabled():
            self._module.verify()
        # Kernels are already unrolled and scheduled, so only their variables need promoting.
        tuning_options = binding.create_pipeline_tuning_options()
        with (
            binding.create_new_module_pass_manager() as pass_manager,
            binding.create_pass_builder(self._machine, tuning_options) as pass_builder,
        ):
            pass_manager.add_sroa_pass()
            pass_manager.add_aggressive_dce_pass()
            pass_manager.run(self._module, pass_builder)

    def emit_object(self) -> bytes:
        """Call `TargetMachine.emit_object` without the lock that serializes llvmlite's calls.

        LLVM is thread-safe as long as the threads share no context and no target machine.
        """
        emit_to_memory = ffi.lib._lib.LLVMPY_TargetMachineEmitToMemory
        with self._machine, self._context, self._module, ffi.OutputString() as error:
            buffer = emit_to_memory(self._machine, self._module, 1, error)
            if not buffer:
                raise RuntimeError(str(error))
        start = ffi.lib.LLVMPY_GetBufferStart(buffer)
        code = ctypes.string_at(start, ffi.lib.LLVMPY_GetBufferSize(buffer))
        ffi.lib.LLVMPY_DisposeMemoryBuffer(buffer)
        return code

    def emit_assembly(self) -> str:
        with self._machine, self._context, self._module:
            return str(self._machine.emit_assembly(self._module))


@cache
def _initialize_llvm() -> None:
    binding.initialize_all_targets()
    binding.initialize_all_asmprinters()


def _create_target_machine(architecture: str, features: tuple[str, ...]) -> binding.TargetMachine:
    _initialize_llvm()
    cpu_name = "x86-64"
    if architecture == "aarch64":
        cpu_name = "generic"
        features = (*features, "reserve-x18")  # macOS reserves this register.
    llvm_target = binding.Target.from_triple(f"{architecture}-unknown-linux-gnu")
    feature_string = ",".join(f"+{name}" for name in features)
    return llvm_target.create_target_machine(
        cpu_name, feature_string, opt=2, reloc="pic", codemodel="small"
    )
