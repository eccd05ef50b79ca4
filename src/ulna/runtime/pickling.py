"""A model's pickled form: built-in types and NumPy arrays only, so it names no class of Ulna's."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any, Final

from ulna.errors import ModelError
from ulna.formats.file import ExternalRange, ModelFile
from ulna.runtime.container import Container
from ulna.runtime.origin import CompiledOrigin, FileOrigin, ModelOrigin
from ulna.runtime.settings import Settings

VERSION: Final = 2

type Payload = dict[str, Any]


def encode_model(origin: ModelOrigin, settings: Settings) -> Payload:
    """Return the payload from which `decode_model` recreates `origin` and `settings`."""
    payload: Payload = {
        "backends": settings.backends,
        "threads": settings.threads,
        "precision": settings.precision,
    }
    if isinstance(origin, CompiledOrigin):
        compiled = origin.file
        return payload | {
            "name": compiled.name,
            "compiled": compiled.read_content(),
            "shapes": dict(compiled.shapes),
        }
    if not isinstance(origin, FileOrigin):
        from ulna.nn.network import Network

        assert isinstance(origin, Network)
        return payload | {"network": origin.definition}
    file = origin.file
    return payload | {
        "name": file.name,
        "content": file.content,
        "directory": None,  # All external data is in the payload.
        "external_data": {
            tuple(external_range): file.read_external(external_range)
            for external_range in list(file.external_ranges)
        },
        "cache": file.use_cache,
        "signature": origin.signature,
        "shapes": dict(origin.shapes),
    }


def decode_model(version: int, payload: Payload) -> tuple[ModelOrigin, Settings]:
    """Invert `encode_model`. `version` is the format version of `payload`."""
    if version != VERSION:
        raise ModelError(
            f"the pickled model has format version {version!r}; this release reads 1 to {VERSION}\n"
            "  help: upgrade ulna"
        )
    settings = Settings.from_options(payload["backends"], payload["threads"], payload["precision"])
    if "compiled" in payload:
        from ulna.runtime.compiled_file import CompiledFile

        container = Container.from_bytes(payload["compiled"])
        return CompiledOrigin(CompiledFile(payload["name"], container, payload["shapes"])), settings
    if "network" in payload:
        from ulna.nn.network import Network

        return Network(payload["network"]), settings
    file = ModelFile(
        payload["name"],
        payload["content"],
        Path(payload["directory"]) if payload["directory"] else None,
        {ExternalRange(*fields): data for fields, data in payload["external_data"].items()},
        use_cache=payload["cache"],
    )
    return FileOrigin(file, payload["signature"], payload["shapes"]), settings


def is_version_1(origin: object) -> bool:
    """Detect a version 1 pickle, which calls `Model` directly, by the attributes of `origin`."""
    if isinstance(origin, tuple):
        return "content" in vars(origin[0])
    return "_recipe" in vars(origin)


def upgrade_version_1(origin: Any, settings: Any) -> Payload:
    """Read the pickled fields through `vars`, because the objects' classes may have changed."""
    payload = dict(vars(settings))
    if not isinstance(origin, tuple):
        return payload | {"network": _upgrade_network(vars(origin))}
    file = vars(origin[0])
    return payload | {
        "name": file["name"],
        "content": file["content"],
        "directory": file["folder"],  # Version 1 holds only the external data already read.
        "external_data": file["pieces"],
        "cache": file["folder"] is not None,
        "signature": origin[1],
        "shapes": origin[2],
    }


def _upgrade_network(network: Payload) -> Payload:
    signature = vars(network["signature"])
    return {
        "inputs": [_upgrade_spec(vars(spec)) for spec in signature["inputs"]],
        "outputs": [_upgrade_spec(vars(spec)) for spec in signature["outputs"]],
        "output_indices": network["_outputs"],
        "tensors": [
            _upgrade_layer(vars(item[0]), item[1]) if isinstance(item, tuple) else item
            for item in network["_recipe"]
        ],
    }


def _upgrade_layer(layer: Mapping[str, Any], operand_indices: list[int]) -> Payload:
    builder = layer["build"]
    attributes = {name: value for name, value in builder.keywords.items() if name != "kind"}
    for name in {"clip": ("low", "high"), "pad": ("pads",)}.get(layer["name"], ()):
        attributes[name] = vars(builder.func)[name]
    quantization, dtype = layer["result"] or (None, None)
    return {
        "name": layer["name"],
        "attributes": attributes,
        "operand_indices": operand_indices,
        "operand_quantizations": [*map(_upgrade_quantization, layer["operands"])],
        "quantization": _upgrade_quantization(quantization),
        "dtype": dtype,
    }


def _upgrade_spec(spec: Payload) -> tuple[object, ...]:
    return spec["name"], spec["shape"], spec["dtype"], _upgrade_quantization(spec["quantization"])


def _upgrade_quantization(quantization: object) -> tuple[object, ...] | None:
    if quantization is None:
        return None
    return tuple(vars(quantization)[name] for name in ("scale", "zero_point", "axis"))
