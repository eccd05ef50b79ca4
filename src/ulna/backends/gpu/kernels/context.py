"""The interface between a kernel and the plan: operands, tuning parameters and the epilogue."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Final, NamedTuple, cast

from ulna.backends.common.fusion import FusionGroup
from ulna.backends.gpu.kernels.rows import Row
from ulna.backends.gpu.kernels.shader import Shader, ShaderBuilder
from ulna.backends.gpu.kernels.views import View
from ulna.backends.gpu.target import DEFAULT_WORKGROUP_SIZE, MAX_WORKGROUP_SIZE, Target
from ulna.codegen.wgsl.math import ShaderMath, convert_value
from ulna.codegen.wgsl.values import Index, Value
from ulna.ir.dims import Dim, DimEvaluator
from ulna.ir.nodes import Constant, Node
from ulna.ir.types import Array, DType

_WORKGROUP_SIZES: Final = (MAX_WORKGROUP_SIZE, 32)

type Kernel = Callable[[KernelContext], KernelLabel]
type CandidateLister[T] = Callable[[DimEvaluator], Sequence[T]]
"""Lists the values to time at the evaluator's sizes, the most promising first."""
type LayerTuning = Mapping[str, object]
"""The values of a kernel's tuning parameters by name. Absent parameters take their defaults."""


class KernelLabel(NamedTuple):
    """The values of `Step.kernel` and `Step.tile`."""

    kernel: str
    tile: str = ""


class OutputVector(NamedTuple):
    """One `vec4` of the anchor's result, before the epilogue."""

    row_index: Index
    vec4_index: Index
    value: Value
    should_store: Value


class RuntimeIndices(NamedTuple):
    """Indices into an axis of `axis_size`, which the host validates after each run."""

    view: View
    axis_size: Dim
    allow_negative: bool


@dataclass(frozen=True)
class Layer:
    """A fusion group with its buffers: the immutable input of a kernel."""

    kernel: Kernel
    group: FusionGroup
    output: View
    get_view: Callable[[Node], View]
    target: Target
    is_exact: bool
    """Whether float arithmetic must round as the reference backend's does."""
    use_float16_storage: bool

    @property
    def operands(self) -> list[Node]:
        """The nodes outside `group` that it reads."""
        nodes = self.group.nodes
        return [operand for node in nodes for operand in node.inputs if operand not in nodes]

    def emit_shaders(self, tuning: LayerTuning) -> LayerCode:
        context = KernelContext(self, tuning)
        return LayerCode(
            label=self.kernel(context),
            shaders=tuple(context.shaders),
            runtime_indices=tuple(context.runtime_indices),
            search_space=context.search_space,
        )


@dataclass(frozen=True)
class LayerCode:
    """The output of a kernel."""

    label: KernelLabel
    shaders: tuple[Shader, ...]
    """In order of dispatch."""
    runtime_indices: tuple[RuntimeIndices, ...]
    search_space: Mapping[str, CandidateLister[object]]
    """For each tuning parameter that the kernel read, a function that lists its candidates."""


