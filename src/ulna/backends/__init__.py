"""The registry of built-in and plug-in backends."""

from collections.abc import Callable, Mapping
from importlib import import_module
from typing import Final

from ulna.backends.protocol import Backend, Options
from ulna.errors import BackendError

_ENTRY_POINT_GROUP: Final = "ulna.backends"
_BUILT_IN_CLASS_NAMES: Final[Mapping[str, str]] = {
    "cpu": "CpuBackend",
    "gpu": "GpuBackend",
    "reference": "ReferenceBackend",
}

type _BackendFactory = Callable[[Options], Backend]


def list_backend_names() -> list[str]:
    """Return the names of the built-in backends, followed by those of installed plug-ins."""
    from importlib.metadata import entry_points  # Slow to import, and rarely needed.

    plugin_names = sorted(entry_points(group=_ENTRY_POINT_GROUP).names)
    return list(dict.fromkeys([*_BUILT_IN_CLASS_NAMES, *plugin_names]))


def create_backend(name: str, options: Options) -> Backend:
    """Import and construct the backend `name`. Raise `BackendError` if it is unavailable."""
    factory: _BackendFactory
    if name in _BUILT_IN_CLASS_NAMES:
        factory = getattr(import_module(f"{__name__}.{name}"), _BUILT_IN_CLASS_NAMES[name])
    else:
        factory = _load_plugin_factory(name)
    return factory(options)


def _load_plugin_factory(name: str) -> _BackendFactory:
    from importlib.metadata import entry_points

    plugins = entry_points(group=_ENTRY_POINT_GROUP)
    if name not in plugins.names:
        raise BackendError(
            f"there is no backend {name!r}; choose from {', '.join(list_backend_names())}"
        )
    try:
        factory: _BackendFactory = plugins[name].load()
    except ImportError as error:
        raise BackendError(f"the backend {name!r} cannot be imported: {error}") from error
    return factory
