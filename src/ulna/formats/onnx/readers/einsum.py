"""`Einsum`, decomposed into transposes, reductions and matrix products."""

import re
from collections.abc import Collection, Sequence
from typing import Final, NamedTuple

from ulna.errors import ShapeError
from ulna.formats.onnx.node_context import NodeContext, ReaderTable
from ulna.ir.dims import Dim, multiply_dims
from ulna.ir.guards import require_equal
from ulna.ir.nodes import Node
from ulna.ops import build
from ulna.ops.elementwise import Mul
from ulna.ops.generators import Iota
from ulna.ops.indexing import Gather
from ulna.ops.reduction import Reduce


class _Term(NamedTuple):
    """A tensor with one subscript label for each axis.

    The axes of an ellipsis are labeled with negative numbers, counted from its end.
    """

    tensor: Node
    labels: list[str]

    def get_dims(self, labels: Sequence[str]) -> list[Dim]:
        return [self.tensor.shape[self.labels.index(label)] for label in labels]

    def merge_axes(self, *groups: Sequence[str]) -> Node:
        """Return the tensor with one axis for each group of labels."""
        permutation = [self.labels.index(label) for group in groups for label in group]
        x = build.transpose(self.tensor, *permutation)
        return build.reshape(x, *(multiply_dims(self.get_dims(group)) for group in groups))

    def take_diagonals(self) -> _Term:
        """Return the term with one axis for each label, by taking repeated labels' diagonals."""
        label = next((label for label in self.labels if self.labels.count(label) > 1), None)
        if label is None:
            return self
        x = self.tensor
        first_axis = self.labels.index(label)
        second_axis = self.labels.index(label, first_axis + 1)
        message = f"the axes of {x.type} with the subscript {label} differ in size"
        size = require_equal(x.shape[first_axis], x.shape[second_axis], message)
        other_axes = [axis for axis in range(x.rank) if axis not in (first_axis, second_axis)]
        x = build.transpose(x, first_axis, second_axis, *other_axes)
        indices = Mul()(Iota(size)(), build.make_dim_value(size + 1))
        diagonal = Gather(0)(build.reshape(x, size * size, *x.shape[2:]), indices)
        labels = [label, *(self.labels[axis] for axis in other_axes)]
        return _Term(diagonal, labels).take_diagonals()

    def reduce_to(self, kept_labels: Collection[str]) -> _Term:
        """Sum over the axes outside `kept_labels`. Drop those of size 1, which may broadcast."""
        x = self.tensor
        removed_axes = [
            axis
            for axis, label in enumerate(self.labels)
            if label not in kept_labels or x.shape[axis] == 1
        ]
        if summed_axes := tuple(axis for axis in removed_axes if x.shape[axis] != 1):
            x = Reduce("sum", summed_axes)(x)
        labels = [label for axis, label in enumerate(self.labels) if axis not in removed_axes]
        return _Term(build.squeeze(x, removed_axes), labels)


def read_einsum(context: NodeContext) -> Node:
    equation = context.get_string("equation").replace(" ", "")
    input_subscripts = equation.partition("->")[0].split(",")
    terms = [
        _Term(x, _parse_subscripts(subscripts, x.rank))
        for x, subscripts in zip(context.operands, input_subscripts, strict=True)
    ]
    output_labels = _parse_output_labels(
        equation, [label for term in terms for label in term.labels]
    )

    product, *remaining_terms = (term.take_diagonals() for term in terms)
    while remaining_terms:
        term = remaining_terms.pop(0)
        live_labels = set(output_labels).union(*(other.labels for other in remaining_terms))
        product = _contract_terms(product, term, live_labels)
    product = product.reduce_to(output_labels)
    groups = [[label] if label in product.labels else [] for label in output_labels]
    return product.merge_axes(*groups)


def _parse_output_labels(equation: str, input_labels: list[str]) -> list[str]:
    """Without `->`, the output has the ellipsis and then the unrepeated labels, sorted."""
    inputs, arrow, output = equation.partition("->")
    if not arrow:
        letters = [label for label in input_labels if label.isalpha()]
        output = "..." + "".join(sorted(label for label in letters if letters.count(label) == 1))
    rank = len(output.replace("...", ""))
    if "..." in output:
        rank += len({label for label in input_labels if not label.isalpha()})
    labels = _parse_subscripts(output, rank)
    if not set(labels) <= set(input_labels) or len(set(labels)) < len(labels):
        raise ShapeError(
            f"the output subscripts {output!r} must be distinct and occur in {inputs!r}"
        )
    return labels


def _parse_subscripts(subscripts: str, rank: int) -> list[str]:
    prefix, ellipsis, suffix = subscripts.partition("...")
    letters = prefix + suffix
    has_valid_length = len(letters) <= rank if ellipsis else len(letters) == rank
    if not re.fullmatch("[a-zA-Z]*", letters) or not has_valid_length:
        raise ShapeError(f"the subscripts {subscripts!r} do not fit a tensor of rank {rank}")
    return [*prefix, *map(str, range(len(letters) - rank, 0)), *suffix]


def _contract_terms(lhs: _Term, rhs: _Term, kept_labels: set[str]) -> _Term:
    """Multiply two terms, and sum over all labels outside `kept_labels`."""
    # Axes of size 1 are dropped first, so that a label that only broadcasts is not shared.
    lhs = lhs.reduce_to(lhs.labels)
    rhs = rhs.reduce_to(rhs.labels)
    lhs = lhs.reduce_to({*kept_labels, *rhs.labels})
    rhs = rhs.reduce_to({*kept_labels, *lhs.labels})
    shared = [label for label in lhs.labels if label in rhs.labels]
    for label, size, other_size in zip(
        shared, lhs.get_dims(shared), rhs.get_dims(shared), strict=True
    ):
        require_equal(
            size, other_size, f"the subscript {label} has the sizes {size} and {other_size}"
        )

    batch = [label for label in shared if label in kept_labels]
    contracted = [label for label in shared if label not in kept_labels]
    rows = [label for label in lhs.labels if label not in shared]
    columns = [label for label in rhs.labels if label not in shared]
    batch_groups = [batch] if batch else []
    lhs_matrix = lhs.merge_axes(*batch_groups, rows, contracted)
    rhs_matrix = rhs.merge_axes(*batch_groups, contracted, columns)
    product = build.matmul(lhs_matrix, rhs_matrix) if contracted else Mul()(lhs_matrix, rhs_matrix)
    shape = *lhs.get_dims(batch + rows), *rhs.get_dims(columns)
    return _Term(build.reshape(product, *shape), batch + rows + columns)


READERS: Final[ReaderTable] = {"Einsum": read_einsum}
