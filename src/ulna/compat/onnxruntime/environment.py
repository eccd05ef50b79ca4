"""ONNX Runtime's process-wide functions: versions, execution providers and the random seed."""

import operator
import warnings
from collections.abc import Mapping, Sequence
from typing import Any, Final

import ulna
from ulna.compat.errors import CompatValueError

API_VERSION: Final = "1.32.0"
"""The release of ONNX Runtime that the contract tests run against."""
CPU_PROVIDER: Final = "CPUExecutionProvider"

type ProviderOptions = Mapping[str, Any]
type Providers = Sequence[str | tuple[str, ProviderOptions]]


def get_version_string() -> str:
    return API_VERSION


def get_build_info() -> str:
    return f"ORT Build Info: engine=Ulna {ulna.__version__}, build type=Release"


def get_device() -> str:
    return "CPU"


def get_available_providers() -> list[str]:
    return [CPU_PROVIDER]


get_all_providers = get_available_providers


def set_seed(seed: int) -> None:
    """Seed the random operators that have no `seed` attribute."""
    from ulna.ops.random import set_random_seed  # A warm start imports no ops.

    set_random_seed(operator.index(seed))


def _ignore_call(*arguments: object, **keywords: object) -> None:
    """Do nothing: Ulna has no session log, telemetry, vendor libraries or shared allocator."""


create_and_register_allocator = _ignore_call
disable_telemetry_events = _ignore_call
preload_dlls = _ignore_call
set_default_logger_severity = _ignore_call
set_default_logger_verbosity = _ignore_call


def validate_providers(
    providers: Providers | None, provider_options: Sequence[ProviderOptions] | None
) -> None:
    """Raise for a malformed argument. Warn of each unavailable provider, as ONNX Runtime does."""
    if providers is None:
        return
    if isinstance(providers, str):
        providers = [providers]
    if provider_options is not None and len(provider_options) != len(providers):
        raise CompatValueError(
            f"providers has {len(providers)} entries,"
            f" but provider_options has {len(provider_options)}"
        )
    for provider in providers:
        match provider:
            case str(name) | (str(name), dict()):
                if name != CPU_PROVIDER:
                    warnings.warn(f"{name} is not available, so Ulna runs the model", stacklevel=3)
            case _:
                raise CompatValueError(
                    f"each provider must be a name or a (name, dict) pair, not {provider!r}"
                )
