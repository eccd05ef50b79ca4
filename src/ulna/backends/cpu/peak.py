"""Measures the host's peak multiply-add rates and read bandwidths with microbenchmarks."""

import ctypes
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from typing import Final

from ulna.backends.cpu.runtime.elf_loader import Library
from ulna.backends.peak_throughput import PeakThroughput
from ulna.codegen.llvm import jit
from ulna.codegen.llvm.builder import IRBuilder
from ulna.codegen.llvm.target import F32, DotInstruction, Target
from ulna.codegen.llvm.values import Pointer, Value
from ulna.ir.types import INT32, INT64, Array
from ulna.platform.memory import allocate_aligned

_MIN_TRIAL_SECONDS: Final = 0.004
_TRIAL_COUNT: Final = 8
_UNCACHED_BYTES: Final = 128 << 20
"""A total buffer size that exceeds the last-level cache."""
_TILE_BUFFER_BYTES: Final = 4096
_TILE_ROW_COUNT: Final = 6
_LOADS_PER_ITERATION: Final = 8
_LoopFunction: Final = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_int64)
"""`void loop(buffer, iteration_count)`"""


@cache
def measure_peak(target: Target, thread_count: int) -> PeakThroughput:
    """Measure the peak rates of `target` on `thread_count` threads, once per process."""
    integer_instruction = target.int8_dot or target.int16_dot
    return PeakThroughput(
        target=target.name,
        threads=thread_count,
        float_multiply_adds=_measure_mac_rate(target, F32, thread_count),
        integer_multiply_adds=_measure_mac_rate(target, integer_instruction, thread_count),
        cache_bytes=_measure_bandwidth(target, target.l2_bytes // 2, thread_count),
        memory_bytes=_measure_bandwidth(target, _UNCACHED_BYTES // thread_count, thread_count),
    )


def _measure_mac_rate(target: Target, instruction: DotInstruction, thread_count: int) -> float:
    column_count = 4 if target.register_count > 16 else 2
    macs_per_instruction = target.lane_count * instruction.group_size * instruction.row_count
    builder = _emit_multiply_loop(target, instruction, column_count)
    iteration_rate = _measure_iteration_rate(builder, _TILE_BUFFER_BYTES, thread_count)
    return _TILE_ROW_COUNT * column_count * macs_per_instruction * iteration_rate


def _measure_bandwidth(target: Target, buffer_bytes: int, thread_count: int) -> float:
    builder = _emit_read_loop(target, buffer_bytes)
    return buffer_bytes * _measure_iteration_rate(builder, buffer_bytes, thread_count)


def _emit_multiply_loop(
    target: Target, instruction: DotInstruction, column_count: int
) -> IRBuilder:
    """Emit a register tile. Its loads are volatile, so that LLVM cannot reuse any product."""
    builder = IRBuilder(target, ["ptr", "i64"])
    buffer = Pointer(builder, "%p0")
    vectors = [
        buffer + index * target.vector_bytes for index in range(_TILE_ROW_COUNT * column_count)
    ]
    accumulators = [
        builder.make_variable(vector.load(instruction.accumulator_dtype, target.lane_count))
        for vector in vectors
    ]
    operand_lane_count = target.lane_count * instruction.group_size
    lhs_template = builder.make_constant(0, instruction.lhs_dtype, operand_lane_count)
    rhs_template = builder.make_constant(0, instruction.rhs_dtype, operand_lane_count)
    for _ in builder.emit_for(0, Value(builder, "%p1", INT64)):
        rhs_vectors = [vector.load_volatile(rhs_template) for vector in vectors[:column_count]]
        for row in range(_TILE_ROW_COUNT):
            lhs = vectors[column_count + row].load_volatile(lhs_template)
            for column, rhs in enumerate(rhs_vectors):
                accumulator = accumulators[row * column_count + column]
                accumulator.value = target.accumulate(instruction, accumulator.value, lhs, rhs)
    for vector, accumulator in zip(vectors, accumulators, strict=True):
        vector.store(accumulator.value)
    return builder


def _emit_read_loop(target: Target, buffer_bytes: int) -> IRBuilder:
    """Emit a loop that reads the whole buffer in each iteration."""
    builder = IRBuilder(target, ["ptr", "i64"])
    buffer = Pointer(builder, "%p0")
    step = _LOADS_PER_ITERATION * target.vector_bytes
    template = builder.make_constant(0, INT32, target.lane_count)
    for _ in builder.emit_for(0, Value(builder, "%p1", INT64)):
        for start in builder.emit_for(0, buffer_bytes - buffer_bytes % step, step):
            for offset in range(0, step, target.vector_bytes):
                (buffer + start + offset).load_volatile(template)
    return builder


def _measure_iteration_rate(builder: IRBuilder, buffer_bytes: int, thread_count: int) -> float:
    """Return the loop's iterations per second over all threads, in the fastest trial."""
    library = Library(jit.emit_object({"loop": builder}, builder.target))
    run_loop = _LoopFunction(library.addresses["loop"])
    buffers = [allocate_aligned(buffer_bytes) for _ in range(thread_count)]
    for buffer in buffers:
        buffer.fill(0)  # Unwritten pages all map to the shared zero page.
    iteration_count = 1

    def time_loop(buffer: Array) -> tuple[float, float]:
        start = time.perf_counter()
        run_loop(buffer.ctypes.data, iteration_count)
        return start, time.perf_counter()

    # Two measurements must agree, since a preemption would end the calibration too early.
    while any(_compute_wall_time([time_loop(buffers[0])]) < _MIN_TRIAL_SECONDS for _ in range(2)):
        iteration_count *= 2
    with ThreadPoolExecutor(thread_count) as executor:
        trials = [list(executor.map(time_loop, buffers)) for _ in range(_TRIAL_COUNT)]
    return iteration_count * thread_count / min(map(_compute_wall_time, trials))


def _compute_wall_time(intervals: Sequence[tuple[float, float]]) -> float:
    return max(end for _, end in intervals) - min(start for start, _ in intervals)
