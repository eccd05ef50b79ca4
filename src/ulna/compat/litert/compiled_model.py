"""LiteRT's `CompiledModel`, which runs a signature on `TensorBuffer`s."""

import os
from collections.abc import Mapping, Sequence
from typing import Any, Final, NamedTuple, Self

import numpy as np

from ulna.compat.errors import CompatRuntimeError, CompatValueError
from ulna.compat.litert.context import ModelContext
from ulna.compat.litert.environment import Environment, EnvironmentOptions
from ulna.compat.litert.hardware_accelerator import HardwareAccelerator
from ulna.compat.litert.model_info import ModelInfo, SignatureInfo
from ulna.compat.litert.options import CpuKernelMode, CpuOptions, GpuOptions, Options
from ulna.compat.litert.subgraph import Subgraph, create_subgraphs
from ulna.compat.litert.tensor_buffer import TensorBuffer
from ulna.ir.types import Array, DType

__all__ = [
    "CompiledModel",
    "CpuKernelMode",
    "CpuOptions",
    "Environment",
    "EnvironmentOptions",
    "GpuOptions",
    "HardwareAccelerator",
    "Options",
    "TensorBuffer",
]

_PLACEHOLDER_KEY: Final = "<placeholder signature>"
"""The key by which LiteRT presents subgraph 0 of a file that has no signatures."""
_HOST_MEMORY_BUFFER_TYPE: Final = 1


class _EntryPoint(NamedTuple):
    """A signature. `inputs` and `outputs` map its names to the tensor indices of `subgraph`."""

    key: str
    subgraph: Subgraph
    inputs: dict[str, int]
    outputs: dict[str, int]

    def get_tensor_type(self, index: int) -> tuple[tuple[int, ...], DType]:
        """Return the shape and dtype of a tensor. This compiles the subgraph if necessary."""
        self.subgraph.allocate_tensors()
        array = self.subgraph.get_tensor(index)
        return array.shape, array.dtype

    def create_buffer(self, index: int) -> TensorBuffer:
        return TensorBuffer(np.zeros(*self.get_tensor_type(index)))

    def get_buffer_requirements(self, index: int) -> dict[str, Any]:
        self.subgraph.allocate_tensors()
        byte_count = self.subgraph.get_tensor(index).nbytes
        return {"buffer_size": byte_count, "supported_types": [_HOST_MEMORY_BUFFER_TYPE]}

    def get_details(self, indices: Mapping[str, int]) -> dict[str, dict[str, Any]]:
        details = {}
        for name, index in indices.items():
            shape, dtype = self.get_tensor_type(index)
            details[name] = {
                "name": self.subgraph.get_tensor_details(index)["name"],
                "index": index,
                "dtype": dtype.name,
                "shape": list(shape),
            }
        return details

    def run(self, inputs: Sequence[TensorBuffer], outputs: Sequence[TensorBuffer]) -> None:
        if (len(inputs), len(outputs)) != (len(self.inputs), len(self.outputs)):
            raise CompatRuntimeError(
                f"signature {self.key!r} takes {len(self.inputs)} input and {len(self.outputs)}"
                f" output buffers, but got {len(inputs)} and {len(outputs)}"
            )
        self.subgraph.allocate_tensors()
        for index, buffer in zip(self.inputs.values(), inputs, strict=True):
            self.subgraph.set_tensor(index, self._view_buffer(buffer, index))
        self.subgraph.invoke()
        for index, buffer in zip(self.outputs.values(), outputs, strict=True):
            self._view_buffer(buffer, index)[...] = self.subgraph.get_tensor(index)

    def _view_buffer(self, buffer: TensorBuffer, index: int) -> Array:
        """Return a view of `buffer` with the current shape of tensor `index`."""
        tensor = self.subgraph.get_tensor(index)
        if buffer.array.dtype != tensor.dtype:
            raise CompatRuntimeError(
                f"tensor {index} is {tensor.dtype}, but its buffer is {buffer.array.dtype}"
            )
        return buffer.get_prefix(tensor.size, tensor.dtype).reshape(tensor.shape)


