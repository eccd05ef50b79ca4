"""The public `Generator` class."""

import os
import reprlib
from collections import deque
from collections.abc import Iterable, Iterator, Sequence, Set
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from numbers import Integral
from typing import TYPE_CHECKING

from ulna.errors import InputError, UlnaError
from ulna.generation.config import read_config
from ulna.generation.decoder import Decoder, KeyValueCache
from ulna.generation.sampling import Sampler, validate_optional_integer
from ulna.ir.source import Source
from ulna.runtime.engine import Engine
from ulna.runtime.origin import FileOrigin
from ulna.runtime.settings import BackendList, Settings
from ulna.runtime.snapshots import open_model_file

if TYPE_CHECKING:
    from ulna.generation.tokenizer import Message, TextTokenizer


@dataclass(frozen=True)
class StepTransform:
    """Converts a decoder to its step graph.

    The fields give the dimensions of the caches that the file leaves dynamic.
    """

    key_head_count: int | None
    head_size: int | None

    def __call__(self, source: Source) -> Source:
        from ulna.generation.step_graph import StepSource  # A warm start does not import onnx.

        return StepSource(source, self.key_head_count, self.head_size)


class Generator:
    """A decoder-only language model. Concurrent generations share its weights.

    `directory` is the output of onnxruntime-genai's builder or a Hugging Face ONNX export, or else
    the path of one ONNX file in such a directory. The options are those of `load`.
    """

    def __init__(
        self,
        directory: str | os.PathLike[str],
        *,
        backend: str | Sequence[str] = "cpu",
        threads: int | None = None,
        precision: str = "float32",
        cache: bool | None = None,
    ) -> None:
        settings = Settings.from_options(backend, threads, precision)
        config = read_config(directory)
        file = open_model_file(config.model_path, cache)
        transform = StepTransform(config.key_head_count, config.head_size)
        origin = FileOrigin(file, None, {}, transform=transform)
        try:
            engine = Engine(origin, BackendList.from_settings(settings))
            self._decoder = Decoder(engine, config.context_length)
        except UlnaError as error:
            raise type(error)(f"cannot load {config.model_path}: {error}") from error.__cause__
        self.context_length = config.context_length
        self.stop_token_ids = config.stop_token_ids
        self._directory = config.directory
        self._idle_caches: deque[KeyValueCache] = deque(maxlen=1)
        """The cache of the last generation that ended, for a prompt that shares its prefix."""

    @property
    def has_chat_template(self) -> bool:
        return self._tokenizer.chat_template is not None

    def generate_tokens(
        self,
        token_ids: Iterable[int],
        *,
        max_new_tokens: int | None = None,
        stop_token_ids: Iterable[int] | None = None,
        temperature: float = 0,
        top_k: int | None = None,
        top_p: float = 1,
        seed: int | None = None,
    ) -> Iterator[int]:
        """Yield the tokens that follow `token_ids`, greedily unless `temperature` is above 0.

        It ends before a stop token, after `max_new_tokens`, or when the context is full.
        """
        sampler = Sampler(temperature, top_k, top_p, seed)
        validate_optional_integer("max_new_tokens", max_new_tokens, minimum=0)
        prompt = _to_integers("token_ids", token_ids)
        self._validate_prompt(prompt)
        stop_ids = self.stop_token_ids
        if stop_token_ids is not None:
            stop_ids = frozenset(_to_integers("stop_token_ids", stop_token_ids))
        token_count = self.context_length - len(prompt)
        if max_new_tokens is not None:
            token_count = min(token_count, max_new_tokens)
        return self._stream_tokens(prompt, token_count, stop_ids, sampler)

    def generate_text(
        self,
        prompt: str | Sequence[Message],
        *,
        max_new_tokens: int | None = None,
        stop_token_ids: Iterable[int] | None = None,
        temperature: float = 0,
        top_k: int | None = None,
        top_p: float = 1,
        seed: int | None = None,
    ) -> Iterator[str]:
        """Yield the continuation of a string, or the assistant's reply to a list of messages.

        The options are those of `generate_tokens`.
        """
        if isinstance(prompt, str):
            prompt_ids = self._tokenizer.encode_text(prompt)
        else:
            prompt_ids = self._tokenizer.encode_messages(prompt)
        token_ids = self.generate_tokens(
            prompt_ids,
            max_new_tokens=max_new_tokens,
            stop_token_ids=stop_token_ids,
            temperature=temperature,
            top_k=top_k,
            top_p=top_p,
            seed=seed,
        )
        # A reply starts a new text, so a leading word separator is not part of it.
        context = prompt_ids if isinstance(prompt, str) else []
        return self._tokenizer.decode_stream(token_ids, context)

    @cached_property
    def _tokenizer(self) -> TextTokenizer:
        from ulna.generation.tokenizer import TextTokenizer  # Token ids alone do not need Jinja.

        return TextTokenizer(self._directory)

    def _validate_prompt(self, token_ids: Sequence[int]) -> None:
        if not token_ids:
            raise InputError("the prompt has no tokens")
        if len(token_ids) > self.context_length:
            raise InputError(
                f"the prompt has {len(token_ids)} tokens, but the model's context length is"
                f" {self.context_length}"
            )
        vocabulary_size = self._decoder.vocabulary_size
        for token_id in min(token_ids), max(token_ids):
            if not 0 <= token_id < vocabulary_size:
                raise InputError(
                    f"the token id {token_id} is outside the vocabulary of size {vocabulary_size}"
                )

    def _stream_tokens(
        self, prompt: list[int], token_count: int, stop_token_ids: Set[int], sampler: Sampler
    ) -> Iterator[int]:
        try:
            cache = self._idle_caches.pop()
        except IndexError:
            cache = self._decoder.create_cache()
        cache.keep_shared_prefix(prompt[:-1])  # The last token is computed for its logits.
        new_token_ids = prompt[len(cache.token_ids) :]
        with suppress(GeneratorExit):  # After any other exception, the cache may be inconsistent.
            for _ in range(token_count):
                token_id = sampler.select_token(self._decoder.compute_logits(cache, new_token_ids))
                if token_id in stop_token_ids:
                    break
                yield token_id
                new_token_ids = [token_id]
        self._idle_caches.append(cache)


def _to_integers(name: str, values: Iterable[int]) -> list[int]:
    items = list(values) if isinstance(values, Iterable) else [None]
    if not all(isinstance(item, Integral) for item in items):
        raise InputError(f"{name} must be a list of integers, not {reprlib.repr(values)}")
    return list(map(int, items))
