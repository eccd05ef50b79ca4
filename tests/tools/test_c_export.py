"""`ulna compile --format c`: C programs link the object, and must give Python's bytes."""

import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import ulna
from tests import data, harness
from tests.cli.command import run_for_error, run_for_text, save_model
from tests.onnx import make
from tests.runtime import sample

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the export is an ELF object")

EXAMPLE = Path(__file__).parents[2] / "examples/run_exported.c"
STRICT_OPTIONS = ["-std=c11", "-Wall", "-Wextra", "-pedantic", "-Werror", "-Wl,--fatal-warnings"]
CONCURRENT_PROGRAM = """
#include <pthread.h>
#include <stdlib.h>
#include <string.h>
#include "model.h"
#include "2nd-copy.h"

enum { CALLER_COUNT = 4 };

/* Returns null if all results equal the serial one. */
static void *compare_results(void *seed) {
    float *input = malloc(MODEL_INPUT_0_BYTES);
    for (size_t index = 0; index < MODEL_INPUT_0_BYTES / sizeof(float); index++)
        input[index] = (float)((index + *(int *)seed) % 17);
    const void *inputs[] = {input};
    void *expected[] = {malloc(MODEL_OUTPUT_0_BYTES)};
    void *actual[] = {malloc(MODEL_OUTPUT_0_BYTES)};
    void *serial_workspace = malloc(model_2nd_copy_get_workspace_size(1));
    if (model_2nd_copy_run(inputs, expected, serial_workspace, 1)) return seed;
    char *unaligned_workspace = (char *)malloc(model_get_workspace_size(20) + 1) + 1;
    for (int thread_count = 1; thread_count <= 20; thread_count++) {
        memset(unaligned_workspace, 0xFF, model_get_workspace_size(20));
        memset(actual[0], 0xFF, MODEL_OUTPUT_0_BYTES);
        if (model_run(inputs, actual, unaligned_workspace, thread_count)) return seed;
        if (memcmp(actual[0], expected[0], MODEL_OUTPUT_0_BYTES)) return seed;
    }
    if (model_run(inputs, actual, NULL, 1) != MODEL_ERROR_INVALID_ARGUMENT) return seed;
    if (model_run(NULL, actual, serial_workspace, 1) != MODEL_ERROR_INVALID_ARGUMENT) return seed;
    return NULL;
}

int main(void) {
    pthread_t callers[CALLER_COUNT];
    int seeds[CALLER_COUNT] = {0, 1, 2, 3};
    for (int index = 0; index < CALLER_COUNT; index++)
        if (pthread_create(&callers[index], NULL, compare_results, &seeds[index])) return 2;
    for (int index = 0; index < CALLER_COUNT; index++) {
        void *failure;
        if (pthread_join(callers[index], &failure) || failure) return 1;
    }
    return 0;
}
"""


def find_program(name):
    return data.require(shutil.which(name), f"{name} is not installed; see .ci/run")


def export_model(model_path, stem_path, *options):
    run_for_text("compile", model_path, "-o", stem_path, "--format", "c", *options)


def link_program(directory, source=EXAMPLE, compiler="gcc", options=()):
    program = directory / "program"
    inputs = ["-I", directory, source, *directory.glob("*.o"), "-pthread"]
    command = [find_program(compiler), *STRICT_OPTIONS, *options, *inputs, "-o", program]
    subprocess.run(command, check=True)
    return program


def run_example(command, directory, thread_count, inputs, output_count):
    """Return the process, and the bytes of the outputs that it wrote."""
    input_paths = [directory / f"input{index}" for index in range(len(inputs))]
    output_paths = [directory / f"output{index}" for index in range(output_count)]
    for path, array in zip(input_paths, inputs, strict=True):
        array.tofile(path)
    arguments = [*command, str(thread_count), *input_paths, *output_paths]
    process = subprocess.run(arguments, capture_output=True, timeout=120)
    return process, [path.read_bytes() for path in output_paths if process.returncode == 0]


