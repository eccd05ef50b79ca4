"""Readers of non-maximum suppression, and of the postprocessing of single-shot detectors."""

from collections.abc import Mapping
from typing import Final

import numpy as np
from flatbuffers import flexbuffers

from ulna.errors import ModelError, ShapeError
from ulna.formats.tflite.context import NodeContext, Reader
from ulna.ir.guards import require_equal, specialize_dim
from ulna.ir.nodes import Node, unpack_tuple
from ulna.ops import build
from ulna.ops.detection import (
    DetectionPostProcess,
    FastDetectionPostProcess,
    RegularDetectionPostProcess,
    SoftNonMaxSuppression,
)
from ulna.ops.elementwise import Add, Div, Function, Mul, Sub
from ulna.ops.movement import Concat, Slice
from ulna.ops.reduction import Reduce


def read_detection_post_process(context: NodeContext) -> list[Node]:
    """The operands are the box encodings, the class scores and the anchors."""
    scores = context.get_operand(1, rank=3)
    class_count = int(_get_option(context, "num_classes"))
    background_count = specialize_dim(scores.shape[2]) - class_count
    if background_count not in (0, 1) or class_count < 1:
        raise ShapeError(
            f"the scores {scores.type} do not fit num_classes={class_count}, which must be positive"
            " and equal to their last dimension, or 1 less for a background class"
        )
    op = _make_selection_op(context, background_count)
    class_scores = Slice(2, background_count, class_count)(context.get_float(1))
    max_scores = Reduce("max", (op.max_score_axis + 1,))(class_scores)
    boxes = _decode_boxes(context)
    return unpack_tuple(op(boxes, _remove_batch_axis(scores), build.reshape(max_scores, -1)))


def read_non_max_suppression(context: NodeContext) -> list[Node]:
    """Version 5 is soft NMS, which lowers the scores of overlapping boxes and returns them too."""
    is_soft = context.operator.name == "NON_MAX_SUPPRESSION_V5"
    boxes = context.get_float(0)
    scores = context.get_float(1)
    iou_threshold = build.reshape(context.get_float(3))
    score_threshold = build.reshape(context.get_float(4))
    sigma = build.reshape(context.get_float(5)) if is_soft else build.make_constant_like(scores, 0)
    (max_output_count,) = context.get_dims(2, count=1)
    results = SoftNonMaxSuppression(max_output_count)(
        boxes, scores, iou_threshold, score_threshold, sigma
    )
    indices, selected_scores, count = unpack_tuple(results)
    return [indices, selected_scores, count] if is_soft else [indices, count]


def _make_selection_op(context: NodeContext, background_count: int) -> DetectionPostProcess:
    """Return the op that selects detections from the scores in their storage type."""
    scores = context.get_operand(1)
    if scores.dtype.kind == "f":
        scale = np.ravel(1)
        zero_point = np.ravel(0)
    else:
        scale, zero_point = context.get_tensor(1).quantization.to_arrays(scores.type)
    attributes = (
        int(_get_option(context, "max_detections")),
        int(_get_option(context, "max_classes_per_detection", default=1)),
        _get_option(context, "nms_score_threshold", default=0),
        _get_option(context, "nms_iou_threshold"),
        background_count,
        scale.item(),
        zero_point.item(),
    )
    if _get_option(context, "use_regular_nms", default=False):
        detections_per_class = int(_get_option(context, "detections_per_class", default=100))
        return RegularDetectionPostProcess(*attributes, detections_per_class)
    return FastDetectionPostProcess(*attributes)


def _decode_boxes(context: NodeContext) -> Node:
    """Return the corners of each anchor's box, from its center offset and its log size ratio.

    Encodings after the first four are keypoints, which are ignored.
    """
    encodings = Slice(1, 0, 4)(_remove_batch_axis(context.get_float(0, rank=3)))
    scales = [_get_option(context, f"{coordinate}_scale") for coordinate in "yxhw"]
    unscaled = Div()(encodings, build.make_constant_like(encodings, scales))
    center_offset, log_size_ratio = build.split(unscaled, 1, [2, 2])
    anchor_center, anchor_size = build.split(context.get_float(2, rank=2), 1, [2, 2])
    center = Add()(Mul()(center_offset, anchor_size), anchor_center)
    size_ratio = Function("exp")(log_size_ratio)
    half_size = Mul()(size_ratio, Mul()(anchor_size, build.make_constant_like(encodings, 0.5)))
    return Concat(1)(Sub()(center, half_size), Add()(center, half_size))


def _get_option(context: NodeContext, name: str, default: float | None = None) -> float:
    """Return an entry of the FlexBuffers map in `custom_options`."""
    options = flexbuffers.GetRoot(context.operator.custom_options.tobytes()).AsMap
    try:
        return float(options[name].AsFloat)
    except KeyError:
        if default is None:
            raise ModelError(f"the required option {name!r} is missing") from None
        return default


def _remove_batch_axis(x: Node) -> Node:
    require_equal(x.shape[0], 1, f"the batch size must be 1, but is {x.shape[0]}")
    return build.squeeze(x, [0])


READERS: Final[Mapping[str, Reader]] = {
    "NON_MAX_SUPPRESSION_V4": read_non_max_suppression,
    "NON_MAX_SUPPRESSION_V5": read_non_max_suppression,
    "TFLite_Detection_PostProcess": read_detection_post_process,
}
