"""The kinds of device that a `CompiledModel` may use."""

from enum import IntFlag


class HardwareAccelerator(IntFlag):
    CPU = 1
    GPU = 2
    NPU = 4
