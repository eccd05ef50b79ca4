"""Kernel arguments that refer to a buffer, whose index and address are assigned after emission."""

from dataclasses import dataclass

from ulna.backends.cpu.kernels.views import Buffer
from ulna.ir.dims import Dim


@dataclass(frozen=True)
class AddressRelocation:
    """The offset of `buffer` in its memory space, plus `byte_offset`."""

    buffer: Buffer
    byte_offset: Dim


@dataclass(frozen=True)
class RingCapacityRelocation:
    """The number of rows that the ring buffer `buffer` holds."""

    buffer: Buffer


@dataclass(frozen=True)
class RingOffsetRelocation:
    """What is added to a row index, modulo the capacity, to find the row in a ring buffer."""

    buffer: Buffer


type SymbolicArgument = AddressRelocation | RingCapacityRelocation | RingOffsetRelocation | Dim
