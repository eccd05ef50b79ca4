import pytest


@pytest.fixture
def cache_directory(tmp_path, monkeypatch):
    """Point the disk cache at a directory that does not exist yet."""
    monkeypatch.setenv("ULNA_CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache"
