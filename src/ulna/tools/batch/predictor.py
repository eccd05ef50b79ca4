"""Adapts a model to a Ray Data pipeline, without importing Ray."""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from ulna.errors import InputError
from ulna.ir.types import Array
from ulna.runtime import input_validation
from ulna.runtime.model import Model
from ulna.tools.batch.columns import name_output_columns
from ulna.tools.io import arrays

type _PickledState = tuple[Model, list[str], dict[str, Any]]
"""The model, the column of each input, and the attributes that a subclass has added."""


class Predictor:
    """A callable for `dataset.map_batches(ulna.Predictor, fn_constructor_args=[model])`.

    A row holds one sample for each input, without the batch axis. `columns` maps an input's name to
    its column, which by default has the input's name. The input columns are replaced by one column
    per output. An output that has the name of another column gains a `_` suffix.
    """

    __module__ = "ulna"  # Pickles refer to the class by its public name.

    def __init__(self, model: Model, columns: Mapping[str, str] | None = None) -> None:
        columns = columns or {}
        input_names = [spec.name for spec in model.inputs]
        if not input_names or not set(columns) <= set(input_names):
            raise InputError(f"the model has the inputs {input_names}, not {list(columns)}")
        self._model = model
        self._columns = [columns.get(name, name) for name in input_names]

    def __call__(self, batch: Mapping[str, Any]) -> dict[str, Any]:
        if missing := [name for name in self._columns if name not in batch]:
            raise InputError(
                f"the batch has the columns {list(batch)}, but not {missing}\n"
                "  help: map each input to its column, as in columns={'input': 'image'}"
            )
        rows = list(self._generate_rows([np.asarray(batch[name]) for name in self._columns]))
        result = {name: batch[name] for name in batch if name not in self._columns}
        for name, spec in name_output_columns(self._model.outputs, reserved=result).items():
            result[name] = _stack_values([row[spec.name] for row in rows])
        return result

    def __getstate__(self) -> _PickledState:
        subclass_attributes = dict(vars(self))
        model = subclass_attributes.pop("_model")
        columns = subclass_attributes.pop("_columns")
        return model, columns, subclass_attributes

    def __setstate__(self, state: _PickledState | dict[str, Any]) -> None:
        if isinstance(state, dict):  # Version 1 stored the attributes by name.
            state = state.pop("_model"), state.pop("_columns"), state
        self._model, self._columns, subclass_attributes = state
        vars(self).update(subclass_attributes)

    def _generate_rows(self, columns: list[Array]) -> Iterator[dict[str, Array]]:
        """Run the model on each batch of rows. The last batch is padded with its last row."""
        row_count = len(columns[0])
        batch_size = self._select_batch_size(columns)
        for start in range(0, row_count, batch_size):
            row_indices = np.arange(start, start + batch_size).clip(max=row_count - 1)
            feed = {
                spec.name: arrays.adapt_array(_stack_values(list(column[row_indices])), spec)
                for spec, column in zip(self._model.inputs, columns, strict=True)
            }
            self._model.reset()
            outputs = {
                name: _split_rows(name, output, batch_size)
                for name, output in self._model.run(feed).items()
            }
            for index in range(min(batch_size, row_count - start)):
                yield {name: rows[index] for name, rows in outputs.items()}

    def _select_batch_size(self, columns: list[Array]) -> int:
        """Return the static batch size, or the row count if all outputs are batched, or else 1."""
        engine = self._model.engine
        specs = self._model.inputs
        row_count = len(columns[0])
        batch_dim = next(iter(specs[0].shape), None)
        if isinstance(batch_dim, int):
            return max(batch_dim, 1)
        is_ragged = any(column.dtype.hasobject for column in columns)
        if row_count < 2 or engine.signature.state or is_ragged:
            return 1
        inputs = list(map(arrays.adapt_array, columns, specs, strict=True))
        arguments = input_validation.validate_inputs(specs, inputs)
        specialization, _ = engine.get_specialization(arguments)
        batch_dims = {input_type.shape[:1] for input_type in specialization.inputs}
        is_batched = all(output.shape[:1] in batch_dims for output in specialization.output_types)
        return row_count if is_batched else 1


def _split_rows(name: str, output: Any, batch_size: int) -> Array | list[Any]:
    """Return `output` as a sequence with one item per sample."""
    if isinstance(output, np.ndarray) and output.shape[:1] == (batch_size,):
        return output
    if batch_size > 1:
        raise InputError(
            f"output {name!r} does not have a row for each of the {batch_size} samples"
        )
    return [output]


def _stack_values(values: list[Any]) -> Array:
    """Stack `values` if their shapes are equal. Otherwise return an object array, as Ray does."""
    shapes = {
        value.shape if isinstance(value, np.ndarray | np.generic) else None for value in values
    }
    if len(shapes) == 1 and None not in shapes:
        return np.stack(values)
    return np.fromiter(values, object, len(values))
