"""Benchmark batches, large and odd image sizes, single layers, and each calling interface."""

import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cache, partial
from pathlib import Path

import numpy as np
import onnx

import ulna
from benchmarks import cases, harness, layers
from examples import timm_onnx
from ulna import nn
from ulna._text import format_bytes
from ulna.tools.benchmark import comparison, peers
from ulna.tools.benchmark.comparison import BenchmarkResult, Call
from ulna.tools.compare import is_within_tolerance
from ulna.tools.inspection.report import describe_model
from ulna.tools.io.random_inputs import Feed, make_random_feed, prepare_arguments

_IMAGE_SIZES = {
    timm_onnx.MOBILENET_V2: [
        *((batch_size, 224, 224) for batch_size in (1, 8, 64)),
        *((1, 1080, 1920), (1, 225, 173), (3, 97, 331)),
    ],
    timm_onnx.RESNET_50: [(1, 224, 224), (8, 224, 224), (1, 225, 173)],
}
"""The batch sizes, heights and widths for each Hugging Face repository."""
_MINILM_REPOSITORY = "Xenova/all-MiniLM-L6-v2"
_ONNXRUNTIME_SCRIPT = """
import sys, numpy, onnxruntime
options = onnxruntime.SessionOptions()
options.intra_op_num_threads = int(sys.argv[3])
session = onnxruntime.InferenceSession(sys.argv[1], options)
print(session.run(None, {session.get_inputs()[0].name: numpy.load(sys.argv[2])})[0].argmax())
"""


