"""A resumed job neither loses nor duplicates a row, however the previous run ended."""

import hashlib
import itertools
import json
import os
import shutil
import signal
from pathlib import Path

import numpy as np
import onnx
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import soundfile
from filelock import FileLock

from tests import data
from tests.batch import jobs
from tests.batch.jobs import SCALE_OPTION, SUFFIXES
from tests.cli import command
from tests.onnx import make
from ulna.tools.batch import parquet

COUNT = 10


class Case:
    """The files and the arguments of one job."""

    def __init__(self, directory, suffix, file_count=COUNT):
        self.output = directory / f"table{suffix}"
        self.state_directory = directory / f"table{suffix}.job"
        self.model = jobs.write_model(directory)
        self.source = jobs.write_images(directory, file_count)
        self.arguments = self.model, self.source, "-o", self.output, *SCALE_OPTION

    def run_job(self):
        return command.run_for_json("batch", *self.arguments)

    def list_shards(self):
        return sorted(self.state_directory.glob("part-*"))

    def count_saved_bytes(self):
        paths = self.output, *self.list_shards()
        return sum(path.stat().st_size for path in paths if path.exists())


class SimulatedCrash(BaseException):
    pass


@pytest.fixture(params=SUFFIXES)
def case(request, tmp_path):
    return Case(tmp_path, request.param)


def run_until_crash(monkeypatch, case, crash_index):
    """Crash the job at its rename or deletion `crash_index`. Return whether that was reached."""
    operation_indices = itertools.count()

    def wrap_operation(operation):
        def run_operation(path, *arguments, **options):
            if path.parent == case.state_directory and path.name != "lock" and path.exists():
                if next(operation_indices) >= crash_index:
                    raise SimulatedCrash
            return operation(path, *arguments, **options)

        return run_operation

    with monkeypatch.context() as patch:
        patch.setattr(parquet, "_MAX_SHARD_ROWS", 4)
        patch.setattr(Path, "replace", wrap_operation(Path.replace))
        patch.setattr(Path, "unlink", wrap_operation(Path.unlink))
        try:
            case.run_job()
        except SimulatedCrash:
            return True
    return False


@pytest.mark.parametrize("suffix", SUFFIXES)
def test_repeatedly_killed_job_resumes(tmp_path, suffix):
    count = 4000
    case = Case(tmp_path, suffix, count)
    prelude = "from ulna.tools.batch import parquet; parquet._MAX_SHARD_ROWS = 50"
    for signal_number in signal.SIGKILL, signal.SIGINT, signal.SIGKILL:
        threshold = case.count_saved_bytes() + 10_000
        job = jobs.start_job(*case.arguments, prelude=prelude)
        jobs.wait_until(lambda threshold=threshold: case.count_saved_bytes() > threshold, job)
        job.send_signal(signal_number)
        assert "Traceback" not in job.communicate()[1]
        assert job.returncode != 0

    assert 0 < case.run_job()["earlier"] < count
    assert jobs.read_rows(case.output) == jobs.make_expected_rows(count)


def test_truncated_line_is_rewritten(tmp_path):
    case = Case(tmp_path, ".jsonl")
    case.run_job()
    content = case.output.read_bytes()
    line_size = content.index(b"\n") + 1
    for length in (
        0,
        1,
        9,
        line_size - 1,
        line_size,
        line_size + 1,
        len(content) // 2,
        len(content) - 1,
    ):
        os.truncate(case.output, length)
        assert case.run_job()["earlier"] == content[:length].count(b"\n")
        assert case.output.read_bytes() == content


def test_crash_at_each_step_of_saving_and_merging_shards(tmp_path, monkeypatch):
    case = Case(tmp_path, ".parquet")
    for crash_index in itertools.count():
        if not run_until_crash(monkeypatch, case, crash_index):
            break
        assert case.run_job()["earlier"] == [0, 0, 4, 8, 10][min(crash_index, 4)]
        assert jobs.read_rows(case.output) == jobs.make_expected_rows(COUNT)
        assert not case.list_shards()
        case.output.unlink()
        shutil.rmtree(case.state_directory)
    assert crash_index == 8  # job.json, three shards, the table, and three deletions.


def test_truncated_shard_is_recomputed(tmp_path, monkeypatch):
    case = Case(tmp_path, ".parquet")
    assert run_until_crash(monkeypatch, case, 3)
    os.truncate(case.list_shards()[0], 200)

    assert case.run_job()["earlier"] == 4
    assert sorted(jobs.read_rows(case.output), key=str) == jobs.make_expected_rows(COUNT)


def test_finished_job_processes_only_new_files(case, tmp_path):
    case.run_job()
    saved_content = case.output.read_bytes()
    assert case.run_job()["written"] == 0
    assert case.output.read_bytes() == saved_content

    jobs.write_images(tmp_path, COUNT + 3)

    assert case.run_job()["written"] == 3
    assert jobs.read_rows(case.output) == jobs.make_expected_rows(COUNT + 3)


