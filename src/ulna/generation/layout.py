"""The names and the cache layout that the step graph and its caller share."""

from enum import StrEnum
from typing import Final

TOKEN_IDS: Final = "input_ids"
ATTENTION_MASK: Final = "attention_mask"
POSITION_IDS: Final = "position_ids"
USE_CACHE_BRANCH: Final = "use_cache_branch"
"""The input with which a merged Optimum export selects its decoder with a cache."""
ROPE_CONTEXT_LENGTH: Final = "rope_context_length"
"""The input with which a LongRoPE model selects its rotary tables for short or long contexts."""
SHORT_CONTEXT_KEY: Final = "com.microsoft.genai.original_context_length"
"""The entry of such a model's metadata that holds the length of its longest short context."""
CACHE_PREFIX: Final = "past_key_values."
LAYOUT_KEY: Final = "cache_layout"
"""The entry of the step graph's metadata that holds its `CacheLayout`."""


class CacheLayout(StrEnum):
    """The position of the tokens in a cache of `[1, heads, capacity, head_size]`.

    In each layout the cache includes the rows that the step writes.
    """

    LEFT_ALIGNED = "left-aligned"
    """The tokens come first. `GroupQueryAttention` reads their count from the attention mask."""
    RIGHT_ALIGNED = "right-aligned"
    """The tokens come last, after masked padding, as in a left-padded batch."""
    EXACT = "exact"
    """There is no padding, because the model ignores the mask or depends on the capacity."""
