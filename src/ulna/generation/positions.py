"""Lets a decoder without a `position_ids` input run on a left-padded cache.

Such a decoder numbers its tokens from the length of its past, which includes the padding. Its
masks must keep those numbers, since they index the cache. Its position embeddings must not.
"""

from collections.abc import Sequence, Set

from ulna.ir.dims import Dim, collect_symbols
from ulna.ir.graph import sort_topologically
from ulna.ir.nodes import Constant, Input, Node
from ulna.ir.types import BOOL, INT64
from ulna.ops import build
from ulna.ops.cache_update import CacheUpdate
from ulna.ops.elementwise import Add, Mul, Sub
from ulna.ops.folding import ConstantFolder
from ulna.ops.generators import DimValues, Iota
from ulna.ops.movement import Movement
from ulna.ops.reduction import Reduce


def subtract_padding(outputs: Sequence[Node], token_ids: Input, mask: Input) -> list[Node] | None:
    """Return `outputs` with the zeros of `mask` excluded from the positions of `token_ids`.

    Return `None` if the activations depend on the length of `mask` in any other way.
    """
    capacity = mask.shape[1]
    past_length = capacity - token_ids.shape[1]
    length = build.reshape(Reduce("sum", (0, 1))(build.cast(mask, INT64)))
    padding = Sub()(build.make_dim_value(capacity), length)
    folder = ConstantFolder()
    activations: set[Node] = set()
    mask_dependents: set[Node] = {mask}
    capacity_dependents: set[Node] = {mask}
    replacements: dict[Node, Node] = {}
    for node in sort_topologically(outputs, skip=lambda node: node is mask):
        if isinstance(node, Input) or not activations.isdisjoint(node.inputs):
            activations.add(node)
            operands = node.inputs[:2] if isinstance(node.op, CacheUpdate) else node.inputs
            for operand in capacity_dependents.intersection(operands):
                is_mask = operand in mask_dependents or operand.dtype == BOOL
                if not is_mask or not _contains_dim(operand.shape, capacity):
                    return None
        elif _is_position_range(node, past_length, folder):
            replacements[node] = Sub()(node, padding)
            continue
        elif _depends_on_capacity(node, capacity, capacity_dependents, folder):
            capacity_dependents.add(node)
            if not mask_dependents.isdisjoint(node.inputs):
                mask_dependents.add(node)
            continue
        replacements[node] = node.with_inputs(replacements.get(x, x) for x in node.inputs)
    return [replacements.get(output, output) for output in outputs]


def _contains_dim(dims: Sequence[Dim], dim: Dim) -> bool:
    return not set(collect_symbols(dims)).isdisjoint(collect_symbols([dim]))


def _depends_on_capacity(
    node: Node, capacity: Dim, dependents: Set[Node], folder: ConstantFolder
) -> bool:
    """`dependents` are the earlier nodes that depend on `capacity`."""
    if _contains_dim([*node.shape, *node.op.get_dynamic_dims()], capacity):
        return True
    if dependents.isdisjoint(node.inputs):
        return False
    # One size of a shape, such as the head size, may be independent of the others.
    is_size = node.dtype == INT64 and node.type.size == 1 and isinstance(node.op, Movement)
    if is_size and all(isinstance(x, Constant) or isinstance(x.op, DimValues) for x in node.inputs):
        return _contains_dim(folder.fold_to_dims(node), capacity)
    return True


def _is_position_range(node: Node, past_length: Dim, folder: ConstantFolder) -> bool:
    """Return whether `node` is an imported `Range` from `past_length`."""
    match node:
        case Node(Add(), [Node(Mul(), [Node(Iota()), step]), start]) if node.dtype == INT64:
            if node.rank == 1 and folder.is_foldable(start) and folder.is_foldable(step):
                return folder.fold_to_dims(start) + folder.fold_to_dims(step) == [past_length, 1]
    return False
