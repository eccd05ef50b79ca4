"""Caches the file metadata that a `Model` omits, so that a warm start imports no parser."""

from collections.abc import Callable

from ulna.formats.file import ModelFile
from ulna.runtime import disk_cache


def load_model_info[InfoT](read_info: Callable[[ModelFile], InfoT], file: ModelFile) -> InfoT:
    """Return the serializable result of `read_info(file)`, from the disk cache if possible."""
    if not file.use_cache:
        return read_info(file)
    key = disk_cache.compute_key(read_info.__module__, file.digest)
    try:
        info: InfoT = disk_cache.load_entry(key)
    except disk_cache.CacheMissError:
        info = read_info(file)
        disk_cache.store_entry(key, info)
    return info
