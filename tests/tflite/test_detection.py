"""Detection postprocessing and non-maximum suppression, compared with LiteRT."""

import numpy as np
import pytest
from flatbuffers import flexbuffers

import ulna
from tests import data
from tests.tflite import make, oracle
from tests.tflite.make import Input, make_op
from tests.tflite.tensors import FLOAT, UINT8, draw_uniform, parametrize_dtypes

ANCHOR_COUNT = 150
CLASS_COUNT = 7
DEFAULT_OPTIONS = {
    "max_detections": 12,
    "max_classes_per_detection": 1,
    "nms_score_threshold": 0.3,
    "nms_iou_threshold": 0.25,
    "num_classes": CLASS_COUNT,
    "y_scale": 10.0,
    "x_scale": 8.0,
    "h_scale": 5.0,
    "w_scale": 4.0,
}


def make_detector(factory, background_count=1, **options):
    """Return the boxes, classes, scores and count of a postprocessing operator."""
    encodings = factory.make_input(1, ANCHOR_COUNT, 6)
    scores = factory.make_input(1, ANCHOR_COUNT, CLASS_COUNT + background_count, low=0, high=1)
    anchors = factory.make_constant(ANCHOR_COUNT, 4, low=0.2, high=0.8)
    custom = bytes(flexbuffers.Dumps(DEFAULT_OPTIONS | options))
    operands = encodings, scores, anchors
    return make_op("TFLite_Detection_PostProcess", *operands, out=[np.float32] * 4, custom=custom)


def assert_detections_match_litert(outputs, classes_per_detection):
    """LiteRT leaves the entries past the detection count uninitialized; Ulna writes zeros."""
    content = make.make_file(*outputs)
    arrays = [tensor.value for tensor in make.Subgraph(outputs).inputs]
    expected_outputs = oracle.run_interpreter(oracle.make_interpreter(content), arrays)
    detection_count = int(expected_outputs[-1].item())
    assert detection_count > 1
    for expected in expected_outputs[:-1]:
        expected[:, detection_count * classes_per_detection :] = 0
    for backend in oracle.BACKENDS:
        actual_outputs = ulna.load(content, backend=backend)(*arrays)
        for actual, expected in zip(actual_outputs, expected_outputs, strict=True):
            data.assert_close(actual, expected)


@parametrize_dtypes(FLOAT, UINT8)
@pytest.mark.parametrize(
    "options",
    [
        {"nms_iou_threshold": 0.6},
        {"background_count": 0},
        {"nms_score_threshold": 0.995},
        {"max_detections": 100, "nms_iou_threshold": 0.5},
        {"use_regular_nms": True, "max_detections": 5},
        {"use_regular_nms": True, "detections_per_class": 2, "max_detections": 20},
    ],
    ids=str,
)
def test_detection_post_process(factory, options):
    assert_detections_match_litert(make_detector(factory, **options), classes_per_detection=1)


def test_several_classes_for_each_detection():
    assert_detections_match_litert(
        make_detector(FLOAT, max_classes_per_detection=3), classes_per_detection=3
    )


@pytest.mark.parametrize("use_regular_nms", [False, True])
def test_unused_entries_do_not_retain_earlier_detections(use_regular_nms):
    outputs = make_detector(FLOAT, use_regular_nms=use_regular_nms)
    encodings, scores = (tensor.value for tensor in make.Subgraph(outputs).inputs)
    model = ulna.load(make.make_file(*outputs))
    *_, detection_count = model(encodings, scores)
    assert detection_count > 5

    assert not any(result.any() for result in model(encodings, np.zeros_like(scores)))


@pytest.mark.parametrize(("max_count", "sigma"), [(5, None), (70, None), (70, 0), (70, 0.3)])
def test_non_max_suppression(max_count, sigma):
    boxes = Input(draw_uniform(60, 4, low=0, high=1))
    scores = Input(draw_uniform(60, low=0, high=1))
    iou_threshold = np.float32(0.4)
    score_threshold = np.float32(0.2)
    operands = boxes, scores, max_count, iou_threshold, score_threshold
    if sigma is None:
        outputs = make_op("NON_MAX_SUPPRESSION_V4", *operands, out=[np.int32, np.int32])
    else:
        dtypes = [np.int32, np.float32, np.int32]
        outputs = make_op("NON_MAX_SUPPRESSION_V5", *operands, np.float32(sigma), out=dtypes)
    oracle.assert_matches_litert(*outputs)
