"""`ulna run` reads inputs, and prints or saves outputs."""

import json

import numpy as np
import pytest
from PIL import Image

import ulna
from tests import data
from tests.cli.command import (
    make_conv_chain,
    run_command,
    run_for_error,
    run_for_json,
    run_for_text,
    save_model,
)
from tests.onnx import make
from tests.runtime import sample


def make_run_arguments(model, *arguments):
    return "run", data.get_path(model), *arguments, "--threads", 1


def get_top_prediction(*arguments):
    return next(
        output["classes"][0]
        for output in run_for_json(*make_run_arguments(*arguments))["outputs"]
        if output["classes"]
    )


@pytest.mark.parametrize("labels", ["imagenet_labels_1001.txt", "imagenet_synset_1000.txt"])
@pytest.mark.parametrize(
    ("model", "scale"),
    [
        ("mobilenetv2_100.onnx", "imagenet"),
        ("mobilenetv2_100_qdq.onnx", "imagenet"),
        ("mobilenet_v1_0.25_224_float.tflite", "-1..1"),
        ("mobilenet_v1_0.75_192_quant.tflite", "-1..1"),
    ],
)
def test_classifier_labels_parrot_as_macaw(model, scale, labels):
    stdout = run_for_text(
        *make_run_arguments(
            model, data.get_path("parrot.jpg"), "--scale", scale, "--labels", data.get_path(labels)
        )
    )
    assert stdout.splitlines()[2].split()[2:] == ["macaw"]


def test_metadata_provides_labels_and_scores_are_dequantized():
    result = get_top_prediction("tf2_mobilenet_v2_1.0_224_ptq.tflite", data.get_path("parrot.jpg"))
    assert result["label"] == "macaw"
    assert 0.5 < result["score"] < 1


def test_metadata_provides_normalization():
    arguments = make_run_arguments("deeplabv3_257_float.tflite", data.get_path("cat.bmp"))
    result = run_for_json(*arguments)
    assert (
        result
        == run_for_json(*arguments, "--scale", "-1..1")
        != run_for_json(*arguments, "--scale", "0..1")
    )
    assert [top["label"] for top in result["outputs"][0]["classes"]] == ["background", "cat"]


@pytest.mark.parametrize("first_line", [None, "", "???\n"])
def test_detections_have_labels_and_boxes(tmp_path, first_line):
    path = tmp_path / "labels.txt"
    path.write_text((first_line or "") + data.get_path("coco_labels_90.txt").read_text())
    labels = [] if first_line is None else ["--labels", path]
    result = get_top_prediction(
        "ssd_mobilenet_v1_coco_quant.tflite", data.get_path("pets.jpg"), *labels
    )
    top, left, bottom, right = result["box"]
    assert result["label"] == "dog"
    assert 0 < top < bottom < 1
    assert 0 < left < right < 1


def test_audio_is_resampled_to_metadata_rate(tmp_path):
    import soundfile

    stereo = np.repeat(data.load_speech(), 3)[:, None] * [1, 1]
    soundfile.write(tmp_path / "studio.wav", stereo, 48000, "FLOAT")
    for path in data.get_path("speech.wav"), tmp_path / "studio.wav":
        result = get_top_prediction("yamnet.tflite", path)
        assert (result["label"], round(result["score"])) == ("Speech", 1)
    assert (
        get_top_prediction("yamnet.tflite", data.get_path("silence_1000ms.wav"))["label"]
        != "Speech"
    )


def test_missing_normalization_is_rejected():
    assert "--scale" in run_for_error(*make_run_arguments("mnist.onnx", data.get_path("cat.bmp")))


def test_label_count_mismatch_is_rejected():
    arguments = make_run_arguments("mnist.onnx", "--labels", data.get_path("coco_labels_90.txt"))
    assert "90 labels" in run_for_error(*arguments)


