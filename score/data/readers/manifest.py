"""Read a user's dataset from a manifest, a CSV file with one row per image."""

import csv
import os
from itertools import islice
from pathlib import Path

import pandas as pd

from score.data.readers.layout import COLUMNS, ReadResult
from score.data.readers.placeholders import remove_placeholders
from score.errors import ScoreError
from score.labels import find_candidate_columns, find_columns, format_labels

MAX_HEADER_LINE = 50
MAX_LISTED_ROWS = 10
SPLIT_ALIASES = {
    "train": ("train", "training", "bounding_box_train"),
    "query": ("query", "queries", "probe"),
    "gallery": ("gallery", "bounding_box_test"),
    "test": ("test", "testing"),
}


def find_header(manifest_path: Path) -> tuple[int, str]:
    """Return the index and the separator of the first line that names a path column and a person column."""
    with manifest_path.open(encoding="utf-8-sig") as file:
        for line_index, line in enumerate(islice(file, MAX_HEADER_LINE)):
            for separator in ",;\t|":
                names = next(csv.reader([line[:10_000]], delimiter=separator, skipinitialspace=True), [])
                if find_candidate_columns("path", names) and find_candidate_columns("person", names):
                    return line_index, separator
    raise ScoreError(
        f"{manifest_path} has no header with the columns path and person in its first {MAX_HEADER_LINE} lines. "
        "Add one; see docs/data.md."
    )


def read_cells(manifest_path: Path) -> pd.DataFrame:
    """Read the header and the rows below it as strings, indexed by the row numbers that a spreadsheet shows."""
    try:
        header_index, separator = find_header(manifest_path)
        with manifest_path.open(encoding="utf-8-sig") as file:
            for _ in range(header_index):
                file.readline()
            cells = pd.read_csv(
                file,
                sep=separator,
                header=None,
                dtype=str,
                na_filter=False,
                skip_blank_lines=False,
                skipinitialspace=True,
            )
    except UnicodeDecodeError as error:
        raise ScoreError(f"{manifest_path} is not UTF-8 text. Save it as 'CSV UTF-8'.") from error
    except pd.errors.ParserError as error:
        raise ScoreError(
            f"{manifest_path} is not a regular table (lines count from its header): {str(error).strip()}. "
            "Give every row the header's number of fields, and close every quote."
        ) from error
    cells.index += header_index + 1
    return cells.rename_axis("row")


def read_manifest(manifest_path: Path) -> ReadResult:
    """Read a manifest, and normalize its column names, labels and paths.

    Args:
        manifest_path: The CSV file. Relative image paths start at its directory.

    Returns:
        The rows, indexed by their spreadsheet row numbers, and notes about what was renamed or ignored.
    """
    cells = read_cells(manifest_path)
    header = cells.iloc[0].str.strip().tolist()
    column_indices = find_columns(header, COLUMNS, str(manifest_path))
    table = pd.DataFrame({name: cells[index].iloc[1:].str.strip() for name, index in column_indices.items()})
    has_content = (table != "").any(axis=1)
    table = table[has_content].reindex(columns=COLUMNS, fill_value="")
    if table.empty:
        raise ScoreError(f"{manifest_path} has a header but no rows. Add one row per image.")

    for column in ("person", "camera", "outfit"):
        table[column] = format_labels(table[column], column)
    split_by_alias = {}
    for split, aliases in SPLIT_ALIASES.items():
        split_by_alias.update(dict.fromkeys(aliases, split))
    table["split"] = table.split.str.lower().replace(split_by_alias)
    table, notes = remove_placeholders(ReadResult(table, describe_columns(header, column_indices)), manifest_path)
    validate_rows(table, manifest_path)

    paths = table.path.str.replace("\\", "/", regex=False).str.replace(r"^(\./)+", "", regex=True)
    is_absolute = paths.str.match(r"/|[A-Za-z]:/")
    return ReadResult(table.assign(path=paths.where(is_absolute, f"{manifest_path.parent}{os.sep}" + paths)), notes)


def describe_columns(header: list[str], column_indices: dict[str, int]) -> list[str]:
    """Return a note for each column that was read under another name, and one for the ignored columns."""
    notes = []
    for name, index in column_indices.items():
        if header[index].lower() != name:
            notes.append(f"{header[index]} read as {name}")
    ignored_columns = [name for index, name in enumerate(header) if name and index not in column_indices.values()]
    if ignored_columns:
        notes.append(f"ignored columns: {', '.join(ignored_columns)}")
    return notes


def validate_rows(table: pd.DataFrame, manifest_path: Path) -> None:
    """Raise one error that lists the rows with a missing value, an unknown split or an ambiguous identity label."""
    identities = table.person.drop_duplicates()
    case_variants = identities[identities.str.lower().duplicated(keep=False)]
    has_splits = (table.split != "").any()
    is_unknown_split = ~table.split.isin(list(SPLIT_ALIASES)) & has_splits
    unknown_splits = ", ".join(map(repr, table.split[is_unknown_split].unique()[:4]))

    checks = [
        (table.path == "", "no path. Add the path, or delete the row."),
        (table.person == "", "no person. Add the identity label, or delete the row."),
        (is_unknown_split, f"a split that is unknown ({unknown_splits}). Use one of {', '.join(SPLIT_ALIASES)}."),
        (
            table.index.isin(case_variants.index),
            f"person labels that differ only in letter case ({', '.join(case_variants[:4])}). "
            "Use one spelling per identity.",
        ),
    ]
    problems = []
    for is_invalid, message in checks:
        if is_invalid.any():
            problems.append(f"{manifest_path}, {describe_rows(table.index[is_invalid])}: {message}")
    if problems:
        raise ScoreError("\n".join(problems))


def describe_rows(row_numbers: pd.Index) -> str:
    """Format row numbers for a message, such as "row 4" or "rows 2, 3"."""
    listed_numbers = ", ".join(map(str, row_numbers[:MAX_LISTED_ROWS]))
    if len(row_numbers) > MAX_LISTED_ROWS:
        return f"rows {listed_numbers} and {len(row_numbers) - MAX_LISTED_ROWS:,} more"
    return f"rows {listed_numbers}" if len(row_numbers) > 1 else f"row {listed_numbers}"
