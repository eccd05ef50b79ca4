"""Computes a job's rows on the workers of a running Ray cluster."""

import logging
import math
import os
import pickle
import socket
from collections.abc import Iterator, Sequence
from types import ModuleType
from typing import Any, Final
from urllib.parse import urlsplit

from ulna.errors import BackendError, InputError
from ulna.tools.batch.job import Job
from ulna.tools.batch.table import Row

_FILES_PER_TASK: Final = 32
_CONNECT_TIMEOUT_SECONDS: Final = 10
_RAY_ENVIRONMENT: Final = {
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_DATA_USAGE_DISABLED": "1",
    # Otherwise Ray finds the host's address by opening a socket toward a public address. A driver
    # gets its address from the cluster instead.
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
}
"""Stops Ray from contacting any host outside the cluster."""


def generate_rows(job: Job, file_names: Sequence[str], address: str) -> Iterator[Row]:
    """Yield the rows in any order. Ray reassigns the files of a worker that dies."""
    if address == "auto":  # Ray resolves it in the same way, but does not validate the result.
        address = os.environ.get("RAY_ADDRESS") or address
    _validate_address(address)
    ray = _import_ray()
    try:
        ray.init(address, logging_level=logging.ERROR, log_to_driver=False)
    except (ConnectionError, RuntimeError) as error:
        raise BackendError(f"cannot join the Ray cluster at {address}: {error}") from error
    try:
        context = ray.data.DataContext.get_current()
        context.enable_progress_bars = False
        context.print_on_execution_start = False
        logging.getLogger("ray.data").setLevel(logging.CRITICAL)
        task_count = math.ceil(len(file_names) / _FILES_PER_TASK)
        items = [{"name": os.fsencode(name)} for name in file_names]
        dataset = ray.data.from_items(items, override_num_blocks=task_count).map_batches(
            _Worker,
            fn_constructor_args=[job],
            batch_size=None,
            batch_format="pyarrow",
            compute=ray.data.ActorPoolStrategy(min_size=1, max_size=task_count),
            num_cpus=_get_cpus_per_worker(ray, job),
        )
        for block in dataset.iter_batches(batch_size=None, batch_format="pyarrow"):
            yield from (pickle.loads(row.as_py()) for row in block["row"])
    except ray.exceptions.RayError as error:
        cause = str(getattr(error, "cause", None) or error).strip().splitlines()[-1]
        raise BackendError(f"the job has failed on the cluster: {cause}") from error
    finally:
        ray.shutdown()


class _Worker:
    """A Ray actor that maps a block of file names to pickled rows."""

    def __init__(self, job: Job) -> None:
        self._job = job

    def __call__(self, block: Any) -> Iterator[Any]:
        """Map one Arrow table to others. Ray evaluates annotations, and pyarrow is optional."""
        import pyarrow as pa

        directory = self._job.input_directory
        if not directory.is_dir():  # Otherwise every file would be recorded as unreadable.
            raise InputError(f"a worker on {socket.gethostname()} has no directory {directory}")
        for row in self._job.generate_rows(map(os.fsdecode, block["name"].to_pylist())):
            yield pa.table({"row": pa.array([pickle.dumps(row)], pa.large_binary())})


def _validate_address(address: str) -> None:
    """Reject an address for which Ray would start a cluster, or retry for minutes."""
    if address == "auto":
        return
    try:
        url = urlsplit(f"//{address}")
        host, port = url.hostname, url.port
    except ValueError:
        host = port = None
    if not host or not port or "/" in address:
        raise InputError(
            f"--ray takes the HOST:PORT of a cluster's head, or 'auto', not {address!r}\n"
            "  help: start a cluster with 'ray start --head', and run this on one of its machines"
        )
    try:
        socket.create_connection((host, port), _CONNECT_TIMEOUT_SECONDS).close()
    except OSError as error:
        raise BackendError(f"no Ray cluster responds at {address}: {error}") from error


def _import_ray() -> ModuleType:
    for name, value in _RAY_ENVIRONMENT.items():
        os.environ.setdefault(name, value)
    try:
        import ray.data
    except ImportError as error:
        raise BackendError(
            f"--ray requires Ray Data: {error}\n  help: install Ulna with its 'ray' extra"
        ) from error
    module: ModuleType = ray
    return module


def _get_cpus_per_worker(ray: ModuleType, job: Job) -> int:
    """Return the job's thread count. Ray would wait forever for more CPUs than any node has."""
    threads = job.model.engine.options.threads
    max_cpus = max(node["Resources"].get("CPU", 0) for node in ray.nodes())
    if 0 < max_cpus < threads:  # A cluster without CPUs may be about to scale up.
        raise InputError(f"--threads is {threads}, but no machine has over {max_cpus:.0f} CPUs")
    return threads
