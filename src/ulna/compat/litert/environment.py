"""LiteRT's `Environment`, which locates vendor libraries. Ulna loads none, so it has no effect."""

from dataclasses import dataclass
from enum import IntEnum
from typing import Any, Self


class LogSeverity(IntEnum):
    DEBUG = -1
    VERBOSE = 0
    INFO = 1
    WARNING = 2
    ERROR = 3
    SILENT = 4


@dataclass(frozen=True)
class EnvironmentOptions:
    runtime_path: str | None = None
    compiler_plugin_path: str = ""
    dispatch_library_path: str = ""
    compiler_cache_dir: str = ""
    min_logger_severity: LogSeverity | None = None


@dataclass(frozen=True, eq=False)
class Environment:
    options: EnvironmentOptions

    @classmethod
    def create(cls, options: EnvironmentOptions | None = None, **fields: Any) -> Self:
        """`fields` are those of `EnvironmentOptions`, and apply if `options` is `None`."""
        return cls(options or EnvironmentOptions(**fields))

    def close(self) -> None:
        """Do nothing: the environment holds no resources."""

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
