"""The rewrite engine: applies rules to every node, operands first, until none matches."""

from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import cast

from ulna.ir.graph import Graph, sort_topologically
from ulna.ir.nodes import Node, Placeholder


@dataclass(frozen=True)
class MatchFailure:
    """A rule's result when its pattern matches, but the rewrite would be incorrect or slower."""

    reason: str


@dataclass(frozen=True)
class MissedRewrite:
    """A `MatchFailure` with the names of its rule and its layer, for `ulna inspect`."""

    rule: str
    layer: str
    reason: str


class UseCounts:
    """The number of uses of each node, which is kept exact while the graph is rewritten."""

    def __init__(self, outputs: Iterable[Node]) -> None:
        self._counts: Counter[Node] = Counter()
        self._replacements: dict[Node, Node] = {}
        self._analyses: dict[tuple[object, Node], object] = {}
        self._update_counts(outputs, 1)

    def get_analysis[T](self, analyze: Callable[[Node], T], node: Node) -> T:
        """Return `analyze(node)`, computed once for all the consumers of `node`."""
        if (analyze, node) not in self._analyses:
            self._analyses[analyze, node] = analyze(node)
        return cast("T", self._analyses[analyze, node])

    def is_shared(self, *nodes: Node) -> bool:
        """Return whether any of `nodes` has more than one use."""
        return any(self._counts[node] > 1 for node in nodes)

    def get_count(self, node: Node) -> int:
        return self._counts[node]

    def is_live(self, node: Node) -> bool:
        return self._counts[node] > 0

    def get_replacement(self, node: Node) -> Node:
        """Return the node that currently replaces `node`, or `node` if it was never replaced."""
        while node in self._replacements:
            node = self._replacements[node]
        return node

    def replace_all_uses(self, old: Node, new: Node) -> tuple[list[Node], list[Node]]:
        """Redirect the uses of `old` to `new`. Return the newly live and the newly dead nodes."""
        use_count = self._counts[old]
        added_nodes = self._update_counts([new] * use_count, 1)
        removed_nodes = self._update_counts([old] * use_count, -1)
        self._replacements[old] = new
        return added_nodes, removed_nodes

    def _update_counts(self, nodes: Iterable[Node], delta: int) -> list[Node]:
        """Add `delta` to each count, and recurse into and return the nodes that change liveness."""
        changed_nodes = []
        worklist = list(nodes)
        while worklist:
            node = self.get_replacement(worklist.pop())
            self._counts[node] += delta
            if self._counts[node] == max(delta, 0):
                changed_nodes.append(node)
                worklist.extend(node.inputs)
        return changed_nodes


type Rule = Callable[[Node, UseCounts], Node | MatchFailure | None]
"""Returns a replacement with the same value and type, or `None` if its pattern does not match."""


def apply_rules(
    graph: Graph, rules: Sequence[Rule], missed_rewrites: list[MissedRewrite] | None = None
) -> Graph:
    """Apply `rules` until a fixed point, and eliminate common subexpressions.

    Each `MatchFailure` on a node with a source location is appended to `missed_rewrites`.
    """
    uses = UseCounts(graph.outputs)
    finished_nodes: set[Node] = set()
    cse_table: dict[tuple[object, ...], Node] = {}

    def rewrite_node(node: Node) -> Node:
        rebuilt = node.with_inputs(map(uses.get_replacement, node.inputs))
        if rebuilt is not node or isinstance(node.op, Placeholder):
            return rebuilt
        for rule in rules:
            match rule(node, uses):
                case Node() as replacement:
                    return replacement
                case MatchFailure(reason) if node.source_locations and missed_rewrites is not None:
                    layer_name = node.source_locations[0].name
                    missed_rewrites.append(MissedRewrite(rule.__name__, layer_name, reason))
        return cse_table.setdefault((node.op, *node.inputs), node) if node.op.foldable else node

    worklist = sort_topologically(graph.outputs)[::-1]
    while worklist:
        node = worklist.pop()
        if node in finished_nodes or not uses.is_live(node):
            continue
        replacement = rewrite_node(node)
        if replacement is node:
            finished_nodes.add(node)
        else:
            _transfer_source_locations(replacement, *uses.replace_all_uses(node, replacement))
            worklist += sort_topologically([replacement], skip=finished_nodes.__contains__)[::-1]
    return Graph(graph.inputs, [uses.get_replacement(output) for output in graph.outputs])


def _transfer_source_locations(
    replacement: Node, added_nodes: list[Node], removed_nodes: list[Node]
) -> None:
    """Move the locations of each removed node to an added node with the same op type.

    If there is none, use the first added node that has multiply-accumulates, or `replacement`.
    """
    candidates = [node for node in added_nodes if not isinstance(node.op, Placeholder)]
    default = next((node for node in candidates if node.op.count_macs(node) != 0), replacement)
    for removed in removed_nodes:
        target = next((node for node in candidates if type(node.op) is type(removed.op)), default)
        if removed.source_locations and not isinstance(target.op, Placeholder):
            locations = {*target.source_locations, *removed.source_locations}
            target.source_locations = tuple(sorted(locations))
