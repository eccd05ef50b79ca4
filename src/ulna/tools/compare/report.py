"""The result of a step-by-step comparison. The field names are `--json` keys."""

from dataclasses import dataclass

from ulna._text import format_count, format_table, truncate_name
from ulna.compiler.specialization import Step
from ulna.ir.types import Array, TensorType
from ulna.tools.compare.tolerance import compute_max_difference


@dataclass(frozen=True)
class TensorCheck:
    """The measured and the allowed difference for one tensor."""

    tensor: str
    type: str
    step: int | None
    """The id of the producer, or `None` for an output of two independent end-to-end runs."""
    ops: tuple[str, ...]
    difference: float
    allowed: float | None
    """`None` if quantization errors accumulate, so that no bound holds."""

    @staticmethod
    def from_arrays(
        name: str, step: Step | None, actual: Array, expected: Array, allowed: float | None
    ) -> TensorCheck:
        return TensorCheck(
            tensor=name,
            type=str(TensorType(actual.shape, actual.dtype)),
            step=step.id if step else None,
            ops=step.ops if step else (),
            difference=compute_max_difference(actual, expected),
            allowed=allowed,
        )

    @property
    def is_divergent(self) -> bool:
        return self.allowed is not None and self.difference > self.allowed

    def __str__(self) -> str:
        location = "the output"
        if self.step is not None:
            location = f"step {self.step} ({', '.join(self.ops)}),"
        return (
            f"{location} {self.tensor!r}: "
            f"the difference is {self.difference:.3g}, and the tolerance {self.allowed or 0:.3g}"
        )


@dataclass(frozen=True)
class Comparison:
    """The result of `ulna compare`."""

    engines: tuple[str, str]
    checks: list[TensorCheck]
    first_divergence: TensorCheck | None

    @property
    def summary(self) -> str:
        engines = " and ".join(self.engines)
        if self.first_divergence:
            return f"{engines} first diverge at {self.first_divergence}"
        tensor_count = len({check.tensor for check in self.checks})
        return f"{engines} agree on {format_count(tensor_count, 'tensor')}"

    def __str__(self) -> str:
        rows = [
            (
                "model" if check.step is None else check.step,
                f"{check.difference:.3g}",
                "any" if check.allowed is None else f"{check.allowed:.3g}",
                "DIVERGES" if check.is_divergent else "",
                check.type,
                truncate_name(check.tensor),
            )
            for check in self.checks
        ]
        return format_table((">step", ">difference", ">allowed", "", "type", "tensor"), rows)
