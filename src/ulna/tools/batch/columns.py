"""The names of the columns that hold a model's outputs."""

from collections.abc import Collection, Iterable

from ulna.ir.types import TensorSpec


def name_output_columns(
    outputs: Iterable[TensorSpec], reserved: Collection[str]
) -> dict[str, TensorSpec]:
    """Map a unique column name to each output, appending `_` to a name that is already in use."""
    columns: dict[str, TensorSpec] = {}
    for output in outputs:
        name = output.name
        while name in reserved or name in columns:
            name += "_"
        columns[name] = output
    return columns
