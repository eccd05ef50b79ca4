"""The rows that `ulna batch` writes."""

import json
import os
import pty
import subprocess
import sys
import threading
from contextlib import suppress

import numpy as np
import pyarrow.parquet as pq
import pytest
from PIL import Image

import ulna
from tests import data
from tests.batch import jobs
from tests.batch.jobs import SCALE_OPTION, SUFFIXES
from tests.cli import command
from tests.onnx import make
from tests.tools.stateful_model import load_accumulator_model
from ulna.tools.batch import parquet
from ulna.tools.batch.job import Job
from ulna.tools.io.feeds import InputLoader


@pytest.fixture(params=SUFFIXES)
def output(request, tmp_path):
    return tmp_path / f"таблица 1{request.param}"


def run_for_rows(model, source, output, *options):
    command.run_for_text("batch", model, source, "-o", output, *options)
    return jobs.read_rows(output)


def write_arrays(directory, **arrays):
    (source := directory / "arrays").mkdir()
    for name, array in arrays.items():
        np.save(source / name, array)
    return source


def test_each_image_has_a_row(tmp_path, output):
    rows = run_for_rows(
        jobs.write_model(tmp_path), jobs.write_images(tmp_path, 20), output, *SCALE_OPTION
    )
    assert rows == jobs.make_expected_rows(20)


def test_unreadable_file_has_an_error_row(tmp_path, output):
    source = jobs.write_images(tmp_path, 2)
    (source / "cut.png").write_bytes((source / "00000.png").read_bytes()[:60])
    (source / "empty.jpg").touch()
    (source / "link.png").symlink_to("absent.png")
    (source / "notes.txt").write_text("not an image")
    os.mkfifo(source / "pipe.png")
    np.save(source / "small.npy", np.zeros(3, np.float32))

    summary = command.run_for_json(
        "batch", jobs.write_model(tmp_path), source, "-o", output, *SCALE_OPTION
    )

    rows = jobs.read_rows(output)
    assert (summary["written"], summary["failed"]) == (8, 6)
    assert rows[:2] == jobs.make_expected_rows(2)
    causes = "truncated", "not an image", "No such file", "not an image", "regular", "shape"
    for row, cause in zip(rows[2:], causes, strict=True):
        assert cause in row["error"]
        assert row["y0"] is None


def test_unusual_file_names_round_trip(tmp_path, output):
    source = jobs.write_images(tmp_path, 1)
    names = ['a "b",\\c\n.png', "-x=1.png", "фото\u2028🙂.PNG", "no suffix", "in/ner/00000.png"]
    escaped_names = {os.fsdecode(b"caf\xe9.png"): r"caf\xe9.png", r"caf\xe9.png": r"caf\x5cxe9.png"}
    for name in *names, *escaped_names, ".hidden.png", ".git/00000.png":
        (source / name).parent.mkdir(parents=True, exist_ok=True)
        os.link(source / "00000.png", source / name)
    (source / "in/cycle").symlink_to(source)
    (source / "linked").symlink_to(source / "in/ner")

    for _ in "initial", "resumed":
        rows = run_for_rows(jobs.write_model(tmp_path), source, output, *SCALE_OPTION)
        files = "00000.png", "linked/00000.png", *names, *escaped_names.values()
        assert sorted(row["file"] for row in rows) == sorted(files)
        assert not any(row["error"] for row in rows)


def test_output_inside_input_directory_is_excluded(tmp_path, output):
    source = jobs.write_images(tmp_path, 3)
    for _ in "initial", "resumed":
        rows = run_for_rows(jobs.write_model(tmp_path), source, source / output.name, *SCALE_OPTION)
        assert rows == jobs.make_expected_rows(3)


def test_outputs_of_every_type_are_written(tmp_path, output):
    nodes = [
        make.make_node("Cast", "x", "file", to=10),
        make.make_node("Greater", "x limit", "error"),
        make.make_node("ReduceSum", "x", "sum", keepdims=0),
        make.make_node("NonZero", "error", "where"),
        make.make_node("SequenceConstruct", "x x", "both"),
    ]
    operands = {
        "x": make.make_dynamic(make.make_random_array(2)),
        "limit": make.make_constant(1, np.float32),
    }
    case = make.make_model(nodes, operands, ["file", "error", "sum", "where", "both"])
    source = write_arrays(tmp_path, a=np.float32([0.5, 2, np.inf]), b=np.float32([-1]))

    first, second = run_for_rows(command.save_model(tmp_path, case), source, output)

    is_json = output.suffix == ".jsonl"
    infinity = "inf" if is_json else np.inf
    assert (first["file_"], first["sum"]) == ([0.5, 2, infinity], infinity)
    assert (first["error_"], first["where"]) == ([False, True, True], [[1, 2]])
    assert (second["file"], second["error"], second["where"]) == ("b.npy", None, [[]])
    assert (second["both"] if is_json else json.loads(second["both"])) == [[-1], [-1]]


def test_npz_file_provides_several_inputs(tmp_path):
    x = make.make_random_array(1, 3)
    source = write_arrays(tmp_path)
    np.savez(source / "both", x0=x, x1=x)
    np.savez(source / "one", x0=x)
    model = command.save_model(tmp_path, make.make_single_node_model("Add", x, x))

    both, one = run_for_rows(model, source, tmp_path / "table.jsonl")

    assert both["y0"] == (2 * x).tolist()
    assert "x1" in one["error"]


