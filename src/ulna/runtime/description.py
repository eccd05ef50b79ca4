"""Describes steps at concrete dimensions, using only numbers and strings."""

from collections.abc import Iterable
from dataclasses import dataclass

from ulna.compiler.specialization import Step
from ulna.ir.dims import Dim, DimBindings, DimEvaluator, collect_symbols
from ulna.ir.types import OpaqueType, TensorType


@dataclass(frozen=True)
class StepDescription:
    """A `Step` at concrete dimensions. Counts exclude terms that have an unbound dimension.

    The field names are public, as `--json` keys.
    """

    id: int
    name: str
    backend: str
    ops: tuple[str, ...]
    layers: tuple[str, ...]
    reason: str | None
    kernel: str
    tile: str
    stage: int | None
    parameters: tuple[str, ...]
    sources: tuple[int, ...]
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    multiply_adds: int
    integer: bool
    """Whether the first input has an integer dtype."""
    bytes: int
    """The total size of the inputs, including weights, and of the outputs."""

    @property
    def title(self) -> str:
        """The kernel and the tile, prefixed with the backend unless that is `cpu`."""
        prefix = "" if self.backend == "cpu" else f"{self.backend}: "
        return f"{prefix}{self.kernel} {self.tile}".rstrip()


def describe_steps(steps: Iterable[Step], dim_bindings: DimBindings) -> list[StepDescription]:
    """Describe `steps` at `dim_bindings`. An unbound dimension is formatted as `?`."""
    evaluator = DimEvaluator(dim_bindings)

    def try_evaluate(dim: Dim) -> int | None:
        is_bound = all(symbol.name in dim_bindings for symbol in collect_symbols([dim]))
        return evaluator(dim) if is_bound else None

    def format_type(tensor_type: TensorType) -> str:
        if isinstance(tensor_type, OpaqueType):
            return str(tensor_type)
        sizes = map(try_evaluate, tensor_type.shape)
        shape = ", ".join("?" if size is None else str(size) for size in sizes)
        return f"{tensor_type.dtype}[{shape}]"

    return [
        StepDescription(
            id=step.id,
            name=step.name,
            backend=step.backend,
            ops=step.ops,
            layers=tuple(layer.name for layer in step.layers),
            reason=step.reason,
            kernel=step.kernel,
            tile=step.tile,
            stage=step.stage,
            parameters=step.parameters,
            sources=step.sources,
            inputs=tuple(map(format_type, step.inputs)),
            outputs=tuple(map(format_type, step.outputs)),
            multiply_adds=try_evaluate(step.multiply_adds) or 0,
            integer=step.is_integer,
            bytes=sum(try_evaluate(tensor.nbytes) or 0 for tensor in (*step.inputs, *step.outputs)),
        )
        for step in steps
    ]
