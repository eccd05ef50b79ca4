"""Supplies the options of `ulna.load` to programs that were written for another engine."""

import json
import os
from typing import Any, Final

from ulna.runtime.settings import Settings

OPTIONS_VARIABLE: Final = "ULNA_EXEC_OPTIONS"
"""The environment variable that passes the options of `ulna exec` to subprocesses, as JSON."""

_DEFAULT_OPTIONS: Final[dict[str, Any]] = {
    "backend": "cpu",
    "threads": None,
    "precision": "float32",
}

overrides: Final[dict[str, Any]] = json.loads(os.environ.get(OPTIONS_VARIABLE, "{}"))
"""The `backend`, `threads` or `precision` of each model that a compatibility layer loads."""


def resolve_load_options(**requested_options: Any) -> Settings:
    """Combine the defaults, the program's `requested_options` and `overrides`. The last wins."""
    return Settings.from_options(**_DEFAULT_OPTIONS | requested_options | overrides)
