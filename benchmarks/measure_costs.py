"""Measures the hardware entries of the host's `CostTable`, and prints them beside the table.

    python -m benchmarks.measure_costs

Run it on an idle machine. The clock frequency is derived from a chain of dependent integer
operations with a latency of one cycle each.
"""

import ctypes
import time
from collections.abc import Callable
from functools import partial

from ulna.backends.cpu.runtime.elf_loader import Library
from ulna.backends.cpu.targets.registry import select_host_target
from ulna.codegen.llvm import jit
from ulna.codegen.llvm.builder import IRBuilder
from ulna.codegen.llvm.target import Target
from ulna.codegen.llvm.values import Pointer, Value
from ulna.ir.types import FLOAT32, INT64
from ulna.platform.memory import allocate_aligned

MIN_TRIAL_SECONDS = 0.01
TRIAL_COUNT = 7
UNROLL_FACTOR = 16
UNCACHED_BYTES = 512 << 20

type Microbenchmark = Callable[[IRBuilder, Pointer, Value], int]
"""Emits a loop from a buffer and an iteration count, and returns its operations per iteration."""


def emit_integer_chain(builder: IRBuilder, buffer: Pointer, iteration_count: Value) -> int:
    """Alternate additions and exclusive ors, which LLVM cannot reassociate."""
    addend = (buffer + 8).load()
    mask = (buffer + 16).load()
    result = builder.make_variable(buffer.load())
    for _ in builder.emit_for(0, iteration_count):
        for _ in range(UNROLL_FACTOR):
            result.value = (result.value + addend) ^ mask
    buffer.store(result.value)
    return 2 * UNROLL_FACTOR


def emit_multiply_chains(
    chain_count: int, builder: IRBuilder, buffer: Pointer, iteration_count: Value
) -> int:
    """Emit `chain_count` independent chains of dependent multiply-adds."""
    target = builder.target
    factor, *initial_values = (
        (buffer + index * target.vector_bytes).load(FLOAT32, target.lane_count)
        for index in range(chain_count + 1)
    )
    accumulators = [builder.make_variable(value) for value in initial_values]
    for _ in builder.emit_for(0, iteration_count):
        for accumulator in accumulators * UNROLL_FACTOR:
            accumulator.value = target.multiply_add(factor, factor, accumulator.value)
    for index, accumulator in enumerate(accumulators):
        (buffer + index * target.vector_bytes).store(accumulator.value)
    return chain_count * UNROLL_FACTOR


def emit_reads(byte_count: int, builder: IRBuilder, buffer: Pointer, iteration_count: Value) -> int:
    """Read `byte_count` bytes sequentially in each iteration. One operation is one byte."""
    vector_bytes = builder.target.vector_bytes
    step = UNROLL_FACTOR * vector_bytes
    prototype = builder.make_constant(0, FLOAT32, builder.lane_count)
    for _ in builder.emit_for(0, iteration_count):
        for start in builder.emit_for(0, byte_count, step):
            for offset in range(0, step, vector_bytes):
                (buffer + start + offset).load_volatile(prototype)
    return byte_count


def measure_rate(target: Target, emit_loop: Microbenchmark, buffer_bytes: int = 4096) -> float:
    """Return the operations per second of the fastest trial."""
    builder = IRBuilder(target, ["ptr", "i64"])
    operation_count = emit_loop(builder, Pointer(builder, "%p0"), Value(builder, "%p1", INT64))
    library = Library(jit.emit_object({"loop": builder}, target))
    run_loop = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_int64)(library.addresses["loop"])
    buffer = allocate_aligned(buffer_bytes)
    buffer.fill(0)  # Unwritten pages all map to the shared zero page.

    def time_loop(iteration_count: int) -> float:
        start = time.perf_counter()
        run_loop(buffer.ctypes.data, iteration_count)
        return time.perf_counter() - start

    iteration_count = 1
    while time_loop(iteration_count) < MIN_TRIAL_SECONDS:
        iteration_count *= 2
    seconds = min(time_loop(iteration_count) for _ in range(TRIAL_COUNT))
    return operation_count * iteration_count / seconds


def main() -> None:
    target = select_host_target()
    frequency = measure_rate(target, emit_integer_chain)

    def measure_multiplies(chain_count: int) -> float:
        return measure_rate(target, partial(emit_multiply_chains, chain_count)) / frequency

    def measure_bandwidth(byte_count: int) -> float:
        return measure_rate(target, partial(emit_reads, byte_count), byte_count) / frequency

    measurements = {
        "multiplies_per_cycle": measure_multiplies(target.register_count - 2),
        "multiply_latency": 1 / measure_multiplies(1),
        "loads_per_cycle": measure_bandwidth(target.l1_bytes // 2) / target.vector_bytes,
        "l2_bytes_per_cycle": measure_bandwidth(target.l2_bytes // 2),
        "l3_bytes_per_cycle": measure_bandwidth(target.l2_bytes * 4),
        "memory_bytes_per_cycle": measure_bandwidth(UNCACHED_BYTES),
    }
    print(f"{target.name} at {frequency / 1e9:.2f} GHz")
    print(f"{'entry':<24}{'measured':>10}{'table':>8}")
    for name, measured in measurements.items():
        print(f"{name:<24}{measured:>10.2f}{getattr(target.costs, name):>8}")


if __name__ == "__main__":
    main()
