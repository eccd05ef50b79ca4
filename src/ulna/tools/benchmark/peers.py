"""Adapters for other engines, each of which uses the engine's fastest documented call path."""

import ctypes
import os
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Final, NamedTuple

import numpy as np

from ulna._text import escape_control_characters
from ulna.errors import BackendError, InputError
from ulna.formats.file import ModelFile
from ulna.ir.types import FLOAT32, Array
from ulna.tools.io.random_inputs import Feed

_MAX_ERROR_LENGTH: Final = 240

type Inference = Callable[[], Sequence[Array]]
"""Runs once, from NumPy arrays to new NumPy arrays in the order of the model's outputs."""
type Runner = Callable[[Feed], Inference]
"""Binds a feed to a loaded model, so that arranging the arguments is not timed."""


def create_onnxruntime_runner(
    model: Path | bytes,
    example_feed: Feed,
    threads: int,
    use_default_precision: bool = False,
    *,
    exact: bool = False,
) -> Runner:
    """`exact` selects slower int8 kernels; the default ones saturate on some processors."""
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    options.log_severity_level = 4
    if exact:
        options.add_session_config_entry("session.x64quantprecision", "1")
    session = onnxruntime.InferenceSession(model, options, ["CPUExecutionProvider"])
    output_names = [output.name for output in session.get_outputs()]
    return lambda feed: partial(session.run, output_names, feed)


def create_litert_runner(
    model: Path | bytes, example_feed: Feed, threads: int, use_default_precision: bool = False
) -> Runner:
    from ai_edge_litert.interpreter import Interpreter

    content = model if isinstance(model, bytes) else model.read_bytes()
    interpreter = Interpreter(model_content=content, num_threads=threads)
    input_details = interpreter.get_input_details()
    for details, array in zip(input_details, example_feed.values(), strict=True):
        if tuple(details["shape"]) != array.shape:
            interpreter.resize_tensor_input(details["index"], array.shape)
    interpreter.allocate_tensors()
    input_indices = [details["index"] for details in input_details]
    output_indices = [details["index"] for details in interpreter.get_output_details()]

    def run_inference(inputs: Sequence[tuple[int, Array]]) -> list[Array]:
        for index, array in inputs:
            interpreter.set_tensor(index, array)
        interpreter.invoke()
        return [interpreter.get_tensor(index) for index in output_indices]

    return lambda feed: partial(run_inference, list(zip(input_indices, feed.values(), strict=True)))


def create_openvino_runner(
    model: Path, example_feed: Feed, threads: int, use_default_precision: bool = False
) -> Runner:
    """OpenVINO's default precision is bfloat16 or float16 if the processor supports it."""
    # OpenVINO's converter sends telemetry only if it can import this module.
    sys.modules.setdefault("openvino_telemetry", None)  # type: ignore[arg-type]
    import openvino

    core = openvino.Core()
    network = core.read_model(model)
    network.reshape({index: list(array.shape) for index, array in enumerate(example_feed.values())})
    settings: dict[str, int | str] = {"INFERENCE_NUM_THREADS": threads}
    if not use_default_precision:
        settings["INFERENCE_PRECISION_HINT"] = "f32"
    request = core.compile_model(network, "CPU", settings).create_infer_request()

    def run_inference(inputs: list[Array]) -> list[Array]:
        return list(request.infer(inputs, share_inputs=True).values())

    return lambda feed: partial(run_inference, list(feed.values()))


def create_mnn_runner(
    model: Path, example_feed: Feed, threads: int, use_default_precision: bool = False
) -> Runner:
    """Only models with one float input and one float output are supported."""
    import MNN

    with tempfile.TemporaryDirectory() as directory:
        network = MNN.Interpreter(str(_convert_to_mnn(model, Path(directory))))
    precision = "normal" if use_default_precision else "high"
    settings = {"backend": "CPU", "numThread": threads, "precision": precision}
    session = network.createSession(settings)
    (example_input,) = example_feed.values()
    input_tensor = network.getSessionInput(session)
    network.resizeTensor(input_tensor, example_input.shape)
    network.resizeSession(session)
    output_tensor = network.getSessionOutput(session)

    def wrap_array(array: Array) -> MNN.Tensor:
        return MNN.Tensor(array.shape, MNN.Halide_Type_Float, array, MNN.Tensor_DimensionType_Caffe)

    output_buffer = np.zeros(output_tensor.getShape(), FLOAT32)
    host_output = wrap_array(output_buffer)

    def run_inference(array: Array) -> list[Array]:
        input_tensor.copyFrom(wrap_array(array))
        network.runSession(session)
        output_tensor.copyToHostTensor(host_output)
        return [host_output.getNumpyData().copy()]

    return lambda feed: partial(run_inference, *feed.values())


