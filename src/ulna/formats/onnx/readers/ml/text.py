"""The two ops that scikit-learn's text vectorizers are exported as."""

from itertools import pairwise
from typing import Final, Literal

import numpy as np

from ulna.errors import ModelError, ShapeError, UnsupportedError
from ulna.formats.onnx.attributes import get_literal_choices
from ulna.formats.onnx.node_context import NodeContext, ReaderTable
from ulna.formats.onnx.readers.ml.common import (
    check_length,
    convert_to_rows,
    read_array,
    read_labels,
)
from ulna.formats.onnx.readers.ml.encoders import find_keys
from ulna.ir.nodes import Constant, Node
from ulna.ir.types import INT64, Array
from ulna.ops import build
from ulna.ops.elementwise import Min, Mul
from ulna.ops.ml.text import CountNgrams, Tokenize

type Weighting = Literal["TF", "IDF", "TFIDF"]
type Ngram = tuple[int, ...]


def read_tokenizer(context: NodeContext) -> Node:
    (texts,) = context.operands
    if not texts.dtype.hasobject or texts.rank not in (1, 2):
        raise ShapeError(f"the input must be strings of rank 1 or 2, but is {texts.type}")
    separators = tuple(context.get_strings("separators"))
    pattern = context.get_string("tokenexp", "")
    if not separators and not pattern:
        raise ModelError("the node needs separators or tokenexp, but has neither")
    if separators:
        pattern = ""
    minimum_length = context.get_int("mincharnum")
    is_per_character = separators == ("",) or pattern == "."
    if minimum_length < 1 or (is_per_character and minimum_length > 1):
        raise ModelError(
            f"mincharnum is {minimum_length}, but must be positive, and 1 for characters"
        )
    if is_per_character:
        pattern = ""
        separators = ()
    has_markers = bool(context.get_int("mark"))
    padding = context.get_string("pad_value")
    return Tokenize(pattern, separators, minimum_length, has_markers, padding)(texts)


def read_tf_idf_vectorizer(context: NodeContext) -> Node:
    x = build.expand_to_rank(context.get_input(0), max(context.get_input(0).rank, 1))
    keys, pool = np.unique(read_labels(context, "pool_int64s", "pool_strings"), return_inverse=True)
    columns = context.get_ints("ngram_indexes")
    skip_count = context.get_int("max_skip_count")
    if min(columns, default=-1) < 0 or skip_count < 0:
        raise ModelError(
            "ngram_indexes must be nonempty and nonnegative, and max_skip_count nonnegative, but"
            f" the smallest index is {min(columns, default=None)} and the count is {skip_count}"
        )
    column_count = max(columns) + 1
    alphabet_size = len(keys) + 1  # The last id is that of unknown tokens.
    ngrams = _read_ngrams(context, pool.tolist(), columns)
    edges, edge_columns = _build_trie(ngrams, alphabet_size)
    maximum_stride = skip_count + 1 if any(len(ngram) > 1 for ngram in ngrams) else 0
    counts = CountNgrams(alphabet_size, column_count, maximum_stride)(
        convert_to_rows(find_keys(x, keys), INT64), Constant(edges), Constant(edge_columns)
    )
    weighting = context.get_choice("mode", None, get_literal_choices(Weighting))
    weights = read_array(context, "weights")
    check_length("weights", weights, 0, len(columns))
    if weighting == "IDF":
        counts = Min()(counts, build.make_constant_like(counts, 1))
    if weighting != "TF" and weights.size:
        column_weights = np.zeros(column_count, weights.dtype)
        column_weights[columns] = weights
        if not np.array_equal(column_weights[columns], weights, equal_nan=True):
            raise UnsupportedError("TfIdfVectorizer with different weights for one output column")
        counts = Mul()(counts, Constant(column_weights))
    return build.reshape(counts, *x.shape[:-1], column_count)


def _read_ngrams(context: NodeContext, pool: list[int], columns: list[int]) -> dict[Ngram, int]:
    """Return the output column of each n-gram whose length is in the range to count."""
    offsets = context.get_ints("ngram_counts")
    min_length = context.get_int("min_gram_length")
    max_length = context.get_int("max_gram_length")
    if not 1 <= min_length <= max_length:
        raise ModelError(f"min_gram_length is {min_length}, but must be from 1 to {max_length}")
    ngrams: list[Ngram] = []
    for length, (start, stop) in enumerate(pairwise([*offsets, len(pool)]), 1):
        if not 0 <= start <= stop <= len(pool) or (stop - start) % length:
            raise ModelError(f"ngram_counts gives {length}-grams the pool items {start} to {stop}")
        ngrams += (tuple(pool[offset : offset + length]) for offset in range(start, stop, length))
    check_length("ngram_indexes", columns, len(ngrams))
    if len(set(ngrams)) != len(ngrams):
        raise ModelError("the pool has a duplicate n-gram")
    pairs = zip(ngrams, columns, strict=True)
    return {ngram: column for ngram, column in pairs if min_length <= len(ngram) <= max_length}


def _build_trie(ngrams: dict[Ngram, int], alphabet_size: int) -> tuple[Array, Array]:
    """Return the `edges` and `columns` of `CountNgrams`, one level of the trie at a time."""
    edges: list[int] = []
    columns: list[int] = []
    partial_matches = [(0, ngram, column) for ngram, column in ngrams.items()]
    depth = 0
    while partial_matches:
        transitions = [
            (state * alphabet_size + ngram[depth], ngram, column)
            for state, ngram, column in partial_matches
        ]
        depth += 1
        partial_matches = []
        for edge, ngram, column in sorted(transitions, key=lambda transition: transition[0]):
            if not edges or edges[-1] != edge:
                edges.append(edge)
                columns.append(-1)
            if len(ngram) == depth:
                columns[-1] = column
            else:
                partial_matches.append((len(edges), ngram, column))
    return np.array(edges, INT64), np.array(columns, INT64)


READERS: Final[ReaderTable] = {
    "TfIdfVectorizer": read_tf_idf_vectorizer,
    "com.microsoft::Tokenizer": read_tokenizer,
}
