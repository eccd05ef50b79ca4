"""`ulna compile --format c`: writes an object file and a header, for any target on any host."""

import os
import re
from pathlib import Path
from typing import Final

from ulna.backends.cpu.compiler.c_object import CInterface, emit_c_object
from ulna.compiler.specialization import Specialization
from ulna.errors import InputError, UlnaError, UnsupportedError
from ulna.formats.file import ModelFile
from ulna.ir.dims import is_static
from ulna.ir.source import Signature
from ulna.runtime.compile_lock import hold_compile_lock
from ulna.runtime.engine import Engine
from ulna.runtime.origin import FileOrigin, Shapes
from ulna.runtime.settings import BackendList, Settings
from ulna.tools.aot.api import get_default_tuning_threads
from ulna.tools.c_export.header import format_header
from ulna.tools.inspection import cross_compilation

_MAX_LISTED_STEPS: Final = 5


def export_c(
    source: str | os.PathLike[str] | bytes,
    output: str | os.PathLike[str],
    *,
    target: str | None = None,
    shapes: Shapes | None = None,
    threads: int | None = None,
    precision: str = "float32",
    signature: str | None = None,
) -> tuple[Path, Path]:
    """Write `output` with the suffixes `.h` and `.o`, and return these two paths.

    `target` defaults to this machine's. `shapes` must make every input static. `threads` is the
    thread count that the pipelines are tuned for. The other options are those of `load`.
    """
    if threads is None:
        threads = get_default_tuning_threads()
    backend_list = BackendList.from_settings(Settings.from_options("cpu", threads, precision))
    stem_path = Path(output)
    if stem_path.suffix in (".h", ".o"):
        stem_path = stem_path.with_suffix("")
    if stem_path.name in ("", ".."):
        raise InputError(f"the output must end in a file name, not {os.fspath(output)!r}")
    file = ModelFile.open(source, cache=False)
    try:
        with hold_compile_lock():
            engine = Engine(FileOrigin(file, signature, shapes or {}), backend_list)
            engine = cross_compilation.create_engine(engine, target)
            header, code = _compile_model(engine, _make_identifier(stem_path.name))
    except UlnaError as error:
        raise type(error)(f"cannot export {file.name} to C: {error}") from error.__cause__
    header_path = stem_path.with_name(f"{stem_path.name}.h")
    object_path = stem_path.with_name(f"{stem_path.name}.o")
    stem_path.parent.mkdir(parents=True, exist_ok=True)
    object_path.write_bytes(code)
    header_path.write_text(header, encoding="ascii")
    return header_path, object_path


def _compile_model(engine: Engine, prefix: str) -> tuple[str, bytes]:
    """Return the header and the object."""
    _validate_signature(engine.signature)
    specialization = engine.get_generic_specialization()
    _validate_specialization(specialization)
    (partition,) = specialization.partitions
    executable: object = partition.executable
    assert isinstance(executable, cross_compilation.UnloadedExecutable)
    output_results = [index - len(specialization.inputs) for index in specialization.outputs]
    code = emit_c_object(executable.plan, CInterface(prefix, partition.operands, output_results))
    inputs = list(zip(engine.signature.inputs, specialization.inputs, strict=True))
    outputs = list(zip(engine.signature.outputs, specialization.output_types, strict=True))
    return format_header(prefix, executable.plan.target, inputs, outputs), code


def _validate_signature(signature: Signature) -> None:
    for spec in signature.inputs:
        if spec.opaque or not all(isinstance(dim, int) for dim in spec.shape):
            shape = "unknown" if spec.opaque else list(spec.shape)
            raise InputError(
                f"the shape of input {spec.name!r} is {shape}, but it must be static\n"
                "  help: pass --shape"
            )
        if spec.dtype.kind not in "biuf":
            raise UnsupportedError(f"input {spec.name!r} has the type {spec.dtype}, which C lacks")
    if signature.state:
        raise UnsupportedError(
            "the model keeps variables between calls, but the C function has no state\n"
            "  help: export the model with its state as inputs and outputs"
        )


def _validate_specialization(specialization: Specialization) -> None:
    """Raise `UnsupportedError` unless one native call computes the model for all input values."""
    remedy = "  help: compile to a .ulna file instead"
    python_steps = [step for step in specialization.steps if step.backend != "cpu"]
    if python_steps:
        lines = [
            f"  {', '.join(step.ops) or step.kernel}, at node {step.name!r}: {step.reason}"
            for step in python_steps[:_MAX_LISTED_STEPS]
        ]
        if len(python_steps) > _MAX_LISTED_STEPS:
            lines.append(f"  and {len(python_steps) - _MAX_LISTED_STEPS} more")
        raise UnsupportedError("\n".join(["some steps need Python to run", *lines, remedy]))
    partitions = specialization.partitions
    if not partitions:
        raise UnsupportedError("the model has no outputs")
    has_static_outputs = all(is_static(output.shape) for output in specialization.output_types)
    is_single_call = len(partitions) == 1 and not partitions[0].dynamic_dims
    if specialization.guards or not (is_single_call and has_static_outputs):
        raise UnsupportedError(
            f"input values select a branch or a shape, which needs Python at run time\n{remedy}"
        )


def _make_identifier(name: str) -> str:
    identifier = re.sub(r"\W", "_", name, flags=re.ASCII)
    return identifier if identifier[0].isalpha() else f"model_{identifier}"
