"""`ulna.compile_file`: writes a `.ulna` file for one or more CPU targets, on any host."""

import os
import secrets
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO, Final

from ulna._progress import report_phase, show_compilation
from ulna.backends.cpu.targets import registry
from ulna.backends.protocol import Options
from ulna.backends.reference import ReferenceBackend
from ulna.codegen.llvm.target import Target
from ulna.errors import InputError, UlnaError
from ulna.formats.file import ModelFile
from ulna.platform.threads import get_default_thread_count
from ulna.runtime import serialization
from ulna.runtime.compile_lock import hold_compile_lock
from ulna.runtime.container import ContainerWriter
from ulna.runtime.model import COMPILED_SUFFIX, is_compiled_path
from ulna.runtime.origin import FileOrigin, Shapes
from ulna.runtime.settings import BackendList, Settings
from ulna.tools.aot.specializations import compile_model
from ulna.tools.aot.storage import ExportBackend, ExportSchema
from ulna.tools.io.metadata import parse_file_metadata

_MIN_DEFAULT_THREADS: Final = 2
"""Pipelines that are planned for one thread can divide poorly among several."""


def compile_file(
    source: str | os.PathLike[str] | bytes,
    output: str | os.PathLike[str],
    *,
    targets: str | Sequence[str] | None = None,
    shapes: Shapes | Sequence[Shapes] | None = None,
    threads: int | None = None,
    precision: str = "float32",
    signature: str | None = None,
) -> None:
    """Compile an ONNX or TFLite model to the `.ulna` file `output`, which `load` opens.

    `targets` names the CPUs, and defaults to this machine's. Each item of `shapes` maps input names
    to shapes, and adds a specialization to the one for the declared shapes. `threads` is the thread
    count that the pipelines are tuned for. The other options are those of `load`.
    """
    settings = Settings.from_options("cpu", threads, precision)
    if not isinstance(output, str | os.PathLike) or not is_compiled_path(output):
        raise InputError(
            f"the output must be a path that ends in {COMPILED_SUFFIX}, not {output!r}"
        )
    shape_sets = _normalize_shapes(shapes)
    cpu_targets = _resolve_targets(targets)
    thread_count = settings.threads or get_default_tuning_threads()
    options = Options(threads=thread_count, precision=precision)
    file = ModelFile.open(source, cache=False)
    origin = FileOrigin(file, signature, {})
    try:
        with hold_compile_lock(), _replace_atomically(Path(output)) as stream:
            _write_file(ContainerWriter(stream), origin, shape_sets, cpu_targets, options)
    except UlnaError as error:
        raise type(error)(f"cannot compile {file.name}: {error}") from error.__cause__


def get_default_tuning_threads() -> int:
    """Return the thread count that code for another process is tuned for by default."""
    return max(get_default_thread_count(), _MIN_DEFAULT_THREADS)


def _write_file(
    writer: ContainerWriter,
    origin: FileOrigin,
    shape_sets: Sequence[Shapes],
    targets: Sequence[Target],
    options: Options,
) -> None:
    schema = ExportSchema()
    target_properties = []
    for target in targets:
        backend = ExportBackend(options, target)
        backend_list = BackendList(options, [backend, ReferenceBackend()], [])
        with show_compilation(f"{origin.file.name} for {target.name}"):
            model = compile_model(origin, shape_sets, backend_list)
            report_phase("writing the file")
            document_index = serialization.encode(model, writer, schema)
        target_properties.append(
            {
                "name": target.name,
                "architecture": target.architecture,
                "features": backend.list_required_features(),
                "document": document_index,
            }
        )
    input_metadata = parse_file_metadata(origin.file, model.signature.metadata)
    writer.finish(
        {
            "dispatcher_abi": ExportBackend.abi_version,
            "precision": options.precision,
            "signature": origin.signature,
            "input_metadata": serialization.encode(input_metadata, writer, schema),
            "targets": target_properties,
        }
    )


def _normalize_shapes(shapes: Shapes | Sequence[Shapes] | None) -> list[Shapes]:
    shape_sets = list(shapes) if isinstance(shapes, list | tuple) else [shapes or {}]
    normalized: list[Shapes] = []
    for shape_set in shape_sets:
        if not isinstance(shape_set, Mapping) or not all(
            isinstance(shape, Sequence) for shape in shape_set.values()
        ):
            raise InputError(
                f"shapes must be a dict from input name to shape, or a list of such, not {shapes!r}"
            )
        shapes_by_name = {name: tuple(shape) for name, shape in shape_set.items()}
        if shapes_by_name and shapes_by_name not in normalized:
            normalized.append(shapes_by_name)
    return normalized


def _resolve_targets(names: str | Sequence[str] | None) -> list[Target]:
    """Return the targets called `names`, the most preferred first."""
    if names is None:
        return [registry.select_host_target(os.environ.get("ULNA_TARGET") or None)]
    if not names:
        raise InputError(f"targets must name at least one of {', '.join(registry.TARGETS)}")
    targets = [registry.get_target(name) for name in ([names] if isinstance(names, str) else names)]
    return [target for target in registry.TARGETS.values() if target in targets][::-1]


@contextmanager
def _replace_atomically(path: Path) -> Iterator[BinaryIO]:
    """Yield a new file that replaces `path` on success. Processes that map the old one keep it."""
    path.parent.mkdir(parents=True, exist_ok=True)
    temporary_path = path.with_name(f".{secrets.token_hex(8)}.temporary")
    try:
        with temporary_path.open("x+b") as stream:
            yield stream
            stream.flush()
            os.fsync(stream.fileno())
        temporary_path.replace(path)
    finally:
        temporary_path.unlink(missing_ok=True)