def test_variables_are_reset_for_each_file(tmp_path):
    source = write_arrays(tmp_path, a=np.float32([1]), b=np.float32([2]))
    rows = Job(load_accumulator_model(), source).generate_rows(["a.npy", "b.npy"])
    assert [list(row.values())[-1] for row in rows] == [-1, -2]


def test_classes_match_ulna_run(tmp_path, output):
    model = data.get_path("mobilenet_v1_0.75_192_quant.tflite")
    image_path = data.get_path("parrot.jpg")
    options = "--labels", data.get_path("imagenet_labels_1001.txt"), "--top", 2
    (write_arrays(tmp_path) / image_path.name).symlink_to(image_path)

    (row,) = run_for_rows(model, tmp_path / "arrays", output, *options)

    assert row["classes"][0]["label"] == "macaw"
    assert (
        row["classes"]
        == command.run_for_json("run", model, image_path, *options)["outputs"][0]["classes"]
    )


def test_decoding_overlaps_inference_with_bounded_prefetch(tmp_path, monkeypatch):
    source = jobs.write_images(tmp_path, 40)
    read_sample = InputLoader.read_sample
    run_model = ulna.Model.run
    decoded_paths = []
    prefetch_depths = []
    third_file_decoded = threading.Event()

    def record_read(self, path, spec):
        decoded_paths.append(path)
        if len(decoded_paths) == 3:
            third_file_decoded.set()
        return read_sample(self, path, spec)

    def record_run(self, feed):
        assert third_file_decoded.wait(30)  # Without prefetching, the first inference times out.
        prefetch_depths.append(len(decoded_paths) - len(prefetch_depths))
        return run_model(self, feed)

    monkeypatch.setattr(InputLoader, "read_sample", record_read)
    monkeypatch.setattr(ulna.Model, "run", record_run)
    model = jobs.write_model(tmp_path)
    run_for_rows(model, source, tmp_path / "table.jsonl", *SCALE_OPTION, "--threads", 1)

    assert max(prefetch_depths) == 3


def test_parquet_buffers_are_bounded_by_shard_size(tmp_path, monkeypatch):
    monkeypatch.setattr(parquet, "_MAX_SHARD_BYTES", 1000)
    output = tmp_path / "table.parquet"

    run_for_rows(jobs.write_model(tmp_path), jobs.write_images(tmp_path, 40), output, *SCALE_OPTION)

    metadata = pq.read_metadata(output)  # Each shard is merged as one row group.
    row_counts = [metadata.row_group(index).num_rows for index in range(metadata.num_row_groups)]
    assert sum(row_counts) == 40
    assert max(row_counts) <= 1000 // (4 * 4 * 3 * 4) + 1


def test_progress_bar_is_shown_on_a_terminal(tmp_path):
    arguments = (
        jobs.write_model(tmp_path),
        jobs.write_images(tmp_path, 7),
        "-o",
        tmp_path / "t.jsonl",
    )
    reader_fd, writer_fd = pty.openpty()
    command_line = [sys.executable, "-m", "ulna", "batch", *arguments, *SCALE_OPTION]
    with subprocess.Popen(command_line, stderr=writer_fd, stdout=subprocess.DEVNULL):
        os.close(writer_fd)
        terminal_output = b""
        with suppress(OSError):  # Reading a pty fails once its other end closes.
            while chunk := os.read(reader_fd, 4096):
                terminal_output += chunk
    os.close(reader_fd)
    assert b"7/7" in terminal_output


def test_repeated_note_is_logged_once(tmp_path):
    nodes = [make.make_node("SpaceToDepth", "x", "y", blocksize=2)]
    case = make.make_model(
        nodes, {"x": make.make_dynamic(make.make_random_array(1, 3, 2, 2), 1, 3, None, None)}, ["y"]
    )
    source = write_arrays(tmp_path)
    for side in 31, 63, 95:
        Image.new("RGB", (side, side)).save(source / f"{side}.png")
    arguments = (
        command.save_model(tmp_path, case),
        source,
        "-o",
        tmp_path / "t.jsonl",
        *SCALE_OPTION,
    )

    status, _, stderr = command.run_command("batch", *arguments)

    assert status == 0
    assert stderr.count("note: ") == 1


def test_invalid_options_are_rejected_before_writing(tmp_path, monkeypatch):
    model = jobs.write_model(tmp_path)
    source = jobs.write_images(tmp_path, 1)
    initial_paths = set(tmp_path.iterdir()) | {empty := write_arrays(tmp_path)}

    def run_for_error(source, name, *options):
        return command.run_for_error("batch", model, source, "-o", tmp_path / name, *options)

    assert "--scale" in run_for_error(source, "t.jsonl")
    assert ".parquet or a .jsonl" in run_for_error(source, "t.csv", *SCALE_OPTION)
    assert "No such file" in run_for_error(source, "absent/t.jsonl", *SCALE_OPTION)
    assert "is not a directory" in run_for_error(model, "t.jsonl", *SCALE_OPTION)
    assert "no files" in run_for_error(empty, "t.jsonl", *SCALE_OPTION)
    assert "scores" in run_for_error(source, "t.jsonl", *SCALE_OPTION, "--top", 3)
    monkeypatch.setitem(sys.modules, "ulna.tools.batch.parquet", None)
    assert "'parquet' extra" in run_for_error(source, "t.parquet", *SCALE_OPTION)
    assert set(tmp_path.iterdir()) == initial_paths


def test_job_fails_if_every_file_fails(tmp_path):
    source = write_arrays(tmp_path, a=np.zeros(5))
    output = tmp_path / "t.jsonl"
    assert "a.npy" in command.run_for_error(
        "batch", jobs.write_model(tmp_path), source, "-o", output
    )
