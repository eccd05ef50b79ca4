"""Generates an ELF object that runs a plan with static shapes from C, with libc and pthreads.

The object holds the kernels, the dispatcher, the weights, and a command buffer for each of several
thread counts. Its only global symbols are the two functions.
"""

import enum
from collections.abc import Sequence
from typing import Final, NamedTuple

from ulna.backends.cpu.compiler.dispatcher import pool
from ulna.backends.cpu.compiler.dispatcher.builder import DispatcherBuilder
from ulna.backends.cpu.compiler.driver import CpuPlan
from ulna.backends.cpu.compiler.emission import EmittedModule, emit_module, pack_weights
from ulna.backends.cpu.runtime.command_buffer import (
    CACHE_LINE_BYTES,
    WORD_BYTES,
    CommandBuffer,
    CommandBufferBuilder,
    list_functions,
)
from ulna.backends.cpu.runtime.program import MemorySpace, Program
from ulna.backends.cpu.runtime.thread_pool import THREAD_SLOT_BYTES, PoolState
from ulna.codegen.llvm import jit
from ulna.codegen.llvm.builder import IRBuilder
from ulna.codegen.llvm.target import Target
from ulna.codegen.llvm.values import SCALAR, Argument, Pointer, Value
from ulna.errors import LimitError
from ulna.ir.dims import DimEvaluator
from ulna.ir.types import BOOL, INT32, INT64, Array

THREAD_COUNTS: Final = (1, 2, 3, 4, 6, 8, 12, 16)
"""The thread counts that get a command buffer, besides the one that the plan is tuned for."""
MAX_DATA_BYTES: Final = 7 << 28
"""Code reaches data by 32-bit offsets. This leaves 256 MiB for the rest of the user's program."""


class Status(enum.IntEnum):
    """The results of the run function."""

    SUCCESS = 0
    ERROR_INVALID_ARGUMENT = 1
    ERROR_INDEX_OUT_OF_RANGE = 2


class CInterface(NamedTuple):
    """The prefix of the symbols, and the mapping from the C arguments to the plan's tensors."""

    prefix: str
    operand_inputs: Sequence[int]
    """For each input of the plan, its index in `inputs`."""
    output_results: Sequence[int]
    """For each of `outputs`, the index of the plan's output. An index may be repeated."""


class _Binding(NamedTuple):
    thread_count: int
    command_buffer: CommandBuffer

    @property
    def symbol(self) -> str:
        return f"commands_{self.thread_count}"


def emit_c_object(plan: CpuPlan, interface: CInterface) -> bytes:
    """Return an object that defines `PREFIX_get_workspace_size` and `PREFIX_run`."""
    module = emit_module(plan.graph, plan.schedule, plan.target)
    program = _link_program(plan, module)
    bindings = _bind_thread_counts(program)
    run = _emit_run(plan.target, program, bindings, interface)
    data = {"weights": program.weights} | {x.symbol: x.command_buffer.data for x in bindings}
    data_bytes = sum(array.size for array in data.values())
    if data_bytes > MAX_DATA_BYTES:
        raise LimitError(
            f"the weights and constants take {data_bytes:,} bytes, but an object file can hold"
            f" {MAX_DATA_BYTES:,}"
        )
    definitions = [_format_data(symbol, array) for symbol, array in data.items()]
    run.declarations |= dict.fromkeys([*definitions, _format_function_table(program)])

    functions: dict[str, IRBuilder] = {
        **module.functions,
        **pool.emit_functions(_PosixBuilder, plan.target),
    }
    for builder in functions.values():
        builder.qualifiers = "internal"
    functions[f"{interface.prefix}_get_workspace_size"] = _emit_workspace_size(
        plan.target, bindings
    )
    functions[f"{interface.prefix}_run"] = run
    return jit.emit_object(functions, plan.target)


class _PosixBuilder(DispatcherBuilder):
    """Uses POSIX threads and semaphores, and a pool state of the object's own."""

    def get_pool(self) -> Pointer:
        storage = f"[{PoolState.END} x i8] zeroinitializer, align {THREAD_SLOT_BYTES}"
        self.declarations[f"@pool = internal global {storage}"] = None
        return Pointer(self, "@pool")

    def emit_host_call(self, name: str, *arguments: Argument, return_type: str = "void") -> str:
        return self.emit_call(f"@{name}", *arguments, return_type=return_type)

    def emit_start_thread(self, function: str, argument: Pointer) -> None:
        thread_id = self.allocate_slot("i64")
        arguments = thread_id, Pointer(self, "null"), Pointer(self, f"@{function}"), argument
        status = self.emit_host_call("pthread_create", *arguments, return_type="i32")
        with self.emit_if(Value(self, status, INT32) == 0):
            self.emit_set_process_affinity(thread_id.load())
            self.emit_host_call("pthread_detach", thread_id.load(), return_type="i32")

    def emit_create_semaphore(self, semaphore: Pointer) -> None:
        self.emit_host_call("sem_init", semaphore, "i32 0", "i32 0", return_type="i32")

    def emit_wait_for_semaphore(self, semaphore: Pointer) -> None:
        self.emit_host_call("sem_wait", semaphore, return_type="i32")

    def emit_post_semaphore(self, semaphore: Pointer) -> None:
        self.emit_host_call("sem_post", semaphore, return_type="i32")


def _link_program(plan: CpuPlan, module: EmittedModule) -> Program:
    """Return a program without code, which suffices for binding."""
    weights, buffers = pack_weights(module.buffers, plan.schedule.ring_row_strides)
    output_types = [output.type for output in plan.graph.outputs]
    pipelines = plan.schedule.pipelines
    return Program((), b"", weights, buffers, module.calls, pipelines, output_types, plan.threads)


