"""Formats views and buffer assignments as text, for dumps and tests."""

from collections.abc import Iterable

from ulna.backends.common.buffer_assignment import (
    BufferAssignment,
    ComputeStep,
    ConcatStep,
    OutputCopyStep,
    ReshapeStep,
    Step,
)
from ulna.backends.common.strided_view import StridedView, compute_contiguous_strides
from ulna.ir.nodes import Node


class ViewFormatter:
    """Formats views, naming their buffers `@in0`, `@out0`, or `@0`, `@1`... by first use."""

    def __init__(self, inputs: Iterable[StridedView], outputs: Iterable[StridedView]) -> None:
        self._io_names = {view.buffer: f"@in{index}" for index, view in enumerate(inputs)}
        self._io_names |= {view.buffer: f"@out{index}" for index, view in enumerate(outputs)}
        self._indices: dict[object, int] = {}

    def get_buffer_name(self, buffer: object) -> str:
        if buffer in self._io_names:
            return self._io_names[buffer]
        return f"@{self._indices.setdefault(buffer, len(self._indices))}"

    def format_view(self, view: StridedView) -> str:
        """Format `view`, omitting a zero offset and row-major strides."""
        text = f"{self.get_buffer_name(view.buffer)} {view.type}"
        if view.offset != 0:
            text += f" offset={view.offset}"
        axes = zip(view.shape, view.strides, compute_contiguous_strides(view.shape), strict=True)
        if any(size != 1 and stride != row_major for size, stride, row_major in axes):
            text += f" strides=({', '.join(map(str, view.strides))})"
        return text


def format_op_names(nodes: Iterable[Node]) -> str:
    return " + ".join(type(node.op).__name__ for node in nodes)


def format_buffer_assignment[V: StridedView](assignment: BufferAssignment[V]) -> str:
    """Format each step of `assignment`, with the views that it reads and writes."""
    formatter = ViewFormatter(assignment.inputs, assignment.outputs)
    lines = []
    for index, step in enumerate(assignment.steps):
        title, operands, outputs = _describe_step(step)
        lines.append(f"step {index}: {title}")
        lines += [f"  read  {formatter.format_view(assignment.get_view(x))}" for x in operands]
        lines += [f"  write {formatter.format_view(view)}" for view in outputs]
    return "\n".join(lines)


def _describe_step[V: StridedView](step: Step[V]) -> tuple[str, list[Node], list[V]]:
    """Return the title of `step`, the nodes that it reads, and the views that it writes."""
    match step:
        case ComputeStep(group, outputs):
            anchor_operands = group.anchor.inputs if group.anchor else ()
            return format_op_names(group.nodes), [*anchor_operands, *group.operands], [*outputs]
        case ConcatStep(copies=copies):
            operands = [copy.operand for copy in copies]
            return "copy for Concat", operands, [copy.view for copy in copies]
        case ReshapeStep(node, output):
            return "copy for Reshape", [*node.inputs], [output]
        case OutputCopyStep(node, output):
            return "copy to output", [node], [output]
