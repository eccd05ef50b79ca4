"""The optional backend capability with which profiles compare steps to the hardware's peak."""

from dataclasses import dataclass
from typing import Protocol, runtime_checkable


@dataclass(frozen=True)
class PeakThroughput:
    """Rates per second, summed over all threads. The field names are `--json` keys."""

    target: str
    threads: int
    float_multiply_adds: float
    integer_multiply_adds: float
    """With the target's fastest exact instruction for 8-bit operands."""
    cache_bytes: float
    """The read bandwidth of the L2 cache."""
    memory_bytes: float
    """The read bandwidth of main memory."""

    def estimate_seconds(self, multiply_adds: int, integer: bool) -> float:
        """Return the time of `multiply_adds` integer or floating-point operations at peak rate."""
        return multiply_adds / (self.integer_multiply_adds if integer else self.float_multiply_adds)


@runtime_checkable
class MeasuresPeak(Protocol):
    def measure_peak(self) -> PeakThroughput:
        """Return the peak throughput for the backend's target and thread count."""
