"""The AArch64 targets, all with NEON."""

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Final

from ulna.codegen.llvm.shuffles import concatenate
from ulna.codegen.llvm.target import (
    I8_DOT4,
    I8_MMLA,
    I16,
    DotInstruction,
    Target,
    clamp,
    supports_int16_narrowing,
)
from ulna.codegen.llvm.types import get_overload_suffix
from ulna.codegen.llvm.values import Pointer, Value
from ulna.ir.types import INT16, INT32, UINT8, DType


@dataclass(frozen=True)
class Arm(Target):
    def accumulate(
        self, instruction: DotInstruction, accumulator: Value, lhs: Value, rhs: Value
    ) -> Value:
        if instruction == I8_DOT4:
            # Only the last operand of `sdot` can be an indexed lane.
            return _call_neon("sdot.v4i32.v16i8", INT32, 4, accumulator, rhs, lhs)
        if instruction == I8_MMLA:
            return _call_neon("smmla.v4i32.v16i8", INT32, 4, accumulator, lhs, rhs)
        return super().accumulate(instruction, accumulator, lhs, rhs)

    def maximum(self, x: Value, y: Value) -> Value:
        return x.builder.emit_intrinsic("maximum", x, x, y)

    def minimum(self, x: Value, y: Value) -> Value:
        return x.builder.emit_intrinsic("minimum", x, x, y)

    def round(self, x: Value) -> Value:
        suffix = get_overload_suffix(x.dtype, x.lane_count)
        return _call_neon(f"fcvtns.v{x.lane_count}i32.{suffix}", INT32, x.lane_count, x)

    def narrow(
        self, vectors: Sequence[Value], zero_point: int, low: int, high: int, dtype: DType
    ) -> Value:
        if not supports_int16_narrowing(zero_point, low, high, dtype):
            return super().narrow(vectors, zero_point, low, high, dtype)
        half_vectors = [_call_neon("sqxtn.v4i16", INT16, 4, x) for x in vectors]
        narrowed = [
            concatenate(half_vectors[index : index + 2]) for index in range(0, len(vectors), 2)
        ]
        if zero_point:
            narrowed = [
                x.builder.emit_intrinsic("sadd.sat", x, x, x.coerce(zero_point)) for x in narrowed
            ]
        if dtype != INT16:
            name = "sqxtun" if dtype == UINT8 else "sqxtn"
            narrowed = [_call_neon(f"{name}.v8i8", dtype, 8, x) for x in narrowed]
        return clamp(concatenate(narrowed), low, high)

    def lookup_bytes(self, table: Pointer, indices: Value) -> Value:
        # `tbx` looks up 64 entries, and keeps the lanes whose index is out of that range.
        result = indices.coerce(0)
        for start in range(0, 256, 64):
            entries = [(table + start + offset).load(UINT8, 16) for offset in range(0, 64, 16)]
            result = _call_neon("tbx4.v16i8", UINT8, 16, result, *entries, indices - start)
        return result


def _call_neon(name: str, dtype: DType, lane_count: int, first: Value, *others: Value) -> Value:
    intrinsic = f"aarch64.neon.{name}"
    return first.builder.emit_typed_intrinsic(intrinsic, dtype, lane_count, first, *others)


_CORTEX_A53: Final = Arm(
    name="cortex-a53",
    architecture="aarch64",
    tune_cpu="cortex-a55",
    features=("neon",),
    vector_bytes=16,
    register_count=32,
    int8_dot=None,
    int16_dot=I16,
    has_indexed_multiply=True,
    has_move_elimination=False,
)
_CORTEX_A76: Final = dataclasses.replace(
    _CORTEX_A53,
    name="cortex-a76",
    tune_cpu="neoverse-n1",
    features=("neon", "dotprod"),
    int8_dot=I8_DOT4,
)
_NEOVERSE_V1: Final = dataclasses.replace(
    _CORTEX_A53,
    name="neoverse-v1",
    tune_cpu="neoverse-v1",
    features=("neon", "dotprod", "i8mm"),
    int8_dot=I8_MMLA,
)

TARGETS: Final = (_CORTEX_A53, _CORTEX_A76, _NEOVERSE_V1)
"""In increasing order of preference."""
