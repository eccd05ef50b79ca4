"""Origins: what an engine keeps so that it can reopen its model's source for a new compilation."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, NamedTuple

from ulna.formats.file import ModelFile
from ulna.ir.dims import DimBindings
from ulna.ir.source import Signature, Source
from ulna.ir.types import TensorType
from ulna.runtime.input_validation import override_shapes

if TYPE_CHECKING:
    from ulna.compiler.pipeline import Compilation
    from ulna.runtime.compiled_file import CompiledFile

type Shapes = Mapping[str, Sequence[int | str | None]]
type OutputNames = tuple[str, ...] | None
"""The tensors to compute. `None` selects the model's declared outputs."""


class FileOrigin(NamedTuple):
    """A model file, with the `signature` and `shapes` options of `load`."""

    file: ModelFile
    signature: str | None
    shapes: Shapes
    shares_variables: bool = False
    """Whether the file's other entry points may modify the model's state."""
    transform: Callable[[Source], Source] | None = None
    """Derives the source to compile from the file's. Its `repr` must identify it."""


class SubgraphOrigin(NamedTuple):
    """A subgraph of a specialization, identified by the arguments of the parent's import."""

    parent: ModelOrigin
    input_types: tuple[TensorType, ...]
    example_sizes: DimBindings
    output_names: OutputNames
    source_index: int


class CompiledOrigin(NamedTuple):
    """A `.ulna` file. It has no source to reopen."""

    file: CompiledFile


type ModelOrigin = FileOrigin | CompiledOrigin | SubgraphOrigin | Source


def open_origin(origin: ModelOrigin) -> Source:
    """Parse the file, if any, and return the source of `origin`."""
    if isinstance(origin, FileOrigin):
        from ulna.formats import open_source

        source = open_source(origin.file, origin.signature, origin.shares_variables)
        return origin.transform(source) if origin.transform else source
    if isinstance(origin, SubgraphOrigin):
        parent_source = open_origin(origin.parent)
        signature = get_signature(origin.parent, parent_source)
        compilation = start_compilation(parent_source, signature, origin.output_names)
        return compilation.import_subgraph_source(
            origin.input_types, origin.example_sizes, origin.source_index
        )
    assert not isinstance(origin, CompiledOrigin)
    return origin


def start_compilation(
    source: Source, signature: Signature, output_names: OutputNames
) -> Compilation:
    from ulna.compiler.pipeline import Compilation  # Imports the passes and all ops.

    if output_names is None:
        output_names = tuple(spec.name for spec in signature.outputs)
    return Compilation(source, signature, output_names)


def get_signature(origin: ModelOrigin, source: Source) -> Signature:
    """Return the signature of `source`, with the input shapes that `origin` overrides."""
    shapes = origin.shapes if isinstance(origin, FileOrigin) else {}
    signature = source.signature
    return dataclasses.replace(signature, inputs=override_shapes(signature.inputs, shapes))


def find_model_file(origin: ModelOrigin) -> ModelFile | None:
    """Return the ONNX or TFLite file that contains `origin`, if there is one."""
    root = _find_root(origin)
    return root.file if isinstance(root, FileOrigin) else None


def find_compiled_file(origin: ModelOrigin) -> CompiledFile | None:
    """Return the `.ulna` file that contains `origin`, if there is one."""
    root = _find_root(origin)
    return root.file if isinstance(root, CompiledOrigin) else None


def _find_root(origin: ModelOrigin) -> ModelOrigin:
    while isinstance(origin, SubgraphOrigin):
        origin = origin.parent
    return origin
