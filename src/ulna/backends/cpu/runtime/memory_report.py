"""Describes a program's memory layout at concrete dimensions. Field names are `--json` keys."""

from collections import defaultdict
from dataclasses import dataclass

from ulna.backends.cpu.runtime.command_buffer import CommandBufferBuilder
from ulna.backends.cpu.runtime.program import MemorySpace, Program
from ulna.ir.dims import DimEvaluator


@dataclass(frozen=True)
class BufferPlacement:
    """A tensor in the arena, or a ring buffer of `ring_rows` rows in each thread's scratch."""

    first_step: int
    last_step: int
    offset: int
    bytes: int
    ring_rows: int | None


@dataclass(frozen=True)
class MemoryPlan:
    code_bytes: int
    weight_bytes: int
    working_bytes: int
    """The arena size of each concurrent call, which includes its threads' scratch memory."""
    places: list[BufferPlacement]


def describe_memory_plan(
    program: Program, evaluator: DimEvaluator, first_step: int = 0
) -> MemoryPlan:
    """Describe `program`, whose first call is step `first_step`. It may be for any target."""
    command_buffer = CommandBufferBuilder(program).bind_dims(evaluator, program.threads)
    steps_by_buffer: dict[int, list[int]] = defaultdict(list)
    for step_id, call in enumerate(program.calls, first_step):
        for buffer in call.accessed_buffers:
            steps_by_buffer[buffer].append(step_id)
    placements = []
    for buffer, step_ids in steps_by_buffer.items():
        descriptor = program.buffers[buffer]
        if descriptor.space not in (MemorySpace.ARENA, MemorySpace.SCRATCH):
            continue
        ring_rows = None
        if descriptor.space == MemorySpace.SCRATCH:
            ring_rows = int(command_buffer.layout.ring_capacities[buffer])
        placements.append(
            BufferPlacement(
                first_step=step_ids[0],
                last_step=step_ids[-1],
                offset=int(command_buffer.layout.offsets[buffer]),
                bytes=evaluator(descriptor.size) * (ring_rows or 1),
                ring_rows=ring_rows,
            )
        )
    return MemoryPlan(
        code_bytes=sum(map(len, program.code)),
        weight_bytes=program.weights.size,
        working_bytes=int(command_buffer.arena_bytes),
        places=placements,
    )
