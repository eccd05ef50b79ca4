"""Loops with loop-carried values and scan outputs, as in ONNX's `Loop` and `Scan`."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from ulna._limits import limits
from ulna.errors import InputError
from ulna.ir.source import Subgraph
from ulna.ir.types import INT64, Array, TensorType
from ulna.ops.control import ControlFlowOp, extract_scalar, to_bool


class ScanAxis(NamedTuple):
    """The axis of a scan input or output that the iterations index, and its direction."""

    axis: int = 0
    is_reversed: bool = False


@dataclass(frozen=True)
class ScanningLoop(ControlFlowOp):
    """A loop whose body returns the next loop-carried values, then a slice of each scan output."""

    body: Subgraph
    carried_count: int

    def _append_slices(self, iterations: list[Sequence[Any]], slices: Sequence[Any]) -> None:
        """Record the scan output slices of one iteration, and enforce the limits."""
        iterations.append(slices)
        limits.enforce("loop_trips", len(iterations), "the number of iterations of a loop")
        iteration_bytes = sum(x.nbytes for x in slices if isinstance(x, np.ndarray | np.generic))
        byte_count = len(iterations) * iteration_bytes
        limits.enforce("memory", byte_count, "the size of a loop's results in bytes")

    def _stack_scan_outputs(
        self, iterations: Sequence[Sequence[Any]], scan_axes: Sequence[ScanAxis]
    ) -> list[Array]:
        outputs = zip(self.results[self.carried_count :], scan_axes, strict=True)
        return [
            _stack_slices([slices[index] for slices in iterations], output_type, scan_axis)
            for index, (output_type, scan_axis) in enumerate(outputs)
        ]


@dataclass(frozen=True)
class Loop(ScanningLoop):
    """Operands: the trip count, the condition, the loop-carried values, and captured values.

    The body takes the iteration index in place of the trip count, and returns the condition first.
    """

    counter_shape: tuple[int, ...]

    def evaluate(self, trip_count: Array, condition: Array, *operands: Any) -> tuple[Any, ...]:
        carried_values = list(operands[: self.carried_count])
        captured_values = operands[self.carried_count :]
        iterations: list[Sequence[Any]] = []
        max_iteration_count = extract_scalar(trip_count, "a loop's trip count")
        while len(iterations) < max_iteration_count and to_bool(condition):
            index = np.full(self.counter_shape, len(iterations), INT64)
            condition, *results = self.body.run(index, condition, *carried_values, *captured_values)
            carried_values = results[: self.carried_count]
            self._append_slices(iterations, results[self.carried_count :])
        scan_axes = [ScanAxis()] * (len(self.results) - self.carried_count)
        return *carried_values, *self._stack_scan_outputs(iterations, scan_axes)


@dataclass(frozen=True)
class Scan(ScanningLoop):
    """Operands: the loop-carried values, the scan inputs, and the values that the body captures."""

    input_axes: tuple[ScanAxis, ...]
    output_axes: tuple[ScanAxis, ...]

    def evaluate(self, *operands: Any) -> tuple[Any, ...]:
        captures_start = self.carried_count + len(self.input_axes)
        carried_values = operands[: self.carried_count]
        scan_operands = operands[self.carried_count : captures_start]
        scan_inputs = list(map(_move_scan_axis_first, scan_operands, self.input_axes, strict=True))
        lengths = {len(scan_input) for scan_input in scan_inputs}
        if len(lengths) != 1:
            raise InputError(f"the inputs of a scan differ in length: {sorted(lengths)}")
        iterations: list[Sequence[Any]] = []
        for index in range(len(scan_inputs[0])):
            slices = (scan_input[index, ...] for scan_input in scan_inputs)
            results = tuple(self.body.run(*carried_values, *slices, *operands[captures_start:]))
            carried_values = results[: self.carried_count]
            self._append_slices(iterations, results[self.carried_count :])
        return *carried_values, *self._stack_scan_outputs(iterations, self.output_axes)


def _move_scan_axis_first(x: object, scan_axis: ScanAxis) -> Array:
    if not isinstance(x, np.ndarray) or not -x.ndim <= scan_axis.axis < x.ndim:
        raise InputError(f"an input of a scan has no axis {scan_axis.axis}")
    slices = np.moveaxis(x, scan_axis.axis, 0)
    return slices[::-1] if scan_axis.is_reversed else slices


def _stack_slices(slices: list[Array], output_type: TensorType, scan_axis: ScanAxis) -> Array:
    if not slices:
        shape = [size if isinstance(size, int) else 0 for size in output_type.shape]
        return np.empty(shape or [0], output_type.dtype)
    try:
        return np.stack(slices[::-1] if scan_axis.is_reversed else slices, scan_axis.axis)
    except ValueError as error:
        raise InputError(
            f"the results of a loop's iterations cannot be stacked: {error}"
        ) from error
