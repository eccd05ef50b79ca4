"""Ops that sample an image at coordinates or in regions that are inputs."""

import itertools
import math
from collections.abc import Callable, Mapping
from functools import reduce
from typing import Final, Literal

from ulna.errors import ShapeError, UnsupportedError
from ulna.formats.onnx.attributes import get_literal_choices
from ulna.formats.onnx.node_context import NodeContext, ReaderTable
from ulna.ir.dims import Dim, maximum, multiply_dims
from ulna.ir.guards import require_equal
from ulna.ir.nodes import Node
from ulna.ir.types import FLOAT64, INT64
from ulna.ops import build
from ulna.ops.elementwise import Add, Compare, Div, Function, Min, Mul, Sub, Where
from ulna.ops.indexing import Gather
from ulna.ops.regions import MaxRoiPool, RoiAlign

type _Tap = tuple[Node, Node]
"""An integer-valued position along one axis, and its interpolation weight."""
type _PaddingMode = Literal["zeros", "border", "reflection"]

_CUBIC_COEFFICIENT: Final = -0.75
_MAX_TAP_COUNT: Final = 1024
"""Each tap of a sample adds nodes to the graph, and their number is exponential in the rank."""


def _build_nearest_taps(position: Node) -> list[_Tap]:
    return [(Function("rint")(position), build.make_constant_like(position, 1))]


def _build_polynomial_taps(position: Node, polynomials: list[tuple[float, ...]]) -> list[_Tap]:
    """Return one tap for each polynomial, at consecutive integers around `position`.

    A polynomial, highest power first, gives the weight from the fractional part of `position`.
    """
    floor = Function("floor")(position)
    fraction = Sub()(position, floor)
    taps = []
    for offset, coefficients in enumerate(polynomials, start=1 - len(polynomials) // 2):
        weight: Node = build.make_constant_like(position, coefficients[0])
        for coefficient in coefficients[1:]:
            weight = Add()(Mul()(weight, fraction), build.make_constant_like(position, coefficient))
        taps.append((Add()(floor, build.make_constant_like(position, offset)), weight))
    return taps


def _build_linear_taps(position: Node) -> list[_Tap]:
    return _build_polynomial_taps(position, [(-1, 1), (1, 0)])


def _build_cubic_taps(position: Node) -> list[_Tap]:
    a = _CUBIC_COEFFICIENT
    polynomials: list[tuple[float, ...]] = [
        (a, -2 * a, a, 0),
        (a + 2, -a - 3, 0, 1),
        (-a - 2, 2 * a + 3, -a, 0),
        (-a, a, 0, 0),
    ]
    return _build_polynomial_taps(position, polynomials)


_TAP_BUILDERS: Final[Mapping[str, Callable[[Node], list[_Tap]]]] = {
    "nearest": _build_nearest_taps,
    "linear": _build_linear_taps,
    "bilinear": _build_linear_taps,
    "cubic": _build_cubic_taps,
    "bicubic": _build_cubic_taps,
}


def _build_axis_taps(context: NodeContext, coordinate: Node, size: Dim) -> list[_Tap]:
    """Return the taps for a normalized `coordinate` in [-1, 1], with positions in [0, `size`)."""

    def make_scalar(value: Dim) -> Node:
        return build.cast(build.make_dim_value(value), coordinate.dtype)

    aligns_corners = context.get_bool("align_corners")
    padding_mode = context.get_choice("padding_mode", "zeros", get_literal_choices(_PaddingMode))
    build_taps = context.get_choice("mode", "linear", _TAP_BUILDERS)
    extent = size - 1 if aligns_corners else size
    doubled_center = Mul()(Add()(coordinate, make_scalar(1)), make_scalar(extent))
    if not aligns_corners:
        doubled_center = Sub()(doubled_center, make_scalar(1))

    taps = []
    for position, weight in build_taps(Div()(doubled_center, make_scalar(2))):
        if padding_mode == "reflection":
            period = make_scalar(maximum(2 * extent, 1))
            position = Sub()(position, Mul()(Function("floor")(Div()(position, period)), period))
            position = Min()(position, Sub()(make_scalar(size + extent - 1), position))
        # A comparison instead of `Max`, so that NaN is clamped too.
        is_positive = Compare(">")(position, make_scalar(0))
        clamped = Where()(is_positive, Min()(position, make_scalar(size - 1)), make_scalar(0))
        if padding_mode == "zeros":
            weight = Where()(Compare("==")(clamped, position), weight, make_scalar(0))
        taps.append((build.cast(clamped, INT64), weight))
    return taps


def read_grid_sample(context: NodeContext) -> Node:
    x, grid = context.operands
    image = build.to_channels_last(x)
    batch, *image_size, channel_count = image.shape
    message = f"the grid {grid.type} does not fit the image {x.type}"
    if grid.rank != image.rank or not image_size:
        raise ShapeError(message)
    if image.dtype.hasobject:
        raise UnsupportedError("GridSample of strings")
    if image.dtype.kind in "iub" and context.get_string("mode", "linear") != "nearest":
        image = build.cast(image, FLOAT64)
    require_equal(grid.shape[0], batch, message)

    # The last axis of `grid` lists the innermost spatial coordinate first.
    coordinates = reversed(build.split(grid, -1, [1] * len(image_size)))
    taps_by_axis = [
        _build_axis_taps(context, build.squeeze(coordinate, [-1]), size)
        for coordinate, size in zip(coordinates, image_size, strict=True)
    ]
    if math.prod(map(len, taps_by_axis)) > _MAX_TAP_COUNT:
        raise UnsupportedError(f"GridSample with more than {_MAX_TAP_COUNT} taps per sample")

    pixels = build.reshape(image, multiply_dims(image.shape[:-1]), channel_count)
    terms = []
    for taps in itertools.product(*taps_by_axis):
        offset = build.make_axis_indices(grid.shape[:-1], 0)
        for (position, _), size in zip(taps, image_size, strict=True):
            offset = Add()(Mul()(offset, build.make_dim_value(size)), position)
        weight = build.cast(reduce(Mul(), (weight for _, weight in taps)), image.dtype)
        terms.append(Mul()(Gather(0)(pixels, offset), build.unsqueeze(weight, [-1])))
    return build.to_channels_first(build.cast(reduce(Add(), terms), x.dtype))


def read_roi_align(context: NodeContext) -> Node:
    image, regions, batch_indices = context.operands
    output_size = context.get_int("output_height", 1), context.get_int("output_width", 1)
    spatial_scale = context.get_float("spatial_scale", 1)
    sampling_ratio = context.get_int("sampling_ratio", 0)
    is_half_pixel = context.get_choice(
        "coordinate_transformation_mode",
        default="half_pixel" if context.opset >= 16 else "output_half_pixel",
        choices={"half_pixel": True, "output_half_pixel": False},
    )
    is_max = context.get_choice("mode", "avg", {"avg": False, "max": True})
    op = RoiAlign(output_size, spatial_scale, sampling_ratio, is_half_pixel, is_max)
    return build.to_channels_first(op(build.to_channels_last(image), regions, batch_indices))


def read_max_roi_pool(context: NodeContext) -> Node:
    image, regions = context.operands
    op = MaxRoiPool(tuple(context.get_ints("pooled_shape")), context.get_float("spatial_scale", 1))
    return build.to_channels_first(op(build.to_channels_last(image), regions))


READERS: Final[ReaderTable] = {
    "GridSample": read_grid_sample,
    "MaxRoiPool": read_max_roi_pool,
    "RoiAlign": read_roi_align,
}
