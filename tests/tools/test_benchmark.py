"""The benchmark method, and the scripts that use it."""

import shutil
from functools import partial
from importlib.util import find_spec
from xml.etree import ElementTree

import numpy as np
import pytest

import ulna
from benchmarks import cases, models, startup, workloads
from benchmarks.results import CaseResult, Report
from tests import data
from tests.cli.command import make_conv_chain, save_model
from tests.onnx import make
from ulna.tools.benchmark import comparison, peers
from ulna.tools.benchmark.comparison import BenchmarkConfig, BenchmarkResult
from ulna.tools.io import random_inputs

MINIMAL_CONFIG = BenchmarkConfig(rounds=2, seconds_per_round=0)
MINIMAL_OPTIONS = "--rounds=1", "--round-seconds=0"


def test_engines_are_interleaved_and_feeds_cycle():
    log = []
    calls = {
        name: [partial(log.append, f"{name[0]}{index}") for index in range(3)]
        for name in ("ulna", "peer")
    }
    comparison.time_interleaved(calls, 1, MINIMAL_CONFIG)
    assert " ".join(log) == "u0 u1 u2 u0 p0 p1 p2 p0 u1 u2 u0 u1 p1 p2 p0 p1"


def test_exhausted_time_budget_leaves_two_rounds():
    config = BenchmarkConfig(seconds_per_round=0, min_calls_per_round=1, time_budget_seconds=0)
    assert len(comparison.time_interleaved({"ulna": [list]}, 1, config).latencies) == 2


def test_ratio_is_to_fastest_peer_and_mean_is_geometric():
    timings = [
        BenchmarkResult({"ulna": 1, "onnxruntime": seconds, "litert": 9}, []) for seconds in (2, 8)
    ]
    results = [CaseResult(f"<a|{index}>", "float", timing) for index, timing in enumerate(timings)]
    report = Report(results, threads=1)

    assert "a geometric mean of 4.00 over 2; the lowest is 2.00" in str(report)
    assert r"| \<a\|1\> | 1.00 s | 8.00 s | 9.00 s | 8.00 |" in report.format_markdown()
    chart = ElementTree.fromstring(report.format_svg())
    longer, shorter = (float(bar.get("width")) for bar in chart.findall("{*}rect"))
    assert longer == pytest.approx(4 * shorter, rel=0.01)
    assert "<a|0>" in [element.text for element in chart.findall("{*}text")]


@pytest.mark.parametrize("name", peers.PEERS)
def test_each_peer_computes_in_float32(name):
    if name in ("openvino", "mnn") and not find_spec({"mnn": "MNN"}.get(name, name)):
        pytest.skip(f"`make peers` installs {name}")
    path = data.get_path("mlperf_vww_96_float.tflite" if name == "litert" else "mnist.onnx")
    model = ulna.load(path, threads=1)
    feeds = [random_inputs.make_random_feed(model, seed) for seed in range(2)]

    bind_feed = peers.PEERS[name].create_runner(path, feeds[0], 1, use_default_precision=False)

    outputs = [bind_feed(feed)() for feed in feeds]  # A reused output buffer would be overwritten.
    for feed, (actual,) in zip(feeds, outputs, strict=True):
        np.testing.assert_allclose(actual, model(*feed.values()), atol=1e-3)  # bfloat16 fails this.


def test_incorrect_outputs_are_not_timed(tmp_path, monkeypatch):
    case = make_conv_chain()
    path = save_model(tmp_path, case)
    other_path = save_model(tmp_path, make_conv_chain(["one"]), "other.onnx")
    model = ulna.load(path)
    incorrect_peer = peers.PEERS["openvino"]._replace(
        create_runner=lambda _, *arguments: peers.create_onnxruntime_runner(other_path, *arguments)
    )
    monkeypatch.setitem(peers.PEERS, "openvino", incorrect_peer)
    run_benchmark = partial(comparison.run_benchmark, model, path, [case.feed])

    result = run_benchmark(["onnxruntime", "openvino"], MINIMAL_CONFIG)
    assert result.fastest_peer == "onnxruntime"
    assert list(result.skipped_peers) == ["openvino"]

    def run_with_offset(*arguments, run_model=model.run):
        return {name: output + 1 for name, output in run_model(*arguments).items()}

    monkeypatch.setattr(model, "run", run_with_offset)
    with pytest.raises(comparison.OutputMismatchError, match="first diverge"):
        run_benchmark(["onnxruntime"], MINIMAL_CONFIG)

    config = BenchmarkConfig(rounds=1, seconds_per_round=0, reduced_precision=True)
    errors = run_benchmark(["onnxruntime"], config).relative_errors
    output = model(*case.feed.values())
    expected_error = pytest.approx(np.sqrt(output.size) / np.linalg.norm(output), rel=1e-3)
    assert errors == {"ulna": expected_error, "onnxruntime": 0}


