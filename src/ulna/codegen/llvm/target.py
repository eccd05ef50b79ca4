"""The properties of a processor that kernels may query, and the portable form of each primitive."""

import dataclasses
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Final

import numpy as np

from ulna.codegen.llvm.cost_table import CostTable
from ulna.codegen.llvm.shuffles import concatenate, zip_lanes
from ulna.codegen.llvm.values import Pointer, Value
from ulna.ir.types import FLOAT32, INT8, INT16, INT32, INT64, UINT8, UINT16, DType

ROUNDING_BIAS: Final = 1.5 * 2**23
"""Adding this to a small float32 rounds it to an integer, held in the low mantissa bits."""
MAX_NIBBLE_STEPS: Final = 8
"""An int16 holds this many sums of two products of a nibble and an int8 in -127..127."""


@dataclass(frozen=True)
class DotInstruction:
    """An instruction that adds products of activations and weights to an accumulator vector."""

    lhs_dtype: DType
    rhs_dtype: DType
    accumulator_dtype: DType
    group_size: int = 1
    """The number of adjacent products that are summed into each lane."""
    row_count: int = 1
    """If 2, the instruction is a 2x2 matrix product with an inner size of `2 * group_size`."""


F32: Final = DotInstruction(FLOAT32, FLOAT32, FLOAT32)
I32: Final = DotInstruction(INT32, INT32, INT32)
I64: Final = DotInstruction(INT64, INT64, INT64)
I16: Final = DotInstruction(INT16, INT16, INT32)
I16_DOT2: Final = DotInstruction(INT16, INT16, INT32, group_size=2)
U8_I8_DOT4: Final = DotInstruction(UINT8, INT8, INT32, group_size=4)
I8_DOT4: Final = DotInstruction(INT8, INT8, INT32, group_size=4)
I8_MMLA: Final = DotInstruction(INT8, INT8, INT32, group_size=4, row_count=2)
I8_U8_ACC16: Final = DotInstruction(INT8, UINT8, INT32, group_size=4)
"""Each half of a lane is an int16 that sums two of the four products, and wraps around."""


