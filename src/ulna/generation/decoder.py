"""Runs the step graph of a decoder on the key-value cache of one sequence."""

import math
from collections.abc import Sequence
from typing import Final

import numpy as np

from ulna._limits import limits
from ulna.backends.protocol import DonatedArray
from ulna.generation.layout import (
    ATTENTION_MASK,
    CACHE_PREFIX,
    LAYOUT_KEY,
    POSITION_IDS,
    ROPE_CONTEXT_LENGTH,
    SHORT_CONTEXT_KEY,
    TOKEN_IDS,
    USE_CACHE_BRANCH,
    CacheLayout,
)
from ulna.ir.dims import get_size_hint
from ulna.ir.types import Array, TensorType
from ulna.platform.memory import allocate_aligned
from ulna.runtime.engine import Engine

MAX_CHUNK_TOKENS: Final = 256
"""A longer prompt is split, which bounds the memory for activations."""
_MIN_CAPACITY: Final = 256
_MIN_PADDING_STEP: Final = 64
_PADDING_STEPS_PER_OCTAVE: Final = 8


class KeyValueCache:
    """The keys and values of `token_ids`, for each tensor of `types`.

    A tensor is stored as `[1 + heads, capacity, head_size]`, with the tokens at the start of every
    head but the unused first one. Each window of `heads * capacity` consecutive rows is then a
    contiguous cache: left-aligned from row `capacity`, and right-aligned from the row whose index
    is the token count. So neither layout moves a row when a token is added or removed.
    """

    def __init__(self, types: Sequence[TensorType]) -> None:
        self.token_ids: list[int] = []
        self.capacity = 0
        self.is_long_context = False
        """Whether the keys were rotated with a LongRoPE model's tables for long contexts."""
        self._tensors: list[Array] = []
        for tensor_type in types:
            _, head_count, _, head_size = map(get_size_hint, tensor_type.shape)
            self._tensors.append(np.empty((1 + head_count, 0, head_size), tensor_type.dtype))

    def keep_shared_prefix(self, token_ids: Sequence[int]) -> None:
        """Remove the tokens from the first one that differs from `token_ids`."""
        pairs = enumerate(zip(self.token_ids, token_ids, strict=False))
        differences = (index for index, (old, new) in pairs if old != new)
        length = next(differences, min(len(self.token_ids), len(token_ids)))
        for tensor in self._tensors:  # A masked row must be finite, since its weight is 0.
            tensor[1:, length : len(self.token_ids)] = 0
        del self.token_ids[length:]

    def resize(self, capacity: int) -> None:
        if capacity == self.capacity:
            return
        length = len(self.token_ids)
        row_bytes = sum(len(tensor) * tensor.shape[2] * tensor.itemsize for tensor in self._tensors)
        limits.enforce("memory", capacity * row_bytes, "the size of the key-value cache in bytes")
        for index, old_tensor in enumerate(self._tensors):
            shape = len(old_tensor), capacity, old_tensor.shape[2]
            memory = allocate_aligned(math.prod(shape) * old_tensor.itemsize, huge_pages=False)
            tensor = memory.view(old_tensor.dtype).reshape(shape)
            tensor[1:, :length] = old_tensor[1:, :length]
            self._tensors[index] = tensor
        self.capacity = capacity

    def get_windows(self, first_row: int) -> list[Array]:
        """Return each tensor's window from `first_row`, as a donated operand of the step graph."""
        windows: list[Array] = []
        for tensor in self._tensors:
            shape = 1, len(tensor) - 1, *tensor.shape[1:]
            windows.append(DonatedArray(shape, tensor.dtype, tensor, first_row * tensor.strides[1]))
        return windows


