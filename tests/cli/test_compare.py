"""`ulna compare` locates an injected fault."""

import json

import numpy as np
import pytest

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
from ulna.backends.cpu import CpuBackend
from ulna.ir.graph import Graph, substitute_nodes
from ulna.ir.nodes import Constant
from ulna.tools.compare.stepwise import compare_steps


@pytest.fixture
def inject_fault(monkeypatch, tmp_path):
    """Return a function that makes `cpu` corrupt the weights where `is_faulty(layer, graph)`."""
    monkeypatch.setenv("ULNA_CACHE_DIR", str(tmp_path / "cache"))
    configure = CpuBackend.configure

    def patch_backend(is_faulty, corrupt_weights=lambda weights: weights * np.float32(1.01)):
        def configure_with_fault(backend, graph):
            replacements = {
                node.inputs[1]: Constant(corrupt_weights(node.inputs[1].value))
                for node in graph.nodes
                if node.op.count_macs(node)
                and any(is_faulty(layer, graph) for layer in node.source_locations)
            }
            rebuilt = substitute_nodes(graph.outputs, replacements)
            outputs = [rebuilt[output] for output in graph.outputs]
            return configure(backend, Graph(graph.inputs, outputs))

        monkeypatch.setattr(CpuBackend, "configure", configure_with_fault)

    return patch_backend


@pytest.mark.parametrize(
    "options",
    [
        [],
        ["--against", "onnxruntime"],
        ["--backend", "reference", "--against", "cpu"],
        ["--backend", "onnxruntime", "--against", "cpu"],
    ],
)
def test_fault_is_reported_at_its_step_only(inject_fault, tmp_path, options):
    inject_fault(lambda layer, _: layer.name == "second")

    status, stdout, stderr = run_command(
        "compare", save_model(tmp_path, make_conv_chain()), *options
    )

    assert status == 1
    assert "first diverge at step" in stderr
    assert "(Conv, Relu), 'second out'" in stderr
    divergent_tensors = [line.split()[-2] for line in stdout.splitlines() if "DIVERGES" in line]
    assert divergent_tensors == ["second", "third"]  # The faulty step, and the end-to-end output.


@pytest.mark.parametrize("against", ["reference", "litert"])
def test_fault_in_quantized_layer_is_located(inject_fault, against):
    inject_fault(lambda layer, _: layer.node_index == 5, lambda weights: weights[::-1].copy())
    model = data.get_path("mlperf_resnet8_int8.tflite")

    status, stdout, _ = run_command("compare", model, "--against", against, "--json")

    comparison = json.loads(stdout)
    divergent_checks = [
        check
        for check in comparison["checks"]
        if check["allowed"] is not None and check["difference"] > check["allowed"]
    ]
    steps = run_for_json("inspect", model)["steps"]
    assert (status, divergent_checks) == (1, [comparison["first_divergence"]])
    assert any("conv2d_4/" in layer for layer in steps[divergent_checks[0]["step"]]["layers"])


def test_fault_masked_by_requesting_all_tensors_is_located(inject_fault, tmp_path):
    inject_fault(lambda layer, graph: layer.name == "second" and len(graph.outputs) == 1)
    assert "'second out'" in run_for_error("compare", save_model(tmp_path, make_conv_chain()))


@pytest.mark.parametrize(("factor", "is_fault"), [(1.05, False), (2, True)])
def test_dynamic_quantization_tolerates_small_changes_between_plans(
    inject_fault, tmp_path, factor, is_fault
):
    inject_fault(
        lambda layer, graph: layer.op_type == "Conv" and len(graph.outputs) == 1,
        lambda weights: weights * np.float32(factor),
    )
    nodes = [
        make.make_node("Conv", "x weights", "features"),
        make.make_node("DynamicQuantizeLinear", "features", "levels scale zero_point"),
        make.make_node("DequantizeLinear", "levels scale zero_point", "y"),
    ]
    operands = {
        "x": make.make_random_array(1, 8, 6, 6),
        "weights": make.make_constant(make.make_random_array(8, 8, 1, 1)),
    }
    case = make.make_model(nodes, operands, ["y"])
    messages = []
    model = ulna.load(save_model(tmp_path, case))
    comparison = compare_steps(model, case.feed, on_progress=messages.append)
    assert (comparison.first_divergence is not None) == is_fault
    assert any("separately" in message for message in messages) == is_fault


def test_nan_diverges_from_a_number(inject_fault, tmp_path):
    inject_fault(
        lambda layer, _: layer.name == "first", lambda weights: weights * np.float32("nan")
    )
    assert "'first out': the difference is inf" in run_for_error(
        "compare", save_model(tmp_path, make_conv_chain())
    )


def test_tolerance_option_overrides_default(inject_fault, tmp_path):
    inject_fault(lambda layer, _: layer.name == "second")
    assert "agree on 3 tensors" in run_for_text(
        "compare", save_model(tmp_path, make_conv_chain()), "--tolerance", 0.1
    )


def test_nan_agrees_with_nan(tmp_path):
    model = save_model(tmp_path, make.make_single_node_model("Sqrt", make.make_random_array(50)))
    assert run_for_json("compare", model, "--against", "onnxruntime")["first_divergence"] is None


def test_incompatible_engines_are_rejected(tmp_path):
    model = save_model(tmp_path, make_conv_chain())
    assert "does not read ONNX" in run_for_error("compare", model, "--against", "litert")
    assert "both engines" in run_for_error(
        "compare", model, "--backend", "onnxruntime", "--against", "litert"
    )
    assert "both sides" in run_for_error("compare", model, "--against", "cpu")
    assert "no backend 'tpu'" in run_for_error("compare", model, "--against", "tpu")
