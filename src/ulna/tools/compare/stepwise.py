"""Compares each step of a compiled model with an oracle: another backend or engine.

The model runs end to end, and the oracle recomputes each step from the model's operands. No
difference propagates: a fault appears at the step that causes it, and rounding errors cannot
accumulate into a false positive.
"""

from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from typing import Final

import numpy as np

from ulna.compiler.pipeline import Compilation
from ulna.compiler.specialization import Step
from ulna.errors import InputError
from ulna.ir.nodes import Placeholder
from ulna.ir.types import Array
from ulna.runtime.model import Model
from ulna.runtime.settings import BackendList, Settings
from ulna.tools.benchmark.peers import PEERS
from ulna.tools.compare import backend_runner, peer_runner
from ulna.tools.compare.report import Comparison, TensorCheck
from ulna.tools.compare.tolerance import (
    FLOAT16_TOLERANCE,
    FLOAT_TOLERANCE,
    compute_allowed_difference,
    compute_relative_error,
    is_quantized_dtype,
    is_within_tolerance,
)
from ulna.tools.io import random_inputs
from ulna.tools.io.random_inputs import Feed

_MAX_INT16_ERROR_LEVELS: Final = 64
"""LiteRT interpolates int16 functions from short lookup tables. This is 0.1% of the range."""
_MAX_DYNAMIC_QUANTIZATION_ERROR: Final = 0.2
"""Dynamic quantization amplifies rounding: two correct runs of int8 BERT differ by up to 0.1."""


def compare_steps(
    model: Model,
    feed: Feed,
    oracle: str = "reference",
    tolerance: float | None = None,
    on_progress: Callable[[str], None] = lambda _: None,
) -> Comparison:
    """Compare `model` with `oracle`, which is a backend name, `onnxruntime` or `litert`.

    `tolerance` is for floats, relative to a tensor's maximum magnitude.
    """
    backend_list = model.engine.backend_list
    if tolerance is None:
        is_16_bit = model.engine.options.precision != "float32"
        tolerance = FLOAT16_TOLERANCE if is_16_bit else FLOAT_TOLERANCE
    comparator = _StepComparator(model, feed, oracle, tolerance)
    on_progress(f"Running {oracle}")
    output_checks = comparator.check_outputs()
    on_progress("Collecting the output of each step")
    tensors = comparator.collect_tensors(on_progress)
    on_progress(f"Recomputing each step on {oracle}")
    checks = [*comparator.check_steps(tensors), *output_checks]
    if not checks:
        raise InputError("the model has no tensors to compare")
    first_divergence = next((check for check in checks if check.is_divergent), None)
    return Comparison((backend_list.backends[0].name, oracle), checks, first_divergence)


