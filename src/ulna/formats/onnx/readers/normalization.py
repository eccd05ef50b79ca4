"""Normalizations, decomposed into primitive ops so that they can be fused and folded."""

from typing import Final

from ulna.errors import ShapeError
from ulna.formats.onnx.node_context import NodeContext, ReaderResult, ReaderTable
from ulna.formats.onnx.readers.reduction import reduce_lp_norm
from ulna.ir.nodes import Node
from ulna.ir.types import FLOAT32
from ulna.ops import build, decompositions
from ulna.ops.elementwise import Add, Compare, Div, Function, Mul, Sub, Where
from ulna.ops.reduction import Reduce

_DEFAULT_EPSILON: Final = 1e-5


def scale_and_shift(x: Node, scale: Node, shift: Node | None) -> Node:
    scaled = Mul()(x, build.cast(scale, x.dtype))
    return Add()(scaled, build.cast(shift, x.dtype)) if shift else scaled


def _align_with_channels(x: Node, parameter: Node) -> Node:
    """Return `parameter` in the type of `x`, shaped to broadcast against it from axis 1 on."""
    shape = *parameter.shape, *(1,) * (x.rank - 1 - parameter.rank)
    return build.reshape(build.cast(parameter, x.dtype), *shape)


def _apply_channel_affine(context: NodeContext, x: Node) -> Node:
    """Apply the per-channel scale and shift in inputs 1 and 2."""
    scale = _align_with_channels(x, context.get_input(1))
    shift = _align_with_channels(x, context.get_input(2))
    return scale_and_shift(x, scale, shift)


def _compute_standard_deviation(variance: Node, epsilon: float) -> Node:
    return Function("sqrt")(Add()(variance, build.make_constant_like(variance, epsilon)))


def _compute_moments(x: Node, axes: tuple[int, ...]) -> tuple[Node, Node]:
    """Return the mean and the biased variance of `x` over `axes`."""
    mean = Reduce("mean", axes)(x)
    centered = Sub()(x, mean)
    return mean, Reduce("mean", axes)(Mul()(centered, centered))


def read_batch_norm(context: NodeContext) -> ReaderResult:
    context.ignore_attributes(
        "momentum", "spatial"
    )  # The shapes of the parameters imply `spatial`.
    x, *parameters = context.operands
    scale, shift, mean, variance = (_align_with_channels(x, parameter) for parameter in parameters)
    epsilon = context.get_float("epsilon", _DEFAULT_EPSILON)
    if context.get_bool("training_mode"):
        axes = 0, *range(2, x.rank)
        y = scale_and_shift(build.standardize(x, axes, epsilon), scale, shift)
        return [y, *_update_running_statistics(context, axes)]
    factor = Div()(scale, _compute_standard_deviation(variance, epsilon))
    return scale_and_shift(x, factor, Sub()(shift, Mul()(mean, factor)))


def _update_running_statistics(context: NodeContext, axes: tuple[int, ...]) -> list[Node]:
    """Return the running mean and variance, moved toward those of the batch by `1 - momentum`."""
    momentum = context.get_float("momentum", 0.9)
    statistics = _compute_moments(context.get_input(0), axes)
    updated_statistics = []
    for running, statistic in zip(context.operands[3:], statistics, strict=True):
        current = build.cast(build.reshape(statistic, *running.shape), running.dtype)
        retained = Mul()(running, build.make_constant_like(running, momentum))
        update = Mul()(current, build.make_constant_like(running, 1 - momentum))
        updated_statistics.append(Add()(retained, update))
    return updated_statistics


def read_instance_norm(context: NodeContext) -> Node:
    x = context.get_input(0)
    epsilon = context.get_float("epsilon", _DEFAULT_EPSILON)
    return _apply_channel_affine(context, build.standardize(x, range(2, x.rank), epsilon))


