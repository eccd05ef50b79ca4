"""Assembles shaders into a `Program`: packs their constants, and maps their buffers to pool slots.

A dispatch cannot bind one buffer for both reading and writing, so there is no single arena. Each
tensor occupies a whole device buffer, which tensors with disjoint lifetimes reuse.
"""

from collections.abc import Mapping, Sequence

import numpy as np

from ulna.backends.gpu.kernels.context import LayerCode
from ulna.backends.gpu.kernels.shader import Shader
from ulna.backends.gpu.kernels.views import Buffer, ConstantBuffer, View
from ulna.backends.gpu.runtime.program import (
    CompiledShader,
    GeneratedConstant,
    IndexCheck,
    Program,
    Requirement,
    TensorLocation,
    pack_constant,
)
from ulna.backends.gpu.target import Target
from ulna.ir.dims import Dim, get_size_hint
from ulna.ir.types import Array
from ulna.ops.generators import Generator


def assemble_program(
    codes: Sequence[LayerCode],
    inputs: Sequence[Buffer],
    outputs: Sequence[View],
    target: Target,
    *,
    keep_inputs: bool = False,
) -> Program:
    """Return the program that runs `codes` in order, as one task each.

    With `keep_inputs`, no other buffer reuses an input's slot, so that the shaders can run again.
    """
    shader_uses = [shader.buffers for code in codes for shader in code.shaders]
    used_buffers = {buffer for buffers in shader_uses for buffer in buffers}
    used_inputs = {index: buffer for index, buffer in enumerate(inputs) if buffer in used_buffers}
    runtime_indices = [indices for code in codes for indices in code.runtime_indices]
    downloaded_views = [*outputs, *(indices.view for indices in runtime_indices)]
    final_buffers = [view.buffer for view in downloaded_views]
    if keep_inputs:
        final_buffers += used_inputs.values()
    slots = assign_slots([list(used_inputs.values()), *shader_uses, final_buffers])
    slot_sizes: dict[int, dict[Dim, None]] = {}
    for buffer, slot in slots.items():
        slot_sizes.setdefault(slot, {})[buffer.nbytes] = None
    return Program(
        tasks=tuple(
            tuple(_compile_shader(shader, slots) for shader in code.shaders) for code in codes
        ),
        slot_sizes={slot: tuple(sizes) for slot, sizes in slot_sizes.items()},
        input_slots={index: slots[buffer] for index, buffer in used_inputs.items()},
        outputs=tuple(_locate_view(view, slots) for view in outputs),
        index_checks=tuple(
            IndexCheck(_locate_view(view, slots), axis_size, allow_negative)
            for view, axis_size, allow_negative in runtime_indices
        ),
        requirements=collect_requirements(codes),
        max_submission_operations=target.max_submission_operations,
    )


def collect_requirements(codes: Sequence[LayerCode]) -> tuple[Requirement, ...]:
    """Return the distinct requirements of the shaders of `codes`."""
    shaders = (shader for code in codes for shader in code.shaders)
    return tuple(dict.fromkeys(item for shader in shaders for item in shader.requirements))


def assign_slots(uses: Sequence[Sequence[Buffer]]) -> dict[Buffer, int]:
    """Assign a pool slot to each buffer. `uses` lists the buffers of each step, in order."""
    last_uses = {buffer: step for step, buffers in enumerate(uses) for buffer in buffers}
    slots: dict[Buffer, int] = {}
    capacities: list[int] = []
    free_slots: set[int] = set()
    for step, buffers in enumerate(uses):
        for buffer in buffers:
            if buffer in slots:
                continue
            size = get_size_hint(buffer.nbytes)
            if not free_slots:
                free_slots.add(len(capacities))
                capacities.append(size)
            slot = _select_best_fit(free_slots, capacities, size)
            free_slots.remove(slot)
            slots[buffer] = slot
            capacities[slot] = max(capacities[slot], size)
        free_slots.update(slots[buffer] for buffer in buffers if last_uses[buffer] == step)
    return slots


def _select_best_fit(free_slots: set[int], capacities: Sequence[int], size: int) -> int:
    """Select the smallest slot that holds `size` bytes, or else the largest."""
    return min(
        free_slots, key=lambda slot: (capacities[slot] < size, abs(capacities[slot] - size), slot)
    )


def _locate_view(view: View, slots: Mapping[Buffer, int]) -> TensorLocation:
    return TensorLocation(
        slot=slots[view.buffer],
        buffer_bytes=view.buffer.nbytes,
        shape=view.shape,
        strides=view.strides,
        offset=view.offset,
        dtype=view.buffer.storage_dtype,
    )


def _compile_shader(shader: Shader, slots: Mapping[Buffer, int]) -> CompiledShader:
    return CompiledShader(
        source=shader.source,
        slots=tuple(slots[buffer] for buffer in shader.buffers),
        constants=tuple(map(_compile_constant, shader.constants)),
        uniform_dims=shader.uniform_dims,
        workgroup_count=shader.workgroup_count,
        operation_count=shader.operation_count,
    )


def _compile_constant(buffer: ConstantBuffer) -> Array | GeneratedConstant:
    if not isinstance(buffer.content, Generator):
        return pack_constant(buffer.content(), buffer.storage_dtype)
    if buffer.content.get_dynamic_dims():
        return GeneratedConstant(buffer.content, buffer.storage_dtype)
    return pack_constant(np.asarray(buffer.content.evaluate()), buffer.storage_dtype)
