"""Fetch and export the transformer and speech benchmark set: `export_transformers DIRECTORY`.

It needs the `export` dependency group, which includes PyTorch. Each PyTorch model is written by
both exporters with dynamic dimensions, in float32 and dynamically quantized. `index.tsv` lists a
case for each file and input size, and names the `.npz` file that holds the case's input feeds.
"""

import argparse
import csv
import shutil
import wave
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
import transformers
from huggingface_hub import hf_hub_download
from onnxruntime.quantization import QuantType, quantize_dynamic
from PIL import Image

FEED_COUNT = 3
"""The number of distinct feeds per case. Repeating one input would inflate cache hit rates."""
OPSET_VERSION = 18
_IMAGE_NAMES = ("parrot.jpg", "owl.jpg", "pets.jpg")

type Feed = dict[str, np.ndarray]
type FeedFactory = Callable[[Path, int], Feed]
"""Takes the directory of sample inputs and the index of the feed."""


def make_token_factory(batch_size: int, length: int) -> FeedFactory:
    """Random token ids. All sequences but the first are padded by up to a quarter of `length`."""

    def make_feed(_: Path, index: int) -> Feed:
        generator = np.random.default_rng(index)
        lengths = length - generator.integers(0, length // 4, (batch_size, 1))
        lengths[0] = length
        mask = (np.arange(length) < lengths).astype(np.int64)
        token_ids = generator.integers(1000, 20000, (batch_size, length))
        return {"input_ids": token_ids * mask, "attention_mask": mask}

    return make_feed


def make_image_factory(height: int, width: int) -> FeedFactory:
    def make_feed(input_directory: Path, index: int) -> Feed:
        image = Image.open(input_directory / _IMAGE_NAMES[index]).convert("RGB")
        pixels = np.asarray(image.resize((width, height)), np.float32) / 127.5 - 1
        return {"pixel_values": pixels.transpose(2, 0, 1)[None].copy()}

    return make_feed


def read_speech(input_directory: Path, index: int) -> np.ndarray:
    with wave.open(str(input_directory / "speech.wav")) as recording:
        samples = np.frombuffer(recording.readframes(recording.getnframes()), np.int16)
    return samples[4000 * index :].astype(np.float32) / 32768


def make_waveform_feed(input_directory: Path, index: int) -> Feed:
    samples = read_speech(input_directory, index)[:32000]
    return {"input_values": ((samples - samples.mean()) / samples.std())[None]}


def make_spectrogram_feed(input_directory: Path, index: int) -> Feed:
    extractor = transformers.WhisperFeatureExtractor()
    samples = read_speech(input_directory, index)
    return dict(extractor(samples, sampling_rate=16000, return_tensors="np"))


def make_piper_feed(_: Path, index: int) -> Feed:
    """The noise scales are zero, so that all engines compute the same waveform."""
    phoneme_ids = np.random.default_rng(index).integers(14, 60, (1, 64))
    phoneme_ids[:, 1::2] = 0
    return {
        "input": phoneme_ids,
        "input_lengths": np.int64([64]),
        "scales": np.float32([0, 1, 0]),
    }


def make_kokoro_feed(_: Path, index: int) -> Feed:
    generator = np.random.default_rng(index)
    return {
        "input_ids": np.pad(generator.integers(43, 100, (1, 20)), [(0, 0), (1, 1)]),
        "style": generator.normal(0, 0.1, (1, 256)).astype(np.float32),
        "speed": np.float32([1]),
    }


@dataclass(frozen=True)
class TorchModel:
    repository: str
    class_name: str
    """The `transformers` class that loads it."""
    dynamic_axes: Mapping[int, str]
    """Of every input."""
    feed_factories: Mapping[str, FeedFactory]
    """By the label of the input size."""
    output_names: tuple[str, ...] = ("last_hidden_state",)
    submodule: str = ""


_BATCH = {0: "batch"}
_SEQUENCE = {0: "batch", 1: "sequence"}
TORCH_MODELS = {
    "e5-small": TorchModel(
        "intfloat/e5-small-v2", "AutoModel", _SEQUENCE, {"32x64": make_token_factory(32, 64)}
    ),
    "bert-base": TorchModel(
        "google-bert/bert-base-uncased",
        "AutoModel",
        _SEQUENCE,
        {str(length): make_token_factory(1, length) for length in (16, 128, 512)},
    ),
    "vit-base": TorchModel(
        "google/vit-base-patch16-224",
        "AutoModelForImageClassification",
        _BATCH,
        {"224": make_image_factory(224, 224)},
        ("logits",),
    ),
    "whisper-base-encoder": TorchModel(
        "openai/whisper-base",
        "AutoModel",
        _BATCH,
        {"30s": make_spectrogram_feed},
        submodule="encoder",
    ),
    "wav2vec2-base": TorchModel(
        "facebook/wav2vec2-base-960h",
        "AutoModelForCTC",
        _SEQUENCE,
        {"2s": make_waveform_feed},
        ("logits",),
    ),
    "detr-resnet-50": TorchModel(
        "facebook/detr-resnet-50",
        "AutoModelForObjectDetection",
        {0: "batch", 2: "height", 3: "width"},
        {"480x640": make_image_factory(480, 640)},
        ("logits", "pred_boxes"),
    ),
}
ONNX_MODELS = {
    "piper": (
        "rhasspy/piper-voices",
        "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx",
        make_piper_feed,
    ),
    "kokoro": ("onnx-community/Kokoro-82M-v1.0-ONNX", "onnx/model.onnx", make_kokoro_feed),
}


class PositionalAdapter(torch.nn.Module):
    """Gives a Hugging Face model the positional inputs and tuple output that exporters take."""

    def __init__(self, model: TorchModel, input_names: list[str]) -> None:
        super().__init__()
        module = getattr(transformers, model.class_name).from_pretrained(model.repository)
        self.module = module.get_submodule(model.submodule)
        self.input_names = input_names
        self.output_names = model.output_names

    def forward(self, *inputs: torch.Tensor) -> tuple[torch.Tensor, ...]:
        outputs = self.module(**dict(zip(self.input_names, inputs, strict=True)))
        return tuple(outputs[name] for name in self.output_names)


def export_model(model: TorchModel, feed: Feed, path: Path, *, dynamo: bool) -> None:
    # The dynamo exporter specializes a dimension whose example size is 1.
    inputs = tuple(torch.from_numpy(np.concatenate([x[:1], x[:1]])) for x in feed.values())
    if dynamo:
        axes = dict.fromkeys(model.dynamic_axes, torch.export.Dim.DYNAMIC)
        options = {"dynamic_shapes": ((axes,) * len(inputs),), "external_data": False}
    else:
        options = {"dynamic_axes": {name: dict(model.dynamic_axes) for name in feed}}
    torch.onnx.export(
        PositionalAdapter(model, list(feed)).eval(),
        inputs,
        path,
        input_names=list(feed),
        output_names=list(model.output_names),
        opset_version=OPSET_VERSION,
        dynamo=dynamo,
        **options,
    )


def save_feeds(path: Path, make_feed: FeedFactory, input_directory: Path) -> Feed:
    """Store each input's arrays stacked along a new first axis, and return the first feed."""
    feeds = [make_feed(input_directory, index) for index in range(FEED_COUNT)]
    np.savez(path, **{name: np.stack([feed[name] for feed in feeds]) for name in feeds[0]})
    return feeds[0]


def write_torch_model(name: str, directory: Path, input_directory: Path) -> Iterator[list[str]]:
    """Write the model's missing files, and yield its rows of the index."""
    model = TORCH_MODELS[name]
    feed_names = [f"{name}.{label}.npz" for label in model.feed_factories]
    for feed_name, make_feed in zip(feed_names, model.feed_factories.values(), strict=True):
        feed = save_feeds(directory / feed_name, make_feed, input_directory)
    for exporter in ("torchscript", "dynamo"):
        float_path = directory / f"{name}.{exporter}.onnx"
        int8_path = directory / f"{name}.{exporter}.int8.onnx"
        if not float_path.exists():
            export_model(model, feed, float_path, dynamo=exporter == "dynamo")
        if not int8_path.exists():
            quantize_dynamic(float_path, int8_path, ["MatMul", "Gemm"], weight_type=QuantType.QInt8)
        for feed_name in feed_names:
            yield [float_path.name, "transformer", feed_name, model.repository]
            yield [int8_path.name, "dynamic-int8", feed_name, model.repository]


def write_onnx_model(name: str, directory: Path, input_directory: Path) -> Iterator[list[str]]:
    repository, file_name, make_feed = ONNX_MODELS[name]
    shutil.copyfile(hf_hub_download(repository, file_name), directory / f"{name}.onnx")
    save_feeds(directory / f"{name}.npz", make_feed, input_directory)
    yield [f"{name}.onnx", "transformer", f"{name}.npz", repository]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("directory", type=Path)
    parser.add_argument("--inputs", type=Path, default=Path("../shared/inputs"))
    parser.add_argument("--only", nargs="+", default=[*TORCH_MODELS, *ONNX_MODELS])
    arguments = parser.parse_args()
    arguments.directory.mkdir(parents=True, exist_ok=True)
    rows = [["file", "class", "feeds", "source"]]
    for name in arguments.only:
        write_model = write_torch_model if name in TORCH_MODELS else write_onnx_model
        rows += write_model(name, arguments.directory, arguments.inputs)
    with (arguments.directory / "index.tsv").open("w", newline="") as index_file:
        csv.writer(index_file, delimiter="\t").writerows(rows)


if __name__ == "__main__":
    main()
