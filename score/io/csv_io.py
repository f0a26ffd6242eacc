"""Write and read CSV files whose strings a spreadsheet does not evaluate as formulas."""

from pathlib import Path
from typing import Any

import pandas as pd

from score.errors import ScoreError

FORMULA_PATTERN = r"(?= *[=+\-@\t\r])"
"""A lookahead for the first characters that make a spreadsheet parse a cell as a formula."""


def format_csv(table: pd.DataFrame, **options: Any) -> str:
    """Format a table as CSV, escaping each string that looks like a formula with a leading space.

    Args:
        table: The table. Its index is not written.
        **options: Passed to `DataFrame.to_csv`.

    Returns:
        The CSV text.
    """
    escaped_columns = {}
    for name, column in table.items():
        if pd.api.types.infer_dtype(column) == "string":
            escaped_columns[name] = column.str.replace(f"^{FORMULA_PATTERN}", " ", regex=True)
    return table.assign(**escaped_columns).to_csv(index=False, **options)


def read_csv(path: Path) -> pd.DataFrame:
    """Read a file that `format_csv` produced, and remove its escapes.

    Args:
        path: The CSV file.

    Returns:
        The table, with every value as a string.
    """
    try:
        table = pd.read_csv(path, dtype=str, keep_default_na=False)
    except ValueError as error:
        raise ScoreError(f"{path} is damaged: {error}. Restore it from a copy, or create it again.") from error
    if not len(table):
        return table
    return table.apply(lambda column: column.str.replace(f"^ {FORMULA_PATTERN}", "", regex=True))