@pytest.mark.parametrize("name", ["face_detection_short_range.tflite", "mlperf_kws_int8.tflite"])
def test_example_gives_the_bytes_of_python(tmp_path, name):
    model = ulna.load(data.get_path(name))
    feed = data.make_feed(name, model.inputs)
    expected = [array.tobytes() for array in model.run(feed).values()]
    shape = ",".join(map(str, feed[model.inputs[0].name].shape))
    export_model(data.get_path(name), tmp_path / "model", "--shape", shape)
    program = link_program(tmp_path)
    for thread_count in 1, 2, 7, 64:
        _, actual = run_example([program], tmp_path, thread_count, feed.values(), len(expected))
        assert actual == expected


@pytest.mark.skipif(
    harness.HOST_TARGET.architecture != "x86_64", reason="it needs a cross compiler for Arm"
)
@pytest.mark.parametrize("target", ["cortex-a53", "cortex-a76"])
def test_cross_compiled_example_gives_the_bytes_of_python(tmp_path, target):
    name = "mlperf_resnet8_int8.tflite"
    model = ulna.load(data.get_path(name))
    (image,) = data.make_feed(name, model.inputs).values()
    export_model(
        data.get_path(name), tmp_path / "model", "--target", target, "--shape", "1,32,32,3"
    )
    program = link_program(tmp_path, compiler="aarch64-linux-gnu-gcc", options=["-static"])
    command = [find_program("qemu-aarch64"), "-cpu", target, program]
    _, actual = run_example(command, tmp_path, 3, [image], 1)
    assert actual == [model(image).tobytes()]


def test_two_exports_link_together_and_run_concurrently(tmp_path):
    model_path = tmp_path / "model.onnx"
    model_path.write_bytes(sample.make_model_bytes())
    for stem in "model", "2nd-copy.o":
        export_model(model_path, tmp_path / stem, "--shape", "1,3,90,70")
    (tmp_path / "main.c").write_text(CONCURRENT_PROGRAM)
    subprocess.run([link_program(tmp_path, tmp_path / "main.c")], check=True, timeout=120)


def test_names_stay_text_and_any_value_can_be_an_output(tmp_path):
    names = ['*/"\\??/%s', "é1\t{x}", "same", "x", "constant"]
    x = make.make_random_array(2, 5)
    nodes = [
        make.make_node("Relu", "x", "positive"),
        make.make_node("Neg", "x", "negative"),
        make.make_node("Neg", "x", "same"),
    ]
    nodes[0].output[0] = names[0]
    nodes[1].output[0] = names[1]
    operands = {"unused": np.zeros(3, np.int64), "x": x, "constant": make.make_constant(2 * x)}
    case = make.make_model(nodes, operands, names)
    export_model(save_model(tmp_path, case), tmp_path / "model")
    process, actual = run_example([link_program(tmp_path)], tmp_path, 1, case.feed.values(), 5)
    assert process.stdout.decode().splitlines() == names
    assert actual == [array.tobytes() for array in (np.maximum(x, 0), -x, -x, x, 2 * x)]


def test_run_returns_error_codes(tmp_path):
    table = make.make_constant(make.make_random_array(4, 3))
    case = make.make_single_node_model("Gather", table, np.array([0, 1]))
    export_model(save_model(tmp_path, case), tmp_path / "model")
    program = link_program(tmp_path)
    process, _ = run_example([program], tmp_path, 1, [np.array([0, 4])], 1)
    assert process.stderr == b"model_run: index out of range\n"
    process, _ = run_example([program], tmp_path, 0, [np.array([0, 1])], 1)
    assert process.stderr == b"model_run: invalid argument\n"


@pytest.mark.parametrize(
    ("op", "operand", "options", "expected"),
    [
        ("Relu", make.make_dynamic(np.ones(2, np.float32)), [], "help: pass --shape"),
        ("Det", np.ones((2, 2), np.float32), [], "some steps need Python to run\n  Det"),
        ("NonZero", np.ones(2, np.float32), [], "Python"),
        ("Relu", np.ones(2, np.float32), ["--target", "avx2,cortex-a76"], "one --target"),
        ("Relu", np.ones(2, np.float32), ["--shape", "2", "--shape", "3"], "one --shape"),
    ],
)
def test_model_that_c_cannot_run_is_refused(tmp_path, op, operand, options, expected):
    model_path = save_model(tmp_path, make.make_single_node_model(op, operand))
    arguments = model_path, "-o", tmp_path / "model", "--format", "c", *options
    assert expected in run_for_error("compile", *arguments)
    assert list(tmp_path.iterdir()) == [model_path]