class CompiledModel:
    """A TFLite model. Each signature is compiled when it is first used."""

    def __init__(self, context: ModelContext, environment: Environment) -> None:
        self.environment = environment
        subgraphs = create_subgraphs(context)
        signatures = context.info.signatures or _make_placeholder_signature(context.info)
        self._entry_points = [
            _EntryPoint(
                key=key,
                subgraph=subgraphs[subgraph_index],
                inputs=_sort_names(inputs, context.info.subgraphs[subgraph_index].inputs),
                outputs=_sort_names(outputs, context.info.subgraphs[subgraph_index].outputs),
            )
            for key, (subgraph_index, inputs, outputs) in signatures.items()
        ]

    @classmethod
    def from_file(
        cls,
        model_path: str | os.PathLike[str] | bytes,
        hardware_accel: HardwareAccelerator | None = None,
        environment: Environment | None = None,
        options: Options | None = None,
    ) -> Self:
        if options is not None and hardware_accel is not None:
            raise CompatValueError("pass either options or hardware_accel, not both")
        if options is None:
            options = Options() if hardware_accel is None else Options(hardware_accel)
        load_options = options.to_load_options()
        context = ModelContext.from_source(model_path, load_options, CompatRuntimeError)
        return cls(context, environment or Environment.create())

    @classmethod
    def from_buffer(
        cls,
        model_data: bytes,
        hardware_accel: HardwareAccelerator | None = None,
        environment: Environment | None = None,
        options: Options | None = None,
    ) -> Self:
        return cls.from_file(model_data, hardware_accel, environment, options)

    def close(self) -> None:
        self._entry_points = []

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def get_num_signatures(self) -> int:
        return len(self._entry_points)

    def get_signature_list(self) -> dict[str, dict[str, list[str]]]:
        return {
            entry.key: {"inputs": list(entry.inputs), "outputs": list(entry.outputs)}
            for entry in self._entry_points
        }

    def get_signature_by_index(self, index: int) -> dict[str, Any]:
        entry = self._get_by_index(index)
        return {"key": entry.key, "inputs": list(entry.inputs), "outputs": list(entry.outputs)}

    def get_signature_index(self, key: str) -> int:
        """Return the index of the signature `key`, or -1 if there is none."""
        keys = [entry.key for entry in self._entry_points]
        return keys.index(key) if key in keys else -1

    def get_input_tensor_details(self, signature_key: str) -> dict[str, dict[str, Any]]:
        entry = self._get_by_key(signature_key)
        return entry.get_details(entry.inputs)

    def get_output_tensor_details(self, signature_key: str) -> dict[str, dict[str, Any]]:
        entry = self._get_by_key(signature_key)
        return entry.get_details(entry.outputs)

    def get_input_buffer_requirements(
        self, input_index: int, signature_index: int = 0
    ) -> dict[str, Any]:
        entry = self._get_by_index(signature_index)
        return entry.get_buffer_requirements(_get_by_position(entry.inputs, input_index))

    def get_output_buffer_requirements(
        self, output_index: int, signature_index: int = 0
    ) -> dict[str, Any]:
        entry = self._get_by_index(signature_index)
        return entry.get_buffer_requirements(_get_by_position(entry.outputs, output_index))

    def is_fully_accelerated(self) -> bool:
        """Return whether no step falls back to the reference backend."""
        return "reference" not in self._collect_backend_names()

    def is_non_cpu_fully_accelerated(self) -> bool:
        return self._collect_backend_names().isdisjoint({"cpu", "reference"})

    def create_input_buffers(self, signature_index: int) -> list[TensorBuffer]:
        entry = self._get_by_index(signature_index)
        return list(map(entry.create_buffer, entry.inputs.values()))

    def create_output_buffers(self, signature_index: int) -> list[TensorBuffer]:
        entry = self._get_by_index(signature_index)
        return list(map(entry.create_buffer, entry.outputs.values()))

    def create_input_buffer_by_name(self, signature_key: str, input_name: str) -> TensorBuffer:
        entry = self._get_by_key(signature_key)
        return entry.create_buffer(_get_by_name(entry.inputs, input_name, "input"))

    def create_output_buffer_by_name(self, signature_key: str, output_name: str) -> TensorBuffer:
        entry = self._get_by_key(signature_key)
        return entry.create_buffer(_get_by_name(entry.outputs, output_name, "output"))

    def resize_input_tensor(
        self, input_index: int, dims: Sequence[int], signature_index: int = 0, strict: bool = True
    ) -> None:
        entry = self._get_by_index(signature_index)
        tensor_index = _get_by_position(entry.inputs, input_index)
        entry.subgraph.resize_input(tensor_index, tuple(map(int, dims)), strict=strict)

    def resize_input_tensor_by_name(
        self, signature_key: str, input_name: str, dims: Sequence[int], strict: bool = True
    ) -> None:
        input_names = self.get_signature_list().get(signature_key, {}).get("inputs", [])
        if input_name not in input_names:
            raise CompatValueError(f"there is no input {input_name!r} in {signature_key!r}")
        signature_index = self.get_signature_index(signature_key)
        self.resize_input_tensor(input_names.index(input_name), dims, signature_index, strict)

    def run_by_index(
        self,
        signature_index: int,
        input_buffers: Sequence[TensorBuffer],
        output_buffers: Sequence[TensorBuffer],
    ) -> None:
        self._get_by_index(signature_index).run(input_buffers, output_buffers)

    def run_by_name(
        self,
        signature_key: str,
        input_map: Mapping[str, TensorBuffer],
        output_map: Mapping[str, TensorBuffer],
    ) -> None:
        entry = self._get_by_key(signature_key)
        inputs = [_get_by_name(input_map, name, "input buffer") for name in entry.inputs]
        outputs = [_get_by_name(output_map, name, "output buffer") for name in entry.outputs]
        entry.run(inputs, outputs)

    def _get_by_index(self, index: int) -> _EntryPoint:
        if not self._entry_points:
            raise CompatRuntimeError("the model is closed")
        if not 0 <= index < len(self._entry_points):
            raise CompatRuntimeError(
                f"signature_index is {index}, but the model has {len(self._entry_points)}"
            )
        return self._entry_points[index]

    def _get_by_key(self, key: str) -> _EntryPoint:
        return _get_by_name({entry.key: entry for entry in self._entry_points}, key, "signature")

    def _collect_backend_names(self) -> set[str]:
        for entry in self._entry_points:
            entry.subgraph.allocate_tensors()
        return {step.backend for entry in self._entry_points for step in entry.subgraph.steps}


def _make_placeholder_signature(info: ModelInfo) -> dict[str, SignatureInfo]:
    tensors, inputs, outputs, _ = info.subgraphs[0]
    signature = SignatureInfo(
        subgraph_index=0,
        inputs={tensors[index].unique_name: index for index in inputs},
        outputs={tensors[index].unique_name: index for index in outputs},
    )
    return {_PLACEHOLDER_KEY: signature}


def _sort_names(indices_by_name: Mapping[str, int], order: Sequence[int]) -> dict[str, int]:
    """LiteRT lists a signature's tensors in the subgraph's `order`, not in the signature's."""
    positions = {index: position for position, index in enumerate(order)}
    items = sorted(indices_by_name.items(), key=lambda item: positions.get(item[1], len(order)))
    return dict(items)


def _get_by_name[T](items: Mapping[str, T], name: str, description: str) -> T:
    if name not in items:
        raise CompatRuntimeError(f"there is no {description} {name!r}, only {list(items)}")
    return items[name]


def _get_by_position(tensor_indices: Mapping[str, int], position: int) -> int:
    if not 0 <= position < len(tensor_indices):
        raise CompatRuntimeError(f"index {position} is out of range for {list(tensor_indices)}")
    return list(tensor_indices.values())[position]
