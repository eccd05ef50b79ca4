"""The inner loops of every target, on any host. Run as a module, it prints the Arm rates."""

import re
import shutil
import subprocess

import numpy as np
import pytest

from tests import data
from ulna.backends.cpu import CpuBackend
from ulna.backends.cpu.targets.registry import TARGETS
from ulna.backends.protocol import Options
from ulna.ir.graph import Graph
from ulna.ir.nodes import Constant, Input
from ulna.ir.types import FLOAT32, INT8, TensorType
from ulna.ops.activation import RELU6
from ulna.ops.linear import Conv
from ulna.ops.quantization import Requantize
from ulna.ops.window import Window

MCA_CORES = {"cortex-a53": "cortex-a72", "cortex-a76": "neoverse-n1", "neoverse-v1": "neoverse-v1"}
INT8_MULTIPLY = {
    "x86-64": "pmaddwd",
    "avx2": "vpmaddwd",
    "avx-vnni": r"\{vex\}\svpdpbusd",
    "avx512": "vpmaddwd",
    "avx512-vnni": "vpdpbusd",
    "cortex-a53": "smlal2?",
    "cortex-a76": "sdot",
    "neoverse-v1": "smmla",
}


def get_multiply_pattern(target, layer):
    if layer == "int8" and target in ("avx2", "avx512"):
        return "vpmaddubsw"
    if layer in ("int8", "int8 after ReLU"):
        return INT8_MULTIPLY[target]
    if layer == "int8 depthwise" and TARGETS[target].int8_dot:
        return INT8_MULTIPLY[target].replace("smmla", "sdot")
    if target in MCA_CORES:
        return "fmla"
    return "mulps" if target == "x86-64" else r"vfmadd\w+"


def extract_inner_loop(target, layer):
    """Return the instructions of the innermost loop that has the most multiplications."""
    dtype = INT8 if "int8" in layer else FLOAT32
    channel_count = 384
    x = Input("x", TensorType((1, 56, 56, channel_count), dtype))
    conv = Conv(Window.create((1, 1)), zero_point=-128 if "after ReLU" in layer else 0)
    shape = channel_count, 1, 1, channel_count
    if "depthwise" in layer:
        conv = Conv(Window.create((3, 3), pads=[(1, 1)] * 2), channel_count)
        shape = channel_count, 3, 3, 1
    weights = np.random.default_rng(0).integers(-127, 127, shape)
    ones = np.ones(channel_count)
    if dtype == INT8:
        accumulator = conv(x, Constant(weights, np.int16), Constant(ones, np.int32))
        y = Requantize(-128, 127, True)(
            accumulator, Constant(ones / 999, FLOAT32), Constant(-128, INT8)
        )
    else:
        y = conv(x, Constant(weights, FLOAT32), Constant(ones, FLOAT32))
        y = y if "unfused" in layer else RELU6(y)
    assembly = CpuBackend(Options(), TARGETS[target]).configure(Graph([x], [y])).emit_assembly()
    loops = re.findall(
        r"^(\.LBB\w+):\n((?:\t.*\n)+?)\t(?:b\.\w+|j\w+|cbn?z\t\w+,)\s+\1\n", assembly, re.M
    )
    return max(
        (body.splitlines() for _, body in loops),
        key=lambda loop: len(find_instructions(loop, get_multiply_pattern(target, layer))),
    )


def find_instructions(loop, pattern):
    return [line for line in loop if re.match(rf"\t{pattern}\t", line)]


def estimate_peak_fraction(target, layer):
    """Return llvm-mca's cycles for the loop's multiplications over its cycles for the loop."""
    mca = data.require(shutil.which("llvm-mca-22"), "llvm-mca-22 is not installed")

    def read_mca_field(lines, field):
        command = [mca, "-mtriple=aarch64", f"-mcpu={MCA_CORES[target]}", "-iterations=100"]
        report = subprocess.check_output(command, input="\n".join(lines), text=True)
        return float(re.search(rf"{field}: +([\d.]+)", report)[1])

    loop = extract_inner_loop(target, layer)
    multiply_cycles = read_mca_field(
        find_instructions(loop, get_multiply_pattern(target, layer)), "Block RThroughput"
    )
    return 100 * multiply_cycles / read_mca_field(loop, "Total Cycles")


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("layer", ["float", "int8", "int8 after ReLU", "depthwise"])
def test_inner_loops_use_the_targets_instruction_and_never_spill(target, layer):
    loop = extract_inner_loop(target, layer)
    assert len(find_instructions(loop, get_multiply_pattern(target, layer))) >= 8
    stack_accesses = [line for line in loop if re.search(r"\[sp\b|%rsp", line)]
    if layer == "depthwise" and target in ("avx2", "avx-vnni"):
        # This tile leaves no register for its two loop-invariant bias vectors.
        assert len(stack_accesses) <= 2
        assert all(re.match(r"\tvmovups\t\d*\(%rsp\), %ymm", line) for line in stack_accesses)
    else:
        assert stack_accesses == []


@pytest.mark.parametrize("target", MCA_CORES)
@pytest.mark.parametrize(
    ("layer", "minimum"), [("float", 0.9), ("int8", 0.9), ("unfused depthwise", 0.7)]
)
def test_arm_loops_are_close_to_the_peak(target, layer, minimum):
    assert estimate_peak_fraction(target, layer) >= minimum


if __name__ == "__main__":
    for name, core in MCA_CORES.items():
        layers = "float", "int8", "unfused depthwise", "depthwise", "int8 depthwise"
        print(core, {layer: f"{estimate_peak_fraction(name, layer):.0%}" for layer in layers})
