"""The command line, `python -m score`."""

from score.cli.entry_point import main

__all__ = ["main"]
