"""The exception for errors that the user can correct."""

import difflib
from collections.abc import Collection


class ScoreError(ValueError):
    """An error that the user can correct. The message names the cause, and the command line prints no traceback."""


def check_choice(parameter: str, value: str, choices: Collection[str]) -> None:
    """Check that a value is one of the valid choices.

    Args:
        parameter: What the value is, for the error message, such as "profile" or "protocol".
        value: The value to check.
        choices: The valid values.

    Raises:
        ScoreError: If `value` is not in `choices`. The message lists them and suggests the closest one.
    """
    if value not in choices:
        close_matches = difflib.get_close_matches(str(value), list(choices), n=1)
        hint = f" Did you mean {close_matches[0]!r}?" if close_matches else ""
        raise ScoreError(f"Unknown {parameter} {value!r}.{hint} Choose from: {', '.join(choices)}.")