class KernelContext:
    """Collects the shaders that a kernel emits for `layer`."""

    def __init__(self, layer: Layer, tuning: LayerTuning) -> None:
        self.layer = layer
        self.node = layer.group.nodes[0]
        self.output = layer.output
        self.target = layer.target
        self.shaders: list[Shader] = []
        self.runtime_indices: list[RuntimeIndices] = []
        self.search_space: dict[str, CandidateLister[object]] = {}
        self._tuning = tuning
        self._lookup_tables: dict[bytes, View] = {}

    def get_operand(self, index: int) -> View:
        return self.layer.get_view(self.node.inputs[index])

    def select_parameter[T](self, name: str, default: T, list_candidates: CandidateLister[T]) -> T:
        """Return the tuned value of the parameter `name`, or else `default`.

        Each candidate must give a correct kernel at all sizes.
        """
        self.search_space[name] = list_candidates
        return cast(T, self._tuning.get(name, default))

    @contextmanager
    def emit_shader(self, workgroup_size: int | None = None) -> Iterator[ShaderBuilder]:
        """Append a shader. Without a `workgroup_size`, that is a tuning parameter."""
        if workgroup_size is None:
            workgroup_size = self.select_parameter(
                "workgroup size", DEFAULT_WORKGROUP_SIZE, lambda _: _WORKGROUP_SIZES
            )
        builder = ShaderBuilder(workgroup_size)
        yield builder
        self.shaders.append(builder.build_shader(self.target))

    def ensure_aligned(self, view: View) -> View:
        """Return `view` if it is aligned to `vec4` boundaries, and otherwise an aligned copy."""
        return view if view.is_aligned else self.copy_to_scratch(view)

    def ensure_uniform_rows(self, view: View) -> View:
        """Return `view` if it is aligned and has one row stride, and otherwise such a copy."""
        if view.is_aligned and len(view.row_axes) <= 1:
            return view
        return self.copy_to_scratch(view)

    def copy_to_scratch(self, view: View) -> View:
        scratch = View.allocate_padded(view.type, view.buffer.storage_dtype)
        self.emit_copy(view, scratch)
        return scratch

    def emit_copy(self, source: View, destination: View, dtype: DType | None = None) -> None:
        """Copy `source` to the aligned `destination`, and convert it to `dtype`, if provided."""
        with self.emit_shader() as builder:
            row_index, vec4_index = builder.emit_launch(source.row_count, source.vec4_count)
            value = Row.from_index(builder, source, row_index).load_vec4(vec4_index)
            value = convert_value(value, dtype or value.dtype)
            destination_row = Row.from_index(builder, destination, row_index)
            destination_row.store_vec4(vec4_index, value, builder.is_active)

    def store_result(
        self,
        builder: ShaderBuilder,
        row_index: Index,
        vec4_index: Index,
        anchor_value: Value | None,
        should_store: Value,
    ) -> None:
        """Apply the epilogue to one `vec4` of the anchor's result, and store it to `output`."""

        def emit_lookup(table: Array, indices: Value) -> Value:
            view = self._lookup_tables.setdefault(table.tobytes(), View.from_array(table))
            return Row.from_index(builder, view).gather_channels(indices)

        group = self.layer.group
        values = {
            operand: self._load_epilogue_operand(builder, operand, row_index, vec4_index)
            for operand in group.operands
        }
        if anchor_value is not None:
            values[self.node] = anchor_value
        with builder.use_exact_arithmetic(self.layer.is_exact):
            result = group.evaluate(ShaderMath(emit_lookup), values)
        Row.from_index(builder, self.output, row_index).store_vec4(vec4_index, result, should_store)

    def store_results(self, builder: ShaderBuilder, results: Sequence[OutputVector]) -> None:
        """Store each of `results`. An exact epilogue is too long to unroll, so it gets a loop."""
        if not self.layer.is_exact or not self.layer.group.epilogue or len(results) == 1:
            for result in results:
                self.store_result(builder, *result)
            return
        field_selectors = [
            builder.emit_array([builder.make_index(value) for value in field_values])
            for field_values in zip(*results, strict=True)
        ]
        for index in builder.emit_for(len(results)):
            self.store_result(builder, *(select(index) for select in field_selectors))

    def _load_epilogue_operand(
        self, builder: ShaderBuilder, operand: Node, row_index: Index, vec4_index: Index
    ) -> Value:
        if isinstance(operand, Constant) and operand.value.size == 1:
            constant = builder.make_constant(operand.value.item(), operand.dtype)
            # Shader compilers fold x * 0 to 0 for any x, and x / 0 to an undefined value.
            is_float_zero = operand.dtype.kind == "f" and operand.value.item() == 0
            return constant.make_opaque() if is_float_zero else constant
        view = self.layer.get_view(operand).broadcast(self.output.shape)
        return Row.from_index(builder, view, row_index).load_vec4(vec4_index)