def _convert_to_mnn(model: Path, output_directory: Path) -> Path:
    output_path = output_directory / "model.mnn"
    # The `mnnconvert` command sends telemetry; the function that it wraps does not.
    command = [sys.executable, "-P", "-c", "import sys, _tools; _tools.mnnconvert(sys.argv)"]
    command += ["-f", "ONNX", "--modelFile", str(model.absolute()), "--MNNModel", str(output_path)]
    subprocess.run(command, cwd=output_directory, capture_output=True, check=False)
    if not output_path.exists():
        raise BackendError("mnnconvert rejected the file")
    return output_path


class Peer(NamedTuple):
    """An engine that Ulna is compared with."""

    title: str
    package: str
    formats: tuple[str, ...]
    create_runner: Callable[[Path, Feed, int, bool], Runner]
    """Takes the model, an example feed, the thread count, and `use_default_precision`.

    If the last is false, the engine must compute in the dtypes that the file declares.
    """


PEERS: Final[Mapping[str, Peer]] = {
    "onnxruntime": Peer("ONNX Runtime", "onnxruntime", ("ONNX",), create_onnxruntime_runner),
    "litert": Peer("LiteRT", "ai-edge-litert", ("TFLite",), create_litert_runner),
    "openvino": Peer("OpenVINO", "openvino", ("ONNX", "TFLite"), create_openvino_runner),
    "mnn": Peer("MNN", "mnn", ("ONNX",), create_mnn_runner),
}


def get_peer(name: str) -> Peer:
    if name not in PEERS:
        raise InputError(f"there is no engine {name!r}; choose from {', '.join(PEERS)}")
    return PEERS[name]


def get_native_peer_name(file: ModelFile) -> str:
    """Return the engine whose outputs define the semantics of the file's format."""
    return "litert" if file.is_tflite else "onnxruntime"


def get_model_format(file: ModelFile) -> str:
    return "TFLite" if file.is_tflite else "ONNX"


@contextmanager
def isolate_peer(peer: Peer, file: ModelFile) -> Iterator[None]:
    """Discard what `peer` prints, and convert any exception that it raises to `BackendError`."""
    if get_model_format(file) not in peer.formats:
        raise BackendError(f"{peer.title} does not read {get_model_format(file)} files")
    try:
        with _discard_native_output():
            yield
    except ImportError as error:
        raise BackendError(
            f"{peer.title} cannot be imported: {error}\n  help: pip install {peer.package}"
        ) from error
    except Exception as error:
        reason = escape_control_characters(" ".join(str(error).split()))
        if len(reason) > _MAX_ERROR_LENGTH:
            reason = "..." + reason[-_MAX_ERROR_LENGTH:].partition(" ")[2]
        raise BackendError(f"{peer.title} cannot run the model: {reason}") from error


@contextmanager
def _discard_native_output() -> Iterator[None]:
    """Redirect file descriptors 1 and 2, since native code bypasses `sys.stdout`."""
    sys.stdout.flush()
    duplicates = {descriptor: os.dup(descriptor) for descriptor in (1, 2)}
    with Path(os.devnull).open("w") as null_device:
        for descriptor in duplicates:
            os.dup2(null_device.fileno(), descriptor)
    try:
        yield
    finally:
        if os.name == "posix":
            ctypes.CDLL(None).fflush(None)
        for descriptor, duplicate in duplicates.items():
            os.dup2(duplicate, descriptor)
            os.close(duplicate)