def _bind_thread_counts(program: Program) -> list[_Binding]:
    """Bind `program` for increasing thread counts, as long as it has the work to use them."""
    builder = CommandBufferBuilder(program)
    bindings: list[_Binding] = []
    for thread_count in sorted({*THREAD_COUNTS, program.threads}):
        command_buffer = builder.bind_dims(DimEvaluator({}), thread_count, is_for_host=False)
        used_thread_count = command_buffer.schedule.thread_count
        if not bindings or used_thread_count > bindings[-1].thread_count:
            bindings.append(_Binding(used_thread_count, command_buffer))
    return bindings


def _emit_workspace_size(target: Target, bindings: Sequence[_Binding]) -> IRBuilder:
    """The size also suffices for any lower thread count, and for aligning the arena."""
    builder = IRBuilder(target, ["i32"], "i64")
    thread_count = Value(builder, "%p0", INT32)
    arena_bytes = bindings[0].command_buffer.arena_bytes
    size = builder.make_index(arena_bytes)
    for binding in bindings[1:]:
        arena_bytes = max(arena_bytes, binding.command_buffer.arena_bytes)
        size = (thread_count >= binding.thread_count).select(arena_bytes, size)
    builder.emit_statement(f"ret {size + CACHE_LINE_BYTES}")
    return builder


def _emit_run(
    target: Target, program: Program, bindings: Sequence[_Binding], interface: CInterface
) -> IRBuilder:
    """Emit `int run(inputs, outputs, workspace, thread_count)`."""
    builder = _PosixBuilder(target, ["ptr", "ptr", "ptr", "i32"], "i32", qualifiers="")
    inputs, outputs, workspace = map(builder.get_pointer_parameter, range(3))
    thread_count = Value(builder, "%p3", INT32)
    _emit_reject_if(builder, thread_count < 1)
    _emit_reject_if(builder, _emit_is_null(workspace))
    input_tensors = [_emit_load_tensor(builder, inputs, x) for x in interface.operand_inputs]
    output_indices = range(len(interface.output_results))
    output_tensors = [_emit_load_tensor(builder, outputs, index) for index in output_indices]
    first_outputs = [*map(interface.output_results.index, range(len(program.outputs)))]

    commands = Pointer(builder, f"@{bindings[0].symbol}")
    for binding in bindings[1:]:
        candidate = Pointer(builder, f"@{binding.symbol}")
        commands = candidate.select_or(thread_count >= binding.thread_count, commands)
    address = builder.emit_value(INT64, SCALAR, f"ptrtoint {workspace.emit_operand()} to i64")
    arena = workspace + (-address & CACHE_LINE_BYTES - 1)
    spaces = {
        MemorySpace.COMMAND_BUFFER: commands,
        MemorySpace.WEIGHTS: Pointer(builder, "@weights"),
        MemorySpace.ARENA: arena,
    }
    pointers = [*spaces.values(), *input_tensors, *(output_tensors[x] for x in first_outputs)]
    base_addresses = builder.allocate_slot(f"[{len(pointers)} x ptr]")
    for index, pointer in enumerate(pointers):
        (base_addresses + WORD_BYTES * index).store(pointer)

    core_count = builder.get_pool() + PoolState.CORE_COUNT
    with builder.emit_if((thread_count > 1) & (builder.emit_load_acquire(core_count) == 0)):
        count = Value(builder, builder.emit_host_call("get_nprocs", return_type="i32"), INT32)
        builder.emit_store_release(core_count, count.convert(INT64))
    builder.emit_local_call(pool.DISPATCH, Pointer(builder, "@function_table"), base_addresses)
    for index, result in enumerate(interface.output_results):
        if index != first_outputs[result]:
            size = builder.make_index(DimEvaluator({})(program.outputs[result].nbytes))
            tensors = output_tensors[index], output_tensors[first_outputs[result]]
            builder.emit_host_call("memcpy", *tensors, size, return_type="ptr")
    status = (arena.load() != 0).select(Status.ERROR_INDEX_OUT_OF_RANGE, Status.SUCCESS)
    builder.emit_statement(f"ret {status.convert(INT32)}")
    return builder


def _emit_load_tensor(builder: IRBuilder, tensors: Pointer, index: int) -> Pointer:
    _emit_reject_if(builder, _emit_is_null(tensors))
    tensor = (tensors + WORD_BYTES * index).load_pointer()
    _emit_reject_if(builder, _emit_is_null(tensor))
    return tensor


def _emit_is_null(pointer: Pointer) -> Value:
    return pointer.builder.emit_value(BOOL, SCALAR, f"icmp eq {pointer.emit_operand()}, null")


def _emit_reject_if(builder: IRBuilder, condition: Value) -> None:
    with builder.emit_if(condition):
        builder.emit_statement(f"ret i32 {Status.ERROR_INVALID_ARGUMENT}")


def _format_data(symbol: str, array: Array) -> str:
    escaped_bytes = array.data.hex("\\")
    content = f'[{array.size} x i8] c"\\{escaped_bytes}"'
    return f"@{symbol} = internal constant {content}, align {CACHE_LINE_BYTES}"


def _format_function_table(program: Program) -> str:
    entries = [f"ptr @{name}" for name in list_functions(program)]
    return f"@function_table = internal constant [{len(entries)} x ptr] [{', '.join(entries)}]"
