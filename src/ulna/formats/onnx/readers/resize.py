"""Resizing and upsampling."""

import dataclasses
from collections.abc import Mapping
from typing import Any, Final

import numpy as np

from ulna.errors import ShapeError
from ulna.formats.onnx.attributes import get_literal_choices
from ulna.formats.onnx.node_context import NodeContext, ReaderTable
from ulna.ir.dims import Dim, Expr, OpCall, Scalar
from ulna.ir.guards import get_example_value, specialize_condition, specialize_dim
from ulna.ir.nodes import Constant, Node
from ulna.ir.types import FLOAT32, FLOAT64
from ulna.ops import build
from ulna.ops.activation import Clip
from ulna.ops.crop_resize import CropAndResize
from ulna.ops.dim_arithmetic import apply_op
from ulna.ops.elementwise import Add, Compare, Div, Function, Mul
from ulna.ops.generators import DimValues
from ulna.ops.movement import Slice
from ulna.ops.reduction import Reduce
from ulna.ops.resize import Coordinates, Resize, Rounding

type _Targets = Mapping[int, tuple[Dim, Scalar | None]]
"""For each resized axis, the output size and the scale that the file specifies, if any."""

_MODES: Final[Mapping[str, Any]] = {
    "nearest": "nearest",
    "linear": "linear",
    "bilinear": "linear",
    "cubic": "cubic",
}
_CROP_MODE: Final = "tf_crop_and_resize"
_ASPECT_RATIO_POLICIES: Final[Mapping[str, Reduce | None]] = {
    "stretch": None,
    "not_larger": Reduce("min", (0,)),
    "not_smaller": Reduce("max", (0,)),
}


def read_resize(context: NodeContext) -> Node:
    if context.opset < 11:
        return read_upsample(context)
    template = _read_resize_template(context)
    x = context.get_input(0)
    sizes = context.get_optional_input(3)
    axes = _get_axes(context)
    select_scale = context.get_choice("keep_aspect_ratio_policy", "stretch", _ASPECT_RATIO_POLICIES)
    context.expected_shape = [None if axis in axes else dim for axis, dim in enumerate(x.shape)]
    if sizes is None or sizes.type.size == 0:
        return _resize_by_scales(context, template, axes, context.get_input(2))
    if select_scale is None:
        dims_by_axis = dict(zip(axes, context.get_partial_dims(sizes), strict=True))
        context.expected_shape = [dims_by_axis.get(axis, dim) for axis, dim in enumerate(x.shape)]
        output_dims = context.get_dims(3)
        scale_value = None
    else:
        # ONNX Runtime computes the scale and its products in float32, and rounds ties up.
        lengths = _get_float_lengths(x, axes)
        scale = select_scale(Div()(build.cast(build.reshape(sizes, len(axes)), FLOAT32), lengths))
        shifted_sizes = Add()(build.cast(Mul()(lengths, scale), FLOAT64), Constant(0.5))
        output_dims = list(context.folder.fold_to_dims(shifted_sizes))
        (scale_value,) = context.folder.get_scalars(scale)
    targets = {axis: (dim, scale_value) for axis, dim in zip(axes, output_dims, strict=True)}
    return _build_resize(context, template, targets)


def _read_resize_template(context: NodeContext) -> Resize:
    """Return an op with the node's attributes, whose axis and size are placeholders."""
    context.ignore_attributes("extrapolation_value")
    coordinate_modes = {**get_literal_choices(Coordinates), _CROP_MODE: "align_corners"}
    return Resize(
        0,
        1,
        context.get_choice("mode", "nearest", _MODES),
        context.get_choice("coordinate_transformation_mode", "half_pixel", coordinate_modes),
        rounding=context.get_choice(
            "nearest_mode", "round_prefer_floor", get_literal_choices(Rounding)
        ),
        cubic_coefficient=context.get_float("cubic_coeff_a", -0.75),
        exclude_outside=context.get_bool("exclude_outside"),
        antialias=context.get_bool("antialias"),
    )


