"""The ops that onnx's evaluator may compute, each compared with an independent oracle."""

import io

import numpy as np
import pytest
from onnx import TensorProto, defs
from PIL import Image

import ulna
from tests.data import assert_close
from tests.onnx import oracle
from tests.onnx.make import make_constant, make_dynamic, make_random_array, make_single_node_model
from ulna.formats.onnx.control_flow import CONTROL_FLOW_READERS
from ulna.formats.onnx.readers import READERS
from ulna.formats.onnx.reference_op import EVALUATOR_OPS

TRAINING = "ai.onnx.preview.training"


def compare_determinant():
    for x in (
        make_random_array(3, 3),
        make_random_array(2, 3, 4, 4),
        make_random_array(2, 1, 1),
        np.ones((2, 2), np.float32),
    ):
        oracle.assert_matches_onnxruntime(make_single_node_model("Det", make_dynamic(x)))
        oracle.assert_matches_onnxruntime(make_single_node_model("Det", make_constant(x)))


def compare_image_decoder():
    pixels = make_random_array(5, 7, 3, dtype=np.uint8)
    gray = pixels[..., :1]
    expectations = [
        (pixels, "RGB", pixels),
        (pixels, "BGR", pixels[..., ::-1]),
        (gray[..., 0], "Grayscale", gray),
        (gray[..., 0], "RGB", gray.repeat(3, axis=-1)),
    ]
    for source, pixel_format, expected in expectations:
        for file_format in "PNG", "BMP", "TIFF", "PPM":
            Image.fromarray(source).save(stream := io.BytesIO(), file_format)
            encoded = np.frombuffer(stream.getvalue(), np.uint8)
            case = make_single_node_model("ImageDecoder", encoded, pixel_format=pixel_format)
            (actual,) = oracle.run_ulna(case)
            np.testing.assert_array_equal(actual, expected, strict=True)


def compare_dequantize_packed():
    scales = make_random_array(6, 1, dtype=np.float16)
    codes = make_random_array(6, 32, dtype=np.uint8)
    nibbles = np.c_[codes[:, :16] & 15, codes[:, :16] >> 4].astype(np.int8) - 8
    layouts = {"gguf:q8_0": (codes, codes.view(np.int8)), "gguf:q4_0": (codes[:, :16], nibbles)}
    for name, (payload, integers) in layouts.items():
        packed = np.c_[scales.view(np.uint8), payload].ravel()
        attributes = {"format": name, "shape": [3, 64], "output_dtype": TensorProto.FLOAT}
        case = make_single_node_model("DequantizePacked", packed, opset=29, **attributes)
        (actual,) = oracle.run_ulna(case)
        expected = (scales.astype(np.float32) * integers).reshape(3, 64)
        np.testing.assert_array_equal(actual, expected, strict=True)


def compare_optimizer(op, compute_update, state_count, **attributes):
    """`compute_update(step, x, gradient, *states)` is the standard's formula at rate 0.1."""
    for step, shapes in (0, [(3, 2)]), (3, [(3, 2)]), (3, [(4,), (2, 5)]):
        tensors = [
            [np.abs(make_random_array(*shape, seed=seed)) for seed in range(2 + state_count)]
            for shape in shapes
        ]
        updated = [compute_update(step, x, 0.25 * x + g, *states) for x, g, *states in tensors]
        operands = [x for group in zip(*tensors, strict=True) for x in group]
        expected = [y for group in zip(*updated, strict=True) for y in group]
        scalars = np.array(0.1, np.float32), np.array(step)
        options = {"outputs": len(expected), "norm_coefficient": 0.25, **attributes}
        case = make_single_node_model(f"{TRAINING}::{op}", *scalars, *operands, **options)
        actual = oracle.run_ulna(case)
        for actual_tensor, expected_tensor in zip(actual, expected, strict=True):
            assert_close(actual_tensor, expected_tensor)


def compare_adagrad():
    def compute_update(step, x, gradient, squares):
        squares = squares + gradient**2
        return x - 0.1 / (1 + step * 0.5) * gradient / (np.sqrt(squares) + 0.125), squares

    compare_optimizer("Adagrad", compute_update, 1, decay_factor=0.5, epsilon=0.125)


def compare_adam():
    def compute_update(step, x, gradient, mean, squares):
        mean = 0.75 * mean + 0.25 * gradient
        squares = 0.5 * squares + 0.5 * gradient**2
        rate = 0.1 * (1 - 0.5**step) ** 0.5 / (1 - 0.75**step) if step else 0.1
        return 0.9 * (x - rate * mean / (np.sqrt(squares) + 0.125)), mean, squares

    attributes = {"alpha": 0.75, "beta": 0.5, "epsilon": 0.125, "norm_coefficient_post": 0.1}
    compare_optimizer("Adam", compute_update, 2, **attributes)


def compare_momentum():
    def update_standard(step, x, gradient, velocity):
        velocity = 0.75 * velocity + (0.5 if step else 1) * gradient
        return x - 0.1 * velocity, velocity

    def update_nesterov(step, x, gradient, velocity):
        _, velocity = update_standard(step, x, gradient, velocity)
        return x - 0.1 * (gradient + 0.75 * velocity), velocity

    compare_optimizer("Momentum", update_standard, 1, alpha=0.75, beta=0.5, mode="standard")
    compare_optimizer("Momentum", update_nesterov, 1, alpha=0.75, beta=0.5, mode="nesterov")


COMPARISONS = {
    "DequantizePacked": compare_dequantize_packed,
    "Det": compare_determinant,
    "ImageDecoder": compare_image_decoder,
    f"{TRAINING}::Adagrad": compare_adagrad,
    f"{TRAINING}::Adam": compare_adam,
    f"{TRAINING}::Momentum": compare_momentum,
}


@pytest.mark.parametrize("op", EVALUATOR_OPS)
def test_every_allowed_op_matches_its_oracle(op):
    COMPARISONS[op]()


def test_only_gradient_has_no_definition():
    undefined = {
        f"{schema.domain}::{schema.name}".removeprefix("::")
        for schema in defs.get_all_schemas()
        if not schema.has_function and not schema.has_context_dependent_function
    }.difference(READERS, CONTROL_FLOW_READERS, EVALUATOR_OPS)
    assert undefined == {f"{TRAINING}::Gradient"}


def test_op_outside_the_allowlist_is_rejected_at_load(monkeypatch):
    monkeypatch.delitem(EVALUATOR_OPS, "Det")
    with pytest.raises(ulna.UnsupportedError, match="operator Det"):
        ulna.load(make_single_node_model("Det", make_random_array(5, 5)).content)


BYTES = np.zeros(18, np.uint8)
PACKING = {"opset": 29, "output_dtype": TensorProto.FLOAT}


@pytest.mark.parametrize(
    ("case", "message"),
    [
        (make_single_node_model("Det", make_random_array(2, 3)), "Det"),
        (make_single_node_model("ImageDecoder", BYTES, pixel_format="CMYK"), "CMYK"),
        (
            make_single_node_model(
                "DequantizePacked", BYTES, format="gguf:q9", shape=[32], **PACKING
            ),
            "q9",
        ),
        (
            make_single_node_model(
                "DequantizePacked", BYTES, format="gguf:q4_0", shape=[64], **PACKING
            ),
            "36",
        ),
    ],
    ids=["det", "image_decoder", "packed_format", "packed_length"],
)
def test_invalid_node_is_rejected_at_load(case, message):
    with pytest.raises((ulna.ModelError, ulna.UnsupportedError), match=message):
        ulna.load(case.content)
