"""`Model.submit` runs inferences asynchronously."""

import asyncio
import threading
from concurrent.futures import Future, wait

import numpy as np
import pytest

import ulna
from tests.runtime import sample
from tests.tools.stateful_model import load_accumulator_model
from ulna.runtime import futures


@pytest.fixture
def model():
    return ulna.load(sample.make_model_bytes(), threads=2)


@pytest.fixture
def release_event():
    """An event that blocks every worker until it is set."""
    release_event = threading.Event()
    blockers = [futures.submit(lambda: release_event.wait, in_order=False) for _ in range(300)]
    yield release_event
    release_event.set()
    wait(blockers)


def test_concurrent_inferences_equal_serial_ones(model):
    feeds = [{"x": sample.make_image(20 + seed % 7, 40, seed=seed)} for seed in range(64)]

    submitted = [model.submit(feed) for feed in feeds]

    assert all(isinstance(future, Future) for future in submitted)
    np.testing.assert_equal([future.result() for future in submitted], [*map(model.run, feeds)])


def test_errors_are_set_on_the_future(model):
    wrong_name = model.submit({"image": 1})
    too_small = model.submit({"x": sample.make_image(1, 1)})
    model.close()
    closed = model.submit({"x": sample.make_image()})

    assert isinstance(wrong_name.exception(), ulna.InputError)
    assert isinstance(too_small.exception(), ulna.InputError)
    assert "closed" in str(closed.exception())


def test_future_is_awaitable(model):
    feed = {"x": sample.make_image()}

    async def run_requests():
        with pytest.raises(ulna.InputError):
            await model.submit({})
        return await asyncio.gather(model.submit(feed), asyncio.wrap_future(model.submit(feed)))

    np.testing.assert_equal(asyncio.run(run_requests()), [model.run(feed)] * 2)


def test_pending_inference_survives_input_mutation_and_close(model, release_event):
    image = sample.make_image()
    expected = model(image)
    future = model.submit({"x": image})
    image.fill(0)
    model.close()
    release_event.set()
    np.testing.assert_array_equal(future.result()["y"], expected)


def test_pending_inference_can_be_canceled(model, release_event):
    canceled, remaining = (model.submit({"x": sample.make_image()}) for _ in range(2))
    assert canceled.cancel()
    release_event.set()
    assert remaining.result()["y"].any()


def test_stateful_model_runs_submissions_in_order():
    model = load_accumulator_model()
    submitted = [model.submit({"x": np.ones(1, np.float32)}) for _ in range(200)]
    assert [output.item() for future in submitted for output in future.result().values()] == [
        *range(-1, -201, -1)
    ]


def test_forked_child_submits_without_waiting_for_parent_futures():
    assert (
        sample.run_script("""
        from ulna.runtime import futures
        model, feed = ulna.load(sample.make_model_bytes(), threads=2), {"x": sample.make_image()}
        expected, release_event = model.submit(feed).result()["y"], threading.Event()
        pending = futures.submit(lambda: release_event.wait, in_order=False)
        if (child := os.fork()) == 0:
            try:
                pending.result()
            except ulna.UlnaError:
                sys.exit(not np.array_equal(model.submit(feed).result()["y"], expected))
        print(os.waitpid(child, 0)[1], release_event.set(), pending.result())
    """)
        == "0 None True"
    )
