"""Loads the ELF objects that LLVM generates for the kernels.

They import no symbols and have no writable data, so linking only resolves references to constants.
With this loader a warm start does not load LLVM, and a model's code is freed with the model.
"""

import struct
from collections.abc import Mapping, Sequence
from typing import Final, NamedTuple

from ulna.errors import BackendError
from ulna.platform.executable_memory import ExecutableMemory

_FILE_HEADER: Final = struct.Struct("<40xQ12xH")
"""The fields `e_shoff` and `e_shnum` of `Elf64_Ehdr`."""
_SECTION_HEADER: Final = struct.Struct("<2I4Q2I2Q")
_SYMBOL: Final = struct.Struct("<I2xHQ8x")
"""The fields `st_name`, `st_shndx` and `st_value` of `Elf64_Sym`."""
_RELOCATION: Final = struct.Struct("<Q2Iq")

_SHT_SYMTAB: Final = 2
_SHT_RELA: Final = 4
_SHF_ALLOC: Final = 2
_R_X86_64_PC32: Final = 2
_R_X86_64_PLT32: Final = 4
_R_AARCH64_ADR_PREL_PG_HI21: Final = 275
_R_AARCH64_ABS_LO12_SHIFTS: Final = {277: 0, 278: 0, 284: 1, 285: 2, 286: 3, 299: 4}
"""The log2 of the access size, for `ADD_ABS_LO12_NC` and `LDST8_ABS_LO12_NC` to `LDST128_...`."""


class _Section(NamedTuple):
    """An `Elf64_Shdr`."""

    name: int
    type: int
    flags: int
    address: int
    offset: int
    size: int
    link: int
    info: int
    alignment: int
    entry_size: int

    def read_content(self, elf: bytes) -> bytes:
        return elf[self.offset : self.offset + self.size]


class Library:
    """Executable code, which stays mapped for the lifetime of this object."""

    def __init__(self, elf: bytes, constants: Mapping[str, int] | None = None) -> None:
        """`constants` replaces the values of 64-bit constants, by symbol."""
        # Sections keep their file offsets, which satisfy their alignment. All relocations are
        # relative, so they do not depend on the page at which the image is then mapped.
        image = bytearray(elf)
        sections = _read_sections(elf)
        symbols = _read_symbols(elf, sections)
        for section in sections:
            if section.type != _SHT_RELA or not sections[section.info].flags & _SHF_ALLOC:
                continue
            relocations = _RELOCATION.iter_unpack(section.read_content(elf))
            for offset, relocation_type, symbol_index, addend in relocations:
                name, symbol_offset = symbols[symbol_index]
                if not symbol_offset:
                    raise BackendError(f"generated code calls {name}, which Ulna does not link")
                file_offset = sections[section.info].offset + offset
                _apply_relocation(image, file_offset, relocation_type, symbol_offset + addend)
        offsets = {name: offset for name, offset in symbols if offset}
        for name, value in (constants or {}).items():
            struct.pack_into("<Q", image, offsets[name], value)
        self._memory = ExecutableMemory(bytes(image))
        self.addresses = {name: self._memory.address + offset for name, offset in offsets.items()}
        """The address of each defined symbol, by name."""


def _apply_relocation(
    image: bytearray, offset: int, relocation_type: int, target_offset: int
) -> None:
    (word,) = struct.unpack_from("<I", image, offset)
    if relocation_type in (_R_X86_64_PC32, _R_X86_64_PLT32):
        word = (target_offset - offset) & 0xFFFF_FFFF
    elif relocation_type == _R_AARCH64_ADR_PREL_PG_HI21:
        # ADRP counts 4 KiB pages, regardless of the system's page size.
        page_delta = (target_offset >> 12) - (offset >> 12)
        word |= (page_delta & 3) << 29 | (page_delta >> 2 & 0x7FFFF) << 5
    elif relocation_type in _R_AARCH64_ABS_LO12_SHIFTS:
        word |= (target_offset & 0xFFF) >> _R_AARCH64_ABS_LO12_SHIFTS[relocation_type] << 10
    else:
        raise BackendError(f"generated code has the unknown relocation type {relocation_type}")
    struct.pack_into("<I", image, offset, word)


def _read_sections(elf: bytes) -> list[_Section]:
    table_offset, section_count = _FILE_HEADER.unpack_from(elf)
    table = elf[table_offset : table_offset + section_count * _SECTION_HEADER.size]
    return [_Section(*fields) for fields in _SECTION_HEADER.iter_unpack(table)]


def _read_symbols(elf: bytes, sections: Sequence[_Section]) -> list[tuple[str, int]]:
    """Return each symbol's name and file offset. An undefined symbol has the offset 0."""
    symbol_table = next(section for section in sections if section.type == _SHT_SYMTAB)
    strings = sections[symbol_table.link].read_content(elf)
    symbols = []
    for name_offset, section_index, value in _SYMBOL.iter_unpack(symbol_table.read_content(elf)):
        name = strings[name_offset : strings.index(0, name_offset)].decode()
        is_defined = 0 < section_index < len(sections)
        symbols.append((name, sections[section_index].offset + value if is_defined else 0))
    return symbols
