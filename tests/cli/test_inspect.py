"""`ulna inspect` reports steps, placement, memory and assembly."""

import itertools

import numpy as np
import pytest

from tests import data
from tests.cli.command import make_conv_chain, run_for_error, run_for_json, run_for_text, save_model
from tests.onnx import make
from ulna.backends.cpu.targets.registry import TARGETS


def test_steps_list_fused_ops_and_sources(tmp_path):
    steps = run_for_json("inspect", save_model(tmp_path, make_conv_chain()))["steps"]

    convolutions = [step for step in steps if step["multiply_adds"]]
    assert [step["name"] for step in convolutions] == ["first", "second", "third"]
    assert {tuple(step["ops"]) for step in convolutions} == {("Conv", "Relu")}
    assert {step["multiply_adds"] for step in convolutions} == {12 * 12 * 8 * 8 * 9}
    assert [step["sources"] for step in steps] == [
        [],
        *([index] for index in range(len(steps) - 1)),
    ]


def test_fallback_step_has_reason_and_cross_backend_edges(tmp_path):
    nodes = [
        make.make_node("Sin", "x", "a"),
        make.make_node("Det", "a", "b", "determinant"),
        make.make_node("Exp", "b", "y"),
    ]
    model = save_model(
        tmp_path, make.make_model(nodes, {"x": make.make_random_array(4, 3, 3)}, ["y"])
    )

    *_, before, fallback, after = run_for_json("inspect", model)["steps"]

    assert (fallback["backend"], after["backend"]) == ("reference", "cpu")
    assert (fallback["sources"], after["sources"]) == ([before["id"]], [fallback["id"]])
    assert f"unsupported on {fallback['reason']}\n  at determinant" in run_for_text(
        "inspect", model
    )


def test_data_dependent_dims_are_shown_unbound(tmp_path):
    report = run_for_json(
        "inspect",
        save_model(tmp_path, make.make_single_node_model("NonZero", make.make_random_array(9))),
    )
    assert report["steps"][-1]["outputs"] == ["int64[1, ?]"]


def test_missed_rewrite_is_explained(tmp_path):
    nodes = [make.make_node("Conv", "x w", "a"), make.make_node("Mul", "a s", "b", "scaling")]
    operands = {
        "x": make.make_random_array(1, 4, 5, 5),
        "w": make.make_constant(make.make_random_array(4, 4, 1, 1)),
    }
    case = make.make_model(nodes, operands | {"s": make.make_constant(2, np.float32)}, ["a", "b"])
    assert "used elsewhere\n  at scaling" in run_for_text("inspect", save_model(tmp_path, case))


def test_quantization_is_shown():
    stdout = run_for_text("inspect", data.get_path("mlperf_resnet8_int8.tflite"), "--threads", 1)
    assert "int8[?, 32, 32, 3]  scale 1, zero point -128" in stdout


def test_tensors_with_overlapping_live_ranges_do_not_alias():
    (plan,) = run_for_json("inspect", data.get_path("yolox_nano.onnx"), "--threads", 1)["memory"]

    arena = [tensor for tensor in plan["places"] if not tensor["ring_rows"]]
    assert sum(tensor["bytes"] for tensor in arena) > plan["working_bytes"]  # So memory is reused.
    assert all(tensor["offset"] + tensor["bytes"] <= plan["working_bytes"] for tensor in arena)
    for low, high in itertools.combinations(sorted(arena, key=lambda tensor: tensor["offset"]), 2):
        if max(low["first_step"], high["first_step"]) <= min(low["last_step"], high["last_step"]):
            assert low["offset"] + low["bytes"] <= high["offset"]


@pytest.mark.parametrize("target", TARGETS)
def test_assembly_is_printed_for_any_target(tmp_path, target):
    model = save_model(tmp_path, make_conv_chain(["only"]))
    if TARGETS[target].architecture == "aarch64":
        expected = "fmla"
    else:
        expected = {"x86-64": "mulps", "avx2": "%ymm", "avx-vnni": "%ymm"}.get(target, "%zmm")
    assert expected in run_for_text("inspect", model, "--target", target, "--asm")
    assert run_for_json("inspect", model, "--target", target)["memory"][0]["code_bytes"]


def test_unknown_target_error_lists_targets(tmp_path):
    assert "cortex-a76" in run_for_error(
        "inspect", save_model(tmp_path, make_conv_chain()), "--target", "z80", "--asm"
    )


def test_model_is_inspected_without_valid_random_shapes(tmp_path):
    matmul = make.make_single_node_model(
        "MatMul",
        make.make_dynamic(make.make_random_array(2, 7)),
        make.make_constant(make.make_random_array(7, 3)),
    )
    assert run_for_json("inspect", save_model(tmp_path, matmul))["steps"]
    assert "--shape" in run_for_error("run", save_model(tmp_path, matmul))
