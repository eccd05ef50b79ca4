"""The package has no import cycle, counting imports in functions and under `TYPE_CHECKING`."""

from graphlib import CycleError, TopologicalSorter

import grimp


def find_import_cycle(package):
    """Return the sorted modules of one cycle, or an empty list."""
    graph = grimp.build_graph(package, cache_dir=None)
    imports = {module: graph.find_modules_directly_imported_by(module) for module in graph.modules}
    try:
        TopologicalSorter(imports).prepare()
    except CycleError as error:
        return sorted(set(error.args[1]))
    return []


def test_ulna_has_no_import_cycle():
    assert find_import_cycle("ulna") == []


def test_cycle_through_deferred_imports_is_detected(tmp_path, monkeypatch):
    package = tmp_path / "cyclic"
    package.mkdir()
    (package / "__init__.py").touch()
    (package / "first.py").write_text("def load():\n    import cyclic.second\n")
    (package / "second.py").write_text(
        "from typing import TYPE_CHECKING\nif TYPE_CHECKING:\n    import cyclic.first\n"
    )
    monkeypatch.syspath_prepend(tmp_path)
    assert find_import_cycle("cyclic") == ["cyclic.first", "cyclic.second"]
