"""I/O binding on the CPU: input and output buffers that are bound once and reused by many runs."""

from collections.abc import Callable, Sequence
from typing import Any

from ulna.compat.errors import CompatRuntimeError, CompatValueError, translate_errors
from ulna.compat.onnxruntime.devices import OrtDevice, require_cpu_device
from ulna.compat.onnxruntime.values import ElementType, OrtValue, wrap_address
from ulna.ir.types import Array


class BaseBinding:
    """The state and the methods that `IOBinding` and `SessionIOBinding` share."""

    def __init__(self, session: object) -> None:
        self._inputs: dict[str, Array] = {}
        self._outputs: dict[str, OrtValue | None] = {}
        """The buffer of each bound output, or `None` if each run allocates one."""
        self._results: list[OrtValue] = []

    def bind_ortvalue_input(self, name: str, ortvalue: OrtValue) -> None:
        self._inputs[name] = ortvalue.numpy()

    def bind_ortvalue_output(self, name: str, ortvalue: OrtValue) -> None:
        self._outputs[name] = ortvalue

    def get_outputs(self) -> list[OrtValue]:
        return list(self._results)

    def copy_outputs_to_cpu(self) -> list[Array]:
        return [value.numpy().copy() for value in self._results]

    def clear_binding_inputs(self) -> None:
        self._inputs.clear()

    def clear_binding_outputs(self) -> None:
        self._outputs.clear()
        self._results = []

    def synchronize_inputs(self) -> None:
        """Do nothing: host memory needs no synchronization."""

    synchronize_outputs = synchronize_inputs

    def compute_outputs(self, run: Callable[[list[str], dict[str, Array]], list[Array]]) -> None:
        """Store the results of `run(output_names, feed)` in the bound outputs."""
        if not self._outputs:
            raise CompatRuntimeError("the binding has no outputs\n  help: call bind_output first")
        with translate_errors(CompatRuntimeError):
            arrays = run(list(self._outputs), self._inputs)
        self._results = []
        for buffer, array in zip(self._outputs.values(), arrays, strict=True):
            if buffer:
                buffer.update_inplace(array)
            self._results.append(buffer or OrtValue(array))

    def _bind_output_address(
        self,
        name: str,
        element_type: ElementType | None,
        shape: Sequence[int] | None,
        buffer_ptr: int | None,
    ) -> None:
        if buffer_ptr is None:
            self._outputs[name] = None
        elif element_type is None or shape is None:
            raise CompatValueError("buffer_ptr requires element_type and shape")
        else:
            self._outputs[name] = OrtValue(wrap_address(element_type, shape, buffer_ptr))


class IOBinding(BaseBinding):
    """The result of `InferenceSession.io_binding`, which identifies a device by name and id."""

    def bind_cpu_input(self, name: str, arr_on_cpu: Array) -> None:
        self._inputs[name] = arr_on_cpu

    def bind_input(
        self,
        name: str,
        device_type: str,
        device_id: int,
        element_type: ElementType,
        shape: Sequence[int],
        buffer_ptr: int,
    ) -> None:
        require_cpu_device(device_type)
        self._inputs[name] = wrap_address(element_type, shape, buffer_ptr)

    def bind_output(
        self,
        name: str,
        device_type: str = "cpu",
        device_id: int = 0,
        element_type: ElementType | None = None,
        shape: Sequence[int] | None = None,
        buffer_ptr: int | None = None,
    ) -> None:
        require_cpu_device(device_type)
        self._bind_output_address(name, element_type, shape, buffer_ptr)


class SessionIOBinding(BaseBinding):
    """The binding class in `capi`, which identifies a device by an `OrtDevice`."""

    def bind_input(self, name: str, source: Array | OrtDevice, /, *buffer: Any) -> None:
        """Bind the array `source`, or the element type, shape and address `buffer` on a device."""
        if isinstance(source, OrtDevice):
            require_cpu_device(source)
            source = wrap_address(*buffer)
        self._inputs[name] = source

    def bind_output(
        self,
        name: str,
        device: OrtDevice,
        element_type: ElementType | None = None,
        shape: Sequence[int] | None = None,
        buffer_ptr: int | None = None,
    ) -> None:
        require_cpu_device(device)
        self._bind_output_address(name, element_type, shape, buffer_ptr)
