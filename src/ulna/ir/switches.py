"""Environment variables that help to debug the compiler."""

import os


def is_disabled(name: str) -> bool:
    """Return whether `ULNA_DISABLE`, a comma-separated list, names this pass, rule or kernel."""
    return name in map(str.strip, os.environ.get("ULNA_DISABLE", "").split(","))


def is_verification_enabled() -> bool:
    """Return whether `ULNA_VERIFY=1` is set, which runs the verifiers during compilation."""
    return os.environ.get("ULNA_VERIFY") == "1"
