"""Generators of matrix products, convolutions, pooling, resizing, normalization and QDQ layers."""

import numpy as np

from tests.fuzz.onnx_graphs import bounds, movement
from tests.fuzz.onnx_graphs.arithmetic import add_binary, add_softmax, add_unary, ensure_float32
from tests.fuzz.onnx_graphs.builder import make_static_dim, require

_CHANNEL_COUNTS = (1, 2, 3, 4, 8, 16, 17, 32, 40)


def add_float_weights(builder, shape):
    return builder.add_weights(shape)


def add_quantized_weights(builder, shape):
    is_per_channel = builder.draw_flag()
    scale = builder.random.uniform(0.002, 0.02, shape[0] if is_per_channel else ())
    operands = [builder.add_weights(shape, np.int8), builder.add_parameter(scale, np.float32)]
    return builder.add_node("DequantizeLinear", operands, bounds.bound_rounded, axis=0)


def add_matmul(builder, x):
    require(x.rank)
    x = ensure_float32(builder, x)
    batch_dims = [make_static_dim(1) if builder.draw_flag(0.3) else dim for dim in x.dims[:-2]]
    dims = builder.choose(
        [
            [x.dims[-1]],
            *[[x.dims[-1], builder.draw_dim()]] * 3,
            *[[*batch_dims, x.dims[-1], builder.draw_dim()]] * 2,
        ]
    )
    operands = [x, builder.add_operand(dims, np.float32)]
    # ONNX Runtime leaves some products of empty matrices uninitialized.
    require(all(x.dims[-1]))
    return builder.add_node("MatMul", operands, bounds.bound_sum_of_products)


def add_einsum(builder, x):
    require(x.rank and not x.is_ever_empty)
    left = "abcdef"[: x.rank]
    dims = dict(zip(left, x.dims, strict=True)) | {"z": builder.draw_dim(9)}
    labels = list(dims)
    right, result = ("".join(labels[axis] for axis in builder.draw_axes(len(labels))) for _ in "12")
    require("z" in right or "z" not in result)
    operands = [
        ensure_float32(builder, x),
        builder.add_operand([*map(dims.get, right)], np.float32),
    ]
    require(not operands[1].is_ever_empty)
    equation = f"{left},{right}->{result}"
    return builder.add_node("Einsum", operands, bounds.bound_sum_of_products, equation=equation)


def add_gemm(builder, x, add_weights=add_float_weights):
    x = ensure_float32(builder, x if x.rank == 2 else movement.add_flatten(builder, x))
    transposes_left = builder.draw_flag(0.2)
    transposes_right = builder.draw_flag()
    depth = x.get_static_size(0 if transposes_left else 1)
    require(depth)
    column_count = builder.choose(_CHANNEL_COUNTS)
    operands = [x, add_weights(builder, (depth, column_count)[:: -1 if transposes_right else 1])]
    if builder.draw_flag(0.7):
        operands.append(
            builder.add_weights(builder.choose([(), (column_count,), (1, column_count)]))
        )
    return builder.add_node(
        "Gemm",
        operands,
        bounds.bound_sum_of_products,
        alpha=builder.choose([1.0, 1.0, 0.5]),
        beta=builder.choose([1.0, 1.0, 2.0]),
        transA=int(transposes_left),
        transB=int(transposes_right),
    )


