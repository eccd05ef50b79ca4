"""Reads `.ulna` files, which hold a model's specializations for one or more CPU targets."""

import dataclasses
import os
import stat
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Final, NamedTuple

from ulna.backends.protocol import PortableBackend
from ulna.compiler.specialization import Specialization
from ulna.errors import BackendError, InputError, ModelError
from ulna.formats.extent import OpenFile
from ulna.ir.source import Signature
from ulna.platform import cpu_info
from ulna.platform.cpu_features import find_missing_features
from ulna.runtime import serialization
from ulna.runtime.container import READ_FLAGS, Container
from ulna.runtime.input_validation import override_shapes
from ulna.runtime.record_schema import StableSchema

_MIN_MAPPED_BYTES: Final = 1 << 20
"""A smaller file is read, and takes no file descriptor."""


class CompiledModel(NamedTuple):
    """The document of one target. A call uses the first specialization that accepts its inputs."""

    signature: Signature
    specializations: Sequence[Specialization]


@dataclasses.dataclass(frozen=True)
class CompiledFile:
    """An open `.ulna` file, with the `shapes` option of `load`."""

    name: str
    container: Container
    shapes: Mapping[str, Sequence[int | str | None]]

    @staticmethod
    def open(path: Path, shapes: Mapping[str, Sequence[int | str | None]]) -> CompiledFile:
        try:
            file = OpenFile(os.open(path, READ_FLAGS))
            if not stat.S_ISREG(os.fstat(file.descriptor).st_mode):
                raise ModelError("it is not a regular file")
            container = Container.from_file(file, _MIN_MAPPED_BYTES)
        except (OSError, ValueError) as error:
            raise ModelError(getattr(error, "strerror", None) or str(error)) from error
        if "targets" not in container.properties:
            raise ModelError("the file is a cache entry, not the output of 'ulna compile'")
        return CompiledFile(path.name, container, shapes)

    @property
    def precision(self) -> str:
        return str(self.container.properties["precision"])

    def read_content(self) -> bytes:
        """Return a copy of the whole file."""
        if self.container.mapping is not None:
            self.container.mapping.check_unmodified()
        return self.container.content.tobytes()

    def read_input_metadata(self) -> Any:
        """Return the labels and preprocessing parameters of the source file, or `None`."""
        if self.container.mapping is not None:
            self.container.mapping.check_unmodified()
        document_index = self.container.properties["input_metadata"]
        return serialization.decode(self.container, document_index, StableSchema())

    def load_model(self, backend: PortableBackend) -> CompiledModel:
        """Verify and load the code and the weights of the best target that the host can run."""
        abi_version = self.container.properties["dispatcher_abi"]
        if abi_version != backend.abi_version:
            raise ModelError(
                f"the file's code has ABI version {abi_version}; this release runs version"
                f" {backend.abi_version}\n  help: upgrade ulna"
            )
        target = _select_target(self.container.properties["targets"], backend.pinned_target_name)
        model: CompiledModel = serialization.decode(
            self.container, target["document"], StableSchema(), backend.get_field_overrides()
        )
        inputs = override_shapes(model.signature.inputs, self.shapes)
        return model._replace(signature=dataclasses.replace(model.signature, inputs=inputs))

    def validate_options(self, precision: str, signature: str | None) -> None:
        """Reject `load` options that contradict the file. The default values contradict nothing."""
        options = [
            ("precision", precision, "float32", self.precision),
            ("signature", signature, None, self.container.properties["signature"]),
        ]
        for name, value, default, compiled_value in options:
            if value not in (default, compiled_value):
                raise InputError(
                    f"the file was compiled with {name}={compiled_value!r}, not {value!r}\n"
                    f"  help: pass --{name} to 'ulna compile'"
                )


def _select_target(
    targets: Sequence[Mapping[str, Any]], pinned_name: str | None
) -> Mapping[str, Any]:
    """Return the first of `targets` that the host can run and that `pinned_name` allows."""
    architecture = cpu_info.get_architecture()
    reasons = []
    for target in targets:
        if pinned_name not in (None, target["name"]):
            reason = f"ULNA_TARGET is {pinned_name!r}"
        elif target["architecture"] != architecture:
            reason = f"it is for {target['architecture']}, and this CPU is {architecture}"
        elif missing_features := find_missing_features(target["features"]):
            reason = f"this CPU lacks {', '.join(missing_features)}"
        else:
            return target
        reasons.append(f"  {target['name']}: {reason}\n")
    raise BackendError(
        f"the file has no target that this machine can run\n{''.join(reasons)}"
        "  help: add a target for this machine to 'ulna compile --target'"
    )
