"""The validated options of `load` and `compile`, and the backends that they select."""

from collections.abc import Sequence
from dataclasses import dataclass
from numbers import Integral

from ulna.backends import create_backend
from ulna.backends.protocol import Backend, Options, TunableBackend
from ulna.errors import BackendError, InputError
from ulna.platform.threads import get_default_thread_count
from ulna.runtime.compile_lock import hold_compile_lock
from ulna.runtime.tuning_store import load_tuning


@dataclass(frozen=True)
class Settings:
    """The machine-independent form of the options, which a pickled model keeps."""

    backends: tuple[str, ...]
    threads: int | None
    precision: str

    @staticmethod
    def from_options(backend: str | Sequence[str], threads: int | None, precision: str) -> Settings:
        names = tuple(backend) if isinstance(backend, list | tuple) else (backend,)
        if not names or not all(isinstance(name, str) for name in names):
            raise InputError(f"backend must be a name or a list of names, not {backend!r}")
        if threads is not None and (not isinstance(threads, Integral) or threads < 1):
            raise InputError(f"threads must be None or a positive integer, not {threads!r}")
        if precision not in ("float32", "float16", "mixed16"):
            raise InputError(
                f"precision must be 'float32', 'float16' or 'mixed16', not {precision!r}"
            )
        thread_count = None if threads is None else int(threads)
        return Settings(tuple(map(str, names)), thread_count, precision)


@dataclass(frozen=True)
class BackendList:
    """The available backends in order of preference, which always include the reference backend."""

    options: Options
    backends: Sequence[Backend]
    unavailable_reasons: Sequence[str]
    """The errors of the unavailable backends that precede the first available one."""

    @staticmethod
    @hold_compile_lock()  # A fork must not interrupt the import of a backend.
    def from_settings(settings: Settings) -> BackendList:
        """Create the backends. Raise `BackendError` if none of the named ones is available."""
        names = list(dict.fromkeys(settings.backends))
        options = Options(
            threads=settings.threads or get_default_thread_count(),
            precision=settings.precision,
            is_only_backend=len(names) == 1,
        )
        backends: dict[str, Backend] = {}
        errors: dict[str, str] = {}
        for name in names:
            try:
                backends[name] = create_backend(name, options)
            except BackendError as error:
                if not backends:
                    errors[name] = str(error)
        if not backends:
            raise BackendError("\n".join(errors.values()))
        for backend in backends.values():
            if isinstance(backend, TunableBackend):
                backend.set_tuning(load_tuning(backend.tuning_key))
        if "reference" not in backends:
            backends["reference"] = create_backend("reference", options)
        reasons = [f"{name}: {message.splitlines()[0]}" for name, message in errors.items()]
        return BackendList(options, list(backends.values()), reasons)