def test_directory_without_index_runs_and_invalid_model_fails_it(tmp_path, capsys):
    for name in "mnist.onnx", "mlperf_resnet8_int8.tflite":
        shutil.copyfile(data.get_path(name), tmp_path / name)
    (tmp_path / "broken.onnx").touch()
    options = ["--against=onnxruntime,litert", *MINIMAL_OPTIONS]

    with pytest.raises(SystemExit, match=r"broken\.onnx"):
        models.main([str(tmp_path), *options, "--markdown", str(tmp_path / "table.md")])

    stdout = capsys.readouterr().out
    assert "float: a geometric mean" in stdout
    assert "quantized: a geometric mean" in stdout
    assert "| mnist.onnx |" in (tmp_path / "table.md").read_text()


def test_index_lists_one_model_with_several_feed_files(tmp_path, capsys):
    operand = make.make_dynamic(make.make_random_array(1, 4))
    path = save_model(tmp_path, make.make_single_node_model("Neg", operand))
    rows = ["file\tclass\tfeeds"]
    for width in 4, 9:
        np.savez(tmp_path / f"model.{width}.npz", x0=make.make_random_array(3, 1, width))
        rows.append(f"model.onnx\tunary\tmodel.{width}.npz")
    (tmp_path / "index.tsv").write_text("\n".join(rows))

    _, case = cases.list_cases(tmp_path)
    options = "--against=onnxruntime", "--precision=float16", "--only=unary", "--exclude=[4]"
    models.main([str(tmp_path), *options, *MINIMAL_OPTIONS])

    feeds = case.make_feeds(ulna.load(path))
    np.testing.assert_equal([feed["x0"] for feed in feeds], np.load(case.feeds_path)["x0"])
    header, row, separator, *_ = capsys.readouterr().out.strip().splitlines()
    assert "Ulna error" in header
    assert row.startswith("model.onnx [9]")
    assert not separator


@pytest.mark.parametrize(
    "name", ["mobilenetv2_100.onnx", "mlperf_resnet8_int8.tflite", "silero_vad.onnx"]
)
def test_index_gives_distinct_feeds_of_the_declared_type(name):
    (case,) = (case for case in cases.list_cases(data.get_path(name).parent) if case.name == name)
    model = ulna.load(case.path, threads=1)

    feeds = case.make_feeds(model)

    assert len({next(iter(feed.values())).tobytes() for feed in feeds}) == cases.FEED_COUNT
    for input_name, expected in data.make_feed(name, model.inputs).items():
        actual = feeds[0][input_name]
        assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype)
        if case.input_source != "speech" or input_name != "input":
            np.testing.assert_allclose(actual, expected, atol=1e-5)


def test_workloads_are_selected_by_name(capsys):
    workloads.main(["--only", "softmax, small", "submit, small", *MINIMAL_OPTIONS])
    stdout = capsys.readouterr().out
    assert "layers: a geometric mean" in stdout
    assert "interfaces: a geometric mean" in stdout


def test_startup_is_relative_to_onnx_runtime(tmp_path, capsys):
    startup.main([str(save_model(tmp_path, make_conv_chain(["only"]))), "--rounds=1"])
    _, baseline_row, cold_row, warm_row, compiled_row = capsys.readouterr().out.splitlines()
    assert baseline_row.count("1.00x") == 2
    assert "empty cache" in cold_row
    assert "warm cache" in warm_row
    assert ".ulna" in compiled_row
