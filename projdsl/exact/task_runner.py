"""The thread pool and the progress reporting of an exact calculation."""

import threading
import time
from collections.abc import Callable, Sequence
from concurrent.futures import CancelledError, ThreadPoolExecutor
from typing import Self

import numba
from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn, TimeElapsedColumn

THREAD_COUNT: int = numba.config.NUMBA_NUM_THREADS
BAR_DELAY_SECONDS = 2.0
LOG_INTERVAL_SECONDS = 10.0
_BAR_INTERVAL_SECONDS = 0.1


class TaskRunner:
    """Context manager that runs tasks in threads and reports their progress on standard error.

    A terminal gets a progress bar after `BAR_DELAY_SECONDS`, and a log gets one line every
    `LOG_INTERVAL_SECONDS`. `show_progress=False` disables both.
    """

    def __init__(self, show_progress: bool) -> None:
        self.title = ""
        self._console = Console(
            stderr=True, quiet=not show_progress, markup=False, emoji=False, highlight=False
        )
        self._has_bar = show_progress and (self._console.is_terminal or self._console.is_jupyter)
        columns = BarColumn(20), TimeElapsedColumn(), TextColumn("{task.description}", markup=False)
        self._bar = Progress(*columns, console=self._console, transient=True, refresh_per_second=4)
        delay = BAR_DELAY_SECONDS if self._has_bar else LOG_INTERVAL_SECONDS
        self._next_report_time = time.monotonic() + delay
        self._pool, self._lock, self._is_closed = ThreadPoolExecutor(THREAD_COUNT), threading.Lock(), False
        self.start_stage("")

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._is_closed = True
        self._pool.shutdown(cancel_futures=True)
        if self._bar.live.is_started:
            self._bar.stop()

    def map_in_threads[Item, Result](
        self, function: Callable[[Item], Result], items: Sequence[Item]
    ) -> list[Result]:
        """Return `function(item)` for each of `items`, in order."""
        return list((map if len(items) < 2 else self._pool.map)(function, items))

    def start_stage(self, name: str, total: int | None = None) -> None:
        """Reset the progress counter for a stage of `total` units, or of unknown length if None."""
        self._stage, self._total, self._completed = name, total, 0
        for task in self._bar.task_ids:
            self._bar.remove_task(task)
        self._task = self._bar.add_task(name, total=total)

    def report_progress(self, amount: int = 1, detail: str = "") -> None:
        """Add `amount` completed units, and print the progress if the reporting interval has elapsed.

        Raises:
            CancelledError: The runner is closed. This stops worker threads after an error or an interrupt.
        """
        if self._is_closed:
            raise CancelledError
        with self._lock:
            self._completed += amount
            if time.monotonic() < self._next_report_time:
                return
            count = f"{self._completed / self._total:.0%}" if self._total else f"step {self._completed}"
            text = ", ".join(filter(None, [self.title, self._stage, count, detail]))
            interval = _BAR_INTERVAL_SECONDS if self._has_bar else LOG_INTERVAL_SECONDS
            self._next_report_time = time.monotonic() + interval
            if self._has_bar:
                self._bar.update(self._task, completed=self._completed, description=text)
                self._bar.start()
            else:
                self._console.print(text, soft_wrap=True)
