"""Overrides a model's initializers, for a whole session or for one call."""

from dataclasses import dataclass
from pathlib import Path

from ulna.compat.errors import translate_errors
from ulna.compat.onnxruntime import errors
from ulna.compat.onnxruntime.options import SessionOptions
from ulna.formats.file import ModelFile
from ulna.ir.source import Source


@dataclass(frozen=True)
class InitializerPromotion:
    """A `FileOrigin.transform` that makes the overridable initializers `names` required inputs."""

    names: tuple[str, ...]

    def __call__(self, source: Source) -> Source:
        from ulna.formats.onnx import OnnxSource  # A warm start does not import `onnx`.

        assert isinstance(source, OnnxSource)
        return OnnxSource(source.file, promoted_initializers=self.names)


def replace_initializers(
    file: ModelFile, directory: Path | None, options: SessionOptions
) -> ModelFile:
    """Return a copy of `file` with the initializers of `options`. `directory` has external data.

    The copy is never cached on disk, because the program may have decrypted the values.
    """
    from onnx import TensorProto, numpy_helper

    from ulna.formats.onnx.source import parse_model

    with translate_errors(errors.InvalidProtobuf, f"cannot load {file.name}"):
        model = parse_model(file)
    tensors = {tensor.name: tensor for tensor in model.graph.initializer}
    for name in options.external_initializers:
        if name not in tensors or tensors[name].data_location != TensorProto.EXTERNAL:
            raise errors.Fail(f"{file.name} has no initializer {name!r} with external data")
    for name, value in (options.external_initializers | options.initializers).items():
        if name in tensors:
            tensors[name].CopyFrom(numpy_helper.from_array(value.numpy(), name))
    return ModelFile(file.name, model.SerializeToString(), directory, use_cache=False)
