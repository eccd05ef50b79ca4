"""Converts prompts to token ids, and a stream of token ids to text."""

import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import Final

from ulna.errors import InputError, ModelError, UlnaError
from ulna.generation.chat_template import ChatTemplate, load_chat_template
from ulna.runtime.snapshots import trim_heap

type Message = Mapping[str, object]

_ESCAPE: Final = "\ufdd0"
"""A Unicode noncharacter that splits the special tokens in a message while it is rendered."""


class TextTokenizer:
    """The tokenizer and the chat template of the model in `directory`."""

    def __init__(self, directory: Path) -> None:
        try:
            from tokenizers import Tokenizer
        except ImportError as error:
            raise UlnaError(
                "text prompts require the tokenizers package\n  help: pip install 'ulna[text]'"
            ) from error
        self._directory = directory
        path = directory / "tokenizer.json"
        try:
            definition = Tokenizer.from_file(path)
            definition.padding = None
            definition.truncation = None
            self._tokenizer = definition.compile()
        except (OSError, ValueError) as error:
            raise ModelError(f"cannot load {path}: {error}") from error
        del definition
        trim_heap()  # Parsing and compiling leave as much free memory as the tokenizer takes.

    @cached_property
    def chat_template(self) -> ChatTemplate | None:
        return load_chat_template(self._directory)

    def encode_text(self, text: str, *, add_special_tokens: bool = True) -> list[int]:
        _validate_unicode(text)
        return list(self._tokenizer.encode(text, add_special_tokens=add_special_tokens).ids)

    def encode_messages(self, messages: Sequence[Message]) -> list[int]:
        """Encode the prompt for a reply. A special token's text in a message stays plain text."""
        is_valid = isinstance(messages, Sequence) and all(
            isinstance(message, Mapping) and "role" in message for message in messages
        )
        if not is_valid or not messages:
            raise InputError(
                "the prompt must be a string, or a list of messages that have a 'role'"
            )
        if self.chat_template is None:
            raise InputError("the model has no chat template\n  help: pass the prompt as a string")
        text = self.chat_template.render(
            [{key: self._escape(value) for key, value in message.items()} for message in messages]
        )
        _validate_unicode(text)
        if _ESCAPE not in text:
            return self.encode_text(text, add_special_tokens=False)
        token_ids: list[int] = []
        for segment in self._special_token_pattern.split(text):
            token_ids += self._tokenizer.encode(
                segment.replace(_ESCAPE, ""),
                add_special_tokens=False,
                encode_special_tokens=_ESCAPE in segment,
            ).ids
        return token_ids

    def decode_stream(self, token_ids: Iterable[int], context: Sequence[int]) -> Iterator[str]:
        """Yield the text of `token_ids`, which follow `context`, in whole characters."""
        stream = self._tokenizer.decode_stream(list(context), skip_special_tokens=True)
        pending_ids: list[int] = []
        for token_id in token_ids:
            pending_ids.append(token_id)
            if text := stream.step(token_id):
                pending_ids.clear()
                yield text
        if text := self._tokenizer.decode(pending_ids):  # It ends in an incomplete character.
            yield text

    @cached_property
    def _special_token_pattern(self) -> re.Pattern[str]:
        added_tokens = self._tokenizer.added_tokens.values()
        texts = [token.content for token in added_tokens if token.special]
        alternatives = map(re.escape, sorted(texts, key=len, reverse=True))
        return re.compile(f"({'|'.join(alternatives) or '(?!)'})")

    def _escape(self, value: object) -> object:
        """Insert `_ESCAPE` into each special token in the strings of `value`."""
        match value:
            case str():
                pattern = self._special_token_pattern
                return pattern.sub(lambda token: token[0][0] + _ESCAPE + token[0][1:], value)
            case Mapping():
                return {key: self._escape(item) for key, item in value.items()}
            case list() | tuple():
                return [self._escape(item) for item in value]
        return value


def _validate_unicode(text: str) -> None:
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise InputError(f"the prompt is not valid Unicode: {error}") from error
