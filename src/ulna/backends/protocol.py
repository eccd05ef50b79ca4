"""The backend interface. Other packages register backends as `ulna.backends` entry points."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol, runtime_checkable

import numpy as np

from ulna.ir.dims import DimBindings
from ulna.ir.graph import Graph
from ulna.ir.nodes import Node
from ulna.ir.types import Array

type Value = Any
"""A run-time value: an array or, on the reference backend, also a sequence, a map or `None`."""

type RunFunction = Callable[..., Sequence[Array]]
"""Takes the graph's inputs as C-ordered arrays, and returns outputs that alias no other array.

An output may reuse the memory of an input that is a `DonatedArray`.
"""


class DonatedArray(np.ndarray):
    """An input that a backend may overwrite and return as an output, such as a key-value cache.

    The caller creates it with `array.view(DonatedArray)`, and afterward uses only the outputs.
    """


type FieldOverrides = Mapping[type, Mapping[str, object]]
"""Values that replace those of a stored record's fields, by class and field name."""


@dataclass(frozen=True)
class Options:
    """The options of `load` that backends receive."""

    threads: int = 1
    precision: str = "float32"
    is_only_backend: bool = True
    """Whether the user named no other backend."""


@dataclass(frozen=True)
class Task:
    """One kernel invocation of an inference, and the nodes that it computes."""

    nodes: Sequence[Node]
    kernel: str
    tile: str = ""
    stage: int | None = None
    """The pipeline's index. Tasks with equal `stage` are pipelined over row tiles."""
    sources: Sequence[int] | None = None
    """The indices of the producer tasks, if inserted copies make them differ from the graph's."""


class TraceEvent(NamedTuple):
    """An interval of work on one task, in seconds of `time.perf_counter`."""

    task: int
    thread: int
    start: float
    end: float


class Executable(Protocol):
    """A compiled graph. Many threads may bind and run it concurrently."""

    def bind(
        self, dim_bindings: DimBindings, trace_events: list[TraceEvent] | None = None, /
    ) -> RunFunction:
        """Return the function that runs the graph at `dim_bindings`.

        Each run appends its timings to `trace_events`, if provided.
        """


class Plan(Protocol):
    """The kernels that a backend has selected for a graph."""

    @property
    def graph(self) -> Graph:
        """The configured graph, after any rewrites by the backend."""

    @property
    def tasks(self) -> Sequence[Task]:
        """The tasks in execution order."""


class Backend(Protocol):
    """The result of calling an entry point with `Options`, which may raise `BackendError`.

    A backend that transfers tensors to a device sets the optional attribute `remote = True`. The
    partitioner then minimizes its host-device transfers.
    """

    name: str
    fingerprint: str | None
    """All that executables depend on besides the graph and options. `None` disables caching."""

    def validate(self, node: Node) -> str | None:
        """Return the reason that `node` is unsupported, or `None` if it is supported."""

    def configure(self, graph: Graph) -> Plan:
        """Select kernels for `graph`, all of whose nodes have passed `validate`."""

    def prepare(self, plan: Any) -> Executable:
        """Pack the constants and compile the kernels of a plan that `configure` returned."""


@runtime_checkable
class PortableBackend(Protocol):
    """A backend whose stored executables also run on other processors and thread counts."""

    abi_version: int
    """The version of the interface between stored code and the runtime."""
    pinned_target_name: str | None
    """The target that the user has selected. `fingerprint` then omits the host's properties."""

    def list_required_features(self) -> Sequence[str]:
        """Return LLVM's names of the processor features that the executables use."""

    def get_field_overrides(self) -> FieldOverrides:
        """Return the fields that adapt a stored executable to this backend's options."""


@runtime_checkable
class TunableBackend(Protocol):
    """A backend that selects its kernels by the measurements that `ulna.tune` has stored."""

    tuning_key: str
    """Identifies the device and its driver."""

    def set_tuning(self, tuning: Mapping[str, Any]) -> None:
        """Use the records that are stored for `tuning_key`, and update `fingerprint`."""