def draw_window(builder, x, has_dilations=True):
    """Draw the attributes of a sliding window that fits the padded `x` in each call."""
    require(3 <= x.rank <= 5 and all(min(dim) for dim in x.dims[1:]))
    count = x.rank - 2

    def draw_sizes(options):
        is_square = builder.draw_flag(0.7)
        sizes = [builder.choose(options) for _ in range(count)]
        return sizes[:1] * count if is_square else sizes

    kernel = draw_sizes([1, 2, 3, 3, 3, 5] if count < 3 else [1, 2, 3])
    dilations = draw_sizes([1, 1, 1, 2] if has_dilations else [1])
    is_centered = builder.draw_flag(0.6)
    pads = [size // 2 if is_centered else builder.draw_integer(0, size - 1) for size in kernel * 2]
    for axis, dim in enumerate(x.dims[2:]):
        require((kernel[axis] - 1) * dilations[axis] < min(dim) + sum(pads[axis::count]))
    window = {"kernel_shape": kernel, "strides": draw_sizes([1, 1, 1, 2, 3]), "pads": pads}
    return window | {"dilations": dilations} if has_dilations else window


def add_convolution(builder, x, add_weights=add_float_weights):
    window = draw_window(builder, x)
    channel_count = x.get_static_size(1)
    group_count = builder.choose([1, 1, 1, channel_count, 2 - channel_count % 2])
    filters_per_group = builder.choose(_CHANNEL_COUNTS if group_count <= 2 else (1, 1, 2))
    filter_count = group_count * filters_per_group
    if builder.draw_flag(0.25):
        op_type, shape = "ConvTranspose", (channel_count, filters_per_group)
        window["output_padding"] = [builder.draw_integer(0, n - 1) for n in window["strides"]]
    else:
        op_type, shape = "Conv", (filter_count, channel_count // group_count)
        if max(window["dilations"]) == 1 and builder.draw_flag(0.2):
            del window["pads"]
            window["auto_pad"] = builder.choose(["SAME_LOWER", "SAME_UPPER"])
            # ONNX Runtime shifts a window whose stride leaves a negative amount to pad.
            window["strides"] = np.minimum(window["strides"], window["kernel_shape"]).tolist()
    operands = [ensure_float32(builder, x), add_weights(builder, (*shape, *window["kernel_shape"]))]
    if builder.draw_flag(0.6):
        operands.append(builder.add_weights([filter_count]))
    rule = bounds.bound_sum_of_products
    return builder.add_node(op_type, operands, rule, group=group_count, **window)


def add_pooling(builder, x):
    is_maximum = builder.draw_flag()
    rule = bounds.bound_monotonic if is_maximum else bounds.bound_sum_of_products
    op_type = "MaxPool" if is_maximum else "AveragePool"
    window = draw_window(builder, x, has_dilations=is_maximum)
    if builder.draw_flag(0.2):
        return builder.add_node(f"Global{op_type}", [x], rule)
    require(x.is_float or max(window.get("dilations", [1])) == 1)
    window["ceil_mode"] = int(builder.draw_flag(0.3))
    if not is_maximum:
        window["count_include_pad"] = builder.draw_integer(0, 1)
    return builder.add_node(op_type, [x], rule, **window)


def add_resize(builder, x):
    require(x.rank >= 2 and x.dtype == np.float32 and not x.is_ever_empty)
    mode = builder.choose(["nearest", "nearest", "linear", "linear", "cubic"])
    if builder.draw_flag(0.7):
        scales = [1] * (x.rank - 2) + [builder.choose([0.5, 1, 1.5, 2, 2, 3]) for _ in range(2)]
        parameters = [builder.add_parameter(scales, np.float32)]
    else:
        sizes = [movement.add_size_of_axis(builder, x, axis) for axis in range(x.rank - 2)]
        sizes.append(builder.add_parameter([builder.draw_integer(1, 20) for _ in range(2)]))
        parameters = [None, builder.add_node("Concat", sizes, bounds.bound_exact, axis=0)]
    result = builder.add_node(
        "Resize",
        [x, None, *parameters],
        bounds.bound_monotonic if mode == "nearest" else bounds.bound_interpolation,
        mode=mode,
        coordinate_transformation_mode=builder.choose(
            ["align_corners", "asymmetric", "half_pixel", "pytorch_half_pixel"]
        ),
        nearest_mode=builder.choose(["ceil", "floor", "round_prefer_ceil", "round_prefer_floor"]),
    )
    require(not result.is_ever_empty)
    return result


def add_normalization(builder, x):
    require(x.rank)
    x = ensure_float32(builder, x)
    op_type = builder.choose(["BatchNormalization", "InstanceNormalization", "LayerNormalization"])
    attributes = {"epsilon": builder.choose([1e-5, 1e-3])}
    if op_type == "LayerNormalization":
        attributes["axis"] = builder.choose([-1, -1, builder.draw_axis(x)])
        shape = [x.get_static_size(axis) for axis in range(attributes["axis"] % x.rank, x.rank)]
    else:
        # ONNX Runtime crashes after an InstanceNormalization of an empty tensor.
        require(x.rank > 1 and not (op_type == "InstanceNormalization" and x.is_ever_empty))
        shape = [x.get_static_size(1)]
    operands = [x, builder.add_weights(shape), builder.add_weights(shape)]
    if op_type != "BatchNormalization":
        return builder.add_node(op_type, operands, bounds.bound_standardization, **attributes)
    variance = builder.add_constant(builder.random.uniform(0, 2, shape), np.float32)
    operands += [builder.add_weights(shape), variance]
    return builder.add_node(op_type, operands, bounds.bound_batch_normalization, **attributes)


def add_quantize_dequantize(builder, x):
    dtype = builder.choose([np.int8, np.uint8])
    zero_point = builder.choose([0, np.iinfo(dtype).min, 100, 127])
    parameters = [
        builder.add_parameter(builder.choose([0.01, 1 / 32, 0.047, 0.3]), np.float32),
        builder.add_parameter(zero_point, dtype),
    ]
    operands = [ensure_float32(builder, x), *parameters]
    quantized = builder.add_node("QuantizeLinear", operands, bounds.bound_quantized)
    return builder.add_node("DequantizeLinear", [quantized, *parameters], bounds.bound_rounded)


def add_quantized_layer(builder, x):
    x = add_quantize_dequantize(builder, x)
    if builder.draw_flag():
        result = builder.choose([add_convolution, add_gemm])(builder, x, add_quantized_weights)
    else:
        generators = [add_binary, add_pooling, add_resize, add_softmax, add_unary]
        result = builder.choose([*generators, movement.add_concat, movement.add_pad])(builder, x)
    return add_quantize_dequantize(builder, result)


GENERATORS = [
    *[add_convolution] * 12,
    *[add_matmul, add_normalization, add_pooling, add_quantized_layer] * 4,
    *[add_resize] * 3,
    *[add_einsum, add_gemm] * 2,
    add_quantize_dequantize,
]