def run_with_truncated_files(case, indices):
    """Run the job while the files at `indices` are half copied, and then complete them."""
    paths = [case.source / f"{index:05}.png" for index in indices]
    contents = {path: path.read_bytes() for path in paths}
    for path, content in contents.items():
        path.write_bytes(content[: len(content) // 2])
    command.run_command("batch", *case.arguments)
    assert sum(bool(row["error"]) for row in jobs.read_rows(case.output)) == len(paths)
    for path, content in contents.items():
        path.write_bytes(content)


@pytest.mark.parametrize("indices", [[3], [0, 9], range(COUNT)])
def test_failed_files_are_retried(case, indices):
    run_with_truncated_files(case, indices)

    summary = case.run_job()

    assert (summary["earlier"], summary["written"]) == (COUNT - len(indices), len(indices))
    assert sorted(jobs.read_rows(case.output), key=str) == jobs.make_expected_rows(COUNT)


def test_retry_preserves_permissions(case):
    run_with_truncated_files(case, [3])
    case.output.chmod(0o600)
    case.run_job()
    assert case.output.stat().st_mode & 0o777 == 0o600


def test_file_that_keeps_failing_has_one_row(case):
    (case.source / "notes.txt").write_text("not an image")
    assert [case.run_job()["failed"] for _ in range(2)] == [1, 1]
    rows = jobs.read_rows(case.output)
    assert rows[:-1] == jobs.make_expected_rows(COUNT)

    (case.source / "notes.txt").unlink()

    assert case.run_job()["written"] == 0
    assert jobs.read_rows(case.output) == rows


def test_crash_at_each_step_of_a_retry(case, monkeypatch):
    for step in itertools.count():
        run_with_truncated_files(case, [0, 1, 2, 4, 7])
        has_crashed = run_until_crash(monkeypatch, case, step)
        assert case.run_job()["earlier"] >= COUNT - 5
        assert sorted(jobs.read_rows(case.output), key=str) == jobs.make_expected_rows(COUNT)
        if not has_crashed:
            break
        case.output.unlink()
    assert step > 0


def test_failed_rows_in_unmerged_shards_are_retried(tmp_path, monkeypatch):
    case = Case(tmp_path, ".parquet")
    for index in 0, 1, 2, 3, 5:
        (case.source / f"{index:05}.png").write_bytes(b"")
    assert run_until_crash(monkeypatch, case, 4)
    shutil.rmtree(case.source)
    jobs.write_images(tmp_path, COUNT)

    assert case.run_job()["written"] == 5
    assert sorted(jobs.read_rows(case.output), key=str) == jobs.make_expected_rows(COUNT)


@pytest.mark.parametrize("suffix", SUFFIXES)
def test_job_in_format_version_1_resumes(tmp_path, suffix):
    stored = data.DATA_DIRECTORY / "stored"
    data.require(stored.exists(), f"{stored} does not exist; set ULNA_DATA")
    source = tmp_path / "inputs"
    output = tmp_path / f"scores{suffix}"
    for path in *stored.glob("inputs/*"), stored / output.name:
        copy = tmp_path / path.relative_to(stored)
        copy.parent.mkdir(exist_ok=True)
        copy.write_bytes(path.read_bytes())
    identity = (stored / f"{output.name}.job/job.json").read_text()
    identity = identity.replace("DIRECTORY", str(tmp_path))
    (tmp_path / f"{output.name}.job").mkdir()
    (tmp_path / f"{output.name}.job/job.json").write_text(identity)
    if suffix == ".parquet":
        table = pq.read_table(output)
        metadata = table.schema.metadata[b"ulna.job"].replace(b"DIRECTORY", bytes(tmp_path))
        pq.write_table(table.replace_schema_metadata({b"ulna.job": metadata}), output)
    first_row, second_row = jobs.read_rows(output)
    shutil.copyfile(source / "first.npy", source / "third.npy")

    summary = command.run_for_json("batch", data.get_path("mnist.onnx"), source, "-o", output)

    assert (summary["earlier"], summary["written"], summary["failed"]) == (2, 1, 0)
    *earlier_rows, new_row = jobs.read_rows(output)
    assert earlier_rows == [first_row, second_row]
    np.testing.assert_allclose(new_row["Plus214_Output_0"], first_row["Plus214_Output_0"], 0, 1e-4)


def test_missing_sample_rate_is_refused_before_the_job_starts(tmp_path):
    model = command.save_model(
        tmp_path, make.make_single_node_model("Neg", make.make_random_array(1, 8))
    )
    (source := tmp_path / "audio").mkdir()
    soundfile.write(source / "silence.wav", np.zeros(8), 8000)
    arguments = "batch", model, source, "-o", tmp_path / "table.jsonl"

    assert "--sample-rate" in command.run_for_error(*arguments)
    assert command.run_for_json(*arguments, "--sample-rate", 8000)["written"] == 1


def test_job_with_different_identity_is_rejected(case, tmp_path):
    case.run_job()
    saved_content = case.output.read_bytes()
    other_source = shutil.copytree(case.source, tmp_path / "other_source")
    for setting, arguments in {
        "model": [jobs.write_model(tmp_path, "Abs"), *case.arguments[1:]],
        "input directory": [case.model, other_source, *case.arguments[2:]],
        "--scale": [*case.arguments, "--scale", "0..1"],
        "--mean": [*case.arguments, "--mean", "128"],
        "--std": [*case.arguments, "--std", "2"],
        "--resize": [*case.arguments, "--resize", "letterbox"],
        "--bgr": [*case.arguments, "--bgr"],
        "--backend": [*case.arguments, "--backend", "reference"],
    }.items():
        assert f"another {setting}\n" in command.run_for_error("batch", *arguments)
    assert case.output.read_bytes() == saved_content
    command.run_for_text("batch", *case.arguments, "--threads", 1)

    case.output.unlink()
    assert command.run_for_json("batch", *case.arguments, "--bgr")["written"] == COUNT


@pytest.mark.parametrize("has_prior_job", [False, True])
def test_foreign_file_is_never_overwritten(case, has_prior_job):
    if has_prior_job:
        case.run_job()
    table = pa.BufferOutputStream()
    pq.write_table(pa.Table.from_pylist(jobs.make_expected_rows(2)), table)
    for content in b"user data", b'{"file":"00000.png","extra":1}\n', table.getvalue().to_pybytes():
        case.output.write_bytes(content)
        assert "exists" in command.run_for_error("batch", *case.arguments)
        assert case.output.read_bytes() == content
    assert case.state_directory.exists() == has_prior_job


def test_locked_output_is_rejected(case):
    case.state_directory.mkdir()
    with FileLock(case.state_directory / "lock"):
        assert "another job" in command.run_for_error("batch", *case.arguments)


def rewrite_identity(output, changes):
    """Change the identity that a job has recorded, both in job.json and in a Parquet output."""
    path = output.with_name(f"{output.name}.job") / "job.json"
    identity_json = json.dumps(json.loads(path.read_text()) | changes, indent=2)
    path.write_text(identity_json)
    if output.suffix == ".parquet":
        table = pq.read_table(output).replace_schema_metadata({"ulna.job": identity_json})
        pq.write_table(table, output)


@pytest.mark.parametrize("suffix", SUFFIXES)
def test_job_without_recorded_sample_rate_resumes_only_at_its_files_rate(tmp_path, suffix):
    case = make.make_single_node_model("Neg", make.make_random_array(1, 8))
    (source := tmp_path / "audio").mkdir()
    soundfile.write(source / "a.wav", np.full(8, 0.5), 8000)
    output = tmp_path / f"table{suffix}"
    arguments = "batch", command.save_model(tmp_path, case), source, "-o", output, "--sample-rate"
    command.run_for_text(*arguments, 8000)
    rewrite_identity(output, {"--sample-rate": None})
    content = output.read_bytes()
    soundfile.write(source / "b.wav", np.zeros(16), 16000)

    assert "it is 8000 Hz" in command.run_for_error(*arguments, 16000)
    assert output.read_bytes() == content
    assert command.run_for_json(*arguments, 8000)["written"] == 1
    assert command.run_for_json(*arguments, 8000)["earlier"] == 2
    assert "another --sample-rate" in command.run_for_error(*arguments, 16000)
    assert [row["y0"][0][0] for row in jobs.read_rows(output)] == [-0.5, 0]


@pytest.mark.parametrize("suffix", SUFFIXES)
def test_job_whose_digest_omits_unused_external_tensors_resumes(tmp_path, suffix):
    case = Case(tmp_path, suffix)
    bias = np.float32([1, 2, 3])
    operands = {"x": make.make_random_array(1, 4, 4, 3), "bias": make.make_constant(bias)}
    content = make.make_model([make.make_node("Add", "x bias", "y")], operands, ["y"]).content
    model = onnx.load_from_string(content)
    model.graph.initializer.append(onnx.numpy_helper.from_array(2 * bias, "unused"))
    onnx.save(model, case.model, save_as_external_data=True, location="data", size_threshold=0)
    case.run_job()
    digests = [hashlib.sha256(part).hexdigest() for part in (case.model.read_bytes(), bias)]
    rewrite_identity(case.output, {"model": digests})
    jobs.write_images(tmp_path, COUNT + 1)
    external_data = (tmp_path / "data").read_bytes()

    (tmp_path / "data").write_bytes(bytes(len(external_data)))
    assert "another model" in command.run_for_error("batch", *case.arguments)
    (tmp_path / "data").write_bytes(external_data)
    assert case.run_job()["earlier"] == COUNT
    assert case.run_job()["earlier"] == COUNT + 1
