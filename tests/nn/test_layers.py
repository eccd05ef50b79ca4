"""The layers of `ulna.nn`, against NumPy and hand-computed examples."""

import pickle

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import ulna
from tests.harness import make_integer_sampler
from ulna import Quantization, nn

parametrize_backend = pytest.mark.parametrize("backend", ["cpu", "reference"])
draw_array = make_integer_sampler()


def run_layer(build_layer, array, backend="cpu", quantization=None):
    x = ulna.Input("x", array.shape, array.dtype, quantization)
    return ulna.compile(build_layer(x), backend=backend)(array)


@parametrize_backend
@pytest.mark.parametrize("layout", ["NHWC", "NCHW"])
def test_depthwise_conv_matches_hand_computed_values(backend, layout):
    image = (np.arange(1, 10).reshape(1, 3, 3, 1) * [1, 10]).astype(np.float32)
    axis = -1 if layout == "NHWC" else 1

    def compute_first_pixel(**options):
        weights = np.arange(1, 17).reshape(1, 2, 2, 4)
        bias = [0, 1, 2, 3]
        y = run_layer(
            lambda x: nn.depthwise_conv2d(x, weights, bias, layout=layout, **options),
            np.moveaxis(image, -1, axis),
            backend,
        )
        return np.moveaxis(y, axis, -1)[0, 0, 0].tolist()

    assert compute_first_pixel(dilation=2) == [196, 217, 2362, 2563]
    assert compute_first_pixel(padding=(1, 0, 1, 0)) == [13, 15, 152, 163]


@pytest.mark.parametrize(
    ("layout", "expected"), [("NCHW", [1, 4, 2, 5, 3, 6]), ("NHWC", [1, 3, 5, 2, 4, 6])]
)
def test_weight_conversion_matches_hand_computed_values(layout, expected):
    converted = nn.convert_fc_weights(
        [1, 2, 3, 4, 5, 6], channels=2, height=1, width=3, trained_layout=layout
    )
    assert converted.tolist() == expected


@given(
    st.tuples(*[st.integers(1, 4)] * 3),
    st.sampled_from([0, 1]),
    st.sampled_from(["u1", "f2", "f4", "i8"]),
)
def test_weight_conversion_round_trip_is_bit_exact(sizes, axis, dtype):
    shape = np.roll([np.prod(sizes), 3], axis)
    weights = np.frombuffer(
        np.random.default_rng(0).bytes(shape.prod() * int(dtype[1])), dtype
    ).reshape(shape)
    options = dict(zip(("channels", "height", "width"), sizes, strict=True), axis=axis)
    converted = nn.convert_fc_weights(weights, trained_layout="NCHW", **options)
    assert (
        nn.convert_fc_weights(converted, trained_layout="NHWC", **options).tobytes()
        == weights.tobytes()
    )


def test_converted_weights_give_the_same_result_in_the_other_layout():
    image = draw_array(2, 5, 3, 4)
    weights = draw_array(7, 60)
    converted = nn.convert_fc_weights(weights, channels=5, height=3, width=4, trained_layout="NCHW")
    actual = run_layer(lambda x: nn.fully_connected(x, converted), image.transpose(0, 2, 3, 1))
    np.testing.assert_array_equal(actual, image.reshape(2, -1) @ weights.T)


@parametrize_backend
def test_weights_may_be_inputs(backend):
    arrays = draw_array(1, 3, 4, 4), draw_array(5, 3, 1, 1), draw_array(5)
    x, weights, bias = (ulna.Input(name, a.shape) for name, a in zip("xwb", arrays, strict=True))
    model = ulna.compile(nn.conv2d(x, weights, bias, layout="NCHW"), backend=backend)
    expected = (
        np.einsum("nchw,oc->nohw", arrays[0], arrays[1][..., 0, 0]) + arrays[2][:, None, None]
    )
    np.testing.assert_array_equal(model(*arrays), expected)


def test_weights_are_copied():
    weights = np.ones((2, 3), np.float32)
    model = ulna.compile(nn.fully_connected(ulna.Input("x", (1, 3)), weights), backend="reference")
    weights[:] = 0
    assert model(np.ones((1, 3), np.float32)).tolist() == [[3, 3]]


@parametrize_backend
def test_quantized_dense_matches_the_documented_formula(backend):
    image = make_integer_sampler(0, 0, 255, np.uint8)(50, 40)
    weights = make_integer_sampler(1, -128, 127, np.int8)(9, 40)
    scales = np.linspace(0.01, 0.02, 9, dtype=np.float32)
    bias = np.arange(9, dtype=np.int32) * 100

    def build_layer(x):
        return nn.fully_connected(
            x,
            nn.constant(weights, Quantization(scales, 0, axis=0)),
            bias,
            quantization=Quantization(0.7, 120),
        )

    accumulator = (image.astype(int) - 7) @ weights.T.astype(int) + bias
    multiplier = np.float32(0.03) * scales / np.float32(0.7)
    expected = np.clip(np.rint(accumulator.astype(np.float32) * multiplier) + 120, 0, 255).astype(
        np.uint8
    )
    np.testing.assert_array_equal(
        run_layer(build_layer, image, backend, Quantization(0.03, 7)), expected, strict=True
    )


