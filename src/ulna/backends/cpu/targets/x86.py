"""The x86-64 targets, from SSE2 to AVX-512."""

import dataclasses
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Final

import numpy as np

from ulna.codegen.llvm.cost_table import CostTable
from ulna.codegen.llvm.shuffles import concatenate
from ulna.codegen.llvm.target import (
    I8_U8_ACC16,
    I16_DOT2,
    U8_I8_DOT4,
    DotInstruction,
    Target,
    clamp,
    supports_int16_narrowing,
)
from ulna.codegen.llvm.values import Argument, Pointer, Value
from ulna.ir.types import INT16, INT32, UINT8, Array, DType

_VBMI: Final = "avx512vbmi"
"""The feature that adds byte permutations across a whole register."""
_PMADDWD_BY_WIDTH: Final = {16: "sse2.pmadd.wd", 32: "avx2.pmadd.wd", 64: "avx512.pmaddw.d.512"}
_ALL_LANES: Final = "i16 -1"
_CURRENT_ROUNDING_MODE: Final = "i32 4"
_ROUND_DOWN: Final = "i32 9"


@dataclass(frozen=True)
class X86(Target):
    def accumulate(
        self, instruction: DotInstruction, accumulator: Value, lhs: Value, rhs: Value
    ) -> Value:
        if instruction == I8_U8_ACC16:
            return _emit_barrier(super().accumulate(instruction, accumulator, lhs, rhs))
        if instruction not in (U8_I8_DOT4, I16_DOT2):
            return super().accumulate(instruction, accumulator, lhs, rhs)
        if self.int8_dot is None:
            accumulator += self._call(_PMADDWD_BY_WIDTH[self.vector_bytes], INT32, lhs, rhs)
            return _emit_barrier(accumulator)
        name = "vpdpbusd" if instruction == U8_I8_DOT4 else "vpdpwssd"
        return self._call(f"avx512.{name}.{8 * self.vector_bytes}", INT32, accumulator, lhs, rhs)

    def accumulate_nibbles(self, partial_sums: Value | None, nibbles: Value, x: Value) -> Value:
        return _emit_barrier(super().accumulate_nibbles(partial_sums, nibbles, x))

    def multiply_byte_pairs(self, unsigned: Value, signed: Value) -> Value:
        if self.vector_bytes == 16:  # `pmaddubsw` needs SSSE3.
            return super().multiply_byte_pairs(unsigned, signed)
        name = "avx2.pmadd.ub.sw" if self.vector_bytes == 32 else "avx512.pmaddubs.w.512"
        return self._call(name, INT16, unsigned, signed)

    def round(self, x: Value) -> Value:
        if self.vector_bytes == 64:
            zeros = x.builder.make_constant(0, INT32, x.lane_count)
            unmasked = zeros, _ALL_LANES, _CURRENT_ROUNDING_MODE
            return self._call("avx512.mask.cvtps2dq.512", INT32, x, *unmasked)
        return self._call("avx.cvt.ps2dq.256" if x.lane_count == 8 else "sse2.cvtps2dq", INT32, x)

    def compute_exp2(self, x: Value, approximate_fraction: Callable[[Value], Value]) -> Value:
        if self.vector_bytes < 64:
            return super().compute_exp2(x, approximate_fraction)
        unmasked = x.coerce(0), _ALL_LANES, _CURRENT_ROUNDING_MODE
        fraction = self._call("avx512.mask.reduce.ps.512", x.dtype, x, _ROUND_DOWN, *unmasked)
        mantissa = approximate_fraction(fraction)
        return self._call("avx512.mask.scalef.ps.512", x.dtype, mantissa, x, *unmasked)

    def narrow(
        self, vectors: Sequence[Value], zero_point: int, low: int, high: int, dtype: DType
    ) -> Value:
        if not supports_int16_narrowing(zero_point, low, high, dtype):
            return super().narrow(vectors, zero_point, low, high, dtype)
        int16_vectors = [
            self._pack("packssdw", INT16, *vectors[index : index + 2])
            for index in range(0, len(vectors), 2)
        ]
        if zero_point:
            int16_vectors = [
                x.builder.emit_intrinsic("sadd.sat", x, x, x.coerce(zero_point))
                for x in int16_vectors
            ]
        if dtype == INT16:
            (packed,) = int16_vectors
        else:
            packed = self._pack("packuswb" if dtype == UINT8 else "packsswb", dtype, *int16_vectors)
        # The pack instructions work within each 128 bits, which interleaves the sources.
        lanes = np.arange(self.lane_count).reshape(self.vector_bytes // 16, len(vectors), -1)
        ordered = packed.bitcast(INT32).shuffle(lanes.swapaxes(0, 1).ravel().tolist())
        return clamp(ordered.bitcast(dtype), low, high)

    def interleave(self, rows: Sequence[Value]) -> list[Value]:
        channel_count = rows[0].lane_count
        if self.vector_bytes < 64 or channel_count > 32:
            return super().interleave(rows)
        byte_masks = np.arange(4 * 32).reshape(4, 32).T.reshape(2, 64)[: channel_count // 16]
        if _VBMI in self.features:
            upper_rows = _concatenate_padded(rows[:2])
            lower_rows = _concatenate_padded(rows[2:])
            return [self._permute(upper_rows, lower_rows, mask) for mask in byte_masks]
        # Without VBMI, zip the bytes within each 128 bits and then permute the 16-bit pairs.
        even_rows = _concatenate_padded(rows[0::2])
        odd_rows = _concatenate_padded(rows[1::2])
        unpack_order = np.arange(64).reshape(4, 2, 8).swapaxes(0, 1).reshape(2, 32)
        unpack_masks = np.stack([unpack_order, unpack_order + 64], axis=2).reshape(2, 64)
        low_pairs, high_pairs = (
            even_rows.shuffle(mask.tolist(), odd_rows).bitcast(INT16) for mask in unpack_masks
        )
        pair_indices = byte_masks[:, ::2] % 32 + byte_masks[:, ::2] // 64 * 32
        pair_masks = np.argsort(unpack_order.ravel())[pair_indices]
        dtype = rows[0].dtype
        return [self._permute(low_pairs, high_pairs, mask).bitcast(dtype) for mask in pair_masks]

    def lookup_bytes(self, table: Pointer, indices: Value) -> Value:
        if self.vector_bytes == 16:
            return super().lookup_bytes(table, indices)
        if self.vector_bytes == 64 and _VBMI in self.features:
            quarters = [(table + offset).load(UINT8, 64) for offset in range(0, 256, 64)]
            return (indices < 128).select(
                self._permute(quarters[0], quarters[1], indices),
                self._permute(quarters[2], quarters[3], indices),
            )
        # `pshufb` looks up 16 entries, and gives 0 where the top bit of the index is set.
        name = "avx2.pshuf.b" if self.vector_bytes == 32 else "avx512.pshuf.b.512"
        broadcast_mask = [lane % 16 for lane in range(indices.lane_count)]
        result = indices.coerce(0)
        for start in range(0, 256, 16):
            entries = (table + start).load(UINT8, 16).shuffle(broadcast_mask)
            local_indices = indices.builder.emit_intrinsic(
                "uadd.sat", indices, indices ^ start, indices.coerce(0x70)
            )
            result |= self._call(name, UINT8, entries, local_indices)
        return result

    def _permute(self, left: Value, right: Value, mask: Value | Array) -> Value:
        """Emit one `vpermi2`, where LLVM would expand the same shuffle to several instructions."""
        if not isinstance(mask, Value):
            mask = left.builder.make_vector(mask.astype(left.dtype))
        element = {1: "qi", 2: "hi", 4: "d"}[left.dtype.itemsize]
        return self._call(f"avx512.vpermi2var.{element}.512", left.dtype, left, mask, right)

    def _pack(self, name: str, dtype: DType, left: Value, right: Value) -> Value:
        name_by_width = {16: f"sse2.{name}.128", 32: f"avx2.{name}", 64: f"avx512.{name}.512"}
        return self._call(name_by_width[self.vector_bytes], dtype, left, right)

    def _call(self, name: str, dtype: DType, first: Value, *others: Argument) -> Value:
        """Call an x86 intrinsic that returns a full register of `dtype`."""
        lane_count = self.vector_bytes // dtype.itemsize
        return first.builder.emit_typed_intrinsic(f"x86.{name}", dtype, lane_count, first, *others)


def _emit_barrier(value: Value) -> Value:
    """Hide `value` from LLVM, which would otherwise reassociate integer sums and then spill."""
    text = f'call {value.type} asm "", "=v,0"({value})'
    return value.builder.emit_value(value.dtype, value.lane_count, text)


def _concatenate_padded(rows: Sequence[Value]) -> Value:
    return concatenate([row.resize(32) for row in rows])


_SSE2: Final = X86(
    name="x86-64",
    architecture="x86_64",
    tune_cpu="nehalem",
    features=(),
    vector_bytes=16,
    register_count=16,
    int8_dot=None,
    int16_dot=I16_DOT2,
    has_fma=False,
    has_float16_conversion=False,
)
_AVX2: Final = dataclasses.replace(
    _SSE2,
    name="avx2",
    tune_cpu="skylake",
    features=("avx", "avx2", "bmi", "bmi2", "f16c", "fma", "popcnt"),
    vector_bytes=32,
    has_fma=True,
    has_float16_conversion=True,
    has_memory_operands=True,
    has_byte_pair_multiply=True,
    costs=CostTable(
        multiplies_and_broadcasts_per_cycle=3,
        vector_instructions_per_cycle=3.9,
        l2_bytes_per_cycle=26,
    ),
)
_AVX_VNNI: Final = dataclasses.replace(
    _AVX2, name="avx-vnni", features=(*_AVX2.features, "avxvnni"), int8_dot=U8_I8_DOT4
)
_AVX512: Final = dataclasses.replace(
    _AVX2,
    name="avx512",
    tune_cpu="skylake-avx512",
    features=(*_AVX2.features, "avx512f", "avx512bw", "avx512dq", "avx512vl"),
    optional_features=(_VBMI,),
    vector_bytes=64,
    register_count=32,
    has_masks=True,
    costs=CostTable(),
)
_AVX512_VNNI: Final = dataclasses.replace(
    _AVX512, name="avx512-vnni", features=(*_AVX512.features, "avx512vnni"), int8_dot=U8_I8_DOT4
)

TARGETS: Final = (_SSE2, _AVX2, _AVX_VNNI, _AVX512, _AVX512_VNNI)
"""In increasing order of preference."""
