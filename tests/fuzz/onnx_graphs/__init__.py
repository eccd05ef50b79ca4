"""Differential fuzzing of generated ONNX files against ONNX Runtime with optimizations off."""

from contextlib import suppress
from typing import NamedTuple

import numpy as np

import ulna
from tests import harness
from tests.fuzz.onnx_graphs import arithmetic, layers, movement
from tests.fuzz.onnx_graphs.builder import (
    ORACLE_ERRORS,
    GraphBuilder,
    RejectedNodeError,
    create_session,
)

GENERATORS = [*arithmetic.GENERATORS, *layers.GENERATORS, *movement.GENERATORS]
IMAGE_GENERATORS = [*layers.GENERATORS, *[layers.add_convolution] * 20, *GENERATORS[::4]]
MAX_ATTEMPT_COUNT = 40


class Call(NamedTuple):
    """One inference. `expected` and the elementwise `tolerances` are by output name."""

    feed: dict
    expected: dict
    tolerances: dict


class FuzzCase(NamedTuple):
    content: bytes
    calls: list[Call]


def generate_case(seed):
    """Generate a valid model, and two calls that differ in each dynamic dimension."""
    for attempt in range(MAX_ATTEMPT_COUNT):
        # For a few graphs, ONNX's shape inference contradicts ONNX Runtime's kernels.
        with suppress(RejectedNodeError, *ORACLE_ERRORS):
            return _run_oracle(_generate_graph([seed, attempt]))
    raise RuntimeError(f"ONNX Runtime rejected {MAX_ATTEMPT_COUNT} graphs for seed {seed}")


def _generate_graph(seed):
    builder = GraphBuilder(seed)
    if builder.draw_flag(0.12):
        builder.add_image_input()
        generators = IMAGE_GENERATORS
    else:
        builder.add_first_input()
        generators = GENERATORS
    remaining_count = builder.draw_integer(1, 7)
    for _ in range(MAX_ATTEMPT_COUNT):
        try:
            with builder.open_transaction():
                generate = builder.choose(generators)
                builder.publish(generate(builder, builder.choose_operand()))
        except RejectedNodeError:
            continue
        if not (remaining_count := remaining_count - 1):
            break
    return builder


def _run_oracle(builder):
    outputs = builder.choose_outputs()
    content = builder.serialize(outputs)
    session = create_session(content)
    names = [x.name for x in outputs]
    calls = []
    for index, feed in enumerate(builder.get_feeds()):
        expected = dict(zip(names, session.run(names, feed), strict=True))
        calls.append(Call(feed, expected, {x.name: x.errors[index] for x in outputs}))
    return FuzzCase(content, calls)


def check_case(case, backends=("cpu", "reference")):
    """Raise if a backend refuses the model, or if any element is outside its tolerance."""
    for backend in backends:
        model = ulna.load(case.content, backend=backend, threads=2)
        for index, call in enumerate(case.calls):
            with harness.guard_buffers(at_end=index == 0):
                feed = {
                    name: harness.copy_to_guarded_memory(x, at_end=index == 0)
                    for name, x in call.feed.items()
                }
                outputs = model.run(feed)
            for name, expected in call.expected.items():
                label = f"output {name} of call {index} on {backend}"
                assert_within(outputs[name], expected, call.tolerances[name], label)


def assert_within(actual, expected, tolerances, label):
    assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype), (
        f"{label} is {actual.dtype}{actual.shape}; expected {expected.dtype}{expected.shape}"
    )
    is_wrong = ~(np.abs(actual.astype(np.float64) - expected) <= tolerances)
    if is_wrong.any():
        index = tuple(np.argwhere(is_wrong)[0].tolist())
        raise AssertionError(
            f"{label}: {is_wrong.sum()} of {is_wrong.size} elements differ; at {index} it is"
            f" {actual[index]}, expected {expected[index]} within {tolerances[index]:.3g}"
        )
