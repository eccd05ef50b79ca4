"""Builds one compute shader: its bindings, its launch geometry and its cross-invocation sums."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Final

from ulna.backends.gpu.kernels.views import Buffer, ConstantBuffer
from ulna.backends.gpu.runtime.program import Requirement
from ulna.backends.gpu.target import MAX_WORKGROUP_MEMORY_BYTES, Target
from ulna.codegen.wgsl.builder import Variable, WgslBuilder
from ulna.codegen.wgsl.storage import count_entries_per_vec4, get_entry_type
from ulna.codegen.wgsl.values import LANE_COUNT, Index, Value, get_type_name
from ulna.ir.dims import Dim, ceil_div, multiply_dims
from ulna.ir.types import BOOL, INT32, DType

MAX_LOOP_ITERATIONS: Final = 65_000
"""Mesa's software renderer silently ends an invocation's loops after 65,535 iterations in total,
and a GPU that drives a display resets when one dispatch takes too long."""
_SUBGROUP_FUNCTIONS: Final = {
    "sum": "subgroupAdd",
    "mean": "subgroupAdd",
    "prod": "subgroupMul",
    "max": "subgroupMax",
    "min": "subgroupMin",
}
_MIN_SUBGROUP_SIZE: Final = 4


@dataclass(frozen=True)
class Shader:
    """Its bindings are `buffers`, then all `constants` as one buffer, then `uniform_dims`."""

    source: str
    buffers: tuple[Buffer, ...]
    written_buffers: frozenset[Buffer]
    constants: tuple[ConstantBuffer, ...]
    uniform_dims: tuple[Dim, ...]
    workgroup_count: Dim
    operation_count: Dim
    """An estimate of the statements that all invocations execute."""
    requirements: tuple[Requirement, ...]


def combine_values(reduction: str, left: Value, right: Value) -> Value:
    """Apply the binary operation of `reduction`, which is a value of `Reduce.kind`."""
    if reduction in ("max", "min"):
        return left.call(reduction, right)
    return left * right if reduction == "prod" else left + right


def reduce_lanes(reduction: str, value: Value) -> Value:
    """Reduce the lanes of `value`, and return the result in every lane."""
    lanes = map(value.extract_lane, range(LANE_COUNT))
    return functools.reduce(functools.partial(combine_values, reduction), lanes).splat()


class WorkgroupArray:
    """An array of `vec4` values in workgroup memory."""

    def __init__(self, builder: WgslBuilder, name: str, dtype: DType) -> None:
        self._builder = builder
        self._name = name
        self._dtype = dtype

    def load(self, index: Index) -> Value:
        return self._builder.emit_read(f"{self._name}[{index}]", self._dtype)

    def store(self, index: Index, value: Value) -> None:
        self._builder.emit_statement(f"{self._name}[{index}] = {value};")


class ShaderBuilder(WgslBuilder):
    """A kernel calls `emit_launch` once, and then emits the work of one invocation."""

    is_active: Value
    """False in the surplus invocations of the last workgroup. `emit_launch` sets it."""

    def __init__(self, workgroup_size: int) -> None:
        super().__init__()
        self.workgroup_size = workgroup_size
        self.split_k = 1
        """The number of invocations that share the reductions of each work item."""
        self.split_index: Index = 0
        """This invocation's index among those."""
        self.use_subgroups = False
        """Whether `reduce_splits` uses subgroups, which needs one work item per workgroup."""
        self._split_stride = 1
        self._workgroup_count: Dim = 0
        self._buffer_names: dict[Buffer, str] = {}
        self._written_buffers: set[Buffer] = set()
        self._constant_offsets: dict[ConstantBuffer, Dim] = {}
        self._requirements: list[Requirement] = []
        self._workgroup_declarations: list[str] = []
        self._workgroup_bytes = 0

    @property
    def is_leader(self) -> Value:
        """Whether this invocation stores the results of its work item."""
        if self.split_k == 1:
            return self.is_active
        return self.is_active & (self.make_index(self.split_index) == 0)

    def bind_buffer(self, buffer: Buffer, *, is_written: bool = False) -> tuple[str, Dim]:
        """Return the name of the array that holds `buffer`, and the index of its first entry."""
        if isinstance(buffer, ConstantBuffer):
            entry_count = sum(
                constant.vec4_count * count_entries_per_vec4(constant.storage_dtype)
                for constant in self._constant_offsets
            )
            return "constants", self._constant_offsets.setdefault(buffer, entry_count)
        if is_written:
            self._written_buffers.add(buffer)
        return self._buffer_names.setdefault(buffer, f"buffer{len(self._buffer_names)}"), 0

    def emit_launch(
        self, *sizes: Dim, split_k: int = 1, are_splits_adjacent: bool = False
    ) -> list[Index]:
        """Launch `split_k` invocations per work item, and return this one's item coordinates.

        Consecutive invocations differ in the last of the axes `sizes` or, if `are_splits_adjacent`,
        in `split_index`. Barriers need every invocation, so surplus ones repeat the last item.
        """
        item_count = multiply_dims(sizes)
        items_per_workgroup = self.workgroup_size // split_k
        self._workgroup_count = ceil_div(item_count, items_per_workgroup)
        self._split_stride = 1 if are_splits_adjacent else items_per_workgroup
        self.split_k = split_k
        local_item: Index = self.get_local_index()
        if split_k > 1 and are_splits_adjacent:
            local_item, self.split_index = self.emit_divmod(local_item, split_k)
        elif split_k > 1:
            self.split_index, local_item = self.emit_divmod(local_item, items_per_workgroup)
        workgroup_index = self.emit_pure("i32(workgroup.y * workgroups.x + workgroup.x)", INT32, 1)
        item = workgroup_index * items_per_workgroup + local_item
        self.is_active = item < self.load_dim(item_count)
        return self.unravel_index(item.call("min", self.load_dim(item_count - 1)), *sizes)

    def get_local_index(self) -> Value:
        return self.emit_pure("i32(local)", INT32, 1)

    def declare_workgroup_array(self, dtype: DType, length: int) -> WorkgroupArray:
        name = f"shared{len(self._workgroup_declarations)}"
        type_name = get_type_name(dtype, LANE_COUNT)
        self._workgroup_declarations.append(f"var<workgroup> {name}: array<{type_name}, {length}>;")
        self._workgroup_bytes += length * LANE_COUNT * dtype.itemsize
        return WorkgroupArray(self, name, dtype)

    def emit_barrier(self) -> None:
        self.emit_statement("workgroupBarrier();")

    def reduce_splits(self, partials: Sequence[Value], reduction: str) -> list[Value]:
        """Reduce each of `partials` over a work item's invocations, which all get the results."""
        if self.split_k == 1:
            return list(partials)
        if self.use_subgroups:
            return [self._reduce_with_subgroups(partial, reduction) for partial in partials]
        length = self.workgroup_size * len(partials)
        array = self.declare_workgroup_array(partials[0].dtype, length)
        indices = [
            self.get_local_index() + start for start in range(0, length, self.workgroup_size)
        ]
        for index, partial in zip(indices, partials, strict=True):
            array.store(index, partial)
        self.emit_barrier()
        distance = self.split_k
        while distance := distance // 2:
            with self.emit_if(self.emit_pure(f"{self.split_index} < {distance}", BOOL, 1)):
                for index in indices:
                    left = array.load(index)
                    right = array.load(index + distance * self._split_stride)
                    array.store(index, combine_values(reduction, left, right))
            self.emit_barrier()
        leader_distance = self.split_index * self._split_stride
        return [array.load(index - leader_distance) for index in indices]

    def require_at_most(self, quantity: str, amount: Dim, limit: int) -> None:
        """Declare that the shader is valid only if `amount` does not exceed `limit`."""
        self._requirements.append(Requirement(quantity, amount, limit))

    def build_shader(self, target: Target) -> Shader:
        return Shader(
            source=self._format_source(),
            buffers=tuple(self._buffer_names),
            written_buffers=frozenset(self._written_buffers),
            constants=tuple(self._constant_offsets),
            uniform_dims=tuple(self.uniform_dims),
            workgroup_count=self._workgroup_count,
            operation_count=self._workgroup_count * self.workgroup_size * self.operation_count,
            requirements=(*self._list_device_requirements(target), *self._requirements),
        )

    def _reduce_with_subgroups(self, partial: Value, reduction: str) -> Value:
        """Reduce within each subgroup, and then across them. Any subgroup size and layout works."""
        assert self.split_k == self.workgroup_size
        array = self.declare_workgroup_array(partial.dtype, self.workgroup_size)
        subgroup_result = partial.call(_SUBGROUP_FUNCTIONS[reduction])
        with self.emit_if(self.emit_pure("subgroup_lane == 0u", BOOL, 1)):
            array.store(self.emit_pure("i32(subgroup)", INT32, 1), subgroup_result)
        self.emit_barrier()
        result = Variable(array.load(0))
        self.iteration_count += self.workgroup_size // _MIN_SUBGROUP_SIZE
        name = self.make_name()
        with self._emit_block(f"for (var {name} = 1; {name} < i32(subgroups); {name}++)"):
            other = array.load(Value(self, name, INT32, 1))
            result.store(combine_values(reduction, result.load(), other))
        return result.load()

    def _list_device_requirements(self, target: Target) -> list[Requirement]:
        constant_bytes = sum(constant.nbytes for constant in self._constant_offsets)
        binding_count = len(self._buffer_names) + min(len(self._constant_offsets), 1)
        return [
            *(
                Requirement("a tensor's size in bytes", buffer.nbytes, target.max_buffer_bytes)
                for buffer in self._buffer_names
            ),
            Requirement(
                "a layer's constant size in bytes", constant_bytes, target.max_buffer_bytes
            ),
            Requirement(
                "a shader's storage buffer count", binding_count, target.max_storage_buffers
            ),
            Requirement("a shader's iteration count", self.iteration_count, MAX_LOOP_ITERATIONS),
            Requirement(
                "a workgroup's memory in bytes", self._workgroup_bytes, MAX_WORKGROUP_MEMORY_BYTES
            ),
        ]

    def _format_source(self) -> str:
        bindings = []
        for buffer, name in self._buffer_names.items():
            access = "read_write" if buffer in self._written_buffers else "read"
            entry_type = get_entry_type(buffer.storage_dtype)
            bindings.append(f"var<storage, {access}> {name}: array<{entry_type}>;")
        if self._constant_offsets:
            bindings.append("var<storage, read> constants: array<vec4<u32>>;")
        if self.uniform_dims:
            vec4_count = ceil_div(len(self.uniform_dims), LANE_COUNT)
            bindings.append(f"var<uniform> dims: array<vec4<i32>, {vec4_count}>;")
        parameters = [
            "    @builtin(local_invocation_index) local: u32,",
            "    @builtin(workgroup_id) workgroup: vec3u,",
            "    @builtin(num_workgroups) workgroups: vec3u,",
        ]
        if self.use_subgroups:
            parameters += [
                "    @builtin(subgroup_invocation_id) subgroup_lane: u32,",
                "    @builtin(subgroup_id) subgroup: u32,",
                "    @builtin(num_subgroups) subgroups: u32,",
            ]
        lines = [
            *self.read_libraries(),
            *(f"@group(0) @binding({index}) {binding}" for index, binding in enumerate(bindings)),
            *self._workgroup_declarations,
            f"@compute @workgroup_size({self.workgroup_size})",
            "fn main(",
            *parameters,
            ") {",
            *self.format_body(),
            "}",
        ]
        return "\n".join(lines)
