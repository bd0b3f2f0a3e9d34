"""Shows Berth's messages and its progress bar on sys.stderr, or in a notebook's cell."""

import contextlib
import html
import sys
from typing import Any

# The values of Console::Kind in host/progress.h.
FILE, TERMINAL, NOTEBOOK = range(3)


def _kind() -> int:
    ipython = sys.modules.get("IPython")
    if ipython is not None and hasattr(ipython.get_ipython(), "kernel"):
        return NOTEBOOK
    with contextlib.suppress(AttributeError, OSError, ValueError):
        if sys.stderr.isatty():
            return TERMINAL
    return FILE


def show(text: str, stream: Any) -> None:
    """Never fails, so that work outlives a full log or a lost terminal."""
    with contextlib.suppress(AttributeError, OSError, ValueError):
        stream.write(text)
        stream.flush()


class Console:
    """A console that is not verbose shows only the log, which holds the warnings."""

    def __init__(self, verbose: bool = True) -> None:
        self.verbose = verbose
        self.kind = _kind() if verbose else FILE
        self._bar: Any = None

    def write(self, text: str) -> None:
        if self.verbose:
            # A notebook shows standard error in red.
            show(text, sys.stdout if self.kind == NOTEBOOK else sys.stderr)

    def log(self, text: str) -> None:
        show(text, sys.stderr)

    def show_bar(self, text: str, done: float) -> None:
        bar = {
            "text/plain": f"{text} ({done:.0%})",
            "text/html": f'<progress value="{done:.3f}"></progress> <code>{html.escape(text)}</code>',
        }
        if self._bar is None:
            self._bar = sys.modules["IPython"].display.display(bar, raw=True, display_id=True)
        else:
            self._bar.update(bar, raw=True)

    def remove_bar(self) -> None:
        """An output cannot be deleted, so the next bar takes this one's place."""
        if self._bar is not None:
            self._bar.update({"text/plain": "", "text/html": ""}, raw=True)


QUIET = Console(verbose=False)
