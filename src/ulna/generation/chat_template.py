"""Renders a model's chat template, as Hugging Face Transformers does, in Jinja's sandbox."""

import json
import re
from collections.abc import Mapping, Sequence
from datetime import datetime
from functools import partial
from pathlib import Path
from typing import Final, NoReturn

from jinja2 import TemplateError
from jinja2.sandbox import ImmutableSandboxedEnvironment

from ulna.errors import InputError, ModelError
from ulna.generation.config import JsonObject, read_json_object

_GENERATION_TAG: Final = re.compile(r"(\{%[-+]?\s*)(end)?generation(?=\s*[-+]?%\})")
"""A tag that marks the assistant's text for training, and has no effect on the output."""


class ChatTemplate:
    """The template `source`, with the special tokens that `tokenizer_config` names."""

    def __init__(self, source: str, tokenizer_config: JsonObject) -> None:
        environment = ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
        )
        environment.filters["tojson"] = partial(json.dumps, ensure_ascii=False)
        variables = {
            "raise_exception": _reject_messages,
            "strftime_now": lambda pattern: datetime.now().strftime(pattern),
            "add_generation_prompt": True,
            "tools": None,
            "documents": None,
        }
        for name, token in tokenizer_config.items():
            if name.endswith("_token") and isinstance(token, str | dict):
                variables[name] = token if isinstance(token, str) else token.get("content")
        source = _GENERATION_TAG.sub(
            lambda tag: tag[1] + ("endif" if tag[2] else "if true"), source
        )
        try:
            self._template = environment.from_string(source, variables)
        except TemplateError as error:
            raise ModelError(f"the chat template is invalid: {error}") from error

    def render(self, messages: Sequence[Mapping[str, object]]) -> str:
        """Return the prompt for the assistant's reply to `messages`."""
        try:
            return self._template.render(messages=messages)
        except (TemplateError, TypeError, ValueError, ArithmeticError, RecursionError) as error:
            raise ModelError(f"the chat template failed on these messages: {error}") from error


def load_chat_template(directory: Path) -> ChatTemplate | None:
    """Return the default template of the model in `directory`, if it has one."""
    config = {
        **read_json_object(directory / "special_tokens_map.json"),
        **read_json_object(directory / "tokenizer_config.json"),
        **read_json_object(directory / "chat_template.json"),
    }
    path = directory / "chat_template.jinja"
    source = path.read_text("utf-8", "replace") if path.is_file() else config.get("chat_template")
    for entry in source if isinstance(source, list) else ():
        match entry:
            case {"name": "default", "template": template}:
                source = template
    return ChatTemplate(source, config) if isinstance(source, str) else None


def _reject_messages(reason: str) -> NoReturn:
    raise InputError(f"the chat template rejects these messages: {reason}")
