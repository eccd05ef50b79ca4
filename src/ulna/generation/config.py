"""Reads a model directory of onnxruntime-genai's builder or of a Hugging Face ONNX export."""

import json
import os
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Final

from ulna.errors import InputError, ModelError, UnsupportedError

type JsonObject = Mapping[str, Any]

_MODEL_FILE_NAMES: Final = (
    "model.onnx",
    "decoder_model_merged.onnx",
    "decoder_with_past_model.onnx",
    "decoder_model.onnx",
)
"""The names that Optimum gives a decoder, in order of preference."""
_CONFIG_FILE_NAMES: Final = ("genai_config.json", "config.json")
_CONTEXT_LENGTH_KEYS: Final = ("max_position_embeddings", "n_positions", "max_seq_len")


@dataclass(frozen=True)
class DecoderConfig:
    """What the model file itself does not state."""

    directory: Path
    model_path: Path
    context_length: int
    stop_token_ids: frozenset[int]
    key_head_count: int | None
    head_size: int | None


def read_config(source: str | os.PathLike[str]) -> DecoderConfig:
    """Read the configuration of `source`, which is a model directory or an ONNX file in one."""
    if not isinstance(source, str | os.PathLike):
        raise InputError(f"a model directory must be a path, not {type(source).__name__}")
    path = Path(source).absolute()
    if not path.exists():
        raise ModelError(f"cannot load {source}: no such file or directory")
    model_path = path if path.is_file() else None
    for directory in path.parents[:2] if model_path else [path]:
        if (directory / "genai_config.json").is_file():
            return _read_genai_config(directory, model_path)
        if (directory / "config.json").is_file():
            return _read_transformers_config(directory, model_path)
    raise ModelError(f"cannot load {source}: it has no {' or '.join(_CONFIG_FILE_NAMES)}")


def read_json_object(path: Path) -> JsonObject:
    """Return the JSON object in the file `path`, or an empty one if the file does not exist."""
    try:
        content = json.loads(path.read_bytes())
    except FileNotFoundError:
        return {}
    except (OSError, ValueError, RecursionError) as error:
        raise ModelError(f"cannot read {path}: {error}") from error
    if not isinstance(content, dict):
        raise ModelError(f"{path} must hold a JSON object, not {type(content).__name__}")
    return content


def _read_genai_config(directory: Path, model_path: Path | None) -> DecoderConfig:
    model = _get_section(read_json_object(directory / "genai_config.json"), "model")
    decoder = _get_section(model, "decoder")
    file_name = Path(str(decoder.get("filename", _MODEL_FILE_NAMES[0])))
    if file_name.anchor or ".." in file_name.parts:
        raise ModelError(f"the model file {str(file_name)!r} is not inside {directory}")
    return DecoderConfig(
        directory=directory,
        model_path=model_path or directory / file_name,
        context_length=_require_size(model, "context_length"),
        stop_token_ids=_get_stop_token_ids(model),
        key_head_count=_find_size(decoder, "num_key_value_heads"),
        head_size=_find_size(decoder, "head_size"),
    )


def _read_transformers_config(directory: Path, model_path: Path | None) -> DecoderConfig:
    config = read_json_object(directory / "config.json")
    if config.get("is_encoder_decoder"):
        raise UnsupportedError(f"{directory} holds an encoder-decoder model, not only a decoder")
    config = {**_get_section(config, "text_config"), **config}
    generation_config = read_json_object(directory / "generation_config.json")
    head_count = _find_size(config, "num_attention_heads", "n_head")
    hidden_size = _find_size(config, "hidden_size", "n_embd")
    default_head_size = hidden_size // head_count if hidden_size and head_count else None
    return DecoderConfig(
        directory=directory,
        model_path=model_path or _find_model_file(directory),
        context_length=_require_size(config, *_CONTEXT_LENGTH_KEYS),
        stop_token_ids=_get_stop_token_ids(generation_config) or _get_stop_token_ids(config),
        key_head_count=_find_size(config, "num_key_value_heads") or head_count,
        head_size=_find_size(config, "head_dim") or default_head_size,
    )


def _find_model_file(directory: Path) -> Path:
    for parent in directory, directory / "onnx":
        for name in _MODEL_FILE_NAMES:
            if (parent / name).is_file():
                return parent / name
    paths = [*directory.glob("*.onnx"), *directory.glob("onnx/*.onnx")]
    if len(paths) != 1:
        raise ModelError(
            f"{directory} has {len(paths)} ONNX files, and no {_MODEL_FILE_NAMES[0]}\n"
            "  help: export the model to ONNX, or pass the path of one ONNX file"
        )
    return paths[0]


def _get_section(config: JsonObject, key: str) -> JsonObject:
    section = config.get(key) or {}
    if not isinstance(section, dict):
        raise ModelError(f"{key!r} in the configuration must be an object, not {section!r}")
    return section


def _find_size(config: JsonObject, *keys: str) -> int | None:
    """Return the value of the first of `keys` that `config` has."""
    for key in keys:
        size = config.get(key)
        if isinstance(size, int) and size > 0:
            return size
        if size is not None:
            raise ModelError(f"{key!r} in the configuration must be a positive integer: {size!r}")
    return None


def _require_size(config: JsonObject, *keys: str) -> int:
    size = _find_size(config, *keys)
    if size is None:
        raise ModelError(f"the configuration has no {keys[0]!r}")
    return size


def _get_stop_token_ids(config: JsonObject) -> frozenset[int]:
    value = config.get("eos_token_id")
    token_ids = [] if value is None else value if isinstance(value, list) else [value]
    if not all(isinstance(token_id, int) for token_id in token_ids):
        raise ModelError(f"'eos_token_id' in the configuration must hold integers: {value!r}")
    return frozenset(token_ids)
