"""The error and the speed of `ulna.quantize`, against ONNX Runtime's three calibrations.

Calibration and test inputs are random crops of disjoint sets of images, or rendered text.
"""

import argparse
import string
import tempfile
import time
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
from onnxruntime import quantization
from PIL import Image, ImageDraw, ImageFilter, ImageFont

import ulna
from benchmarks.cases import DATA_DIRECTORY
from ulna._text import format_duration, format_table

type Feed = dict[str, np.ndarray]

_IMAGE_NAMES = (
    "cat.bmp", "parrot.jpg", "hot_dog.jpg", "face.jpg", "astronaut.png", "coffee.png",
    "owl.jpg", "dragonfly.bmp", "pets.jpg", "grace_hopper.bmp", "chelsea.png",
)  # fmt: skip
_CALIBRATION_IMAGE_COUNT = 6
_TEST_FEED_COUNT = 30
_METHODS = ("MinMax", "Percentile", "Entropy")
_IMAGENET = (123.675, 116.28, 103.53), (58.395, 57.12, 57.375)


@dataclass(frozen=True)
class Case:
    input_name: str
    size: tuple[int, int]
    mean: float | tuple[float, ...]
    std: float | tuple[float, ...]
    is_text: bool = False


CASES = {
    "mobilenetv2_100": Case("input", (224, 224), *_IMAGENET),
    "mobilenetv3_small_100": Case("input", (224, 224), *_IMAGENET),
    "resnet18": Case("input", (224, 224), *_IMAGENET),
    "yolox_nano": Case("images", (416, 416), 0, 1),
    "ch_PP-OCRv4_rec_infer": Case("x", (320, 48), 127.5, 127.5, is_text=True),
}


def crop_image(name: str, size: tuple[int, int], generator: np.random.Generator) -> Image.Image:
    image = Image.open(DATA_DIRECTORY / "inputs" / name).convert("RGB")
    extent = generator.uniform(0.4, 1, 2) * image.size
    corner = generator.uniform(0, image.size - extent)
    crop = image.resize(size, box=(*corner, *(corner + extent)))
    return crop.transpose(Image.Transpose.FLIP_LEFT_RIGHT) if generator.random() < 0.5 else crop


def render_text(size: tuple[int, int], generator: np.random.Generator) -> Image.Image:
    alphabet = list(string.ascii_letters + string.digits)
    words = ["".join(generator.choice(alphabet, generator.integers(2, 7))) for _ in range(4)]
    image = Image.new("RGB", size, tuple(generator.integers(170, 256, 3).tolist()))
    color = tuple(generator.integers(0, 90, 3).tolist())
    font = ImageFont.load_default(int(generator.integers(24, 40)))
    ImageDraw.Draw(image).text((4, size[1] / 2), " ".join(words), color, font, anchor="lm")
    return image.filter(ImageFilter.GaussianBlur(generator.uniform(0, 1)))


def make_feeds(case: Case, image_names: Sequence[str], count: int, seed: int) -> list[Feed]:
    generator = np.random.default_rng(seed)
    feeds = []
    for index in range(count):
        if case.is_text:
            image = render_text(case.size, generator)
        else:
            image = crop_image(image_names[index % len(image_names)], case.size, generator)
        pixels = (np.asarray(image, np.float32) - case.mean) / case.std
        feeds.append({case.input_name: np.array([pixels.transpose(2, 0, 1)], np.float32)})
    return feeds


class FeedReader(quantization.CalibrationDataReader):
    def __init__(self, feeds: Sequence[Feed]) -> None:
        self._feeds = iter(feeds)

    def get_next(self) -> Feed | None:
        return next(self._feeds, None)


def quantize_with_onnxruntime(source: Path, output: Path, feeds: list[Feed], method: str) -> None:
    """Use the recommended preprocessing, and the opset that per-channel scales need."""
    model = onnx.load(source)
    if model.opset_import[0].version < 13:
        model = onnx.version_converter.convert_version(model, 13)
    prepared = output.with_suffix(".prepared.onnx")
    onnx.save(model, prepared)
    quantization.quant_pre_process(prepared, prepared, skip_symbolic_shape=True)
    quantization.quantize_static(
        prepared,
        output,
        FeedReader(feeds),
        per_channel=True,
        calibrate_method=quantization.CalibrationMethod[method],
    )
    prepared.unlink()


def run_onnxruntime(path: Path, feeds: Sequence[Feed], *, fuse: bool = True) -> np.ndarray:
    """Return all outputs as one vector. Unfused QDQ nodes run in float, and cannot saturate."""
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    options.log_severity_level = 3
    options.add_session_config_entry("session.disable_quant_qdq", "0" if fuse else "1")
    session = onnxruntime.InferenceSession(path, options)
    return np.concatenate([x.ravel() for feed in feeds for x in session.run(None, feed)])


def measure_case(name: str, options: argparse.Namespace, directory: Path) -> list[str]:
    source = DATA_DIRECTORY / "models" / f"{name}.onnx"
    image_names = np.roll(_IMAGE_NAMES, options.seed).tolist()
    split = _CALIBRATION_IMAGE_COUNT
    test_feeds = make_feeds(
        CASES[name], image_names[split:], _TEST_FEED_COUNT, 2 * options.seed + 1
    )
    feeds = make_feeds(CASES[name], image_names[:split], options.count, 2 * options.seed)
    expected = run_onnxruntime(source, test_feeds)

    def measure_error(path: Path, *, fuse: bool) -> float:
        actual = run_onnxruntime(path, test_feeds, fuse=fuse)
        return float(np.linalg.norm(actual - expected) / np.linalg.norm(expected))

    baseline_errors = []
    for method in options.methods:
        path = directory / f"{name}.{options.seed}.{options.count}.{method}.onnx"
        if not path.exists():
            quantize_with_onnxruntime(source, path, feeds, method)
        baseline_errors.append(measure_error(path, fuse=False))

    path = directory / f"{name}.ulna.onnx"
    start = time.perf_counter()
    report = ulna.quantize(source, path, feeds, threads=options.threads)
    seconds = time.perf_counter() - start
    onnx.checker.check_model(path, full_check=True)
    error = measure_error(path, fuse=True)
    return [
        name,
        *(f"{x:.2%}" for x in (*baseline_errors, error)),
        f"{error / min(baseline_errors):.2f}" if baseline_errors else "",
        f"{len(report.float_layers)} of {len(report.layers)}",
        f"{report.candidate.size_bytes / report.reference.size_bytes:.0%}",
        f"{report.reference.seconds / report.candidate.seconds:.2f}",
        format_duration(seconds),
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", choices=CASES, default=list(CASES))
    parser.add_argument("--methods", nargs="*", choices=_METHODS, default=_METHODS)
    parser.add_argument("--count", type=int, default=32, help="the number of calibration feeds")
    parser.add_argument("--seed", type=int, default=0, help="selects the images and the crops")
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("--directory", type=Path, help="keeps the models, and reuses the baselines")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as temporary_directory:
        directory = options.directory or Path(temporary_directory)
        directory.mkdir(parents=True, exist_ok=True)
        rows = [measure_case(name, options, directory) for name in options.models]
    columns = [*options.methods, "Ulna", "ratio", "float layers", "size", "speedup", "duration"]
    print(format_table(["model", *(f">{column}" for column in columns)], rows))


if __name__ == "__main__":
    main()
