"""Repeated layers share a function without emitting it again, and batches compile in parallel."""

import numpy as np
import pytest

import ulna
from tests.onnx import make, oracle
from tests.onnx.make import make_constant, make_node, make_random_array
from ulna.backends.cpu.kernels.gemm.kernel import GemmKernel
from ulna.codegen.llvm import jit


def make_layers(slopes):
    """Return a chain of dense layers with distinct weights, and an activation per slope."""
    operands = {"h0": make_random_array(5, 24)}
    nodes = []
    for index, slope in enumerate(slopes):
        operands[f"w{index}"] = make_constant(make_random_array(24, 24, seed=index) / np.float32(5))
        operands[f"b{index}"] = make_constant(make_random_array(24, seed=index))
        nodes.append(make_node("Gemm", f"h{index} w{index} b{index}", f"s{index}"))
        nodes.append(make_node("LeakyRelu", f"s{index}", f"h{index + 1}", alpha=slope))
    return make.make_model(nodes, operands, [f"h{len(slopes)}"])


def load_and_check(case):
    model = ulna.load(case.content, threads=1)
    expected = oracle.create_session(case.content).run(None, case.feed)
    oracle.assert_agrees(list(model.run(case.feed).values()), expected)
    specialization, _ = model.engine.get_specialization(list(case.feed.values()))
    return specialization.partitions[0].executable.program


@pytest.mark.parametrize("slopes", [[0.1] * 12, [0.1, 0.2] * 6])
def test_ir_is_emitted_only_for_distinct_layers(monkeypatch, slopes):
    monkeypatch.delenv("ULNA_VERIFY", raising=False)  # The verifier emits every kernel.
    emitted_kernels = []
    emit = GemmKernel.emit

    def record_and_emit(kernel, builder):
        emitted_kernels.append(kernel)
        emit(kernel, builder)

    monkeypatch.setattr(GemmKernel, "emit", record_and_emit)
    program = load_and_check(make_layers(slopes))
    assert len(emitted_kernels) == len({call.function for call in program.calls}) < len(slopes)


def test_functions_in_separate_objects_run_together(monkeypatch):
    monkeypatch.setattr(jit, "_MIN_BATCH_CHARACTERS", 1)
    assert len(load_and_check(make_layers([0.1, 0.2, 0.3, 0.4])).code) == 4
