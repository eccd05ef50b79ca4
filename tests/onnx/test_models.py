"""Trained models, against ONNX Runtime."""

import numpy as np
import onnx
import pytest
from huggingface_hub import hf_hub_download

import ulna
from tests import data
from tests.onnx import make, oracle

MINILM = "Xenova/all-MiniLM-L6-v2"


def assert_same_outputs(model, session, feed):
    for actual, expected in zip(model.run(feed).values(), session.run(None, feed), strict=True):
        data.assert_close(actual, expected)


def assert_each_partition_agrees(path, feed, backend):
    """Split the model at every quantized tensor, and feed each partition the oracle's values."""
    model = onnx.load(path)
    graph = model.graph
    quantizing_ops = ("QuantizeLinear", "QLinear", "DynamicQuantizeLinear")
    boundary_names = [
        x for node in graph.node if node.op_type.startswith(quantizing_ops) for x in node.output
    ]
    graph.output.extend(onnx.ValueInfoProto(name=name) for name in boundary_names)
    values = oracle.create_session(model.SerializeToString()).run(None, feed)
    expected = {output.name: value for output, value in zip(graph.output, values, strict=True)}
    oracle_feed = {f"{name}/oracle_feed": expected[name] for name in boundary_names}
    graph.input.extend(
        make.make_value_info(name, x.dtype, x.shape) for name, x in oracle_feed.items()
    )
    for node in graph.node:
        node.input[:] = [f"{x}/oracle_feed" if x in boundary_names else x for x in node.input]

    actual = ulna.load(model.SerializeToString(), backend=backend).run(feed | oracle_feed)

    assert len(boundary_names) > 50
    for name, value in actual.items():
        oracle.assert_agrees(value, expected[name], integer_tolerance=1)


@pytest.mark.parametrize(
    "name", [x for x in data.list_models(".onnx", "float") if "silero" not in x]
)
def test_float_model(name, backend):
    model = ulna.load(data.get_path(name), backend=backend)
    feed = data.make_feed(name, model.inputs, "text.png" if "OCR" in name else "parrot.jpg")

    assert_same_outputs(model, oracle.create_session(data.get_path(name)), feed)
    assert sum(step.backend != backend for step in model.steps) <= 2


@pytest.mark.parametrize("name", data.list_models(".onnx", "quantised"))
def test_quantized_model(name):
    path = data.get_path(name)
    model = ulna.load(path)
    feed = data.make_feed(name, model.inputs)
    scores = model(*feed.values())

    assert_each_partition_agrees(path, feed, "reference")
    np.testing.assert_array_equal(scores, ulna.load(path, backend="reference")(*feed.values()))
    assert scores.argmax() == 88  # A macaw.
    assert sum(step.backend != "cpu" for step in model.steps) <= 2


@pytest.mark.parametrize(("sample_rate", "chunk_length"), [(16000, 576), (8000, 288)])
def test_voice_detector_over_a_stream(sample_rate, chunk_length, backend):
    path = data.get_path("silero_vad.onnx")
    audio = data.load_speech()[:: 16000 // sample_rate]
    model = ulna.load(path, backend=backend)
    session = oracle.create_session(path)
    actual_state = expected_state = np.zeros((2, 1, 128), np.float32)
    scores = []
    for start in range(0, 50 * chunk_length, chunk_length):
        feed = {"input": audio[None, start : start + chunk_length], "sr": np.array(sample_rate)}
        score, actual_state = model.run(feed | {"state": actual_state}).values()
        expected, expected_state = session.run(None, feed | {"state": expected_state})
        data.assert_close(score, expected)
        data.assert_close(actual_state, expected_state)
        scores.append(score.item())
    assert max(scores) > 0.9


@pytest.mark.parametrize(
    ("name", "shape"),
    [("yunet_s_dynamic.onnx", (2, 3, 96, 160)), ("ch_PP-OCRv4_rec_infer.onnx", (3, 3, 48, 123))],
)
def test_unseen_size_needs_no_new_specialization(name, shape):
    model = ulna.load(data.get_path(name))
    image = make.make_random_array(*shape)

    assert_same_outputs(
        model, oracle.create_session(data.get_path(name)), {model.inputs[0].name: image}
    )
    assert model.engine.get_specialization([image])[0].steps == tuple(model.steps)


def download_minilm_file(name):
    try:
        return hf_hub_download(MINILM, name)
    except OSError as error:
        return data.require(None, f"{MINILM} cannot be fetched: {error}")


def make_token_feed(count, length):
    tokens = np.random.default_rng(0).integers(1000, 20000, (count, length))
    mask = np.arange(length) < length - 2 * np.arange(count)[:, None]
    return {
        "input_ids": tokens,
        "attention_mask": mask.astype(np.int64),
        "token_type_ids": 0 * tokens,
    }


def test_text_encoder(backend):
    path = download_minilm_file("onnx/model.onnx")
    model = ulna.load(path, backend=backend)
    session = oracle.create_session(path)
    for shape in (1, 7), (3, 20):
        assert_same_outputs(model, session, make_token_feed(*shape))


def test_quantized_text_encoder(backend):
    assert_each_partition_agrees(
        download_minilm_file("onnx/model_quantized.onnx"), make_token_feed(2, 11), backend
    )
