"""Packs a `vec4` of each element type into 32-bit words, which every GPU can load and store.

A buffer is declared as an array of entries. One entry holds one `vec4`, or half of an int64 one.
"""

from typing import Final

from ulna.codegen.wgsl.builder import WgslBuilder
from ulna.codegen.wgsl.values import LANE_COUNT, Value, get_type_name
from ulna.ir.types import BOOL, FLOAT16, FLOAT32, INT32, INT64, DType

_MAX_FLOAT16: Final = 65504


def get_entry_type(storage_dtype: DType) -> str:
    if storage_dtype.itemsize == 1:
        return "u32"
    return f"vec{min(storage_dtype.itemsize, LANE_COUNT)}<u32>"


def count_entries_per_vec4(storage_dtype: DType) -> int:
    return 2 if storage_dtype == INT64 else 1


def unpack_vec4(builder: WgslBuilder, storage_dtype: DType, *entries: str) -> Value:
    """Decode the expressions `entries`. A narrow type is widened to float32 or int32."""
    if storage_dtype == INT64:
        return builder.emit_pure(f"unpack_int64({', '.join(entries)})", INT64)
    (entry,) = entries
    if storage_dtype.itemsize == 4:
        type_name = get_type_name(storage_dtype, LANE_COUNT)
        return builder.emit_pure(f"bitcast<{type_name}>({entry})", storage_dtype)
    words = builder.emit_pure(entry, INT32)
    if storage_dtype == FLOAT16:
        expression = f"vec4(unpack2x16float({words}.x), unpack2x16float({words}.y))"
        return builder.emit_pure(expression, FLOAT32)
    # Shift each element to the top of a word, and then right with sign or zero extension.
    if storage_dtype.itemsize == 1:
        top_aligned = f"vec4({words}) << vec4(24u, 16u, 8u, 0u)"
    else:
        top_aligned = f"{words}.xxyy << vec4(16u, 0u, 16u, 0u)"
    shift = f"vec4({32 - 8 * storage_dtype.itemsize}u)"
    if storage_dtype.kind == "i":
        return builder.emit_pure(f"bitcast<vec4i>({top_aligned}) >> {shift}", INT32)
    return builder.emit_pure(f"vec4i(({top_aligned}) >> {shift})", INT32)


def pack_vec4(value: Value, storage_dtype: DType) -> list[str]:
    """Return an expression for each entry that stores `value`."""
    if storage_dtype == INT64:
        return [f"vec4({value}.low.{lanes}, {value}.high.{lanes}).xzyw" for lanes in ("xy", "zw")]
    return [_pack_entry(value, storage_dtype)]


def _pack_entry(value: Value, storage_dtype: DType) -> str:
    if storage_dtype.itemsize == 4:
        return f"bitcast<vec4u>({value})"
    if storage_dtype == FLOAT16:  # `pack2x16float` is undefined outside float16's range.
        clamped = value.call("clamp", -_MAX_FLOAT16, _MAX_FLOAT16)
        return f"vec2(pack2x16float({clamped}.xy), pack2x16float({clamped}.zw))"
    bits = f"vec4u({value})" if storage_dtype == BOOL else f"bitcast<vec4u>({value})"
    if storage_dtype.itemsize == 2:
        fields = value.builder.emit_pure(f"{bits} & vec4(0xffffu)", INT32)
        return f"{fields}.xz | ({fields}.yw << vec2(16u))"
    fields = value.builder.emit_pure(f"({bits} & vec4(0xffu)) << vec4(0u, 8u, 16u, 24u)", INT32)
    return f"{fields}.x | {fields}.y | {fields}.z | {fields}.w"