@dataclass(frozen=True)
class Target:
    """An instruction set. Subclasses override the primitives that they have instructions for."""

    name: str
    architecture: str
    tune_cpu: str
    """The processor whose scheduling model LLVM uses. It never enables an instruction."""
    features: tuple[str, ...]
    vector_bytes: int
    register_count: int
    int8_dot: DotInstruction | None
    int16_dot: DotInstruction
    optional_features: tuple[str, ...] = ()
    """Features that are not required, but are enabled on a host that has them."""
    has_masks: bool = False
    """Whether loads and stores take a lane mask."""
    has_indexed_multiply: bool = False
    """Whether a multiplication can take one lane of a register instead of a broadcast."""
    has_memory_operands: bool = False
    """Whether a multiplication can read an unaligned operand from memory, without a register."""
    has_byte_pair_multiply: bool = False
    """Whether `multiply_byte_pairs` is one instruction."""
    has_move_elimination: bool = True
    """Whether a register copy is free. If not, reloading the value spares the arithmetic pipes."""
    has_fma: bool = True
    has_float16_conversion: bool = True
    """Whether float16 converts to and from float32 in one instruction."""
    has_separate_add_pipes: bool = False
    """Whether float additions issue to other pipes than multiplications do."""
    has_fast_division: bool = False
    """Whether a division takes no longer than three multiply-adds."""
    l1_bytes: int = 32 << 10
    l2_bytes: int = 512 << 10
    costs: CostTable = dataclasses.field(default_factory=CostTable)
    use_mixed16: bool = False
    """Whether float products may use scaled int16. Only `apply_precision` sets it."""

    @property
    def lane_count(self) -> int:
        """The number of 32-bit lanes in a vector register."""
        return self.vector_bytes // 4

    def apply_precision(self, precision: str) -> Target:
        """Return the target for the `precision` option, which is ignored where it gains nothing."""
        use_mixed16 = precision == "mixed16" and self.int16_dot == I16_DOT2
        return dataclasses.replace(self, use_mixed16=use_mixed16)

    def is_fused(self, instruction: DotInstruction) -> bool:
        """Return whether `instruction` multiplies and accumulates in one machine instruction."""
        if instruction == F32:
            return self.has_fma
        return instruction not in (I16_DOT2, I8_U8_ACC16) or self.int8_dot is not None

    def make_portable(self, host: Target) -> Target:
        """Return a target with the same tiles and layouts that uses only `host`'s instructions."""
        base_fields = {
            field.name: getattr(self, field.name) for field in dataclasses.fields(Target)
        }
        return dataclasses.replace(
            Target(**base_fields),
            architecture=host.architecture,
            tune_cpu=host.tune_cpu,
            features=host.features,
            has_fma=host.has_fma,
            has_float16_conversion=host.has_float16_conversion,
        )

    def multiply_add(self, x: Value, y: Value, z: Value) -> Value:
        return x.builder.emit_intrinsic("fma", x, x, y, z) if self.has_fma else x * y + z

    def accumulate(
        self, instruction: DotInstruction, accumulator: Value, lhs: Value, rhs: Value
    ) -> Value:
        """Return `accumulator` plus the products of `lhs` and `rhs`, as `instruction` sums them."""
        if instruction == F32:
            return self.multiply_add(lhs, rhs, accumulator)
        if instruction == I8_U8_ACC16:
            return (accumulator.bitcast(INT16) + self.multiply_byte_pairs(rhs, lhs)).bitcast(INT32)
        if instruction.row_count == 2:
            k_size = 2 * instruction.group_size
            lhs = lhs.shuffle([row * k_size + k for row in (0, 0, 1, 1) for k in range(k_size)])
            rhs = rhs.shuffle([*range(2 * k_size)] * 2)
        products = lhs.convert(accumulator.dtype) * rhs.convert(accumulator.dtype)
        products_per_lane = products.lane_count // accumulator.lane_count
        for offset in range(products_per_lane):
            accumulator += products.shuffle(range(offset, products.lane_count, products_per_lane))
        return accumulator

    def accumulate_nibbles(self, partial_sums: Value | None, nibbles: Value, x: Value) -> Value:
        """Add the products of bytes in 0..15 and the int8 `x` to `partial_sums`, or to zero.

        `partial_sums` takes up to `MAX_NIBBLE_STEPS` calls, and then goes to `widen_partial_sums`.
        """
        if self.int8_dot is None:
            products = self.multiply_byte_pairs(nibbles, x)
            return products if partial_sums is None else partial_sums + products
        if partial_sums is None:
            partial_sums = x.builder.make_constant(0, INT32, self.lane_count)
        if self.int8_dot == U8_I8_DOT4:
            return self.accumulate(U8_I8_DOT4, partial_sums, nibbles, x)
        return self.accumulate(I8_DOT4, partial_sums, x, nibbles.bitcast(INT8))

    def multiply_byte_pairs(self, unsigned: Value, signed: Value) -> Value:
        """Return the sums of two adjacent byte products. Each must fit in an int16."""
        unsigned_pairs = unsigned.bitcast(UINT16)
        signed_pairs = signed.bitcast(INT16)
        even_products = (unsigned_pairs & 0xFF).bitcast(INT16) * (signed_pairs << 8 >> 8)
        return even_products + (unsigned_pairs >> 8).bitcast(INT16) * (signed_pairs >> 8)

    def widen_partial_sums(self, partial_sums: Value) -> Value:
        """Convert a result of `accumulate_nibbles` to one int32 per four bytes of its operands."""
        if partial_sums.dtype == INT32:
            return partial_sums
        zeros = partial_sums.builder.make_constant(0, INT32, self.lane_count)
        return self.accumulate(I16_DOT2, zeros, partial_sums, partial_sums.coerce(1))

    def maximum(self, x: Value, y: Value) -> Value:
        """Return the larger float, or NaN if either is NaN. A constant `y` must not be NaN."""
        larger = (y > x).select(y, x)
        return larger if y.constant_value is not None else (y != y).select(y, larger)

    def minimum(self, x: Value, y: Value) -> Value:
        """Return the smaller float, treating NaN as `maximum` does."""
        smaller = (y < x).select(y, x)
        return smaller if y.constant_value is not None else (y != y).select(y, smaller)

    def round(self, x: Value) -> Value:
        """Round a float below 2**31 in magnitude to the nearest int32, with ties to even."""
        return x.builder.emit_intrinsic("roundeven", x, x).convert(INT32)

    def compute_exp2(self, x: Value, approximate_fraction: Callable[[Value], Value]) -> Value:
        """Return `2**floor(x) * approximate_fraction(x - floor(x))`."""
        x = self.minimum(self.maximum(x, x.coerce(-127)), x.coerce(128))
        bias = ROUNDING_BIAS + 127
        biased_exponent = x - 0.49999997 + bias
        power = (biased_exponent.bitcast(INT32) << 23).bitcast(FLOAT32)
        return approximate_fraction(x - (biased_exponent - bias)) * power

    def narrow(
        self, vectors: Sequence[Value], zero_point: int, low: int, high: int, dtype: DType
    ) -> Value:
        """Pack `clamp(x + zero_point, low, high)` of int32 `vectors` into a register of `dtype`."""
        narrowed = [
            (clamp(x, low - zero_point, high - zero_point) + zero_point).convert(dtype)
            for x in vectors
        ]
        return concatenate(narrowed)

    def interleave(self, rows: Sequence[Value]) -> list[Value]:
        """Interleave four byte vectors, so that each 32-bit lane holds one byte of each."""
        upper_pairs = zip_lanes(rows[0], rows[1]).bitcast(INT16)
        lower_pairs = zip_lanes(rows[2], rows[3]).bitcast(INT16)
        interleaved = zip_lanes(upper_pairs, lower_pairs).bitcast(rows[0].dtype)
        return [
            interleaved.shuffle(range(start, start + self.vector_bytes))
            for start in range(0, interleaved.lane_count, self.vector_bytes)
        ]

    def lookup_bytes(self, table: Pointer, indices: Value) -> Value:
        """Look up a register of uint8 `indices` in a `table` of 256 bytes."""
        return table.gather(UINT8, indices.convert(INT32))


def clamp(x: Value, low: int, high: int) -> Value:
    """Clamp integers to `low..high`, omitting a bound that their type already implies."""
    limits = np.iinfo(x.dtype)
    signedness = "s" if x.dtype.kind == "i" else "u"
    if low > limits.min:
        x = x.builder.emit_intrinsic(f"{signedness}max", x, x, x.coerce(low))
    if high < limits.max:
        x = x.builder.emit_intrinsic(f"{signedness}min", x, x, x.coerce(high))
    return x


def supports_int16_narrowing(zero_point: int, low: int, high: int, dtype: DType) -> bool:
    """Return whether `narrow` may saturate to int16 first, and add `zero_point` there."""
    max_magnitude = max(abs(zero_point), abs(low - zero_point), abs(high - zero_point))
    return dtype in (INT8, UINT8, INT16) and max_magnitude <= np.iinfo(INT16).max
