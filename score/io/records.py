"""JSON records with a format version."""

import json
from pathlib import Path
from typing import Any

from score.errors import ScoreError
from score.io.files import write_text

FORMAT_VERSION = 2
"""The version written into everything that `score` stores; see docs/store.md."""


def write_record(path: Path, record: dict[str, Any]) -> None:
    """Write a record atomically as JSON, with `FORMAT_VERSION` under the key `format`."""
    write_text(path, json.dumps({"format": FORMAT_VERSION, **record}, indent=1) + "\n")


def parse_record(text: str | bytes, path: Path) -> tuple[dict[str, Any], int]:
    """Parse a versioned JSON record.

    Args:
        text: The JSON text.
        path: The file that it was read from, for error messages.

    Returns:
        The record without the key `format`, and its format version.

    Raises:
        ScoreError: If the text is not such a record, or its version is newer than `FORMAT_VERSION`.
    """
    try:
        record = json.loads(text)
        version = int(record.pop("format"))
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise ScoreError(
            f"{path} is damaged, or was not written by score: it has no JSON record with a format version. "
            "Check the path, or restore the file from a copy."
        ) from error
    if version > FORMAT_VERSION:
        raise ScoreError(
            f"{path} has format {version}, and this release reads formats up to {FORMAT_VERSION}. Upgrade score-reid."
        )
    return record, version


def read_record(path: Path) -> dict[str, Any]:
    """Read a record that `write_record` wrote."""
    record, _ = parse_record(path.read_bytes(), path)
    return record
