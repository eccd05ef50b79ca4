"""Converts each input file to a row: decodes the file, runs the model and collects the outputs."""

import dataclasses
from collections import deque
from collections.abc import Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from functools import cached_property
from pathlib import Path, PurePath

import numpy as np
from PIL import Image

from ulna.errors import BackendError, InputError, UlnaError
from ulna.ir.types import Array
from ulna.runtime.model import Model
from ulna.tools.batch.columns import name_output_columns
from ulna.tools.batch.files import escape_file_name
from ulna.tools.batch.table import CLASSES_COLUMN, ERROR_COLUMN, FILE_COLUMN, Columns, Row
from ulna.tools.io import audio, random_inputs
from ulna.tools.io.feeds import InputLoader, Sample
from ulna.tools.io.images import ImageLayout, SourceRegion
from ulna.tools.io.outputs import OutputDecoder
from ulna.tools.io.preprocessing import Preprocessing


@dataclasses.dataclass(frozen=True)
class Job:
    """A model and its options. It is pickled for the workers of a cluster."""

    model: Model
    input_directory: Path
    preprocessing: Preprocessing = dataclasses.field(default_factory=Preprocessing)
    labels: Sequence[str] | None = None
    top_k: int | None = None
    """If set, a row holds this many classes instead of the outputs."""

    @cached_property
    def columns(self) -> Columns:
        if self.top_k:
            return {CLASSES_COLUMN: None}
        return name_output_columns(self.model.outputs, reserved=(FILE_COLUMN, ERROR_COLUMN))

    @cached_property
    def input_loader(self) -> InputLoader:
        return InputLoader(self.model, self.preprocessing)

    def validate_options(self, file_names: Iterable[str]) -> None:
        """Raise now for an invalid or missing option, instead of recording it in every row."""
        if not self.model.inputs:
            raise InputError("the model takes no inputs")
        spec = self.model.inputs[0]
        suffixes = {PurePath(name).suffix.lower() for name in file_names}
        if ImageLayout.from_spec(spec):
            if not suffixes.isdisjoint(Image.registered_extensions()):
                self.input_loader.get_normalization(spec)
        elif audio.find_time_axis(spec) is not None and not suffixes.isdisjoint(audio.SUFFIXES):
            self.input_loader.get_sample_rate(spec)
        if self.top_k:
            with suppress(random_inputs.UnknownShapesError):
                outputs = self.model.run(random_inputs.make_random_feed(self.model))
                if not self._predict_classes(outputs) and not self.labels:
                    raise InputError("no output is a vector of class scores\n  help: pass --labels")

    def generate_rows(self, file_names: Iterable[str]) -> Iterator[Row]:
        """Yield the rows in order. Other threads decode the next files during each inference."""
        threads = self.model.engine.options.threads
        prefetched: deque[tuple[str, Future[Sample]]] = deque()
        with ThreadPoolExecutor(threads, "ulna-decode") as pool:
            for name in file_names:
                future = pool.submit(self._read_sample, self.input_directory / name)
                prefetched.append((name, future))
                if len(prefetched) > 2 * threads:
                    yield self._compute_row(*prefetched.popleft())
            while prefetched:
                yield self._compute_row(*prefetched.popleft())

    @cached_property
    def _output_decoder(self) -> OutputDecoder:
        return OutputDecoder(self.model, self.labels, self.top_k or 1)

    def _read_sample(self, path: Path) -> Sample:
        try:
            if path.exists() and not (path.is_file() or path.is_dir()):  # A pipe could block.
                raise InputError(f"cannot use {path}: the path is not a regular file")
            return self.input_loader.read_sample(path, self.model.inputs[0])
        except UlnaError:
            raise
        except Exception as error:  # Decoders raise many types, and one file must not end the job.
            raise InputError(f"cannot use {path}: {error!r}") from error

    def _compute_row(self, file_name: str, sample_future: Future[Sample]) -> Row:
        row: Row = {FILE_COLUMN: escape_file_name(file_name), ERROR_COLUMN: None}
        try:
            return row | self._compute_cells(sample_future.result())
        except BackendError:
            raise  # The file is not the cause, so it gets no error row.
        except UlnaError as error:
            message = str(error).removeprefix(f"cannot use {self.input_directory / file_name}: ")
            return row | {ERROR_COLUMN: escape_file_name(message)} | dict.fromkeys(self.columns)

    def _compute_cells(self, sample: Sample) -> Row:
        self.model.reset()
        outputs = self.model.run(sample.feed)
        cells: Row = {}
        for name, spec in self.columns.items():
            if spec is None:
                cells[name] = self._predict_classes(outputs, sample.source_region)
                continue
            output = outputs[spec.name]
            if not spec.opaque and np.ndim(output) != len(spec.shape):
                raise InputError(
                    f"output {spec.name!r} has the shape {output.shape}, "
                    f"but the model declares {spec.shape}"
                )
            cells[name] = output
        return cells

    def _predict_classes(
        self, outputs: Mapping[str, Array], source_region: SourceRegion | None = None
    ) -> list[dict[str, object]]:
        reports = self._output_decoder.describe_outputs(outputs, source_region)
        return [vars(prediction) for report in reports for prediction in report.classes]
