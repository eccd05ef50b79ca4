"""Resource limits for models. Raise one by assigning to an attribute of `ulna.limits`."""

from dataclasses import dataclass
from typing import Literal

from ulna.errors import LimitError

type LimitName = Literal["rank", "nodes", "nesting", "loop_trips", "memory"]


@dataclass(slots=True)
class Limits:
    """The type of `ulna.limits`."""

    rank: int = 16
    """The maximum number of axes of a tensor."""
    nodes: int = 200_000
    """The maximum number of nodes in a graph."""
    nesting: int = 32
    """The maximum nesting depth of subgraphs and functions."""
    loop_trips: int = 1_000_000
    """The maximum number of iterations of a loop."""
    memory: int = 8 << 30
    """The maximum size in bytes of a tensor, and of the working memory of one call."""

    def enforce(self, name: LimitName, value: int, description: str) -> None:
        """Raise `LimitError` if `value`, which `description` names, exceeds the limit `name`."""
        limit = getattr(self, name)
        if value > limit:
            raise LimitError(
                f"{description} is {value:,}, past the limit of {limit:,}\n"
                f"  help: if you trust the model, raise ulna.limits.{name}"
            )


limits = Limits()
