"""Kernel configuration: constructs the kernels of each step, and inserts the copies they need."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from functools import cache

from ulna.backends.common.buffer_assignment import (
    BufferAssignment,
    ComputeStep,
    ConcatStep,
    OutputCopyStep,
    ReshapeStep,
    Step,
)
from ulna.backends.common.fusion import FusionGroup
from ulna.backends.cpu.compiler.buffer_policy import allocate_generated_view
from ulna.backends.cpu.compiler.kernel_selection import KernelSelection
from ulna.backends.cpu.kernels.base import Kernel
from ulna.backends.cpu.kernels.elementwise import ElementwiseKernel
from ulna.backends.cpu.kernels.views import NO_CONSTRAINT, LayoutConstraint, View
from ulna.backends.cpu.runtime.program import MemorySpace
from ulna.codegen.llvm.target import Target
from ulna.ir.dims import Shape
from ulna.ir.nodes import Input, Node, Op
from ulna.ir.types import Array, TensorType
from ulna.ops.elementwise import Copy


def configure_kernels(
    assignment: BufferAssignment[View],
    selection: KernelSelection,
    target: Target,
    *,
    use_float16_storage: bool,
) -> tuple[Kernel, ...]:
    """Return the kernels that execute the steps of `assignment`, in order of execution."""
    configurator = _KernelConfigurator(assignment, selection, target, use_float16_storage)
    for step in assignment.steps:
        configurator.add_step(step)
    return tuple(configurator.kernels)


class _KernelConfigurator:
    """The state of `configure_kernels`: the kernels so far, and the buffers that they share."""

    def __init__(
        self,
        assignment: BufferAssignment[View],
        selection: KernelSelection,
        target: Target,
        use_float16_storage: bool,
    ) -> None:
        self.assignment = assignment
        self.target = target
        self.use_float16_storage = use_float16_storage
        self.kernels: list[Kernel] = []
        self.get_generated_view = cache(allocate_generated_view)
        self._selection = selection
        self._copies: dict[tuple[View, LayoutConstraint], View] = {}

    def add_step(self, step: Step[View]) -> None:
        get_view = self.assignment.get_view
        match step:
            case ComputeStep(group, outputs):
                self._add_kernel(self._selection[group.nodes[0]], group, outputs, {})
            case ConcatStep(copies=copies):
                for copy in copies:
                    self._add_copy(get_view(copy.operand), copy.view)
            case ReshapeStep(node, output):
                source = get_view(node.inputs[0])
                destination = output.try_reshape(source.shape)
                assert destination is not None
                self._add_copy(source, destination)
            case OutputCopyStep(node, output):
                self._add_copy(get_view(node), output)

    def get_or_add_copy(self, view: View, constraint: LayoutConstraint) -> View:
        """Return a copy of `view` that satisfies `constraint`. Equal requests share one copy."""
        if (view, constraint) not in self._copies:
            storage_format = constraint.storage_format or view.storage_format
            layout = dataclasses.replace(constraint, storage_format=storage_format)
            copy = View.allocate(MemorySpace.ARENA, view.type, layout)
            self._add_copy(view, copy)
            self._copies[view, constraint] = copy
        return self._copies[view, constraint]

    def _add_copy(self, source: View, destination: View) -> None:
        placeholder = Input("source", source.type)
        group = FusionGroup(epilogue=(Copy()(placeholder),))
        self._add_kernel(ElementwiseKernel, group, [destination], {placeholder: source})

    def _add_kernel(
        self,
        kernel_class: type[Kernel],
        group: FusionGroup,
        outputs: Sequence[View],
        placeholder_views: Mapping[Node, View],
    ) -> None:
        allocator = _KernelAllocator(self, {group.result: outputs}, placeholder_views)
        self.kernels.append(kernel_class(group, allocator))
        allocator.close()


class _KernelAllocator:
    """The `BufferAllocator` of one kernel. It is closed once that kernel is constructed."""

    def __init__(
        self,
        configurator: _KernelConfigurator,
        output_views: Mapping[Node, Sequence[View]],
        placeholder_views: Mapping[Node, View],
    ) -> None:
        self.target = configurator.target
        self.use_float16_storage = configurator.use_float16_storage
        self._open_configurator: _KernelConfigurator | None = configurator
        self._output_views = output_views
        self._placeholder_views = placeholder_views

    def close(self) -> None:
        self._open_configurator = None

    def get_view(self, node: Node, constraint: LayoutConstraint = NO_CONSTRAINT) -> View:
        view = self._placeholder_views.get(node) or self._configurator.assignment.get_view(node)
        return self.satisfy_constraint(view, constraint)

    def satisfy_constraint(self, view: View, constraint: LayoutConstraint) -> View:
        return view if view.satisfies(constraint) else self.copy_view(view, constraint)

    def copy_view(self, view: View, constraint: LayoutConstraint = NO_CONSTRAINT) -> View:
        return self._configurator.get_or_add_copy(view, constraint)

    def reshape_view(self, view: View, shape: Shape) -> View:
        reshaped = view.try_reshape(shape) or self.copy_view(view).try_reshape(shape)
        assert reshaped is not None
        return reshaped

    def get_output_view(self, node: Node) -> View:
        return self._output_views[node][0]

    def get_output_views(self, node: Node) -> Sequence[View]:
        return self._output_views[node]

    def allocate_weights(self, tensor_type: TensorType, pack: Callable[[], Array]) -> View:
        return View.allocate(MemorySpace.WEIGHTS, tensor_type, content=pack)

    def allocate_generated(self, op: Op) -> View:
        return self._configurator.get_generated_view(op)

    @property
    def _configurator(self) -> _KernelConfigurator:
        if self._open_configurator is None:
            raise RuntimeError("a kernel must request its views in its constructor, not in emit()")
        return self._open_configurator
