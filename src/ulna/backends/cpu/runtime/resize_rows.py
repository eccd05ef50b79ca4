"""The row map of `Resize`. Only programs that resize import it."""

from dataclasses import dataclass

from ulna.ir.dims import Dim, DimEvaluator
from ulna.ir.types import INT64, Array
from ulna.ops.resize import Resize


@dataclass(frozen=True)
class ResizeRows:
    """The `RowMap` of a vertical resize of images with `height` rows."""

    resize: Resize
    height: Dim

    def compute_input_rows(self, evaluate: DimEvaluator) -> tuple[Array, Array]:
        indices, _ = self.resize.resolve_dims(evaluate).compute_taps(evaluate(self.height))
        return indices[:, 0].astype(INT64), indices[:, -1].astype(INT64) + 1
