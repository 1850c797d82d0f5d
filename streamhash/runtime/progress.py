"""Progress on standard error: only on a terminal, only for slow work, and only for the outermost job."""

import sys
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from rich.console import Console

type ProgressCallback = Callable[[str, int, int | None], object]

_DELAY_SECONDS = 0.5
_bar_lock = threading.Lock()
_callback: ContextVar[ProgressCallback | None] = ContextVar("progress_callback", default=None)


@contextmanager
def report_progress_to(callback: ProgressCallback) -> Iterator[None]:
    """Call `callback(label, completed, total)` in place of drawing bars. If it raises, the work stops."""
    with _callback.set(callback):
        yield


@contextmanager
def show_status(message: str) -> Iterator[None]:
    """Show a spinner with `message` during work of unknown length."""
    if not _is_terminal():
        yield
        return
    from rich.live import Live
    from rich.spinner import Spinner

    with Live(Spinner("dots", message), console=_get_console(), transient=True, redirect_stdout=False):
        yield


def track_progress[Item](items: Iterable[Item], label: str, total: int | None) -> Iterator[Item]:
    """Yield `items` under a bar with the time remaining. An empty `label` disables the bar."""
    if label and (callback := _callback.get()) is not None:
        for completed, item in enumerate(items):
            callback(label, completed, total)
            yield item
    elif label and _is_terminal() and _bar_lock.acquire(blocking=False):
        try:
            yield from _draw_bar(items, label, total)
        finally:
            _bar_lock.release()
    else:
        yield from items


def _is_terminal() -> bool:
    return sys.stderr is not None and sys.stderr.isatty()


@cache
def _get_console() -> Console:
    """One console for all displays, so that a spinner and a bar do not overwrite each other."""
    from rich.console import Console

    return Console(stderr=True)


def _draw_bar[Item](items: Iterable[Item], label: str, total: int | None) -> Iterator[Item]:
    from rich.progress import MofNCompleteColumn, Progress, TextColumn

    columns = (*Progress.get_default_columns(), MofNCompleteColumn(), TextColumn("{task.fields[rate]}"))
    bar = Progress(*columns, console=_get_console(), transient=True, redirect_stdout=False)
    task = bar.add_task(label, total=total, rate="")
    start_time = time.monotonic()
    try:
        for completed, item in enumerate(items, 1):
            yield item
            if (elapsed := time.monotonic() - start_time) > _DELAY_SECONDS:
                bar.update(task, completed=completed, rate=f"{completed / elapsed:,.1f}/s")
                bar.start()
    finally:
        if bar.live.is_started:
            bar.stop()
