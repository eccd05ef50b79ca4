"""Variables, index arithmetic and control flow in a shader's `main`.

Python's `for` unrolls at code generation; only `WgslBuilder.emit_for` becomes a shader loop.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from importlib import resources

from ulna.codegen.wgsl.values import (
    LANE_COUNT,
    Index,
    Operand,
    StatementBuilder,
    Value,
    get_type_name,
)
from ulna.errors import UnsupportedError
from ulna.ir.dims import Dim, ceil_div
from ulna.ir.types import FLOAT32, INT32, DType


class Variable:
    """A mutable local variable."""

    def __init__(self, initial_value: Value) -> None:
        self._builder = initial_value.builder
        self._reference = Value(
            self._builder, self._builder.make_name(), initial_value.dtype, initial_value.lane_count
        )
        self._builder.emit_statement(f"var {self._reference} = {initial_value};")

    def load(self) -> Value:
        reference = self._reference
        return self._builder.emit_read(reference.text, reference.dtype, reference.lane_count)

    def store(self, value: Operand) -> None:
        coerced = self._reference.coerce_operand(value)
        self._builder.emit_statement(f"{self._reference} = {coerced};")

    def add_product(self, left: Value, right: Value) -> None:
        if self._reference.dtype not in (FLOAT32, INT32):
            raise UnsupportedError(f"shaders have no {self._reference.dtype} accumulators")
        self._builder.emit_statement(f"{self._reference} += {left} * {right};")


class WgslBuilder(StatementBuilder):
    """Builds the body of a shader's `main`."""

    def __init__(self) -> None:
        super().__init__()
        self.iteration_count: Dim = 0
        """An upper bound on the iterations of all loops of one invocation."""
        self.uniform_dims: dict[Dim, Value] = {}
        """The dynamic dimensions that the shader reads, in their order in the uniform `dims`."""
        self._trip_count: Dim = 1
        self._repeated_statement_count: Dim = 0

    @property
    def operation_count(self) -> Dim:
        """An estimate of the statements that one invocation executes, if it takes every branch."""
        return len(self._lines) + self._repeated_statement_count

    def make_constant(self, constant: float, dtype: DType, lane_count: int = LANE_COUNT) -> Value:
        return self.emit_pure(self.format_literal(constant, dtype, lane_count), dtype, lane_count)

    def make_index(self, index: Index) -> Value:
        return index if isinstance(index, Value) else self.make_constant(index, INT32, 1)

    def make_vec4(self, scalars: Sequence[Value]) -> Value:
        return self.emit_pure(f"vec4({', '.join(map(str, scalars))})", scalars[0].dtype)

    def emit_array(self, values: Sequence[Value]) -> Callable[[Index], Value]:
        """Return a function that selects one of `values` by a run-time index."""
        first = values[0]
        name = self.make_name()
        if all(value.text == first.text for value in values):
            return lambda _: first
        self.emit_statement(f"var {name} = array({', '.join(map(str, values))});")
        return lambda index: self.emit_pure(f"{name}[{index}]", first.dtype, first.lane_count)

    def load_dim(self, dim: Dim) -> Index:
        if isinstance(dim, int):
            return dim
        uniform = Value(self, f"dim{len(self.uniform_dims)}", INT32, 1)
        return self.uniform_dims.setdefault(dim, uniform)

    def emit_divmod(self, index: Index, size: Dim) -> tuple[Index, Index]:
        """Return the quotient and the remainder of a non-negative `index`."""
        if size == 1:
            return index, 0
        if isinstance(index, int) and isinstance(size, int):
            return divmod(index, size)
        dividend = self.make_index(index)
        divisor = self.load_dim(size)
        signed_type = get_type_name(INT32, dividend.lane_count)
        unsigned_type = "u32" if dividend.lane_count == 1 else "vec4<u32>"
        expression = f"{signed_type}({unsigned_type}({dividend}) / u32({divisor}))"
        quotient = self.emit_pure(expression, INT32, dividend.lane_count)
        return quotient, dividend - quotient * divisor

    def unravel_index(self, index: Index, *sizes: Dim) -> list[Index]:
        """Convert a row-major `index` into coordinates along axes of `sizes`."""
        coordinates: list[Index] = []
        for size in reversed(sizes[1:]):
            index, coordinate = self.emit_divmod(index, size)
            coordinates.insert(0, coordinate)
        return [index if sizes[0] != 1 else 0, *coordinates]

    def emit_for(self, stop: Dim, start: Index = 0, step: int = 1) -> Iterator[Index]:
        """Yield the counter once, while the caller emits the body. A single trip needs no loop."""
        if isinstance(start, int) and isinstance(stop, int) and stop <= start + step:
            yield from range(start, stop, step)
            return
        name = self.make_name()
        outer_trip_count = self._trip_count
        self._trip_count = outer_trip_count * (ceil_div(stop, step) + 1)
        self.iteration_count += self._trip_count
        first_line = len(self._lines)
        condition = f"{name} < {self.load_dim(stop)}"
        with self._emit_block(f"for (var {name} = {start}; {condition}; {name} += {step})"):
            yield Value(self, name, INT32, 1)
        self._repeated_statement_count += (len(self._lines) - first_line) * self._trip_count
        self._trip_count = outer_trip_count

    @contextmanager
    def emit_if(self, condition: Value) -> Iterator[None]:
        with self._emit_block(f"if {condition}"):
            yield

    @contextmanager
    def use_exact_arithmetic(self, is_exact: bool) -> Iterator[None]:
        """Set `is_exact` within the `with` block."""
        was_exact = self.is_exact
        self.is_exact = is_exact
        yield
        self.is_exact = was_exact

    def format_body(self) -> list[str]:
        uniform_loads = [
            f"    let {name} = dims[{index // LANE_COUNT}][{index % LANE_COUNT}];"
            for index, name in enumerate(self.uniform_dims.values())
        ]
        return uniform_loads + self._lines

    def read_libraries(self) -> list[str]:
        return [_read_library(name) for name in sorted(self._library_names)]

    @contextmanager
    def _emit_block(self, header: str) -> Iterator[None]:
        self.emit_statement(header + " {")
        self._cse_scopes.append({})
        yield
        self._cse_scopes.pop()
        self.emit_statement("}")


@cache
def _read_library(name: str) -> str:
    return resources.files(__package__).joinpath(f"{name}.wgsl").read_text("utf-8")
