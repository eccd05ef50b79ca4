"""The timing parameters of a processor core, which the compiler's cost models read."""

import math
from dataclasses import dataclass


@dataclass(frozen=True, kw_only=True)
class CostTable:
    """Throughputs, latencies and overheads of one core, in clock cycles.

    The entries select between equivalent kernels, tiles and schedules. A wrong entry costs speed,
    never correctness. `benchmarks/measure_costs.py` measures the hardware entries on the host;
    the others are fitted to kernel timings.
    """

    # Execution units

    multiplies_per_cycle: int = 2
    """Vector multiply-accumulate instructions issued per cycle."""
    loads_per_cycle: int = 2
    """Vector loads from the L1 cache per cycle."""
    multiplies_and_broadcasts_per_cycle: float = math.inf
    """Their joint rate, on a core whose broadcast loads pass through an arithmetic pipe."""
    vector_instructions_per_cycle: float = math.inf
    """The joint rate of loads, multiplications and additions, if the last two are not fused."""
    multiply_latency: int = 4
    """Cycles between two dependent multiply-accumulate instructions."""

    # Streaming of packed weights

    l2_bytes_per_cycle: float = 40
    """Bandwidth of sequential reads from the L2 cache."""
    l2_sparse_bytes_per_cycle: float = 26
    """Bandwidth of reads from the L2 cache that skip cache lines, which defeats the prefetcher."""
    l3_bytes_per_cycle: float = 16
    """Bandwidth of sequential reads from the last-level cache."""
    memory_bytes_per_cycle: float = 8
    """Bandwidth of sequential reads of data that is in no cache."""

    # GEMM

    stall_cycles_per_step: float = 0.9
    """Added to `multiply_latency`: accumulators that only just cover it stall on any delay."""
    cycles_per_tile: float = 12
    """Overhead of one microkernel tile: address arithmetic, initialization and the loop exit."""
    paired_cycle_ratio: float = 0.8
    """Cycles of the paired GEMM relative to the dense GEMM with the same tile."""
    paired_savings_per_multiply: float = 0.12
    """Cycles that pairing saves per vector multiply-accumulate of the dense GEMM."""
    paired_cycles_per_pixel: float = 28
    """Fixed cost of scaling one pixel for the paired GEMM."""
    paired_cycles_per_input_vector: float = 5.5
    """Cost of scaling one vector of input channels for the paired GEMM."""
    paired_cycles_per_output_vector: float = 2
    """Cost of undoing the scaling of one vector of output channels."""
    unfused_int16_cycle_ratio: float = 0.66
    """Cycles of int16 multiplications with separate additions, relative to float32."""
    int16_cycles_per_pixel: float = 80
    """Fixed cost of quantizing one pixel to int16: two reductions, a root and two divisions."""
    int16_cycles_per_input_vector: float = 3.5
    """Cost of quantizing one vector of float32 inputs to int16."""
    int16_cycles_per_output_vector: float = 1.5
    """Cost of converting one vector of int32 sums to float32."""

    # Winograd convolution

    winograd_terms_per_cycle: float = 3.7
    """Nonzero coefficients of a transform matrix applied to a vector per cycle."""
    winograd_max_cycle_ratio: float = 0.85
    """Winograd is selected only below this fraction of the direct convolution's cycles."""

    # Lowering and pipelining

    copy_cycles: float = 8
    """Cost per vector of a layout copy that a lowering rule inserts."""
    cycles_per_work_item: float = 120
    """Overhead of dispatching one work item to a kernel."""
    cycles_per_barrier: float = 1_500
    """Cost of one synchronization between threads."""
    l2_cycles_per_byte: float = 0.008
    """Cycles per byte read from the L2 cache that arithmetic does not hide."""
    memory_cycles_per_byte: float = 0.03
    """Cycles per byte read from beyond the L2 cache that arithmetic does not hide."""
