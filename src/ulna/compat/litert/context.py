"""The state that the subgraphs of one `Interpreter` or `CompiledModel` share."""

import os
from collections.abc import Hashable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Self

from ulna.compat.errors import translate_errors
from ulna.compat.info_cache import load_model_info
from ulna.compat.litert.model_info import ModelInfo, read_model_info
from ulna.compat.settings import resolve_load_options
from ulna.errors import UlnaError
from ulna.formats.file import ModelFile
from ulna.ir.types import Array
from ulna.runtime.settings import BackendList
from ulna.runtime.snapshots import open_model_file


@dataclass
class ModelContext:
    """A TFLite file, its backends, and the current values of its tensors."""

    file: ModelFile
    info: ModelInfo
    backend_list: BackendList
    values: dict[Hashable, Array] = field(default_factory=dict)
    """Tensors by subgraph index and tensor index, and resource variables by name.

    An array is replaced rather than modified, unless the program has a view of it. The operands of
    the last call can therefore be kept without a copy, to recompute an intermediate tensor.
    """

    @classmethod
    def from_source(
        cls,
        source: str | os.PathLike[str] | bytes,
        load_options: Mapping[str, object],
        error_type: type[UlnaError],
    ) -> Self:
        """Read `source` as TFLite, whatever its suffix. Any failure raises `error_type`."""
        with translate_errors(error_type):
            file = open_model_file(source, cache=None)
            backend_list = BackendList.from_settings(resolve_load_options(**load_options))
        with translate_errors(error_type, f"cannot load {file.name}"):
            return cls(file, load_model_info(read_model_info, file), backend_list)

    @cached_property
    def content(self) -> bytes:
        """Read once, because a program that requests one constant usually requests all of them."""
        return self.file.content
