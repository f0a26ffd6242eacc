"""Remove the rows of a user's dataset whose person label denotes no identity."""

import re
from pathlib import Path

import pandas as pd

from score.data.readers.layout import ReadResult
from score.errors import ScoreError
from score.labels import GIVEN_NAMES, JUNK_IDENTITY, JUNK_PATTERN, is_placeholder

DISTRACTOR_IDENTITY = "0000"
"""The label under which Market-1501 and MARS collect false detections."""
MARKET_DISTRACTOR_PATTERN = r"(?:^|[/\\])0000_c\ds\d_\d{6}_\d\d\.[^/\\]+$"
MARS_JUNK_IDENTITY = "00-1"


def find_distractors(table: pd.DataFrame) -> pd.Series:
    """Return whether each row is a distractor of Market-1501 or MARS. In other data, 0000 is an ordinary label."""
    is_candidate = (table.person == DISTRACTOR_IDENTITY) & table.split.isin(["", "test"])
    if (table.person == MARS_JUNK_IDENTITY).any():
        return is_candidate
    has_junk = (table.person == JUNK_IDENTITY).any()
    return is_candidate & has_junk & table.path.str.contains(MARKET_DISTRACTOR_PATTERN)


def list_placeholders(labels: list[str]) -> list[str]:
    """Return the labels that denote no identity. `GIVEN_NAMES` are among them if all identities are numbered."""
    placeholders = [label for label in labels if is_placeholder(label)]
    identities = set(labels) - {*placeholders, *GIVEN_NAMES, ""}
    if identities and all(re.search(r"\d", label) for label in identities):
        placeholders += [label for label in labels if label in GIVEN_NAMES]
    return placeholders


def remove_placeholders(read_result: ReadResult, origin: Path) -> ReadResult:
    """Remove the rows that would be trained on or queried as one identity, although they show many.

    Rows that the user has put in the gallery stay there as distractors, unless they are junk. Those labeled
    `JUNK_IDENTITY` are left to `build_user_dataset`.

    Args:
        read_result: A reader's rows and notes.
        origin: The manifest or directory, for error messages.

    Returns:
        The remaining rows, and the notes with one that names the removed labels.
    """
    table, notes = read_result
    labels = [label for label in table.person.unique() if label != JUNK_IDENTITY]
    is_junk = table.person.isin([label for label in labels if JUNK_PATTERN.fullmatch(label)])
    is_unidentified = table.person.isin(list_placeholders(labels))
    is_removed = is_junk | (is_unidentified & (table.split != "gallery")) | find_distractors(table)
    if "NA" in set(table.person[~is_unidentified]):
        notes = [*notes, "the person label NA is read as an identity"]
    if not is_removed.any():
        return ReadResult(table, notes)

    removed_labels = ", ".join(sorted(table.person[is_removed].unique()))
    if is_removed.all():
        raise ScoreError(f"{origin} has only person labels that denote no identity: {removed_labels}. Add identities.")
    note = f"left out {is_removed.sum():,} images whose person label denotes no identity: {removed_labels}"
    return ReadResult(table[~is_removed], [*notes, note])
