"""Resolves imports of an original package, such as `onnxruntime`, to its compatibility layer.

`ulna exec` puts this directory first on `PYTHONPATH`, so that its modules shadow the originals.
Its `.dist-info` directories make `importlib.metadata` report the originals as installed.
"""

from __future__ import annotations  # A subprocess may run an older interpreter.

import sys
import warnings
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from importlib import import_module
from importlib.machinery import ExtensionFileLoader, ModuleSpec, PathFinder
from importlib.util import find_spec
from pathlib import Path
from types import ModuleType


def install_layer(package_name: str, layer_name: str, subpackages: Collection[str] = ()) -> None:
    """Replace the module `package_name`, which is being imported, with the package `layer_name`.

    `subpackages` are the original's pure-Python subpackages, which the layer does not implement.
    """
    if not find_spec("ulna"):  # The program has started the interpreter of another environment.
        message = f"Ulna is not installed for {sys.executable}, so {package_name} is the original"
        warnings.warn(message, stacklevel=2)
        sys.path[:] = _get_original_search_path()
        del sys.modules[package_name]
        import_module(package_name)
        return
    sys.modules[package_name] = import_module(layer_name)
    sys.meta_path.insert(0, _SubmoduleFinder(package_name, layer_name, subpackages))


@dataclass(frozen=True)
class _AliasLoader:
    """Loads the module `target_name` under a second name, without executing it again."""

    target_name: str

    def create_module(self, spec: ModuleSpec) -> None:
        """Request the default module object, which `exec_module` replaces."""

    def exec_module(self, module: ModuleType) -> None:
        sys.modules[module.__name__] = import_module(self.target_name)


@dataclass(frozen=True)
class _SubmoduleFinder:
    """Finds each submodule of `package_name` in the layer, or else in the installed original."""

    package_name: str
    layer_name: str
    subpackages: Collection[str]

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        parent_name, _, child_name = name.rpartition(".")
        if parent_name == self.layer_name and not PathFinder.find_spec(name, path):
            # `from package import child` forms the child's name from the layer's `__name__`.
            spec = self._find_in_original(child_name)
            return spec and ModuleSpec(name, _AliasLoader(spec.name))
        if not name.startswith(f"{self.package_name}."):
            return None
        if _is_in_layer(parent_name, self.layer_name) and PathFinder.find_spec(name, path):
            target_name = self.layer_name + name.removeprefix(self.package_name)
            return ModuleSpec(name, _AliasLoader(target_name))
        return self._find_in_original(child_name) if parent_name == self.package_name else None

    def _find_in_original(self, child_name: str) -> ModuleSpec | None:
        """Find a direct submodule of the original package, unless it is a native extension."""
        name = f"{self.package_name}.{child_name}"
        original = PathFinder.find_spec(self.package_name, _get_original_search_path())
        directories = (original and original.submodule_search_locations) or []
        spec = PathFinder.find_spec(name, directories)
        if spec is None and child_name in self.subpackages:
            raise ModuleNotFoundError(
                f"Ulna's compatibility layer does not implement {name}\n"
                f"  help: pip install {self.package_name.replace('_', '-')}; ulna exec imports"
                " this subpackage from it, and models still run on Ulna",
                name=name,
            )
        return None if spec is None or isinstance(spec.loader, ExtensionFileLoader) else spec


def _is_in_layer(module_name: str, layer_name: str) -> bool:
    module = sys.modules.get(module_name)
    return module is not None and f"{module.__name__}.".startswith(f"{layer_name}.")


def _get_original_search_path() -> list[str]:
    return [entry for entry in sys.path if Path(entry) != Path(__file__).parent]
