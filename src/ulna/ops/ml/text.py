"""Tokenization and n-gram counting."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np
import re2

from ulna._limits import limits
from ulna.errors import InputError, ModelError
from ulna.ir.dims import make_data_dependent_dim
from ulna.ir.nodes import Op
from ulna.ir.types import FLOAT32, Array, TensorType


def _make_token_list_type() -> TensorType:
    return TensorType((make_data_dependent_dim(),), np.dtype(object))


@dataclass(frozen=True)
class Tokenize(Op):
    """Add an axis with the tokens of each string, padded to the largest token count.

    Patterns have RE2's syntax, and match leftmost-longest. Without any, a token is a character.
    """

    token_pattern: str
    separators: tuple[str, ...]
    """Patterns that split the text, one after another. They exclude `token_pattern`."""
    minimum_length: int
    """In characters."""
    has_markers: bool
    """Whether the tokens lie between the control characters STX and ETX."""
    padding: str
    token_list: TensorType = field(default_factory=_make_token_list_type, repr=False)

    def infer(self, texts: TensorType) -> TensorType:
        self._expressions  # noqa: B018  # Compiling the patterns validates them.
        return texts.with_shape(*texts.shape, *self.token_list.shape)

    def evaluate(self, texts: Array) -> Array:
        rows = [self._split_text(text) for text in texts.ravel().tolist()]
        if self.has_markers and any(rows):
            rows = [["\x02", *row, "\x03"] for row in rows]
        token_count = max(map(len, rows), default=0)
        limits.enforce("memory", texts.nbytes * token_count, "the padded tokens' size in bytes")
        tokens = np.full((len(rows), token_count), self.padding, object)
        for index, row in enumerate(rows):
            tokens[index, : len(row)] = row
        return tokens.reshape(*texts.shape, token_count)

    @cached_property
    def _expressions(self) -> list[re2._Regexp]:
        options = re2.Options()
        options.longest_match = options.never_capture = True
        options.log_errors = False
        patterns = [self.token_pattern] if self.token_pattern else self.separators
        try:
            return [re2.compile(pattern, options) for pattern in patterns]
        except re2.error as error:
            raise ModelError(f"a pattern in {list(patterns)} is invalid: {error}") from error

    def _split_text(self, text: object) -> list[str]:
        if not isinstance(text, str):
            raise InputError(f"a text must be a str, not {type(text).__name__}")
        if not self._expressions:
            return list(text)
        # RE2 searches UTF-8, and would encode a `str` again for each match.
        tokens = [text.encode()]
        find_tokens = self._find_matches if self.token_pattern else self._find_gaps
        for expression in self._expressions:
            tokens = [token for fragment in tokens for token in find_tokens(expression, fragment)]
        return [token.decode() for token in tokens]

    def _find_matches(self, expression: re2._Regexp, text: bytes) -> Iterator[bytes]:
        offset = 0
        while offset < len(text) and (match := expression.search(text, offset)):
            start, end = match.span()
            if self._is_long_enough(text[start:end]):
                yield text[start:end]
                offset = end
            else:
                offset = _skip_character(text, start)

    def _find_gaps(self, expression: re2._Regexp, text: bytes) -> Iterator[bytes]:
        offset = 0
        while offset < len(text):
            match = expression.search(text, offset)
            start, end = match.span() if match else (len(text), len(text))
            if self._is_long_enough(text[offset:start]):
                yield text[offset:start]
            offset = end if end > start else _skip_character(text, start)

    def _is_long_enough(self, token: bytes) -> bool:
        return len(token.decode()) >= self.minimum_length


def _skip_character(text: bytes, offset: int) -> int:
    """Return the offset of the UTF-8 character after the one at `offset`."""
    offset += 1
    while offset < len(text) and text[offset] & 0xC0 == 0x80:
        offset += 1
    return offset


@dataclass(frozen=True)
class CountNgrams(Op):
    """Count, in each row of token ids, the n-grams of a trie. The result is float32.

    The trie's root is state 0. `edges` holds `state * alphabet_size + token` for each transition,
    sorted. Edge `i` leads to state `i + 1`, whose count goes to `columns[i]` unless that is -1.
    """

    alphabet_size: int
    column_count: int
    maximum_stride: int
    """The tokens of one n-gram are evenly spaced, from 1 to this many positions apart."""

    def infer(self, tokens: TensorType, edges: TensorType, columns: TensorType) -> TensorType:
        row_count, _ = tokens.shape
        return TensorType((row_count, self.column_count), FLOAT32)

    def evaluate(self, tokens: Array, edges: Array, columns: Array) -> Array:
        counts = np.zeros((len(tokens), self.column_count), FLOAT32)
        row_length = tokens.shape[1]

        def advance_matches(
            rows: Array, positions: Array, states: Array
        ) -> tuple[Array, Array, Array]:
            """Consume one token per partial match, count the complete ones, and drop failures."""
            keys = states * self.alphabet_size + tokens[rows, positions]
            indices = edges.searchsorted(keys)
            is_match = edges.take(indices, mode="clip") == keys
            rows = rows[is_match]
            positions = positions[is_match]
            indices = indices[is_match]
            is_complete = columns[indices] >= 0
            np.add.at(counts, (rows[is_complete], columns[indices[is_complete]]), np.float32(1))
            return rows, positions, indices + 1

        if not edges.size:
            return counts
        rows, positions = np.indices(tokens.shape).reshape(2, -1)
        unigrams = advance_matches(rows, positions, np.zeros_like(rows))
        for stride in range(1, min(self.maximum_stride, row_length) + 1):
            rows, positions, states = unigrams
            while (is_inside := positions + stride < row_length).any():
                rows, positions, states = advance_matches(
                    rows[is_inside], positions[is_inside] + stride, states[is_inside]
                )
        return counts