class WorkloadSuite:
    """Defines the cases. Their models are written to `directory` on demand."""

    def __init__(self, session: harness.Session, directory: Path) -> None:
        self._session = session
        self._threads = session.threads
        self._directory = directory
        self._get_dynamic_model = cache(self._write_dynamic_model)

    def generate_cases(self) -> Iterator[tuple[str, str, Callable[[], BenchmarkResult]]]:
        """Yield the group, the name and the measuring function of each case."""
        for repository, sizes in _IMAGE_SIZES.items():
            for batch_size, height, width in sizes:
                name = f"{repository.removeprefix('timm/')}, {batch_size} x {width}x{height}"
                shape = batch_size, 3, height, width
                yield "models", name, partial(self._measure_classifier, repository, shape)
        for length in 16, 256:
            yield "models", f"MiniLM, {length} tokens", partial(self._measure_encoder, length)
        for name, layer in layers.generate_layers():
            yield "layers", name, partial(self._measure_layer, layer)
        for size, write in ("small", self._write_small_model), ("large", self._write_large_model):
            for interface in "call", "run", "submit", "command line":
                measure = partial(self._measure_interface, interface, write)
                yield "interfaces", f"{interface}, {size}", measure
        for size, side in ("small", 8), ("large", 160):
            yield "interfaces", f"ulna.nn, {size}", partial(self._measure_nn_conv, side)

    def _measure_classifier(self, repository: str, shape: tuple[int, ...]) -> BenchmarkResult:
        path = self._get_dynamic_model(repository)
        case = cases.Case(path, input_source="photo:imagenet", shape=shape)
        model = ulna.load(path, threads=self._threads)
        return self._run_benchmark(model, path, case.make_feeds(model))

    def _measure_encoder(self, length: int) -> BenchmarkResult:
        from huggingface_hub import hf_hub_download

        path = Path(hf_hub_download(_MINILM_REPOSITORY, "onnx/model.onnx"))
        sequences = np.random.default_rng(0).integers(1000, 30000, (cases.FEED_COUNT, 1, length))
        feeds = [
            {
                "input_ids": token_ids,
                "attention_mask": np.ones_like(token_ids),
                "token_type_ids": np.zeros_like(token_ids),
            }
            for token_ids in sequences
        ]
        return self._run_benchmark(ulna.load(path, threads=self._threads), path, feeds)

    def _measure_layer(self, layer: layers.Layer) -> BenchmarkResult:
        path = self._write_layer(layer)
        model = ulna.load(path, threads=self._threads)
        feeds = [make_random_feed(model, seed) for seed in range(cases.FEED_COUNT)]
        return self._run_benchmark(model, path, feeds)

    def _measure_interface(self, name: str, write_model: Callable[[], Path]) -> BenchmarkResult:
        """Time one of Ulna's interfaces against its closest equivalent in ONNX Runtime."""
        path = write_model()
        model = ulna.load(path, threads=self._threads)
        feed = make_random_feed(model)
        baseline = peers.create_onnxruntime_runner(path, feed, self._threads)(feed)
        _verify_outputs(list(model.submit(feed).result().values()), baseline())
        with ThreadPoolExecutor(1) as pool:
            calls = {
                "call": (partial(model, *feed.values()), baseline),
                "run": (partial(model.run, feed), baseline),
                "submit": (
                    lambda: model.submit(feed).result(),
                    lambda: pool.submit(baseline).result(),
                ),
                "command line": self._make_command_calls(path, *feed.values()),
            }
            return self._time_calls(*calls[name])

    def _measure_nn_conv(self, side: int) -> BenchmarkResult:
        weights = layers.make_weights(32, 32, 3, 3)
        shape = 1, 32, side, side
        output = nn.conv2d(ulna.Input("x0", shape, "float32"), weights, layout="NCHW")
        model = ulna.compile(output, threads=self._threads)
        feed = make_random_feed(model)
        path = self._write_layer(layers.Layer("Conv", [shape, weights]))
        baseline = peers.create_onnxruntime_runner(path, feed, self._threads)(feed)
        _verify_outputs([model(*feed.values())], baseline())
        return self._time_calls(partial(model, *feed.values()), baseline)

    def _run_benchmark(self, model: ulna.Model, path: Path, feeds: list[Feed]) -> BenchmarkResult:
        arguments = prepare_arguments(model, feeds[0])
        report = describe_model(model, *model.engine.get_specialization(arguments))
        workspace_bytes = sum(plan.working_bytes for plan in report.memory)
        print(f"[{format_bytes(workspace_bytes)} of workspace] ", end="", file=sys.stderr)
        session = self._session
        return comparison.run_benchmark(model, path, feeds, session.peer_names, session.config)

    def _time_calls(self, ulna_call: Call, baseline_call: Call) -> BenchmarkResult:
        calls = {comparison.ULNA: [ulna_call], "onnxruntime": [baseline_call]}
        return comparison.time_interleaved(calls, self._threads, self._session.config)

    def _make_command_calls(self, path: Path, array: np.ndarray) -> list[Call]:
        input_path = self._directory / "input.npy"
        np.save(input_path, array)
        threads = str(self._threads)
        commands = (
            [sys.executable, "-m", "ulna", "run", path, input_path, "--threads", threads],
            [sys.executable, "-c", _ONNXRUNTIME_SCRIPT, path, input_path, threads],
        )
        run_command = partial(subprocess.run, check=True, capture_output=True)
        return [partial(run_command, command) for command in commands]

    def _write_dynamic_model(self, repository: str) -> Path:
        path = self._directory / f"{Path(repository).name}.onnx"
        return timm_onnx.write_model(repository, path, ("batch", 3, "height", "width"))

    def _write_small_model(self) -> Path:
        return self._write_layer(layers.Layer("Gemm", [(1, 64), layers.make_weights(64, 10)]))

    def _write_large_model(self) -> Path:
        return timm_onnx.write_model(timm_onnx.MOBILENET_V2, self._directory / "static.onnx")

    def _write_layer(self, layer: layers.Layer) -> Path:
        path = self._directory / "layer.onnx"
        onnx.save(layer.make_model(), path)
        return path


def _verify_outputs(actual: Sequence[np.ndarray], expected: Sequence[np.ndarray]) -> None:
    if not is_within_tolerance(actual, expected):
        raise comparison.OutputMismatchError("the outputs of Ulna and ONNX Runtime differ")


def main(arguments: Sequence[str] | None = None) -> None:
    session = harness.Session(harness.make_parser(__doc__, "onnxruntime").parse_args(arguments))
    with tempfile.TemporaryDirectory() as directory:
        for group, name, measure in WorkloadSuite(session, Path(directory)).generate_cases():
            if session.is_selected(name, group):
                session.run_case(name, lambda group=group, measure=measure: (group, measure()))
    session.report_results()


if __name__ == "__main__":
    main()