def test_outputs_are_saved_exactly(tmp_path):
    case = make_conv_chain()
    model = save_model(tmp_path, case)
    expected = ulna.load(case.content).run(case.feed)
    np.save(tmp_path / "x.npy", case.feed["x"])
    np.savez(tmp_path / "x.npz", **case.feed)

    run_for_text("run", model, tmp_path / "x.npy", "-o", tmp_path / "y.npy")
    run_for_text("run", model, tmp_path / "x.npz", "-o", tmp_path / "y.npz")

    np.testing.assert_array_equal(np.load(tmp_path / "y.npy"), expected["third out"], strict=True)
    np.testing.assert_equal(dict(np.load(tmp_path / "y.npz")), expected)


def test_inputs_are_assigned_by_position_name_or_constant(tmp_path):
    model = save_model(tmp_path, make.make_single_node_model("Sub", *np.zeros((2, 2), np.float32)))
    a = tmp_path / "a=1.npy"
    b = tmp_path / "b.npy"
    np.save(a, [5.0, 7.0])
    np.save(b, [1.0, 2.0])

    def compute_values(*inputs):
        return run_for_json("run", model, *inputs)["outputs"][0]["values"]

    assert compute_values(a, b) == compute_values(f"x1={b}", a) == [4, 5]
    assert compute_values(b, f"x0={a}") == [4, 5]
    assert compute_values(a, "x1=0.5") == [4.5, 6.5]
    assert compute_values(a, "x1=inf") == ["-inf", "-inf"]
    assert [
        result["outputs"][0]["values"] for result in run_for_json("run", model, a, b, "x1=1")
    ] == [
        [4, 6],
        [0, 1],
    ]
    assert "['x1']" in run_for_error("run", model, a)
    assert "no input 'x2'" in run_for_error("run", model, "x2=1")
    assert "too many" in run_for_error("run", model, a, a, a)


def test_dynamic_dims_follow_image_or_shape_option(tmp_path):
    (model := tmp_path / "dynamic.onnx").write_bytes(sample.make_model_bytes())
    Image.new("RGB", (30, 20)).save(image_path := tmp_path / "image.png")

    def get_output_shape(*options):
        return run_for_json("run", model, image_path, "--scale", "0..1", *options)["outputs"][0][
            "shape"
        ]

    assert get_output_shape() == [1, 16, 18, 28]
    assert (
        get_output_shape("--shape", "2,3,10,12")
        == get_output_shape("--shape", "x=2x3x10x12")
        == [2, 16, 8, 10]
    )


def test_random_inputs_are_reported_in_a_note(tmp_path):
    status, stdout, stderr = run_command("run", save_model(tmp_path, make_conv_chain()))
    assert status == 0
    assert "third out" in stdout
    assert "random inputs" in stderr


@pytest.mark.parametrize("resize_mode", ["letterbox", "crop"])
def test_boxes_are_relative_to_source_image(tmp_path, resize_mode):
    """The model sees the same square in both images, so the boxes differ by a known mapping."""
    model = "ssd_mobilenet_v1_coco_quant.tflite"
    content = Image.open(data.get_path("pets.jpg")).resize((300, 200))
    square = Image.new("RGB", (300, 300), (114, 114, 114))
    square.paste(content, (0, 50))
    square.save(tmp_path / "square.png")
    square_box = np.array(get_top_prediction(model, tmp_path / "square.png")["box"])
    if resize_mode == "letterbox":
        source = content
        expected = (square_box * 300 - [50, 0, 50, 0]) / [200, 300, 200, 300]
    else:
        source = Image.new("RGB", (600, 300))
        source.paste(square, (150, 0))
        expected = (square_box * 300 + [0, 150, 0, 150]) / [300, 600, 300, 600]
    (tmp_path / "images").mkdir()
    source.save(path := tmp_path / "images" / "source.png")
    options = "--resize", resize_mode, "--top", 1, "--threads", 1

    prediction = get_top_prediction(model, path, *options)
    run_for_text("batch", data.get_path(model), path.parent, "-o", tmp_path / "t.jsonl", *options)

    np.testing.assert_allclose(prediction["box"], expected.clip(0, 1), atol=1e-6)
    assert json.loads((tmp_path / "t.jsonl").read_text())["classes"] == [prediction]