class Decoder:
    """Computes logits with `engine`, whose model is a step graph. It holds no sequence's state."""

    def __init__(self, engine: Engine, context_length: int) -> None:
        specialization = engine.get_generic_specialization()
        self.engine = engine
        self.vocabulary_size = get_size_hint(specialization.output_types[0].shape[-1])
        self._context_length = context_length
        self._layout = CacheLayout(engine.signature.metadata[LAYOUT_KEY])
        self._specs = {spec.name: spec for spec in engine.signature.inputs}
        self._cache_types = {
            name: input_type
            for name, input_type in zip(self._specs, specialization.inputs, strict=True)
            if name.startswith(CACHE_PREFIX)
        }
        self._chunk_size = MAX_CHUNK_TOKENS if self._cache_types else context_length
        if self._specs[TOKEN_IDS].shape[1] == 1:
            self._chunk_size = 1
        short_length = engine.signature.metadata.get(SHORT_CONTEXT_KEY, "")
        self._short_context_length = (
            int(short_length) if short_length.isdecimal() else context_length
        )

    def create_cache(self) -> KeyValueCache:
        return KeyValueCache(list(self._cache_types.values()))

    def compute_logits(self, cache: KeyValueCache, new_token_ids: Sequence[int]) -> Array:
        """Append `new_token_ids` to `cache`, and return the logits of the token that follows."""
        final_length = len(cache.token_ids) + len(new_token_ids)
        is_long_context = final_length > self._short_context_length
        if not self._cache_types or cache.is_long_context != is_long_context:
            new_token_ids = [*cache.token_ids, *new_token_ids]  # There are no valid keys to reuse.
            cache.keep_shared_prefix([])
            cache.is_long_context = is_long_context
        for start in range(0, len(new_token_ids), self._chunk_size):
            chunk = new_token_ids[start : start + self._chunk_size]
            capacity = self._select_capacity(len(cache.token_ids) + len(chunk), final_length)
            logits = self._run_step(cache, chunk, capacity)
        return logits

    def _select_capacity(self, length: int, final_length: int) -> int:
        """Return the capacity for a step that reaches `length` tokens, of `final_length` in all."""
        match self._layout:
            case CacheLayout.LEFT_ALIGNED:  # Attention skips the padding.
                capacity = max(1 << (final_length - 1).bit_length(), _MIN_CAPACITY)
            case CacheLayout.RIGHT_ALIGNED:  # Attention computes the padding, so there is little.
                octave = 1 << length.bit_length() >> 1
                step = max(octave // _PADDING_STEPS_PER_OCTAVE, _MIN_PADDING_STEP)
                capacity = length + -length % step
            case CacheLayout.EXACT:
                capacity = length
        return min(capacity, self._context_length)

    def _run_step(self, cache: KeyValueCache, token_ids: Sequence[int], capacity: int) -> Array:
        cache.resize(capacity)
        past_length = len(cache.token_ids)
        length = past_length + len(token_ids)
        is_left_aligned = self._layout is CacheLayout.LEFT_ALIGNED
        windows = cache.get_windows(capacity if is_left_aligned else length)
        mask = np.arange(capacity) < length
        values = {
            TOKEN_IDS: np.array([token_ids]),
            POSITION_IDS: np.arange(past_length, length)[None],
            ATTENTION_MASK: mask[None] if is_left_aligned else mask[None, ::-1],
            USE_CACHE_BRANCH: np.array([True]),
            # Each distinct value has its own binding, so this is not the exact length.
            ROPE_CONTEXT_LENGTH: np.array(self._context_length if cache.is_long_context else 1),
        }
        feed = dict(zip(self._cache_types, windows, strict=True))
        for name in values.keys() & self._specs.keys():
            feed[name] = values[name].astype(self._specs[name].dtype, order="C")
        logits, *presents = self.engine.run(*map(feed.__getitem__, self._specs))
        for window, present in zip(windows, presents, strict=True):
            if present is not window:  # The backend does not update a donated array in place.
                window[...] = present
        cache.token_ids += token_ids
        last_logits: Array = logits[0, -1]
        return last_logits
