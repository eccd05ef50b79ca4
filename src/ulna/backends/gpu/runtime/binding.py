"""Uploads a program to a device, and binds it to concrete dimensions."""

import dataclasses
import weakref
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import lru_cache, partial
from typing import Final, NamedTuple

import numpy as np
import wgpu

from ulna._limits import limits
from ulna.backends.gpu.runtime.device import BUFFER_ALIGNMENT_BYTES, Device
from ulna.backends.gpu.runtime.program import (
    CompiledShader,
    GeneratedConstant,
    Program,
    TensorLocation,
    find_static_violation,
    find_violation,
)
from ulna.backends.gpu.target import MAX_WORKGROUPS_PER_AXIS
from ulna.errors import BackendError
from ulna.ir.dims import DimEvaluator
from ulna.ir.types import INT32, Array, DType

_MAX_BINDINGS: Final = 32
_MAX_SHARED_DOWNLOAD_BYTES: Final = 64 << 20
"""Each mapping costs host time, so tensors share a download buffer up to this size."""


class Dispatch(NamedTuple):
    pipeline: wgpu.GPUComputePipeline
    bind_group: wgpu.GPUBindGroup
    workgroup_counts: tuple[int, int]
    operation_count: int


class Download(NamedTuple):
    """Copies the first `size` bytes of `source` to `destination`, which the host can map."""

    source: wgpu.GPUBuffer
    size: int
    destination: wgpu.GPUBuffer
    destination_offset: int
    shape: tuple[int, ...]
    dtype: DType
    offset_bytes: int
    strides_bytes: tuple[int, ...]

    def read_array(self) -> Array:
        """Copy the tensor out of `destination`, which must be mapped."""
        if 0 in self.shape:
            return np.empty(self.shape, self.dtype)
        memory = self.destination.read_mapped(self.destination_offset, self.size, copy=False)
        return np.ndarray(
            self.shape, self.dtype, memory, self.offset_bytes, self.strides_bytes
        ).copy()


@dataclass
class Binding:
    """The device objects that run a program at one set of dimensions."""

    input_buffers: dict[int, wgpu.GPUBuffer]
    tasks: list[list[Dispatch]]
    downloads: list[Download]
    """The outputs, followed by the indices to validate."""
    has_run: bool = False
    next_commands: list[wgpu.GPUCommandBuffer] = field(default_factory=list)
    """The command buffers of the next run, if an earlier run has encoded them."""


class _DeviceShader(NamedTuple):
    pipeline: wgpu.GPUComputePipeline
    constant_buffer: wgpu.GPUBuffer | None
    """`None` if the shader has no constants, or if they depend on dynamic dimensions."""
    shader: CompiledShader
    """Without the constants that are in `constant_buffer`."""


