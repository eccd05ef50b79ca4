"""Property-based tests of ops with many attributes, against ONNX Runtime."""

import numpy as np
import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st

from tests.onnx import oracle
from tests.onnx.make import make_constant, make_dynamic, make_random_array, make_single_node_model

MORE_EXAMPLES = settings(max_examples=6 * settings.default.max_examples)
REFERENCE = ["reference"]


def draw_ints(draw, count, low, high):
    return draw(st.lists(st.integers(low, high), min_size=count, max_size=count))


def draw_choice(draw, *options):
    return draw(st.sampled_from(options))


def draw_static_or_dynamic(draw, array):
    return make_dynamic(array) if draw(st.booleans()) else array


def draw_input_or_constant(draw, array):
    return make_constant(array) if draw(st.booleans()) else np.asarray(array)


def draw_window(draw, rank):
    """Return window attributes, and an image size that is at least the window's span."""
    kernel = draw_ints(draw, rank, 1, 4)
    dilations = draw_ints(draw, rank, 1, 3)
    options = {
        "kernel_shape": kernel,
        "strides": draw_ints(draw, rank, 1, 3),
        "dilations": dilations,
    }
    output_sizes = draw_ints(draw, rank, 1, 6)
    return options, [
        (k - 1) * d + n for k, d, n in zip(kernel, dilations, output_sizes, strict=True)
    ]


def draw_padding(draw, options, pads):
    mode = draw_choice(draw, "NOTSET", "NOTSET", "NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER")
    if "SAME" in mode:
        del options["dilations"]  # ONNX Runtime rejects or ignores dilations here.
    return options | ({"pads": pads} if mode == "NOTSET" else {"auto_pad": mode})


@MORE_EXAMPLES
@given(st.data())
def test_conv_matches_oracle(data):
    draw = data.draw
    rank = draw_choice(draw, 1, 2, 2, 2, 3)
    batch, groups, channel_count, filters_per_group = draw_ints(draw, 4, 1, 3)
    options, sizes = draw_window(draw, rank)
    weights = draw_input_or_constant(
        draw, make_random_array(groups * filters_per_group, channel_count, *options["kernel_shape"])
    )
    bias = (
        draw_input_or_constant(draw, make_random_array(groups * filters_per_group))
        if draw(st.booleans())
        else None
    )
    image = draw_static_or_dynamic(draw, make_random_array(batch, groups * channel_count, *sizes))
    options = draw_padding(draw, options, draw_ints(draw, 2 * rank, 0, 5))

    case = make_single_node_model("Conv", image, weights, bias, group=groups, **options)
    oracle.assert_matches_onnxruntime(case, REFERENCE)


@given(st.data())
def test_conv_of_integers_matches_oracle(data):
    draw = data.draw
    groups, channel_count, filters_per_group = draw_ints(draw, 3, 1, 3)
    options, sizes = draw_window(draw, 2)
    image = make_random_array(2, groups * channel_count, *sizes, dtype=np.uint8)
    weights = make_random_array(
        groups * filters_per_group, channel_count, *options["kernel_shape"], dtype=np.uint8
    )
    operands = (draw_input_or_constant(draw, x) for x in (weights, np.uint8(131), np.uint8(17)))
    options = draw_padding(draw, options, draw_ints(draw, 4, 0, 3))

    case = make_single_node_model("ConvInteger", image, *operands, group=groups, **options)
    oracle.assert_matches_onnxruntime(case)


