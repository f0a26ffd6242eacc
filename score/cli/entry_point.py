"""Run one command, and turn its errors into an exit status."""

import atexit
import gc
import os
import sys
from collections.abc import Sequence
from typing import NoReturn

from score.cli.commands import run_train
from score.cli.parser import build_parser
from score.errors import ScoreError


def main(argv: Sequence[str] | None = None) -> int:
    """Run one command.

    Args:
        argv: The arguments, without the program's name. By default `sys.argv[1:]`.

    Returns:
        The exit status: 0 on success, 1 after a `ScoreError` or `OSError`, and 130 after Ctrl-C.
    """
    args = build_parser().parse_args(argv)
    try:
        args.command(args)
    except (ScoreError, OSError) as error:
        print(f"error: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        print("Interrupted. Run the same command again to resume from the last checkpoint.", file=sys.stderr)
        return 130
    return 0


def run_process() -> NoReturn:
    """Run the command in `sys.argv` as the whole process, and exit with its status.

    Unless it trains or runs the user's code, it skips most garbage collections during the imports and the teardown of
    the modules at exit. With torch, these take about half a second.
    """
    args = build_parser().parse_args()
    if args.command is run_train or getattr(args, "method", None):
        sys.exit(main())
    statuses: list[int] = []

    def exit_without_teardown() -> None:
        if statuses:  # empty after an uncaught exception
            print(end="", flush=True)
            os._exit(statuses[0])

    atexit.register(exit_without_teardown)  # it runs last, after the handlers of the libraries that the command imports
    gc.set_threshold(50_000)
    statuses.append(main())
    sys.exit(statuses[0])
