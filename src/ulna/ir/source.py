"""Model sources, which can be imported repeatedly with different input types or outputs."""

import itertools
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Final, Protocol

from ulna.ir.nodes import Input, Node
from ulna.ir.types import Array, TensorSpec

_serial_numbers: Final = itertools.count()


@dataclass(frozen=True)
class Signature:
    """The inputs, outputs and state of a model."""

    inputs: tuple[TensorSpec, ...]
    outputs: tuple[TensorSpec, ...]
    metadata: Mapping[str, str] = field(default_factory=dict)
    state: tuple[Array, ...] = ()
    """The initial values of the variables that persist from one call to the next."""
    variables: tuple[Hashable, ...] = ()
    """An identifier for each variable, which all entry points of the file share."""
    example_sizes: Mapping[str, int] = field(default_factory=dict)
    """Sizes for named dynamic dimensions, whose branches the first compilation follows."""


class Source(Protocol):
    """A model file, a subgraph or a `ulna.nn` network."""

    @property
    def signature(self) -> Signature: ...

    def read(self, inputs: Sequence[Input], output_names: Sequence[str], /) -> Sequence[Node]:
        """Return the tensors in `output_names`, followed by the next state.

        `inputs` are those of the signature, followed by the state. The caller records guards. An
        input dimension may be dynamic or static, and may differ from what the file declares.
        """


@dataclass(eq=False, repr=False)
class Subgraph:
    """A branch or a loop body. The runtime compiles it as a separate model, and then links it."""

    source: Source | None
    """`None` after compilation: a source is not serializable, and references all the weights."""
    serial_number: int = field(default_factory=_serial_numbers.__next__)
    """Orders the subgraphs of a graph in the same way each time that the graph is read."""

    def link(self, run: Callable[..., Sequence[Any]]) -> None:
        self.run = run

    def __repr__(self) -> str:
        return "Subgraph()"