class DeviceProgram:
    """A program's pipelines, constants and buffer pool. The pool grows to fit the largest binding.

    The caller holds the device's lock.
    """

    def __init__(self, program: Program, device: Device) -> None:
        _raise_for_violation(find_static_violation(program.requirements))
        self._device = device
        self._tasks = [list(map(self._upload_shader, shaders)) for shaders in program.tasks]
        self.program = dataclasses.replace(program, tasks=())
        self._pool: dict[int, wgpu.GPUBuffer] = {}
        self._download_pool: dict[int, wgpu.GPUBuffer] = {}
        # A reference cycle would leave the buffers to the garbage collector, outside the lock.
        create_binding = partial(DeviceProgram._create_binding, weakref.proxy(self))
        self.get_binding = lru_cache(_MAX_BINDINGS)(create_binding)

    def release_buffers(self) -> None:
        """Release everything except the pipelines and the constants."""
        self.get_binding.cache_clear()
        self._pool.clear()
        self._download_pool.clear()

    def _upload_shader(self, shader: CompiledShader) -> _DeviceShader:
        pipeline = self._device.get_pipeline(shader.source)
        if any(isinstance(constant, GeneratedConstant) for constant in shader.constants):
            return _DeviceShader(pipeline, None, shader)
        constant_buffer = self._upload_constants(shader, DimEvaluator({}))
        return _DeviceShader(pipeline, constant_buffer, shader._replace(constants=()))

    def _upload_constants(
        self, shader: CompiledShader, evaluate: DimEvaluator
    ) -> wgpu.GPUBuffer | None:
        arrays = [
            constant.pack(evaluate) if isinstance(constant, GeneratedConstant) else constant
            for constant in shader.constants
        ]
        return self._device.upload_arrays(arrays, "STORAGE") if arrays else None

    def _create_binding(self, dim_bindings: tuple[tuple[str, int], ...]) -> Binding:
        program = self.program
        evaluate = DimEvaluator(dict(dim_bindings))
        _raise_for_violation(find_violation(program.requirements, evaluate))
        sizes = {slot: max(map(evaluate, dims)) for slot, dims in program.slot_sizes.items()}
        limits.enforce("memory", sum(sizes.values()), "the working memory in bytes")
        for slot, size in sizes.items():
            self._reserve_buffer(self._pool, slot, size, "STORAGE|COPY_SRC|COPY_DST")
        locations = [*program.outputs, *(check.indices for check in program.index_checks)]
        return Binding(
            input_buffers={index: self._pool[slot] for index, slot in program.input_slots.items()},
            tasks=[
                [self._bind_shader(shader, evaluate) for shader in task] for task in self._tasks
            ],
            downloads=list(self._bind_downloads(locations, evaluate)),
        )

    def _reserve_buffer(
        self, pool: dict[int, wgpu.GPUBuffer], slot: int, size: int, usage: str
    ) -> None:
        if slot not in pool or pool[slot].size < size:
            self.get_binding.cache_clear()  # Older bindings would keep the smaller buffer alive.
            pool[slot] = self._device.create_buffer(size, usage)

    def _bind_downloads(
        self, locations: Sequence[TensorLocation], evaluate: DimEvaluator
    ) -> Iterator[Download]:
        sizes = [evaluate(location.buffer_bytes) for location in locations]
        sizes = [size + -size % BUFFER_ALIGNMENT_BYTES for size in sizes]
        for slot, indices in enumerate(split_by_budget(sizes, _MAX_SHARED_DOWNLOAD_BYTES)):
            slot_size = sum(sizes[index] for index in indices)
            self._reserve_buffer(self._download_pool, slot, slot_size, "MAP_READ|COPY_DST")
            destination_offset = 0
            for index in indices:
                location = locations[index]
                itemsize = location.dtype.itemsize
                strides = evaluate.evaluate_shape(location.strides)
                yield Download(
                    source=self._pool[location.slot],
                    size=sizes[index],
                    destination=self._download_pool[slot],
                    destination_offset=destination_offset,
                    shape=evaluate.evaluate_shape(location.shape),
                    dtype=location.dtype,
                    offset_bytes=evaluate(location.offset) * itemsize,
                    strides_bytes=tuple(stride * itemsize for stride in strides),
                )
                destination_offset += sizes[index]

    def _bind_shader(self, device_shader: _DeviceShader, evaluate: DimEvaluator) -> Dispatch:
        pipeline, constant_buffer, shader = device_shader
        buffers = [self._pool[slot] for slot in shader.slots]
        if constant_buffer := constant_buffer or self._upload_constants(shader, evaluate):
            buffers.append(constant_buffer)
        if shader.uniform_dims:
            dims = np.array(evaluate.evaluate_shape(shader.uniform_dims)).astype(INT32)
            buffers.append(self._device.upload_arrays([dims], "UNIFORM"))
        bind_group = self._device.handle.create_bind_group(
            layout=pipeline.get_bind_group_layout(0),
            entries=[
                {"binding": index, "resource": {"buffer": buffer}}
                for index, buffer in enumerate(buffers)
            ],
        )
        workgroup_count = evaluate(shader.workgroup_count)
        y_count = max(-(-workgroup_count // MAX_WORKGROUPS_PER_AXIS), 1)
        x_count = -(-workgroup_count // y_count)
        return Dispatch(pipeline, bind_group, (x_count, y_count), evaluate(shader.operation_count))


def split_by_budget(costs: Sequence[int], budget: int | None) -> list[range]:
    """Split the indices of `costs` into runs that cost at most `budget`, or have one element."""
    starts = [0]
    accumulated_cost = 0
    for index, cost in enumerate(costs):
        accumulated_cost += cost
        if budget is not None and accumulated_cost > budget and index > starts[-1]:
            starts.append(index)
            accumulated_cost = cost
    return list(map(range, starts, [*starts[1:], len(costs)], strict=True))


def _raise_for_violation(violation: str | None) -> None:
    if violation:
        raise BackendError(
            f"the GPU cannot run the model at this size: {violation}\n"
            "  help: load the model with static `shapes`, so that another backend takes such layers"
        )
