"""Find the columns of a dataset's table under their common names, and convert its labels to comparable strings."""

import re
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
import pandas as pd

from score.errors import ScoreError

COLUMN_ALIASES = {
    "path": (
        "imgpath imagepath impath filepath fpath relpath filename fname imgname imagename imagefile imgfile",
        "file image img",
    ),
    "person": ("pid personid personlabel personname identity identityid subject subjectid", "label id target classid"),
    "camera": ("cam camid cameraid cid camlabel cameralabel cameraname camname", "view viewid"),
    "outfit": ("outfitid clothes clothesid cloth clothid clothing clothingid clotheslabel clothlabel", ""),
    "split": ("subset splitname partition", "set mode phase"),
}
"""For each column, its common aliases, then generic ones that are used only if the header has none of the former."""
AMBIGUOUS_PATTERNS = {"camera": "cam", "outfit": "cloth|outfit", "split": "split|subset|query|probe|gallery|train"}
"""For each optional column, a pattern for names that may denote it and must therefore not be ignored silently."""
UNKNOWN_LABELS = {"nan", "na", "n/a", "<na>", "none", "null", "unknown", "-1", "-", "?"}
"""Lowercase labels that mark a camera or an outfit as unknown."""
JUNK_IDENTITY = "-1"
"""The conventional identity label of a junk image: a bounding box that contains no complete person."""
JUNK_PATTERN = re.compile(r"0*-0*1|junk", re.IGNORECASE)
"""The spellings of `JUNK_IDENTITY`. MARS pads it to 00-1."""
PLACEHOLDER_PATTERN = re.compile(
    r"(unknown|unidentified|unidentifiable|unlabell?ed|unassigned|unmatched|unnamed|unsorted|unsure|undefined|missing"
    r"|anonymous|stranger|other|distractor|background|outlier|junk|falsepositive|not(identified|known|labell?ed))"
    r"(person|people|identity|individual|id)?s?"
    r"|no(id|identity|label|match|name|person)|new(individual|whale)|ignored?|noise|misc|none|null|nan|na|tbd|unk"
)
"""The words that stand for no identity, in lowercase and without separators."""
PLACEHOLDER_SYMBOL_PATTERN = re.compile(r"[-?._*\u2013\u2014]+|-(2|99+)")
GIVEN_NAMES = ("NA", "Na", "Nan")
"""With this capitalization, these may be names or initials, so only the other labels show whether they are
placeholders."""


def normalize_column_name(name: object) -> str:
    """Convert a column name to lowercase letters and digits."""
    return re.sub(r"[^a-z0-9]", "", str(name).lower())


def find_candidate_columns(column: str, header: Iterable[object]) -> list[int]:
    """Return the indices in `header` that match `column`: by name, else by a common alias, else by a generic one."""
    names = [normalize_column_name(name) for name in header]
    for alias_group in (column, *COLUMN_ALIASES[column]):
        aliases = alias_group.split()
        aliases += [f"{alias}s" for alias in aliases]
        indices = [index for index, name in enumerate(names) if name in aliases]
        if indices:
            return indices
    return []


def find_columns(header: list[object], columns: Iterable[str], table_name: str) -> dict[str, int]:
    """Locate columns in a table's header, under their own names or their aliases.

    Args:
        header: The table's column names.
        columns: The columns to locate, which are keys of `COLUMN_ALIASES`.
        table_name: The name of the table or its file, for error messages.

    Returns:
        The index in `header` of each of `columns` that is present.

    Raises:
        ScoreError: If several names match one column, or a column is absent and another name resembles it.
    """
    column_indices = {}
    absent_columns = []
    for column in columns:
        candidates = find_candidate_columns(column, header)
        if len(candidates) > 1:
            names = " and ".join(str(header[index]) for index in candidates)
            raise ScoreError(f"{table_name} has more than one column for the {column}: {names}. Keep only one.")
        if candidates:
            column_indices[column] = candidates[0]
        else:
            absent_columns.append(column)

    unmatched_names = [name for index, name in enumerate(header) if index not in column_indices.values()]
    for column in absent_columns:
        for name in unmatched_names:
            if column in AMBIGUOUS_PATTERNS and re.search(AMBIGUOUS_PATTERNS[column], normalize_column_name(name)):
                raise ScoreError(
                    f"{table_name} has no column {column}, but has {name}. "
                    f"Rename {name} to {column} if it holds the {column}, or remove it."
                )
    return column_indices


def format_label(value: Any) -> str:
    """Convert a label to a string: 1, 1.0, "1.0" and tensor(1) all give "1", and a missing value gives ""."""
    if hasattr(value, "item"):
        value = value.item()
    if isinstance(value, bytes):
        value = value.decode()
    if pd.isna(value):
        return ""
    return re.sub(r"^(-?\d+)[.,]0+$", r"\1", str(value).strip())


def is_placeholder(label: str) -> bool:
    """Return whether a person label marks junk or an unidentified person, so that its images share no identity."""
    if JUNK_PATTERN.fullmatch(label) or PLACEHOLDER_SYMBOL_PATTERN.fullmatch(label):
        return True
    return label not in GIVEN_NAMES and bool(PLACEHOLDER_PATTERN.fullmatch(re.sub(r"[\W_]", "", label.lower())))


def format_labels(values: pd.Series, column: str) -> pd.Series:
    """Convert a column of labels to strings.

    Args:
        values: The labels, of any type.
        column: The column's name. Except for "person", labels that differ only in letter case or leading zeros get
            one spelling, and those in `UNKNOWN_LABELS` become "".

    Returns:
        The strings, with the index of `values`.
    """
    codes, unique_values = pd.factorize(values, use_na_sentinel=False)
    labels = [format_label(value) for value in unique_values]
    if column != "person":
        spellings: dict[str, str] = {}
        for label in sorted(labels):
            spelling = "" if label.lower() in UNKNOWN_LABELS else label
            spellings.setdefault(normalize_label(label), spelling)
        labels = [spellings[normalize_label(label)] for label in labels]
    return pd.Series(np.array(labels, dtype=object)[codes], index=values.index, dtype=str)


def normalize_label(label: str) -> str:
    """Convert a label to lowercase, and remove the leading zeros of each number in it."""
    return re.sub(r"(?<!\d)0+(?=\d)", "", label.lower())


def build_label_table(data: Any, table_name: str) -> pd.DataFrame:
    """Extract the label columns of a table.

    Args:
        data: Anything that `pd.DataFrame` accepts, or a mapping of column names to lists, arrays or tensors.
        table_name: The name of the table, for error messages.

    Returns:
        The columns person, camera and outfit. An absent camera or outfit column is filled with "".
    """
    if isinstance(data, Mapping):
        data = {name: values.tolist() if hasattr(values, "tolist") else values for name, values in data.items()}
    table = pd.DataFrame(data).reset_index(drop=True)
    label_columns = ["person", "camera", "outfit"]
    column_indices = find_columns(list(table.columns), label_columns, table_name)
    if "person" not in column_indices:
        raise ScoreError(
            f"{table_name} has no column person. Its columns are: {', '.join(map(str, table.columns))}. "
            "Name the column of identity labels person."
        )
    labels = {column: table.iloc[:, index].astype(object) for column, index in column_indices.items()}
    return pd.DataFrame(labels).reindex(columns=label_columns, fill_value="")
