"""Arm NN's delegates, whose backends have equivalents in Ulna."""

import difflib
import os
from collections.abc import Mapping
from pathlib import PurePath
from typing import Any, Final

from ulna.compat.errors import CompatValueError

_LIBRARY_NAMES: Final = ("libarmnnDelegate.so", "libarmnnOpaqueDelegate.so")
"""The classic and the opaque delegate, which take the same options."""
_BACKENDS: Final = {"CpuAcc": "cpu", "GpuAcc": "gpu", "CpuRef": "reference"}
_BOOLEANS: Final = {"0": False, "false": False, "1": True, "true": True}

_TRANSLATED_OPTIONS: Final = ("backends", "number-of-threads", "reduce-fp32-to-fp16")
_HINT_OPTIONS: Final = (
    "allow-expanded-dims",
    "counter-capture-period",
    "disable-tflite-runtime-fallback",
    "dynamic-backends-path",
    "enable-fast-math",
    "file-only-external-profiling",
    "gpu-mlgo-tuning-file",
    "gpu-tuning-file",
    "infer-output-shape",
    "internal-profiling-detail",
    "logging-severity",
    "memory-import",
    "profiling-file-format",
)
"""These permit an optimization or configure another option, so any value is satisfied."""

_CACHE_HELP: Final = "Ulna caches compiled model files itself, under ULNA_CACHE_DIR"
_PROFILE_HELP: Final = "use 'ulna profile'"
_UNSUPPORTED_OPTIONS: Final = {
    "cached-network-filepath": _CACHE_HELP,
    "debug-data": "use 'ulna compare', or get_tensor on an intermediate tensor",
    "enable-external-profiling": _PROFILE_HELP,
    "enable-internal-profiling": _PROFILE_HELP,
    "gpu-enable-profiling": _PROFILE_HELP,
    "gpu-kernel-profiling-enabled": _PROFILE_HELP,
    "gpu-tuning-level": "the gpu backend needs no tuning run",
    "incoming-capture-file": _PROFILE_HELP,
    "outgoing-capture-file": _PROFILE_HELP,
    "save-cached-network": _CACHE_HELP,
    "serialize-to-dot": "use 'ulna inspect --dot'",
    "timeline-profiling": _PROFILE_HELP,
}
"""These request a file or a report, so they are accepted only when disabled. Values are help."""


class Delegate:
    """No library is loaded. `settings` holds the equivalent options of `ulna.load`."""

    def __init__(
        self, library: str | os.PathLike[str], options: Mapping[str, Any] | None = None
    ) -> None:
        if not PurePath(library).name.startswith(_LIBRARY_NAMES):
            raise CompatValueError(
                f"cannot load the delegate {library}: Ulna supports only"
                f" {' and '.join(_LIBRARY_NAMES)}\n"
                "  help: create the interpreter without it"
            )
        provided = {str(name): str(value).strip() for name, value in (options or {}).items()}
        for name, value in provided.items():
            _validate_option(name, value)
        self.settings = _translate_options(provided)


def load_delegate(
    library: str | os.PathLike[str], options: Mapping[str, Any] | None = None
) -> Delegate:
    return Delegate(library, options)


def _validate_option(name: str, value: str) -> None:
    valid_names = (*_TRANSLATED_OPTIONS, *_HINT_OPTIONS, *_UNSUPPORTED_OPTIONS)
    if name not in valid_names:
        matches = difflib.get_close_matches(name, valid_names, n=1)
        suggestion = f"\n  help: did you mean {matches[0]!r}?" if matches else ""
        raise CompatValueError(f"the Arm NN delegate has no option {name!r}{suggestion}")
    if name in _UNSUPPORTED_OPTIONS and value.lower() not in ("", "0", "false"):
        raise CompatValueError(
            f"the Arm NN delegate option {name}={value!r} is not supported\n"
            f"  help: remove it; {_UNSUPPORTED_OPTIONS[name]}"
        )


def _translate_options(options: Mapping[str, str]) -> dict[str, Any]:
    names = [name.strip() for name in options.get("backends", "CpuAcc").split(",")]
    if unknown_names := [name for name in names if name not in _BACKENDS]:
        raise CompatValueError(f"backends must be among {list(_BACKENDS)}, not {unknown_names}")
    settings: dict[str, Any] = {"backend": [_BACKENDS[name] for name in names]}

    use_float16 = options.get("reduce-fp32-to-fp16", "false")
    if use_float16.lower() not in _BOOLEANS:
        raise CompatValueError(f"reduce-fp32-to-fp16 must be true or false, not {use_float16!r}")
    if _BOOLEANS[use_float16.lower()]:
        settings["precision"] = "float16"

    if (thread_count := options.get("number-of-threads")) is not None:
        if not thread_count.isdecimal():
            raise CompatValueError(
                f"number-of-threads must be a non-negative integer, not {thread_count!r}"
            )
        settings["threads"] = int(thread_count) or None
    return settings
