"""Benchmark the GPU backend against ncnn's Vulkan backend, in float32 on the same adapter.

pip install ncnn && pip install --no-deps pnnx
python -m benchmarks.gpu [--tune SECONDS] [MODEL.onnx ...]
"""

import argparse
import importlib.metadata
import os
import shutil
import subprocess
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path

import ncnn
import numpy as np

import ulna
from tests import data
from ulna.backends.gpu import adapters
from ulna.tools.benchmark.comparison import ULNA, BenchmarkConfig, time_interleaved

IMAGE_NAMES = ("parrot.jpg", "owl.jpg", "hot_dog.jpg", "chelsea.png")


def create_ncnn_runner(
    path: Path, shape: tuple[int, ...], adapter_name: str
) -> Callable[[np.ndarray], np.ndarray]:
    """Convert the model at `path`, and return a function from an image to its scores."""
    device_names = [ncnn.get_gpu_info(index).device_name() for index in range(ncnn.get_gpu_count())]
    network = ncnn.Net()
    network.opt.use_vulkan_compute = True
    network.opt.use_fp16_packed = False
    network.opt.use_fp16_storage = False
    network.opt.use_fp16_arithmetic = False
    network.set_vulkan_device(device_names.index(adapter_name))
    # The pnnx package imports PyTorch, so its executable is run directly.
    pnnx = importlib.metadata.distribution("pnnx").locate_file("pnnx/pnnx")
    with tempfile.TemporaryDirectory() as directory:
        shutil.copyfile(path, Path(directory, "model.onnx"))
        command = [pnnx, "model.onnx", f"inputshape={list(shape)}".replace(" ", ""), "fp16=0"]
        subprocess.run(command, cwd=directory, check=True, capture_output=True)
        network.load_param(str(Path(directory, "model.ncnn.param")))
        network.load_model(str(Path(directory, "model.ncnn.bin")))

    def run_inference(image: np.ndarray) -> np.ndarray:
        with network.create_extractor() as extractor:
            extractor.input("in0", ncnn.Mat(image[0]))
            return np.array(extractor.extract("out0")[1])[None]

    return run_inference


def measure_model(
    model_name: str, adapter_name: str, rounds: int, tuning_seconds: float | None
) -> dict[str, float]:
    """Verify the outputs of ncnn and Ulna, and return each engine's median latency in seconds."""
    path = data.get_path(model_name)
    if tuning_seconds:
        ulna.tune(path, timeout=tuning_seconds)
    model = ulna.load(path, backend="gpu")
    input_name = model.inputs[0].name
    images = [data.make_feed(model_name, model.inputs, name)[input_name] for name in IMAGE_NAMES]
    engines = {"ncnn": create_ncnn_runner(path, images[0].shape, adapter_name), ULNA: model}
    expected = ulna.load(path, backend="reference")(images[0])
    for engine in engines.values():
        data.assert_close(engine(images[0]), expected)
    calls = {name: [partial(engine, image) for image in images] for name, engine in engines.items()}
    return time_interleaved(calls, 1, BenchmarkConfig(rounds)).seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("models", nargs="*", default=["mobilenetv2_100.onnx", "resnet18.onnx"])
    parser.add_argument("--rounds", type=int, default=BenchmarkConfig.rounds)
    parser.add_argument("--tune", type=float, metavar="SECONDS", help="tune each model first")
    options = parser.parse_args()
    os.environ["ULNA_GPU"] = "vulkan"
    adapter = adapters()[0]
    print(f"{adapter.name}, {adapter.driver}; ncnn {importlib.metadata.version('ncnn')}")
    if adapter.software:
        print("This is a software adapter, so these timings do not predict those of a GPU.")
    print("| Model | ncnn, ms | Ulna, ms | Ratio |\n|---|---|---|---|")
    for name in options.models:
        seconds = measure_model(name, adapter.name, options.rounds, options.tune)
        ncnn_ms = seconds["ncnn"] * 1e3
        ulna_ms = seconds[ULNA] * 1e3
        print(f"| `{name}` | {ncnn_ms:.1f} | {ulna_ms:.1f} | {ncnn_ms / ulna_ms:.2f} |")


if __name__ == "__main__":
    main()