class _StepComparator:
    """Holds the state of one comparison."""

    def __init__(self, model: Model, feed: Feed, oracle: str, tolerance: float) -> None:
        engine = model.engine
        if engine.file_origin is None:
            raise InputError("a comparison needs the model's .onnx or .tflite file")
        self._model = model
        self._feed = feed
        self._oracle = oracle
        self._tolerance = tolerance
        self._origin = engine.file_origin
        self._source = engine.source
        self._arguments = random_inputs.prepare_arguments(model, feed)
        specialization, _ = engine.get_specialization(self._arguments)
        self._steps = specialization.steps
        self._outputs = self._run_model([spec.name for spec in model.outputs])

    def collect_tensors(self, on_progress: Callable[[str], None]) -> Feed:
        """Return the model's outputs and the last tensor of each step."""
        names = list({step.id: name for name, step in self._producers.items()}.values())
        tensors = self._run_model([*self._outputs, *names])
        outputs = [tensors[name] for name in self._outputs]
        expected = list(self._outputs.values())
        if not is_within_tolerance(outputs, expected, self._tolerance):
            if self._is_amplified_rounding(outputs, expected):
                return tensors  # The model's own outputs came from slightly different operands.
            # Requesting every tensor changed the plan and masked the fault. Requesting a single
            # tensor leaves the steps before it unchanged.
            for count, name in enumerate(names, 1):
                on_progress(f"Collecting the output of step {count} of {len(names)} separately")
                tensors |= self._run_model([name])
        return tensors | self._outputs

    def check_steps(self, tensors: Feed) -> list[TensorCheck]:
        """Recompute each of `tensors` on the oracle, from the others."""
        if self._oracle in PEERS:
            # Each of a peer's layers may differ by one quantization level, so the layers inside a
            # fused step need exact operands too.
            fused_names = [name for name in self._quantized_names if name not in tensors]
            tensors = tensors | self._recompute_tensors("reference", tensors, fused_names)
        names = [name for name in dict.fromkeys([*self._producers, *tensors]) if name in tensors]
        checks = []
        for name, expected in self._recompute_tensors(self._oracle, tensors, names).items():
            step = self._producers.get(name) or self._steps[-1]
            level_count = self._get_allowed_levels(step, expected)
            allowed = compute_allowed_difference(expected, self._tolerance, level_count)
            checks.append(TensorCheck.from_arrays(name, step, tensors[name], expected, allowed))
        return checks

    def check_outputs(self) -> list[TensorCheck]:
        """Compare two end-to-end runs, since small float errors can accumulate across steps."""
        checks = []
        for name, expected in self._recompute_tensors(
            self._oracle, {}, list(self._outputs)
        ).items():
            allowed = None
            if not self._quantized_names:
                allowed = compute_allowed_difference(expected, self._tolerance)
            actual = self._outputs[name]
            checks.append(TensorCheck.from_arrays(name, None, actual, expected, allowed))
        return checks

    def _is_amplified_rounding(self, outputs: Sequence[Array], expected: Sequence[Array]) -> bool:
        """Return whether dynamic quantization explains the difference between two plans."""
        op_types = {layer.op_type for step in self._steps for layer in step.layers}
        return (
            "DynamicQuantizeLinear" in op_types
            and compute_relative_error(outputs, expected) <= _MAX_DYNAMIC_QUANTIZATION_ERROR
        )

    def _get_allowed_levels(self, step: Step, expected: Array) -> int:
        """Return the number of quantization levels by which an output of `step` may differ."""
        if self._oracle in PEERS:
            return 1 if expected.itemsize == 1 else _MAX_INT16_ERROR_LEVELS
        return 0 if step.is_integer else 1

    @cached_property
    def _producers(self) -> dict[str, Step]:
        """The last step that computes each of the file's tensors, in execution order."""
        tensor_names = peer_runner.get_tensor_names(self._source)
        producers: dict[str, Step] = {}
        for step in self._steps:
            for layer in step.layers:
                if layer.output_name in tensor_names:
                    producers.pop(layer.output_name, None)
                    producers[layer.output_name] = step
        return producers

    @cached_property
    def _quantized_names(self) -> list[str]:
        """The names of the computed tensors that have a quantized dtype."""
        names = list(self._producers)
        compilation = Compilation(self._source, self._model.engine.signature, names)
        graph, _ = compilation.import_for_inputs(self._arguments)
        return [
            name
            for name, node in zip(names, graph.outputs, strict=False)
            if is_quantized_dtype(node.dtype) and not isinstance(node.op, Placeholder)
        ]

    def _run_model(self, output_names: Sequence[str]) -> Feed:
        self._model.reset()
        return _filter_tensors(self._model.run(self._feed, output_names))

    def _recompute_tensors(
        self, engine_name: str, overrides: Feed, output_names: Sequence[str]
    ) -> Feed:
        if not output_names:
            return {}
        outputs: Sequence[object]
        if engine_name in PEERS:
            input_names = [spec.name for spec in self._model.inputs]
            feed = dict(zip(input_names, self._arguments, strict=False))
            outputs = peer_runner.run_with_overrides(
                engine_name, self._origin, self._source, feed, overrides, output_names
            )
        else:
            options = self._model.engine.options
            settings = Settings((engine_name,), options.threads, options.precision)
            backend_list = BackendList.from_settings(settings)
            outputs = backend_runner.run_with_overrides(
                backend_list, self._source, self._arguments, overrides, output_names
            )
        return _filter_tensors(dict(zip(output_names, outputs, strict=False)))


def _filter_tensors(values: Mapping[str, object]) -> Feed:
    """Drop the values that are sequences or maps."""
    return {name: value for name, value in values.items() if isinstance(value, np.ndarray)}
