"""Per-step timing of an inference."""

from ulna.runtime.profiling.report import Profile, TimedStep
from ulna.runtime.profiling.timing import measure_engine_peak, profile_engine

__all__ = ["Profile", "TimedStep", "measure_engine_peak", "profile_engine"]