def read_group_norm(context: NodeContext) -> Node:
    context.ignore_attributes("stash_type")
    x = context.get_input(0)
    group_count = context.get_int("num_groups")
    batch, channel_count, *spatial_dims = x.shape
    y = build.reshape(x, batch, group_count, channel_count // group_count, *spatial_dims)
    y = build.standardize(y, range(2, y.rank), context.get_float("epsilon", _DEFAULT_EPSILON))
    if context.opset >= 21:  # Earlier opsets have one scale per group instead of one per channel.
        y = build.reshape(y, *x.shape)
    return build.reshape(_apply_channel_affine(context, y), *x.shape)


def _read_normalized_axes(context: NodeContext) -> tuple[int, ...]:
    """Return the axes from the attribute `axis` to the last."""
    context.ignore_attributes("stash_type")
    is_legacy_layer_norm = context.op_type == "LayerNormalization" and context.opset < 17
    if is_legacy_layer_norm or context.op_type == "SimplifiedLayerNormalization":
        # ONNX Runtime defines these forms, and allows any attribute.
        context.ignore_unread_attributes()
    rank = context.get_input(0).rank
    return tuple(range(context.get_axis(rank, -1), rank))


def read_layer_norm(context: NodeContext) -> ReaderResult:
    x = context.get_input(0)
    axes = _read_normalized_axes(context)
    epsilon = context.get_float("epsilon", _DEFAULT_EPSILON)
    normalized = build.standardize(x, axes, epsilon)
    y = scale_and_shift(normalized, context.get_input(1), context.get_optional_input(2))
    if not context.has_output(1) and not context.has_output(2):
        return y
    mean, variance = _compute_moments(x, axes)
    inverse_deviation = Function("reciprocal")(_compute_standard_deviation(variance, epsilon))
    return [y, build.cast(mean, FLOAT32), build.cast(inverse_deviation, FLOAT32)]


def _compute_root_mean_square(x: Node, axes: tuple[int, ...], epsilon: float) -> Node:
    return _compute_standard_deviation(Reduce("mean", axes)(Mul()(x, x)), epsilon)


def build_rms_norm(x: Node, axes: tuple[int, ...], epsilon: float) -> Node:
    """Divide `x` by its root mean square over `axes`."""
    return Div()(x, _compute_root_mean_square(x, axes, epsilon))


def read_rms_norm(context: NodeContext) -> ReaderResult:
    x = context.get_input(0)
    axes = _read_normalized_axes(context)
    epsilon = context.get_float("epsilon", _DEFAULT_EPSILON)
    scale = context.get_input(1)
    y = Mul()(build.cast(build_rms_norm(x, axes, epsilon), scale.dtype), scale)
    if not context.has_output(1):
        return y
    inverse_rms = Function("reciprocal")(_compute_root_mean_square(x, axes, epsilon))
    return [y, build.cast(inverse_rms, FLOAT32)]


def read_lp_norm(context: NodeContext) -> Node:
    x = context.get_input(0)
    zero = build.make_constant_like(x, 0)
    norm = reduce_lp_norm(x, (context.get_axis(x.rank, -1),), context.get_int("p", 2))
    return Where()(Compare("==")(norm, zero), zero, Div()(x, norm))


def read_local_response_norm(context: NodeContext) -> Node:
    x = build.to_channels_last(context.get_input(0))
    size = context.get_int("size")
    if size < 1:
        raise ShapeError(f"size is {size}, but must be positive")
    alpha = context.get_float("alpha", 1e-4)
    beta = context.get_float("beta", 0.75)
    bias = context.get_float("bias", 1)
    y = decompositions.local_response_norm(x, (size - 1) // 2, size // 2, bias, alpha / size, beta)
    return build.to_channels_first(y)


READERS: Final[ReaderTable] = {
    "BatchNormalization": read_batch_norm,
    "GroupNormalization": read_group_norm,
    "InstanceNormalization": read_instance_norm,
    "LRN": read_local_response_norm,
    "LayerNormalization": read_layer_norm,
    "LpNormalization": read_lp_norm,
    "RMSNormalization": read_rms_norm,
    "SimplifiedLayerNormalization": read_rms_norm,
}