IMAGE = draw_array(2, 4, 6, 3)


@parametrize_backend
@pytest.mark.parametrize(
    ("build_layer", "expected"),
    [
        (lambda x: 1 - x * 2 + x / 4, 1 - IMAGE * 2 + IMAGE / 4),
        (lambda x: nn.maximum(x, [0, 1, 2]), np.maximum(IMAGE, [0, 1, 2])),
        (lambda x: nn.prelu(x, 0.5), np.where(IMAGE < 0, IMAGE / 2, IMAGE)),
        (nn.relu6, IMAGE.clip(0, 6)),
        (nn.silu, IMAGE / (1 + np.exp(-IMAGE))),
        (lambda x: nn.softmax(x, 1), np.exp(IMAGE) / np.exp(IMAGE).sum(1, keepdims=True)),
        (lambda x: nn.max_pool2d(x, 2), IMAGE.reshape(2, 2, 2, 3, 2, 3).max((2, 4))),
        (lambda x: nn.average_pool2d(x, 2), IMAGE.reshape(2, 2, 2, 3, 2, 3).mean((2, 4))),
        (lambda x: nn.mean(x, (1, 2)), IMAGE.mean((1, 2))),
        (lambda x: nn.resize(x, scale=2, mode="nearest"), IMAGE.repeat(2, 1).repeat(2, 2)),
        (
            lambda x: nn.flatten(nn.transpose(x, (0, 3, 1, 2))),
            IMAGE.transpose(0, 3, 1, 2).reshape(2, -1),
        ),
        (lambda x: nn.concatenate([x, nn.relu(x)], 2), np.concatenate([IMAGE, IMAGE.clip(0)], 2)),
        (lambda x: nn.pad(x, [(0, 1)] * 4, 7), np.pad(IMAGE, (0, 1), constant_values=7)),
        (lambda x: nn.dequantize(nn.quantize(x, Quantization(2))), np.rint(IMAGE / 2) * 2),
    ],
)
def test_layer_matches_numpy(backend, build_layer, expected):
    np.testing.assert_allclose(run_layer(build_layer, IMAGE, backend), expected, atol=1e-5)


def test_network_with_dynamic_dims_can_be_pickled():
    x = ulna.Input("image", (1, None, None, 3))
    model = ulna.compile({"pooled": nn.max_pool2d(x, 3, stride=2, padding="same")})
    assert model.outputs[0].shape == (1, None, None, 3)
    image = draw_array(1, 7, 10, 3)
    np.testing.assert_array_equal(
        pickle.loads(pickle.dumps(model)).run({"image": image})["pooled"], model(image)
    )


X = ulna.Input("x", (1, 8, 8, 4))


@pytest.mark.parametrize(
    ("make_invalid_call", "message"),
    [
        (lambda: nn.conv2d(X, np.ones((2, 3, 3, 5))), "4 channels but the weights expect 5"),
        (lambda: nn.conv2d(X, np.ones((2, 3, 3, 4)), np.ones(3)), "2 output channels"),
        (lambda: nn.conv2d(X, np.ones((2, 9, 9, 4))), "window of 9 does not fit"),
        (lambda: nn.conv2d(X, np.ones((2, 3, 3, 4)), stride=0), "positive"),
        (lambda: nn.conv2d(X, np.ones((2, 3, 3, 4)), padding="full"), "padding must be"),
        (lambda: nn.conv2d(X, np.ones((2, 3, 3, 4)), activation="relu7"), "no activation 'relu7'"),
        (lambda: nn.depthwise_conv2d(X, np.ones((1, 3, 3, 6))), "4 groups"),
        (lambda: nn.relu(np.ones(3)), "takes a tensor"),
        (
            lambda: nn.convert_fc_weights(
                np.ones(5), channels=2, height=1, width=3, trained_layout="NCHW"
            ),
            "need 6",
        ),
        (lambda: Quantization(0), "positive and finite"),
        (lambda: Quantization([1, np.nan], axis=0), "positive and finite"),
        (
            lambda: nn.constant(np.ones((3, 2), np.int8), Quantization([1, 2], axis=0)),
            "2 scales do not fit",
        ),
        (lambda: ulna.Input("q", (1,), "int8", Quantization(1, 200)), "outside int8"),
    ],
)
def test_invalid_argument_raises_a_descriptive_error(make_invalid_call, message):
    with pytest.raises(ulna.UlnaError, match=message):
        make_invalid_call()
