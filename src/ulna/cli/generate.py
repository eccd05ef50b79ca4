"""`ulna generate`."""

import re
import sys
from collections.abc import Iterable, Iterator
from functools import partial
from pathlib import Path

import click

import ulna
from ulna._text import escape_control_characters
from ulna.cli import console, options
from ulna.errors import InputError


@click.command("generate")
@click.argument("directory", type=options.PATH)
@click.argument("prompt", required=False)
@click.option("--system", metavar="TEXT", help="The system message.")
@click.option("--raw", is_flag=True, help="Continue the prompt, without the chat template.")
@options.count_option("--max-new-tokens", help="By default, until a stop token.")
@click.option("--temperature", type=float, default=0, metavar="X", help="0 is greedy.")
@options.count_option("--top-k", help="Sample from the N most likely tokens.")
@click.option("--top-p", type=float, default=1, metavar="X", help="Sample from this probability.")
@click.option("--seed", type=int, metavar="N", help="Makes sampling repeatable.")
@options.backend_option
@options.threads_option
@options.precision_option
def generate_text(
    directory: Path,
    prompt: str | None,
    system: str | None,
    raw: bool,
    max_new_tokens: int | None,
    temperature: float,
    top_k: int | None,
    top_p: float,
    seed: int | None,
    backend: str,
    threads: int | None,
    precision: str,
) -> None:
    """Generate text with a language model.

    Without PROMPT, the prompt is standard input, or each line is a turn of a chat in a terminal.
    """
    with console.show_progress(f"Loading {directory.name}"):
        generator = ulna.Generator(
            directory, backend=options.split_list(backend), threads=threads, precision=precision
        )
    generate = partial(
        generator.generate_text,
        max_new_tokens=max_new_tokens,
        temperature=temperature,
        top_k=top_k,
        top_p=top_p,
        seed=seed,
    )
    is_chat = not raw and generator.has_chat_template
    if system is not None and not is_chat:
        raise InputError("--system requires a model with a chat template, and excludes --raw")
    messages = [] if system is None else [{"role": "system", "content": system}]
    for text in _read_prompts() if prompt is None else [prompt]:
        messages.append({"role": "user", "content": text})
        reply = _print_stream(generate(messages if is_chat else text))
        messages.append({"role": "assistant", "content": reply})


def _read_prompts() -> Iterator[str]:
    if not sys.stdin.isatty():
        yield sys.stdin.read().removesuffix("\n")
        return
    while True:
        print("> ", end="", file=sys.stderr, flush=True)
        line = sys.stdin.readline()
        if not line:
            return
        if line.strip():
            yield line.removesuffix("\n")


def _print_stream(fragments: Iterable[str]) -> str:
    """Print and return the text of `fragments`. A terminal gets no control characters from it."""
    text = ""
    for fragment in fragments:
        text += fragment
        if sys.stdout.isatty():
            fragment = re.sub(
                r"[\x00-\x08\x0b-\x1f\x7f-\x9f]",
                lambda run: escape_control_characters(run[0]),
                fragment,
            )
        print(fragment, end="", flush=True)
    print()
    return text
