"""`ulna batch --ray` on a real cluster, which is new_cluster only under `.ci/offline`."""

import json
import os
import signal
import socket
import subprocess
import sys
import tempfile
from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path
from typing import NamedTuple

import pytest

from tests import data
from tests.batch import jobs
from tests.batch.jobs import SCALE_OPTION
from tests.cli import command
from tests.docs import pages
from tests.onnx import make


class Cluster(NamedTuple):
    address: str
    head: subprocess.Popen

    def list_processes(self):
        """Map the pid of the head and of each of its descendants to its command command_line."""
        command_lines = {}
        pending_pids = [self.head.pid]
        while pending_pids:
            process = Path("/proc", str(pending_pids.pop()))
            with suppress(OSError):  # The process has just exited.
                command_lines[int(process.name)] = (process / "cmdline").read_bytes()
                for thread in (process / "task").iterdir():
                    pending_pids += (thread / "children").read_text().split()
        return command_lines

    def list_workers(self):
        return {
            pid
            for pid, command_line in self.list_processes().items()
            if command_line.startswith(b"ray::MapWorker")
        }

    def stop(self):
        """Kill the cluster, since a graceful shutdown takes half a minute."""
        for pid in self.list_processes():
            with suppress(ProcessLookupError):
                os.kill(pid, signal.SIGKILL)
        self.head.wait()


def is_offline():
    has_only_loopback = [name for _, name in socket.if_nameindex()] == ["lo"]
    return has_only_loopback and Path("~/ray_bootstrap_config.yaml").expanduser().exists()


@pytest.fixture(scope="module")
def cluster():
    if not is_offline():
        pytest.skip("Ray contacts public addresses on startup: run these under .ci/offline")
    data.require(find_spec("ray"), "ray is not installed")
    ray = sys.executable, "-m", "ray.scripts.scripts"
    subprocess.check_output([*ray, "get-auth-token", "--generate"])  # Writes to the temporary HOME.
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as directory:  # Short for sockets.
        command_line = [*ray, "start", "--head", "--block"]
        command_line += [
            "--num-cpus=1",
            "--object-store-memory=200000000",
            "--include-dashboard=false",
        ]
        head = subprocess.Popen(
            [*command_line, f"--temp-dir={directory}"], stdout=subprocess.DEVNULL
        )
        new_cluster = Cluster("", head)
        address_path = Path(directory, "ray_current_cluster")
        try:
            address = jobs.wait_until(
                lambda: address_path.exists() and address_path.read_text(), head
            )
            yield new_cluster._replace(address=address)
        finally:
            new_cluster.stop()


def sort_by_file(rows):
    return sorted(rows, key=lambda row: row["file"])


def wait_for_output(job):
    stdout, stderr = job.communicate(timeout=150)
    assert job.returncode == 0, stderr
    return stdout


def test_cluster_rows_equal_local_rows(cluster, tmp_path):
    source = jobs.write_images(tmp_path, 70)
    (source / "broken.png").write_text("not an image")
    os.link(source / "00000.png", source / os.fsdecode(b"caf\xe9\n.png"))
    arguments = jobs.write_model(tmp_path), source, *SCALE_OPTION, "-o"
    command.run_for_text("batch", *arguments, local_output := tmp_path / "local.parquet")

    stdout = wait_for_output(
        jobs.start_job(
            *arguments, remote_output := tmp_path / "remote.parquet", "--ray", cluster.address
        )
    )

    assert stdout.startswith("72 rows written")
    assert sort_by_file(jobs.read_rows(remote_output)) == jobs.read_rows(local_output)


def test_job_survives_a_killed_worker(cluster, tmp_path):
    count = 3000
    output = tmp_path / "table.jsonl"
    arguments = (
        jobs.write_model(tmp_path),
        jobs.write_images(tmp_path, count),
        *SCALE_OPTION,
        "-o",
        output,
    )
    job = jobs.start_job(*arguments, "--ray", cluster.address, "--json")
    jobs.wait_until(lambda: output.exists() and output.stat().st_size, job)

    (worker,) = cluster.list_workers()
    os.kill(worker, signal.SIGKILL)

    jobs.wait_until(lambda: cluster.list_workers() - {worker}, job)  # A new worker took over.
    assert json.loads(wait_for_output(job))["written"] == count
    assert sort_by_file(jobs.read_rows(output)) == jobs.make_expected_rows(count)


def test_job_fails_if_worker_lacks_input_directory(cluster, tmp_path):
    source = jobs.write_images(tmp_path, 3)
    output = tmp_path / "table.jsonl"
    arguments = jobs.write_model(tmp_path), source, *SCALE_OPTION, "-o", output
    job = jobs.start_job(*arguments, "--ray", cluster.address)
    jobs.wait_until(output.exists, job)
    source.rename(tmp_path / "elsewhere")

    _, stderr = job.communicate(timeout=150)

    assert stderr.count("error: ") == job.returncode == 1, stderr
    assert "Traceback" not in stderr
    assert "has no directory" in stderr
    assert jobs.read_rows(output) == []


def test_documented_pipeline_runs(cluster, tmp_path):
    case = make.make_model(
        [make.make_node("Neg", "input", "y")], {"input": make.make_random_array(1, 4, 4, 3)}, ["y"]
    )
    command.save_model(tmp_path, case, "model.onnx")
    (example,) = pages.extract_examples(pages.CLUSTER_PAGE)
    source = [
        "import sys, ray, ulna",
        "ray.init(sys.argv[1])",
        "images = ray.data.read_images(sys.argv[2], include_paths=True).materialize()",
        "dataset = images.map_batches(lambda x: x | {'image': x['image'].astype('float32')})",
        example,
        "print([row['y'].tolist() for row in sorted(scores.take_all(), key=lambda x: x['path'])])",
    ]
    command_line = (
        sys.executable,
        "-c",
        "\n".join(source),
        cluster.address,
        jobs.write_images(tmp_path, 5),
    )

    stdout = subprocess.check_output(command_line, cwd=tmp_path, timeout=150)

    assert str([row["y0"][0] for row in jobs.make_expected_rows(5)]) in stdout.decode()


@pytest.mark.parametrize("address", ["local", "auto", "", "ray://127.0.0.1:1", "127.0.0.1", None])
def test_invalid_address_is_rejected_before_importing_ray(tmp_path, monkeypatch, address):
    monkeypatch.setitem(sys.modules, "ray", None)
    monkeypatch.setenv("RAY_ADDRESS", "local")
    arguments = (
        jobs.write_model(tmp_path),
        jobs.write_images(tmp_path, 1),
        "-o",
        tmp_path / "t.jsonl",
    )
    with socket.socket() as unlistened_socket:
        unlistened_socket.bind(("127.0.0.1", 0))
        argument = "{}:{}".format(*unlistened_socket.getsockname()) if address is None else address
        message = command.run_for_error("batch", *arguments, *SCALE_OPTION, "--ray", argument)
    assert ("no Ray cluster responds" if address is None else "HOST:PORT") in message
