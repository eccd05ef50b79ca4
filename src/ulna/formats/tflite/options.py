"""Finds operator options that are newer than the schema in the `tflite` package.

A flatbuffer reader skips the fields that it does not know. Converters omit a field that has its
default value, so one that is present changes the operator's meaning, and the file is refused.
"""

from functools import cache
from typing import Final

import flatbuffers
import tflite

from ulna.formats.tflite.flatbuffer import Table, get_enum_names, report_invalid_offsets

_UNION_MEMBERS: Final = {
    "BuiltinOptions": get_enum_names(tflite.BuiltinOptions),
    "BuiltinOptions2": get_enum_names(tflite.BuiltinOptions2),
}
_NEWER_VECTOR_FIELDS: Final = {("FullyConnectedOptions", 5): "quant_spec"}
"""Names by table and field id. An empty vector is equivalent to an absent one."""
_VTABLE_HEADER_BYTES: Final = 4
_VTABLE_ENTRY_BYTES: Final = 2


@report_invalid_offsets()
def find_unknown_options(operator: Table) -> list[str]:
    """Describe the first unknown field of each options table of `operator`."""
    descriptions = []
    for union, members in _UNION_MEMBERS.items():
        type_id = getattr(operator, f"{union}Type")()
        options = getattr(operator, union)()
        if not type_id or options is None:
            continue
        if type_id not in members:
            descriptions.append(f"options of the unknown type {type_id} in {union}")
        elif field := _find_unknown_field(members[type_id], options):
            descriptions.append(f"the option {field} of {members[type_id]}")
    return descriptions


def _find_unknown_field(table_name: str, options: Table) -> str | None:
    types = flatbuffers.number_types
    vtable = options.Pos - options.Get(types.SOffsetTFlags, options.Pos)
    vtable_bytes = options.Get(types.VOffsetTFlags, vtable)
    field_count = (vtable_bytes - _VTABLE_HEADER_BYTES) // _VTABLE_ENTRY_BYTES
    for field_id in range(_count_known_fields(table_name), field_count):
        if offset := options.Offset(_VTABLE_HEADER_BYTES + _VTABLE_ENTRY_BYTES * field_id):
            name = _NEWER_VECTOR_FIELDS.get((table_name, field_id))
            if name is None or options.VectorLen(offset):
                return name or f"with the unknown field id {field_id}"
    return None


@cache
def _count_known_fields(table_name: str) -> int:
    """The generated code states a table's field count only when it starts to write one."""
    builder = flatbuffers.Builder(0)
    getattr(tflite, f"{table_name}Start")(builder)
    return len(builder.current_vtable)
