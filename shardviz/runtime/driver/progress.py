"""A progress bar for whatever takes over a second. It leaves no trace when the work ends."""

import contextlib
import contextvars
import os
import sys
import threading
import time
import uuid
from collections.abc import Iterator
from typing import Any

from shardviz.runtime.worker.output import done_here, set_progress

DELAY = 1.0  # seconds before a bar appears
_REDRAW = 0.2
_FORMAT = "{desc} {percentage:3.0f}%|{bar}| {elapsed}{postfix}"
_has_bar = contextvars.ContextVar("has_bar", default=False)  # work inside other work draws none


class Progress:
    """The bar of one piece of work, in a notebook or a terminal; nothing in a pipe or a log."""

    def __init__(self, label: str) -> None:
        self._label = label
        self._began = time.monotonic()
        self._next_draw = self._began + DELAY
        self._bar: _CellBar | _TerminalBar | None = None

    @property
    def is_due(self) -> bool:
        return time.monotonic() >= self._next_draw

    def draw(self, done: float, detail: str) -> None:
        now = time.monotonic()
        self._next_draw = now + _REDRAW
        self._bar = self._bar or _open_bar()
        if self._bar is not None:
            self._bar.draw(self._label, done, detail, now - self._began)

    def write(self, text: str) -> None:
        """Print above the bar."""
        if text:
            if isinstance(self._bar, _TerminalBar):
                self._bar.clear()
            sys.stdout.write(text)
            sys.stdout.flush()

    def close(self) -> None:
        if self._bar is not None:
            self._bar.clear()


@contextlib.contextmanager
def working(label: str) -> Iterator[None]:
    """Show a bar while this process itself does something slow; `set_progress` moves it."""
    progress, ended = Progress(label), threading.Event()

    def draw() -> None:
        while not ended.wait(_REDRAW):
            if progress.is_due:
                progress.draw(done_here(), "")

    set_progress(0.0)
    # The context tells a kernel which cell the thread's output belongs to.
    drawer = threading.Thread(target=contextvars.copy_context().run, args=(draw,), daemon=True)
    drawer.start()
    outer = _has_bar.set(True)
    try:
        yield
    finally:
        _has_bar.reset(outer)
        ended.set()
        drawer.join()
        progress.close()


def _open_bar() -> "_CellBar | _TerminalBar | None":
    if os.environ.get("TQDM_DISABLE") or _has_bar.get():
        return None
    shell = sys.modules["IPython"].get_ipython() if "IPython" in sys.modules else None
    if hasattr(shell, "kernel"):
        return _CellBar(shell)
    return _TerminalBar() if sys.stderr is not None and sys.stderr.isatty() else None


def _meter(label: str, done: float, detail: str, elapsed: float, width: int) -> str:
    from tqdm import tqdm

    return tqdm.format_meter(
        done, 1, elapsed, ncols=width, prefix=label, postfix=detail, bar_format=_FORMAT
    )


class _TerminalBar:
    def draw(self, label: str, done: float, detail: str, elapsed: float) -> None:
        width = os.get_terminal_size(sys.stderr.fileno()).columns or 80
        self._replace_line(_meter(label, done, detail, elapsed, min(width - 1, 100)))

    def clear(self) -> None:
        self._replace_line("")

    def _replace_line(self, text: str) -> None:
        sys.stderr.write(f"\r{text}\x1b[K")
        sys.stderr.flush()


class _CellBar:
    """An output that starts and ends empty, so a saved notebook is the same however long it ran.

    tqdm's own notebook bar is a widget, which a saved notebook would show as an error.
    """

    def __init__(self, shell: Any) -> None:
        self._publish = shell.display_pub.publish
        self._identity = {"display_id": uuid.uuid4().hex}
        self._publish({}, transient=self._identity)

    def draw(self, label: str, done: float, detail: str, elapsed: float) -> None:
        meter = _meter(label, done, detail, elapsed, 88)
        self._publish({"text/plain": meter}, transient=self._identity, update=True)

    def clear(self) -> None:
        self._publish({}, transient=self._identity, update=True)