@MORE_EXAMPLES
@given(st.data())
def test_conv_transpose_matches_oracle(data):
    draw = data.draw
    rank = draw_choice(draw, 1, 2, 2, 3)
    batch, groups, channel_count, filters_per_group = draw_ints(draw, 4, 1, 3)
    options, sizes = draw_window(draw, rank)
    kernel = options["kernel_shape"]
    strides = options["strides"]
    weights = draw_input_or_constant(
        draw, make_random_array(groups * channel_count, filters_per_group, *kernel)
    )
    options["output_padding"] = [draw(st.integers(0, stride - 1)) for stride in strides]
    options = draw_padding(draw, options, [draw(st.integers(0, (k - 1) // 2)) for k in kernel * 2])
    if "SAME" in options.get("auto_pad", ""):
        # ONNX Runtime then gives fewer than `size * stride`.
        assume(all(k >= s for k, s in zip(kernel, strides, strict=True)))
    image = draw_static_or_dynamic(draw, make_random_array(batch, groups * channel_count, *sizes))
    bias = make_constant(make_random_array(groups * filters_per_group))

    case = make_single_node_model("ConvTranspose", image, weights, bias, group=groups, **options)
    oracle.assert_matches_onnxruntime(case, REFERENCE)


@MORE_EXAMPLES
@given(st.data())
def test_pooling_matches_oracle(data):
    draw = data.draw
    op = draw_choice(draw, "MaxPool", "AveragePool", "LpPool")
    rank = draw(st.integers(1, 3))
    options, sizes = draw_window(draw, rank)
    pads = [draw(st.integers(0, k - 1)) for k in options["kernel_shape"] * 2]
    if op == "MaxPool":
        options |= {"outputs": draw_choice(draw, 1, 2), "storage_order": draw_choice(draw, 0, 1)}
    elif op == "AveragePool" and draw(st.booleans()):
        options |= {"count_include_pad": 1, "dilations": [1] * rank}
    options = draw_padding(draw, options, pads)
    if "pads" in options:
        options["ceil_mode"] = draw_choice(draw, 0, 1)
    elif "SAME" in options["auto_pad"]:
        # ONNX Runtime then pads by a negative amount.
        assume(all(np.greater_equal(options["kernel_shape"], options["strides"])))

    case = make_single_node_model(
        op, draw_static_or_dynamic(draw, make_random_array(2, 3, *sizes)), **options
    )
    oracle.assert_matches_onnxruntime(case, REFERENCE)


@MORE_EXAMPLES
@given(st.data())
def test_resize_matches_oracle(data):
    draw = data.draw
    mode = draw_choice(draw, "nearest", "linear", "cubic")
    image = make_random_array(1, 2, draw_choice(draw, 4, 7, 8), draw_choice(draw, 4, 5, 8, 10))
    coordinates = ["half_pixel", "half_pixel_symmetric", "pytorch_half_pixel", "align_corners"]
    options = {
        "mode": mode,
        "coordinate_transformation_mode": draw_choice(draw, "asymmetric", *coordinates),
    }
    if mode == "nearest":
        roundings = "floor", "ceil", "round_prefer_floor", "round_prefer_ceil"
        assume("half_pixel_symmetric" not in options.values())  # ONNX Runtime misplaces ties.
        options["nearest_mode"] = draw_choice(draw, *roundings)
    elif mode == "cubic":
        options |= {
            "cubic_coeff_a": draw_choice(draw, -0.75, -0.5),
            "exclude_outside": draw_choice(draw, 0, 1),
        }
    if draw(st.booleans()):
        scales = [
            draw_choice(draw, 0.25, 0.5, 0.6, 0.7, 1, 4 / 3, 1.5, 1.7, 2, 3) for _ in range(2)
        ]
        size_operands = [draw_input_or_constant(draw, np.array([1, 1, *scales], np.float32))]
    else:
        # ONNX Runtime misplaces ties unless the ratio of the sizes is exact in float32.
        assume(mode != "nearest" or set(image.shape[2:]) <= {4, 8})
        size_operands = [
            None,
            draw_input_or_constant(draw, np.array([1, 2, *draw_ints(draw, 2, 1, 24)])),
        ]

    case = make_single_node_model(
        "Resize", draw_static_or_dynamic(draw, image), None, *size_operands, **options
    )
    oracle.assert_matches_onnxruntime(case, REFERENCE)


@MORE_EXAMPLES
@given(st.data())
def test_pad_matches_oracle(data):
    draw = data.draw
    mode = draw_choice(draw, "constant", "edge", "reflect", "wrap")
    rank = draw(st.integers(1, 4))
    axes = draw(st.lists(st.integers(-rank, -1), min_size=1, unique=True))
    x = draw_static_or_dynamic(draw, make_random_array(*draw_ints(draw, rank, 5, 7)))
    pads = draw_input_or_constant(draw, np.array(draw_ints(draw, 2 * len(axes), -1, 3)))
    fill = draw_input_or_constant(draw, np.float32(2.5)) if draw(st.booleans()) else None

    case = make_single_node_model("Pad", x, pads, fill, make_constant(axes), mode=mode)
    oracle.assert_matches_onnxruntime(case, REFERENCE)


@MORE_EXAMPLES
@given(st.data())
def test_slice_matches_oracle(data):
    draw = data.draw
    rank = draw(st.integers(1, 3))
    axes = draw(st.lists(st.integers(0, rank - 1), min_size=1, unique=True))
    steps = [draw_choice(draw, 1, 1, 2, 3, -1, -2, 2**40) for _ in axes]
    starts = [draw_choice(draw, *range(-8, 9), 2**63 - 1, -(2**63)) for _ in axes]
    ends = [draw_choice(draw, *range(-8, 9), 2**62, -(2**63)) for _ in axes]
    operands = (draw_input_or_constant(draw, np.array(x)) for x in (starts, ends, axes, steps))
    x = draw_static_or_dynamic(draw, make_random_array(*draw_ints(draw, rank, 1, 6)))

    oracle.assert_matches_onnxruntime(make_single_node_model("Slice", x, *operands), REFERENCE)


@pytest.mark.parametrize(
    ("op", "gate_count", "activation_count"), [("RNN", 1, 1), ("GRU", 3, 2), ("LSTM", 4, 3)]
)
@given(data=st.data())
def test_recurrent_matches_oracle(op, gate_count, activation_count, data):
    draw = data.draw
    direction = draw_choice(draw, "forward", "reverse", "bidirectional")
    (time, batch, channel_count, hidden_size) = draw_ints(draw, 4, 1, 5)
    direction_count = 2 if direction == "bidirectional" else 1
    state_count = 2 if op == "LSTM" else 1
    options = {"direction": direction, "hidden_size": hidden_size, "outputs": 1 + state_count}
    optional = [
        make_constant(make_random_array(direction_count, 2 * gate_count * hidden_size)),
        draw_input_or_constant(draw, np.array(draw_ints(draw, batch, 1, time), np.int32)),
        *(
            make_random_array(direction_count, batch, hidden_size, seed=n)
            for n in range(state_count)
        ),
        *(
            [make_constant(make_random_array(direction_count, 3 * hidden_size))]
            if op == "LSTM"
            else []
        ),
    ]
    for name in {"GRU": ["linear_before_reset"], "LSTM": ["input_forget"]}.get(op, []):
        options[name] = draw_choice(draw, 0, 1)
    if draw(st.booleans()):
        names = [
            draw_choice(draw, "Tanh", "Sigmoid", "Softsign", "Relu")
            for _ in range(activation_count)
        ]
        options |= {"activations": names * direction_count, "clip": 1.5}
    x = draw_static_or_dynamic(draw, make_random_array(time, batch, channel_count))
    weights = (
        make_constant(make_random_array(direction_count, gate_count * hidden_size, n, seed=1) / 2)
        for n in (channel_count, hidden_size)
    )

    case = make_single_node_model(
        op, x, *weights, *(draw_choice(draw, y, None) for y in optional), **options
    )
    oracle.assert_matches_onnxruntime(case)


@MORE_EXAMPLES
@given(st.data())
def test_einsum_matches_oracle(data):
    draw = data.draw
    sizes = dict(zip("abcde", draw_ints(draw, 5, 1, 4), strict=True))
    terms = draw(st.lists(st.lists(st.sampled_from("abcde"), unique=True), min_size=1, max_size=3))
    used = sorted({label for term in terms for label in term})
    result = draw(st.permutations(used))[: draw(st.integers(0, len(used)))]
    batch_shapes = [draw_choice(draw, (), (1,), (3,), (2, 1)) for _ in terms]
    equation = ",".join("..." + "".join(term) for term in terms)
    equation += draw_choice(draw, "", "->..." + "".join(result))
    arrays = [
        make_random_array(*batch_shape, *map(sizes.get, x))
        for batch_shape, x in zip(batch_shapes, terms, strict=True)
    ]

    case = make_single_node_model("Einsum", *map(np.asarray, arrays), equation=equation)
    (actual,) = oracle.run_ulna(case)

    oracle.assert_agrees(actual, np.asarray(np.einsum(equation, *arrays)))