def read_upsample(context: NodeContext) -> Node:
    rank = context.get_input(0).rank
    mode = context.get_choice("mode", "nearest", _MODES)
    template = Resize(0, 1, mode, "asymmetric", rounding="floor")
    context.expected_shape = [None] * rank
    scales = context.get_optional_input(1) or Constant(context.get_floats("scales"), FLOAT32)
    return _resize_by_scales(context, template, list(range(rank)), scales)


def _resize_by_scales(
    context: NodeContext, template: Resize, axes: list[int], scales: Node
) -> Node:
    x = context.get_input(0)
    values = context.folder.get_scalars(scales)
    if len(values) != len(axes) or not all(_is_between(value, 0, np.inf) for value in values):
        raise ShapeError(
            f"the scales {values} are not one positive number for each of {len(axes)} axes"
        )
    resized_axes = {axis for axis, value in zip(axes, values, strict=True) if value != 1}
    context.expected_shape = [
        None if axis in resized_axes else dim for axis, dim in enumerate(x.shape)
    ]
    targets = {}
    for index, axis in enumerate(axes):
        if axis in resized_axes:
            scale = Slice(0, index, 1)(build.reshape(scales, len(axes)))
            (size,) = context.folder.fold_to_dims(Mul()(_get_float_lengths(x, [axis]), scale))
            targets[axis] = size, values[index]
    return _build_resize(context, template, targets)


def _get_axes(context: NodeContext) -> list[int]:
    rank = context.get_input(0).rank
    return [build.normalize_axis(rank, axis) for axis in context.get_ints("axes") or range(rank)]


def _get_float_lengths(x: Node, axes: list[int]) -> Node:
    return build.cast(DimValues(tuple(x.shape[axis] for axis in axes))(), FLOAT32)


def _is_between(scale: Scalar, low: float, high: float) -> bool:
    """Return whether `low < scale < high`. A dynamic scale records a guard for the result."""
    pairs = (low, scale), (scale, high)
    results = (apply_op(Compare("<"), pair, [FLOAT32] * 2) for pair in pairs)
    return all(specialize_dim(result) if isinstance(result, Expr) else result for result in results)


def _build_resize(context: NodeContext, template: Resize, targets: _Targets) -> Node:
    """Resize input 0. Interpolated integers are rounded and saturated to the input's type."""
    x = context.get_input(0)
    if context.get_string("coordinate_transformation_mode", "") == _CROP_MODE:
        y = _crop_and_resize(context, template, targets)
    else:
        y = _resize_axes(x, template, targets, is_legacy=context.opset < 11)
    if y.dtype == x.dtype:
        return y
    bounds = np.iinfo(x.dtype)
    return build.cast(Clip(bounds.min, bounds.max)(Function("rint")(y)), x.dtype)


def _crop_and_resize(context: NodeContext, template: Resize, targets: _Targets) -> Node:
    """An axis that keeps its size is resampled too, because `roi` may crop it."""
    x = context.get_input(0)
    axes = _get_axes(context)
    sizes = dict(enumerate(x.shape)) | {axis: size for axis, (size, _) in targets.items()}
    resizes = tuple(dataclasses.replace(template, axis=axis, size=sizes[axis]) for axis in axes)
    return CropAndResize(resizes, context.get_float("extrapolation_value", 0))(
        x, context.get_input(1)
    )


def _resize_axes(x: Node, template: Resize, targets: _Targets, *, is_legacy: bool) -> Node:
    """Apply one `Resize` for each axis that changes, starting with the last axis.

    `is_legacy` selects the rule before opset 11, where downsampling rounds coordinates up.
    """
    y = x
    for axis in sorted(targets, reverse=True):
        size, scale = targets[axis]
        assert scale is None or isinstance(scale, float | OpCall)
        if size == x.shape[axis] and scale in (None, 1):
            continue
        if get_example_value(size) == 0 and specialize_condition(size, "==", 0):
            y = Slice(axis, 0, 0)(y)
            continue
        op = dataclasses.replace(template, axis=axis, size=size, scale=scale)
        if is_legacy and scale and _is_between(scale, 0, 1):
            op = dataclasses.replace(op, rounding="ceil")
        y = op(y)
    return y


READERS: Final[ReaderTable] = {"Resize": read_resize, "Upsample": read_upsample}
