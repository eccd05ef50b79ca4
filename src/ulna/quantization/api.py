"""`ulna.quantize`."""

import dataclasses
import os
from collections.abc import Collection, Iterable, Mapping
from pathlib import Path
from typing import Final, Literal, get_args

from ulna.errors import InputError, UnsupportedError
from ulna.quantization import files
from ulna.quantization.calibration import CalibrationData
from ulna.quantization.comparison import LoadedModel, compare_models
from ulna.quantization.feed_files import Feed, FeedFiles
from ulna.quantization.folding import extract_layers
from ulna.quantization.graph import OnnxGraph
from ulna.quantization.layers import Layer
from ulna.quantization.report import ComparisonReport, to_decibels
from ulna.quantization.static import quantize_static
from ulna.quantization.weight_only import quantize_blockwise, quantize_dynamic
from ulna.runtime.model import Model, load

type Mode = Literal["static", "dynamic", "blockwise"]

_BLOCK_SIZES: Final = (16, 32, 64, 128, 256)
"""Those that ONNX Runtime's MatMulNBits accepts."""


def quantize(
    source: str | os.PathLike[str],
    destination: str | os.PathLike[str],
    calibration: Iterable[Feed] | str | os.PathLike[str] | None = None,
    *,
    mode: Mode = "static",
    float_budget: float = 0.15,
    exclude: Collection[str] = (),
    bits: int = 4,
    block_size: int = 32,
    threads: int | None = None,
) -> ComparisonReport:
    """Quantize the float ONNX model `source`, write it to `destination`, and compare the two.

    `calibration` is an iterable of dicts by input name, which is read once, or a directory of
    .npy or .npz files. The "static" mode requires it; the others use it only for the report.
    The most sensitive layers stay in float, up to the fraction `float_budget` of the estimated
    float time, as do the nodes named in `exclude`. `bits` and `block_size` apply to "blockwise".
    """
    _validate_options(mode, float_budget, bits, block_size)
    source_path = _to_path(source, "source")
    destination_path = _to_path(destination, "destination")
    float_model = load(source_path, threads=threads, cache=False)
    files.validate_destination(source_path, destination_path)
    graph = files.read_float_graph(source_path)
    layers = _select_layers(graph, mode, exclude, source_path)
    data = _open_calibration(calibration, float_model)

    sensitivities: dict[Layer, float] = {}
    if mode == "static":
        if data is None:
            raise InputError(
                "static quantization requires calibration data\n"
                "  help: pass typical inputs, or use the mode 'dynamic' or 'blockwise'"
            )
        graph, sensitivities = quantize_static(graph, layers, data, float_budget, threads)
    else:
        for _ in data or ():
            pass  # Iteration validates the feeds, and retains some for the report.
        if mode == "dynamic":
            graph = quantize_dynamic(graph, layers)
        else:
            graph = quantize_blockwise(graph, layers, bits, block_size)

    with files.stage_model(graph.to_proto(), destination_path) as staged_path:
        report = compare_models(
            LoadedModel(source_path, float_model),
            LoadedModel(staged_path, load(staged_path, threads=threads, cache=False)),
            data.retained_feeds if data else [],
        )
    return _complete_report(report, destination_path, sensitivities)


def _validate_options(mode: str, float_budget: float, bits: int, block_size: int) -> None:
    modes = get_args(Mode.__value__)
    if mode not in modes:
        raise InputError(f"mode must be one of {modes}, not {mode!r}")
    if not isinstance(float_budget, int | float) or not 0 <= float_budget < 1:
        raise InputError(f"float_budget must be at least 0 and less than 1, not {float_budget!r}")
    if not isinstance(bits, int) or bits not in (4, 8):
        raise InputError(f"bits must be 4 or 8, not {bits!r}")
    if not isinstance(block_size, int) or block_size not in _BLOCK_SIZES:
        raise InputError(f"block_size must be one of {_BLOCK_SIZES}, not {block_size!r}")


def _to_path(value: object, parameter: str) -> Path:
    if not isinstance(value, str | os.PathLike):
        raise InputError(f"{parameter} must be a path, not {type(value).__name__}")
    return Path(value)


def _select_layers(
    graph: OnnxGraph, mode: Mode, exclude: Collection[str], source_path: Path
) -> list[Layer]:
    if isinstance(exclude, str):
        raise InputError(f"exclude must be a list of layer names, not {exclude!r}")
    layers = extract_layers(graph)
    if unknown_names := set(exclude) - {layer.name for layer in layers}:
        raise InputError(
            f"exclude names {sorted(unknown_names)}, which are not quantizable layers\n"
            "  help: use the names in the report's first column, or in its JSON form"
        )
    layers = [
        x for x in layers if x.name not in exclude and (mode == "static" or not x.kernel_shape)
    ]
    if not layers:
        op_types = "Conv, ConvTranspose, Gemm and MatMul" if mode == "static" else "Gemm and MatMul"
        raise UnsupportedError(
            f"cannot quantize {source_path.name}: it has no layer to quantize; the mode {mode!r} "
            f"applies to {op_types} nodes with constant float32 weights, outside subgraphs"
        )
    return layers


def _open_calibration(
    calibration: Iterable[Feed] | str | os.PathLike[str] | None, model: Model
) -> CalibrationData | None:
    if calibration is None:
        return None
    if isinstance(calibration, str | os.PathLike):
        return CalibrationData(FeedFiles(model, [str(Path(calibration).absolute())]), model)
    return CalibrationData(calibration, model)


def _complete_report(
    report: ComparisonReport, destination_path: Path, sensitivities: Mapping[Layer, float]
) -> ComparisonReport:
    isolated = {layer.name: to_decibels(error) for layer, error in sensitivities.items()}
    return dataclasses.replace(
        report,
        candidate=dataclasses.replace(report.candidate, path=str(destination_path)),
        layers=[
            dataclasses.replace(x, isolated_snr_db=isolated.get(x.name)) for x in report.layers
        ],
    )
