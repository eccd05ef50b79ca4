"""Asynchronous inference, on thread pools that all models of the process share."""

import os
import threading
from collections.abc import Callable, Generator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, Final

from ulna.errors import UlnaError
from ulna.ir.types import Array
from ulna.platform.threads import count_available_cores, reset_thread_affinity

type Outputs = dict[str, Array]

_EXECUTORS: Final[dict[bool, ThreadPoolExecutor]] = {}
"""The serial executor under `True`, and the concurrent one under `False`."""

if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_EXECUTORS.clear)


class Inference(Future[Outputs]):
    """A future of a model's outputs, which a coroutine can also `await`."""

    def __init__(self) -> None:
        super().__init__()
        self._process_id = os.getpid()

    def __await__(self) -> Generator[Any, None, Outputs]:
        import asyncio  # A program that awaits has already imported it.

        self._check_process()
        return asyncio.wrap_future(self).__await__()

    def result(self, timeout: float | None = None) -> Outputs:
        self._check_process()
        return super().result(timeout)

    def exception(self, timeout: float | None = None) -> BaseException | None:
        self._check_process()
        return super().exception(timeout)

    def _check_process(self) -> None:
        """Raise in a forked child, which lacks the thread that would complete this future."""
        if self._process_id != os.getpid():
            self._condition = threading.Condition()  # A parent's thread may have held the old one.
            if not self.done():
                raise UlnaError("this inference runs in the parent process; submit it again here")


def submit(prepare: Callable[[], Callable[[], Outputs]], *, in_order: bool) -> Inference:
    """Call `prepare` now, and the function that it returns on another thread.

    The future receives the error of either. Submissions with `in_order` run one at a time.
    """
    future = Inference()
    try:
        _get_executor(in_order=in_order).submit(_complete_future, future, prepare())
    except UlnaError as error:
        future.set_exception(error)
    return future


def _complete_future(future: Inference, compute_outputs: Callable[[], Outputs]) -> None:
    if future.set_running_or_notify_cancel():
        try:
            future.set_result(compute_outputs())
        except BaseException as error:
            future.set_exception(error)


def _get_executor(*, in_order: bool) -> ThreadPoolExecutor:
    """If two threads create an executor concurrently, one is discarded before it starts threads."""
    if in_order not in _EXECUTORS:
        worker_count = 1 if in_order else max(count_available_cores(), 2)
        executor = ThreadPoolExecutor(worker_count, "ulna", initializer=reset_thread_affinity)
        _EXECUTORS.setdefault(in_order, executor)
    return _EXECUTORS[in_order]
