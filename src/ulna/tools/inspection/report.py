"""Describes a compiled model: its inputs and outputs, steps, missed optimizations and memory."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import groupby
from typing import Final

from ulna._text import (
    escape_control_characters,
    format_bytes,
    format_count,
    format_key_values,
    format_si,
    format_table,
    truncate_name,
)
from ulna.backends.cpu.runtime import memory_report
from ulna.backends.cpu.runtime.program import Program
from ulna.compiler.specialization import Specialization
from ulna.ir.dims import DimBindings, DimEvaluator
from ulna.ir.types import Quantization, TensorSpec, TensorType
from ulna.runtime.description import StepDescription, describe_steps
from ulna.runtime.model import Model

_MAX_LAYERS_PER_REASON: Final = 2
_GRAPHVIZ_ESCAPES: Final = str.maketrans({"\\": "\\\\", '"': '\\"', "&": "&amp;"})
"""Graphviz interprets backslashes and HTML entities even inside a quoted string."""


@dataclass(frozen=True)
class MissedRewrite:
    """A rewrite whose pattern matched, but whose result would have been incorrect or slower."""

    rule: str
    layer: str
    reason: str


@dataclass(frozen=True)
class ModelReport:
    """The result of `ulna inspect`."""

    inputs: list[TensorSpec]
    outputs: list[TensorSpec]
    metadata: dict[str, str]
    bound_input_types: dict[str, str] = field(metadata={"json_key": "shown_for"})
    """For each input with dynamic dimensions, the type that `steps` and `memory` assume."""
    steps: list[StepDescription]
    missed_rewrites: list[MissedRewrite] = field(metadata={"json_key": "declined"})
    memory: list[memory_report.MemoryPlan]
    """One plan for each `cpu` partition whose dimensions are bound before the inference."""

    def __str__(self) -> str:
        sections = [
            self._format_signature(),
            self._format_steps(),
            self._format_missed_optimizations(),
            format_key_values(self._generate_summary_rows()),
        ]
        return "\n\n".join(filter(None, sections))

    def format_memory_table(self) -> str:
        """List the live range and the location of each intermediate tensor."""
        rows = []
        for plan in self.memory:
            for allocation in plan.places:
                producer = self.steps[allocation.first_step]
                location = "arena"
                if allocation.ring_rows:
                    location = f"ring buffer of {format_count(allocation.ring_rows, 'row')}"
                row = (
                    f"{allocation.first_step}-{allocation.last_step}",
                    location,
                    f"{allocation.offset:,}",
                    format_bytes(allocation.bytes),
                    ", ".join(producer.outputs),
                    truncate_name(producer.name),
                )
                rows.append(row)
        return format_table((">steps", "location", ">offset", ">size", "tensor", "producer"), rows)

    def format_graphviz(self) -> str:
        """Return a graph with a node per step and a cluster per pipeline."""
        lines = ["digraph steps {", '  node [shape=box, style=rounded, fontname="sans-serif"];']
        for step in self.steps:
            heading = f"{step.id}: {truncate_name(step.name)}"
            label = _quote_label([heading, _format_ops(step), step.title, *step.outputs])
            lines.append(f"  s{step.id} [label={label}];")
            lines += [f"  s{source} -> s{step.id};" for source in step.sources]
        for index, pipeline in enumerate(_group_pipelines(self.steps)):
            node_ids = " ".join(f"s{step.id};" for step in pipeline)
            lines.append(f"  subgraph cluster{index} {{ style=dashed; color=gray; {node_ids} }}")
        return "\n".join([*lines, "}\n"])

    def _format_signature(self) -> str:
        rows = [
            (
                direction,
                truncate_name(spec.name, 60),
                _format_type(spec),
                _format_quantization(spec.quantization),
            )
            for direction, specs in (("input", self.inputs), ("output", self.outputs))
            for spec in specs
        ]
        return format_table(("", "", "", ""), rows)

    def _format_steps(self) -> str:
        pipeline_ranges = {
            step.id: f"{pipeline[0].id}-{pipeline[-1].id}"
            for pipeline in _group_pipelines(self.steps)
            for step in pipeline
        }
        rows = [
            (
                step.id,
                pipeline_ranges.get(step.id, ""),
                step.title,
                ", ".join(step.outputs),
                format_si(step.multiply_adds) if step.multiply_adds else "",
                truncate_name(_format_ops(step), 36),
                truncate_name(step.name),
            )
            for step in self.steps
        ]
        header = ">id", "pipeline", "kernel", "output", ">MACs", "fused ops", "layer"
        return format_table(header, rows)

    def _format_missed_optimizations(self) -> str:
        """List backend fallbacks and missed rewrites, grouped by reason."""
        layers_by_reason: dict[str, list[str]] = {}
        for step in self.steps:
            if step.reason:
                layers_by_reason.setdefault(f"unsupported on {step.reason}", []).append(step.name)
        for rewrite in self.missed_rewrites:
            reason = f"missed rewrite {rewrite.rule}: {rewrite.reason}"
            layers_by_reason.setdefault(reason, []).append(rewrite.layer)
        lines = []
        for reason, layers in layers_by_reason.items():
            locations = ", ".join(map(truncate_name, layers[:_MAX_LAYERS_PER_REASON]))
            if len(layers) > _MAX_LAYERS_PER_REASON:
                locations += f" and {len(layers) - _MAX_LAYERS_PER_REASON} more"
            lines += [escape_control_characters(reason), f"  at {locations}"]
        return "\n".join(lines)

    def _generate_summary_rows(self) -> Iterator[tuple[str, str]]:
        for name, tensor_type in self.bound_input_types.items():
            yield "bound input", f"{truncate_name(name)} {tensor_type}"
        step_counts = Counter(step.backend for step in self.steps).items()
        placement = [f"{format_count(count, 'step')} on {name}" for name, count in step_counts]
        yield "placement", ", ".join(placement)
        yield "MACs", format_si(sum(step.multiply_adds for step in self.steps))
        if self.memory:
            yield "code", format_bytes(sum(plan.code_bytes for plan in self.memory))
            yield "weights", format_bytes(sum(plan.weight_bytes for plan in self.memory))
            allocations = [allocation for plan in self.memory for allocation in plan.places]
            ring_buffers = [tensor for tensor in allocations if tensor.ring_rows is not None]
            size = format_bytes(sum(plan.working_bytes for plan in self.memory))
            tensors = format_count(len(allocations), "tensor")
            yield "workspace", f"{size} for {tensors}, {len(ring_buffers)} in ring buffers"
        for key, value in self.metadata.items():
            if value and value.isprintable():
                yield "metadata", f"{truncate_name(key)}: {truncate_name(value, 60)}"


def describe_model(
    model: Model, specialization: Specialization, bound_dims: DimBindings
) -> ModelReport:
    """Describe a specialization of `model`, which may be for other backends or another target."""
    evaluator = DimEvaluator(bound_dims)
    plans = []
    for partition in specialization.partitions:
        program = getattr(partition.executable, "program", None)  # A plug-in's may have none.
        is_bound = all(name in bound_dims for name in partition.dynamic_dims)
        if isinstance(program, Program) and is_bound:
            plans.append(
                memory_report.describe_memory_plan(program, evaluator, partition.first_step)
            )
    bound_input_types = {
        spec.name: str(TensorType(evaluator.evaluate_shape(input_type.shape), input_type.dtype))
        for spec, input_type in zip(model.inputs, specialization.inputs, strict=False)
        if bound_dims and not all(isinstance(dim, int) for dim in spec.shape)
    }
    return ModelReport(
        inputs=model.inputs,
        outputs=model.outputs,
        metadata=model.metadata,
        bound_input_types=bound_input_types,
        steps=describe_steps(specialization.steps, bound_dims),
        missed_rewrites=[MissedRewrite(*fields) for fields in specialization.missed_rewrites],
        memory=plans,
    )


def _group_pipelines(steps: Sequence[StepDescription]) -> list[list[StepDescription]]:
    """Return each sequence of two or more steps that are pipelined over row tiles."""
    groups = groupby(steps, lambda step: (step.backend, step.stage))
    pipelines = [list(group) for (_, pipeline_id), group in groups if pipeline_id is not None]
    return [pipeline for pipeline in pipelines if len(pipeline) > 1]


def _format_ops(step: StepDescription) -> str:
    """Join the fused ops, omitting the Quantize and Dequantize ops around a weighted layer."""
    ops = [op for op in step.ops if not (step.multiply_adds and "quantize" in op.lower())]
    return "+".join(dict.fromkeys(ops))


def _format_type(spec: TensorSpec) -> str:
    dims = ", ".join("?" if dim is None else str(dim) for dim in spec.shape)
    return f"{spec.dtype}, of any shape" if spec.opaque else f"{spec.dtype}[{dims}]"


def _format_quantization(quantization: Quantization | None) -> str:
    if quantization is None:
        return ""
    if isinstance(quantization.scale, tuple):
        return f"{len(quantization.scale)} scales along axis {quantization.axis}"
    return f"scale {quantization.scale:.6g}, zero point {quantization.zero_point}"


def _quote_label(lines: Sequence[str]) -> str:
    """Return the non-empty `lines` as one Graphviz string literal."""
    escaped = [escape_control_characters(line).translate(_GRAPHVIZ_ESCAPES) for line in lines]
    return '"' + "\\n".join(filter(None, escaped)) + '"'
