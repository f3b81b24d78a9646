"""Progress bars for terminals and notebooks."""

import html
import shutil
import sys
from typing import Any

BAR_COLUMNS = 16


class TerminalBar:
    """One line on standard error, which is gone when the run ends."""

    def __init__(self) -> None:
        self._shown = ""

    def show(self, share: float, line: str) -> None:
        bar = ("#" * int(share * BAR_COLUMNS)).ljust(BAR_COLUMNS, "-")
        # A line that wraps could not be overwritten.
        self._write(f"{bar} {line}"[: shutil.get_terminal_size().columns - 1])

    def clear(self) -> None:
        """Makes room for other output."""
        self._write("")

    def _write(self, text: str) -> None:
        if text != self._shown:
            ending = "" if text else "\r"
            sys.stderr.write(f"\r{text.ljust(len(self._shown))}{ending}")
            sys.stderr.flush()
            self._shown = text

    def close(self) -> None:
        self.clear()


class NotebookBar:
    """An output of the cell that is updated in place, and needs no widget extension."""

    def __init__(self) -> None:
        self._handle: Any = None

    def show(self, share: float, line: str) -> None:
        bar = f'<progress value="{share:.3f}"></progress> {html.escape(line)}'
        bundle = {"text/html": bar, "text/plain": line}
        if self._handle is None:
            self._handle = sys.modules["IPython.display"].display(bundle, raw=True, display_id=True)
        else:
            self._handle.update(bundle, raw=True)

    def clear(self) -> None:
        """Other output goes below it."""

    def close(self) -> None:
        if self._handle is not None:
            self._handle.update({"text/html": "", "text/plain": ""}, raw=True)


def make_bar(wanted: bool | None) -> TerminalBar | NotebookBar | None:
    """With `None`, there is a bar only where someone can watch it."""
    shell = sys.modules["IPython"].get_ipython() if "IPython.display" in sys.modules else None
    if wanted is False or sys.stderr is None:
        return None
    if hasattr(shell, "kernel"):
        return NotebookBar()
    return TerminalBar() if wanted or sys.stderr.isatty() else None
