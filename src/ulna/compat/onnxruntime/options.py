"""The options of a session and of a run. Most tuning options are stored, but have no effect."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from enum import IntEnum
from typing import NoReturn

from ulna.compat.errors import CompatRuntimeError
from ulna.compat.onnxruntime import errors
from ulna.compat.onnxruntime.values import OrtValue


class GraphOptimizationLevel(IntEnum):
    ORT_DISABLE_ALL = 0
    ORT_ENABLE_BASIC = 1
    ORT_ENABLE_EXTENDED = 2
    ORT_ENABLE_LAYOUT = 3
    ORT_ENABLE_ALL = 99


class ExecutionMode(IntEnum):
    ORT_SEQUENTIAL = 0
    ORT_PARALLEL = 1


class ExecutionOrder(IntEnum):
    DEFAULT = 0
    PRIORITY_BASED = 1
    MEMORY_EFFICIENT = 2


@dataclass(slots=True, eq=False)
class _BaseOptions:
    """The logging options and the string configuration entries of both option classes."""

    log_severity_level: int = -1
    log_verbosity_level: int = 0
    logid: str = ""
    _entries: dict[str, str] = field(default_factory=dict, repr=False)

    def _add_entry(self, key: str, value: str) -> None:
        self._entries[key] = value

    def _get_entry(self, key: str) -> str:
        if key not in self._entries:
            raise CompatRuntimeError(f"the options have no configuration entry {key!r}")
        return self._entries[key]


@dataclass(slots=True, eq=False)
class RunOptions(_BaseOptions):
    """The options of one call of `InferenceSession.run`."""

    terminate: bool = False
    """Whether to reject calls. A call in progress is not interrupted."""
    only_execute_path_to_fetches: bool = False

    add_run_config_entry = _BaseOptions._add_entry
    get_run_config_entry = _BaseOptions._get_entry


@dataclass(slots=True, eq=False)
class SessionOptions(_BaseOptions):
    """The options of `InferenceSession`, which reads them once, when it is created."""

    intra_op_num_threads: int = 0
    optimized_model_filepath: str = ""
    inter_op_num_threads: int = 0
    graph_optimization_level: GraphOptimizationLevel = GraphOptimizationLevel.ORT_ENABLE_ALL
    execution_mode: ExecutionMode = ExecutionMode.ORT_SEQUENTIAL
    execution_order: ExecutionOrder = ExecutionOrder.DEFAULT
    enable_cpu_mem_arena: bool = True
    enable_mem_pattern: bool = True
    enable_mem_reuse: bool = True
    enable_profiling: bool = False
    profile_file_prefix: str = "onnxruntime_profile_"
    use_deterministic_compute: bool = False
    use_per_session_threads: bool = True
    dim_overrides: dict[str, int] = field(default_factory=dict)
    """The static size of each named dynamic dimension that is overridden."""
    initializers: dict[str, OrtValue] = field(default_factory=dict)
    """Replacements for initializers. A name that the model lacks is ignored."""
    external_initializers: dict[str, OrtValue] = field(default_factory=dict)
    """Replacements for initializers that the model must declare as external data."""

    add_session_config_entry = _BaseOptions._add_entry
    get_session_config_entry = _BaseOptions._get_entry

    def add_free_dimension_override_by_name(self, name: str, size: int) -> None:
        self.dim_overrides[name] = size

    def add_initializer(self, name: str, value: OrtValue) -> None:
        self.initializers[name] = value

    def add_external_initializers(self, names: Sequence[str], values: Sequence[OrtValue]) -> None:
        if len(names) != len(values):
            raise CompatRuntimeError(f"there are {len(names)} names, but {len(values)} values")
        self.external_initializers.update(zip(names, values, strict=True))

    def register_custom_ops_library(self, library: str) -> NoReturn:
        raise errors.NotImplemented(
            f"Ulna cannot load the operators in {library}\n"
            "  help: define them with ulna.register_op"
        )
