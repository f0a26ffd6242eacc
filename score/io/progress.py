"""Log messages and progress bars, for terminals, notebooks and log files."""

import os
import sys
from typing import TextIO

from tqdm import tqdm


class ProgressBar(tqdm):
    """A bar that stops at its total. A sum of fractions can exceed it by rounding, which makes tqdm warn."""

    def update(self, n: float | None = 1) -> bool | None:
        """Advance the bar by `n`, or to its total if less than `n` remains."""
        return super().update(min(n or 0, self.total - self.n))


def is_interactive_notebook() -> bool:
    """Return whether this is a notebook kernel that a user runs. The pipeline's kernels write to a log file."""
    shell = sys.modules["IPython"].get_ipython() if "IPython" in sys.modules else None
    return hasattr(shell, "kernel") and "SCORE_PIPELINE" not in os.environ


def get_output_stream() -> TextIO:
    """Return stderr, or stdout in an interactive notebook, because JupyterLab displays stderr as an error."""
    return sys.stdout if is_interactive_notebook() else sys.stderr


def log_message(message: str) -> None:
    """Print a message without breaking an active progress bar."""
    tqdm.write(message, get_output_stream())


def create_progress_bar(description: str, total: float) -> tqdm:
    """Create a progress bar that appears after one second, or once a minute in a log file.

    A notebook or a log file can display only one bar, so a nested bar is disabled outside a terminal.

    Args:
        description: The text before the bar.
        total: The sum of all updates at completion.

    Returns:
        The bar, which is a context manager.
    """
    stream = get_output_stream()
    is_interactive = is_interactive_notebook() or stream.isatty()
    is_nested = any(not bar.disable for bar in getattr(tqdm, "_instances", ()))
    return ProgressBar(
        desc=description,
        total=total,
        file=stream,
        bar_format="{desc}: {percentage:3.0f}%|{bar:25}| {elapsed}<{remaining}",
        delay=1 if is_interactive else 60,
        mininterval=0.5 if is_interactive else 60,
        miniters=0,
        smoothing=0,
        leave=False,
        disable=(is_nested and not stream.isatty()) or "TQDM_DISABLE" in os.environ,
    )
