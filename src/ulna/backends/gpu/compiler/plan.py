"""Builds the GPU plan: lowers a graph, fuses it, assigns buffers, and generates the shaders."""

import hashlib
from collections.abc import Mapping, Sequence, Set
from dataclasses import dataclass
from functools import partial
from typing import Final

from ulna.backends.common.buffer_assignment import (
    BufferAssignment,
    ComputeStep,
    ConcatStep,
    OperandSlice,
    OutputCopyStep,
    ReshapeStep,
    Step,
    assign_buffers,
)
from ulna.backends.common.fusion import FusionGroup, fuse_epilogues
from ulna.backends.common.plan_printer import format_buffer_assignment
from ulna.backends.gpu.compiler import lowering
from ulna.backends.gpu.compiler.exactness import find_exact_nodes
from ulna.backends.gpu.kernels.context import Kernel, Layer, LayerCode, LayerTuning
from ulna.backends.gpu.kernels.elementwise import emit_concat, emit_output_copy, emit_reshape
from ulna.backends.gpu.kernels.selection import find_kernel
from ulna.backends.gpu.kernels.views import View
from ulna.backends.gpu.target import MIN_STORAGE_BUFFERS, Target
from ulna.backends.protocol import Task
from ulna.codegen.wgsl.values import LANE_COUNT
from ulna.ir.dims import get_size_hint
from ulna.ir.graph import Graph
from ulna.ir.nodes import Constant, Node
from ulna.ir.rewrite import apply_rules
from ulna.ir.types import FLOAT16, FLOAT32
from ulna.ops.elementwise import Copy
from ulna.ops.generators import Generator
from ulna.ops.reduction import Reduce

MIN_FLOAT16_ELEMENTS: Final = 4096
"""Smaller tensors stay in float32, where they cost little bandwidth."""
MAX_TENSOR_OPERANDS: Final = MIN_STORAGE_BUFFERS - 2
"""A shader binds one more storage buffer for its result, and one for all its constants."""

type Tuning = Mapping[str, Sequence[LayerTuning]]
"""The tuning of each layer of a plan, by the result of `compute_tuning_key`."""


@dataclass(frozen=True)
class GpuPlan:
    """The buffers and shaders that compute a lowered `graph`."""

    graph: Graph
    assignment: BufferAssignment[View]
    layers: tuple[Layer, ...]
    codes: tuple[LayerCode, ...]
    """The shaders of each of `layers`."""

    @property
    def tasks(self) -> list[Task]:
        return [
            Task(layer.group.nodes, *code.label)
            for layer, code in zip(self.layers, self.codes, strict=True)
        ]

    def __str__(self) -> str:
        return format_buffer_assignment(self.assignment)


def build_plan(
    graph: Graph, target: Target, *, use_float16_storage: bool, tuning: Tuning | None = None
) -> GpuPlan:
    """Run the GPU passes on `graph`, all of whose nodes the backend supports."""
    graph = apply_rules(graph, lowering.RULES)
    exact_nodes = find_exact_nodes(graph)
    groups = fuse_epilogues(graph, lambda node: bool(find_kernel(node)), MAX_TENSOR_OPERANDS)
    input_views = [View.allocate_contiguous(node.type) for node in graph.inputs]
    unique_output_views = {node: View.allocate_padded(node.type) for node in graph.outputs}
    output_views = [unique_output_views[node] for node in graph.outputs]
    policy = _GpuBufferPolicy(exact_nodes, use_float16_storage)
    assignment = assign_buffers(graph, groups, input_views, output_views, policy)
    layers = tuple(
        Layer(
            kernel=kernel,
            group=group,
            output=output,
            get_view=assignment.get_view,
            target=target,
            is_exact=not exact_nodes.isdisjoint(group.nodes),
            use_float16_storage=use_float16_storage,
        )
        for kernel, group, output in map(_select_kernel, assignment.steps)
    )
    layer_tunings: Sequence[LayerTuning] = [{}] * len(layers)
    if tuning:
        layer_tunings = tuning.get(compute_tuning_key(layers), layer_tunings)
    codes = tuple(map(Layer.emit_shaders, layers, layer_tunings, strict=True))
    return GpuPlan(graph, assignment, layers, codes)


def compute_tuning_key(layers: Sequence[Layer]) -> str:
    """Hash the ops, types and memory layouts of `layers`, but not the values of their constants."""
    digest = hashlib.sha256()
    for layer in layers:
        layouts = [
            [*map(str, (*view.shape, *view.strides, view.offset)), view.buffer.storage_dtype]
            for view in (layer.output, *map(layer.get_view, layer.operands))
        ]
        ops = [node.op for node in layer.group.nodes]
        digest.update(ascii((ops, layouts, layer.is_exact, layer.use_float16_storage)).encode())
    return digest.hexdigest()


@dataclass(frozen=True)
class _GpuBufferPolicy:
    """Pads every row to a multiple of a `vec4`, the unit in which shaders store."""

    exact_nodes: Set[Node]
    use_float16_storage: bool

    def allocate_intermediate(self, node: Node, anchor: Node | None) -> View:
        is_float16 = (
            self.use_float16_storage
            and node.dtype == FLOAT32
            and node not in self.exact_nodes
            and not (anchor and isinstance(anchor.op, Reduce))  # A sum can overflow float16.
            and get_size_hint(node.type.size) >= MIN_FLOAT16_ELEMENTS
        )
        return View.allocate_padded(node.type, FLOAT16 if is_float16 else None)

    def allocate_constant(self, constant: Constant) -> View:
        return View.from_array(constant.value)

    def allocate_generated(self, op: Generator) -> View:
        return View.from_generator(op)

    def can_write_in_place(self, operand_slice: OperandSlice[View]) -> bool:
        """Whether the slice is aligned, and its last `vec4` overlaps only the parent's padding."""
        channel_count = operand_slice.view.channel_count
        end_channel = operand_slice.start + channel_count
        ends_row = operand_slice.parent.channel_count in (channel_count, end_channel)
        return operand_slice.view.is_aligned and (ends_row or channel_count % LANE_COUNT == 0)

    def select_reshape_output(self, source: View, preferred: View) -> View:
        return preferred


def _select_kernel(step: Step[View]) -> tuple[Kernel, FusionGroup, View]:
    """Return the kernel that executes `step`, the group that it computes, and its output."""
    match step:
        case ComputeStep(group, outputs):
            kernel = find_kernel(group.nodes[0])
            assert kernel is not None
            (output,) = outputs
            return kernel, group, output
        case ConcatStep(node, output, copies):
            return partial(emit_concat, copies), FusionGroup(node), output
        case ReshapeStep(node, output):
            return emit_reshape, FusionGroup(node), output
        case OutputCopyStep(node, output):
            return emit_output_copy, FusionGroup(epilogue=(Copy()(node),)), output
