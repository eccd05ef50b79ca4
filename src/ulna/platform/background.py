"""Runs a function on another thread, which is concurrent if the function releases the GIL."""

import threading
from collections.abc import Callable

from ulna.platform.threads import reset_thread_affinity


class BackgroundCall[T]:
    """A call on its own thread. Unlike an executor, it can start after the main thread has ended.

    Leaving a `with` block waits for the call, and discards its result.
    """

    def __init__(self, function: Callable[[], T]) -> None:
        self._result: T
        self._error: Exception | None = None
        self._thread = threading.Thread(target=self._run, args=(function,), name="ulna-background")
        self._thread.start()

    def wait(self) -> None:
        self._thread.join()

    def get_result(self) -> T:
        """Wait for the function, and return its result or raise its exception."""
        self.wait()
        if self._error is not None:
            raise self._error
        return self._result

    def __enter__(self) -> BackgroundCall[T]:
        return self

    def __exit__(self, *_: object) -> None:
        self.wait()

    def _run(self, function: Callable[[], T]) -> None:
        reset_thread_affinity()
        try:
            self._result = function()
        except Exception as error:
            self._error = error
