"""Keeps the results of `ulna.tune` in the disk cache, as one entry for each device."""

from collections.abc import Collection, Mapping
from typing import Any

from ulna.errors import BackendError
from ulna.runtime import disk_cache


def load_tuning(tuning_key: str) -> dict[str, Any]:
    """Return the records of the device with `tuning_key`, which only its backend interprets."""
    try:
        records: dict[str, Any] = disk_cache.load_entry(_compute_cache_key(tuning_key))
    except disk_cache.CacheMissError:
        return {}
    return records


def update_tuning(
    tuning_key: str, new_records: Mapping[str, object], removed_keys: Collection[str]
) -> None:
    """Remove the records with `removed_keys`, add `new_records`, and keep those of other models."""
    old_records = load_tuning(tuning_key)
    records = {key: record for key, record in old_records.items() if key not in removed_keys}
    records.update(new_records)
    if records == old_records:
        return
    disk_cache.store_entry(_compute_cache_key(tuning_key), records)
    if load_tuning(tuning_key) == old_records:
        raise BackendError(
            f"the tuning cannot be written to {disk_cache.get_directory()}\n"
            "  help: set ULNA_CACHE_DIR to a writable directory"
        )


def _compute_cache_key(tuning_key: str) -> str:
    return disk_cache.compute_key("tuning", tuning_key)
