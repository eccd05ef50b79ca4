"""`Generator.generate_tokens`, against ONNX Runtime."""

import json
import re
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import numpy as np
import pytest

import ulna
from tests.generation.make import (
    CONTEXT_LENGTH,
    END_TOKEN_ID,
    STYLES,
    VOCABULARY_SIZE,
    generate_with_onnxruntime,
    write_decoder,
)
from ulna.runtime import engine

CACHED_STYLES = ("genai", "optimum", "no position_ids")


def make_prompt(length, seed=0):
    return np.random.default_rng([seed, length]).integers(0, 256, length).tolist()


def generate(generator, prompt, token_count, **options):
    options = {"stop_token_ids": (), **options}
    return list(generator.generate_tokens(prompt, max_new_tokens=token_count, **options))


def record_steps():
    """Return a context manager whose value is a mock that records the calls of `Engine.run`."""
    return mock.patch.object(engine.Engine, "run", autospec=True, side_effect=engine.Engine.run)


@pytest.mark.parametrize("style", STYLES)
@pytest.mark.parametrize("prompt_length", [1, 60, 252, 260])  # Around the capacities and a chunk.
def test_greedy_tokens_match_onnxruntime(load_decoder, style, prompt_length):
    directory, generator = load_decoder(style)
    prompt = make_prompt(prompt_length)
    assert generate(generator, prompt, 8) == generate_with_onnxruntime(directory, prompt, 8)


@pytest.mark.parametrize("style", CACHED_STYLES)
def test_reference_backend_matches_onnxruntime(tmp_path, style):
    generator = ulna.Generator(write_decoder(tmp_path, style), backend="reference", cache=False)
    prompt = make_prompt(5)
    assert generate(generator, prompt, 4) == generate_with_onnxruntime(tmp_path, prompt, 4)


@pytest.mark.parametrize("style", CACHED_STYLES)
def test_decode_steps_share_a_binding_and_update_the_cache_in_place(load_decoder, style):
    _, generator = load_decoder(style)
    tokens = generator.generate_tokens(make_prompt(7), stop_token_ids=())
    next(tokens)
    next(tokens)
    with (
        record_steps() as run,
        mock.patch.object(engine, "bind_specialization", side_effect=AssertionError),
    ):
        for _ in range(20):
            next(tokens)
    step_engine, *inputs = run.call_args.args
    logits, *presents = step_engine.run(*inputs)
    assert logits.shape == (1, 1, VOCABULARY_SIZE)
    assert list(map(id, presents)) == list(map(id, inputs[-2:]))


@pytest.mark.parametrize("style", [*CACHED_STYLES, "sliced positions"])
def test_shared_prefix_is_not_computed_again(load_decoder, style):
    directory, generator = load_decoder(style)
    first_prompt = make_prompt(70)
    generate(generator, first_prompt, 5)
    second_prompt = [*first_prompt[:40], END_TOKEN_ID, 1, 2]
    with record_steps() as run:
        actual = generate(generator, second_prompt, 3)
    assert [call.args[1].size for call in run.call_args_list] == [3, 1, 1]
    assert actual == generate_with_onnxruntime(directory, second_prompt, 3)


def test_concurrent_generations_are_independent(load_decoder):
    directory, generator = load_decoder("genai")
    prompts = [make_prompt(9, seed) for seed in range(4)]
    expected = [generate_with_onnxruntime(directory, prompt, 12) for prompt in prompts]
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(lambda prompt: generate(generator, prompt, 12), prompts)) == expected
    streams = [generator.generate_tokens(x, max_new_tokens=12, stop_token_ids=()) for x in prompts]
    assert np.transpose(list(zip(*streams, strict=True))).tolist() == expected


def test_generation_ends_before_a_stop_token_and_at_the_context_length(load_decoder):
    _, generator = load_decoder("genai")
    assert generator.stop_token_ids == {END_TOKEN_ID}
    prompt = make_prompt(CONTEXT_LENGTH - 10)
    tokens = generate(generator, prompt, None)
    assert len(tokens) == 10
    actual = generate(generator, prompt, None, stop_token_ids=[tokens[4]])
    assert actual == tokens[: tokens.index(tokens[4])]
    assert generate(generator, prompt, 0) == []


def test_seed_determines_the_sample(load_decoder):
    _, generator = load_decoder("genai")
    samples = [generate(generator, [1], 20, temperature=2, seed=seed) for seed in (0, 0, 1)]
    assert samples[0] == samples[1] != samples[2]


def test_warm_start_does_not_read_the_graph(tmp_path):
    directory = write_decoder(tmp_path, "optimum")
    expected = generate(ulna.Generator(directory), [1, 2], 3)
    with mock.patch("ulna.generation.step_graph.StepSource", side_effect=AssertionError):
        assert generate(ulna.Generator(directory / "model.onnx"), [1, 2], 3) == expected


@pytest.mark.parametrize(
    ("prompt", "options", "message"),
    [
        ([0] * 301, {}, "the prompt has 301 tokens, but the model's context length is 300"),
        ([], {}, "the prompt has no tokens"),
        ([1, -1], {}, "the token id -1 is outside the vocabulary of size 258"),
        ([258], {}, "the token id 258 is outside"),
        ("text", {}, "token_ids must be a list of integers"),
        ([1], {"stop_token_ids": 2}, "stop_token_ids must be a list of integers, not 2"),
        ([1], {"max_new_tokens": -1}, "max_new_tokens must be"),
        ([1], {"temperature": float("nan")}, "temperature must be"),
        ([1], {"top_k": 0}, "top_k must be"),
        ([1], {"top_p": 0}, "top_p must be"),
        ([1], {"seed": 1.5}, "seed must be"),
    ],
)
def test_invalid_arguments_are_rejected_before_iteration(load_decoder, prompt, options, message):
    _, generator = load_decoder("genai")
    with pytest.raises(ulna.InputError, match=re.escape(message)):
        generator.generate_tokens(prompt, **options)


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({}, "it has no genai_config.json or config.json"),
        ({"config.json": []}, "must hold a JSON object"),
        ({"config.json": {"n_positions": 8}}, "has 0 ONNX files"),
        ({"config.json": {"is_encoder_decoder": True}}, "encoder-decoder"),
        ({"genai_config.json": {"model": {"context_length": "8"}}}, "positive integer"),
        ({"genai_config.json": {"model": {"decoder": {"filename": "../x"}}}}, "is not inside"),
    ],
)
def test_invalid_directory_is_rejected(tmp_path, files, message):
    for name, content in files.items():
        (tmp_path / name).write_text(json.dumps(content))
    with pytest.raises(ulna.UlnaError, match=message):
        ulna.Generator(tmp_path)


@pytest.mark.parametrize("style", CACHED_STYLES)
def test_each_gemm_has_its_own_pipeline_for_threads_to_split(load_decoder, style):
    _, generator = load_decoder(style)
    with record_steps() as run:
        generate(generator, [1], 1)
    step_engine, *inputs = run.call_args.args
    steps = step_engine.get_specialization(inputs)[0].steps
    stages = [step.stage for step in steps]
    assert [stages.count(step.stage) for step in steps if step.kernel == "pointwise"] == [1, 1]
