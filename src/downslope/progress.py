"""A progress bar that appears once a job has proved long, and only where someone is watching."""

import sys
import time

DELAY_SECONDS = 1.0
REFRESH_SECONDS = 0.1


class Progress:
    """Use as a context manager; call `show` whenever `due()`."""

    def __init__(self, title: str) -> None:
        self._title = title
        self._next_time = time.monotonic() + DELAY_SECONDS
        self._bar: _TerminalBar | _NotebookLine | None = None

    def __enter__(self) -> Progress:
        return self

    def __exit__(self, *_: object) -> None:
        if self._bar is not None:
            self._bar.stop()

    def due(self) -> bool:
        return time.monotonic() >= self._next_time

    def show(self, fraction: float | None, detail: str) -> None:
        """`fraction` is None where the end is not known."""
        if not ("ipykernel" in sys.modules or (sys.stderr is not None and sys.stderr.isatty())):
            self._next_time = float("inf")
            return
        self._next_time = time.monotonic() + REFRESH_SECONDS
        if self._bar is None:
            self._bar = _NotebookLine() if "ipykernel" in sys.modules else _TerminalBar()
        self._bar.draw(self._title, fraction, detail)


class _TerminalBar:
    def __init__(self) -> None:
        from rich import console, progress

        self._bar = progress.Progress(
            progress.TextColumn("{task.description}", markup=False),
            progress.BarColumn(bar_width=16),
            progress.TextColumn("{task.fields[detail]}", markup=False),
            console=console.Console(stderr=True),
            transient=True,
            auto_refresh=False,
            redirect_stdout=False,
        )
        self._task = self._bar.add_task("", total=None, detail="")
        self._bar.start()

    def draw(self, title: str, fraction: float | None, detail: str) -> None:
        total = None if fraction is None else 1.0
        self._bar.update(self._task, description=title, total=total, completed=fraction, detail=detail, refresh=True)

    def stop(self) -> None:
        self._bar.stop()


class _NotebookLine:
    """A line redrawn in place: Rich's live display needs ipywidgets, which a notebook may lack."""

    _width = 0

    def draw(self, title: str, fraction: float | None, detail: str) -> None:
        line = f"{title} [{'#' * round(16 * (fraction or 0)):16}] {detail}"
        self._width = max(self._width, len(line))
        print(f"\r{line:{self._width}}", end="", flush=True)

    def stop(self) -> None:
        print(f"\r{'':{self._width}}\r", end="", flush=True)
