"""Measure the time to bind a model's native partitions to input shapes, per step."""

import time
from pathlib import Path

import ulna
from benchmarks import cases, harness
from ulna._text import format_duration, format_table
from ulna.backends.cpu.runtime.executable import CpuExecutable
from ulna.cli import console
from ulna.runtime.executor import resolve_all_dims

_TRIAL_COUNT = 50


def main() -> None:
    parser = harness.make_single_model_parser(__doc__ or "", "ch_PP-OCRv4_rec_infer.onnx")
    parser.add_argument("--feeds", type=Path, help="a .npz file of stacked inputs")
    parser.add_argument("--shape", default="1,3,48,320", help="of the input, without --feeds")
    arguments = parser.parse_args()
    shape = tuple(map(int, arguments.shape.split(",")))
    model = ulna.load(arguments.model, threads=arguments.threads)
    feed = cases.Case(arguments.model, shape=shape, feeds_path=arguments.feeds).make_feeds(model)[0]
    inputs = [feed[spec.name] for spec in model.inputs]
    specialization, input_dims = model.engine.get_specialization(inputs)
    dim_bindings = resolve_all_dims(specialization, input_dims, inputs)
    executables = [
        partition.executable
        for partition in specialization.partitions
        if isinstance(partition.executable, CpuExecutable)
    ]
    trial_seconds = []
    for _ in range(_TRIAL_COUNT):  # An executable keeps nothing from one binding to the next.
        start_time = time.perf_counter()
        for executable in executables:
            executable.bind(dim_bindings)
        trial_seconds.append(time.perf_counter() - start_time)
    step_count = sum(len(executable.program.calls) for executable in executables)
    seconds = sorted(trial_seconds)[_TRIAL_COUNT // 2]
    row = len(executables), step_count, *map(format_duration, (seconds, seconds / step_count))
    console.print_result(format_table((">partitions", ">steps", ">binding", ">per step"), [row]))


if __name__ == "__main__":
    main()
