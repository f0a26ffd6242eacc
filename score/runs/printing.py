"""Format scores as text tables. Imports no torch."""

import pandas as pd

from score.runs.display_names import get_column_name

CAMERA_NOTES = {
    "none": "has no cameras, so matches from the query's own camera count and its scores are not the field's",
    "some": "lacks some cameras, and matches without one always count",
}


def build_camera_notes(scores: pd.DataFrame) -> list[str]:
    """Return a sentence for each dataset whose scores are inflated by missing camera labels."""
    affected_rows = scores[scores.cameras.isin(list(CAMERA_NOTES))].drop_duplicates("dataset")
    return [f"{row.dataset} {CAMERA_NOTES[row.cameras]}." for row in affected_rows.itertuples()]


def format_count(count: float) -> str:
    return "" if pd.isna(count) else f"{count:.0f}"


def format_scores(scores: pd.DataFrame, columns: list[str]) -> str:
    """Format scores as a text table.

    Args:
        scores: Rows as `Run.scores` returns them.
        columns: The columns to show, before the numbers of evaluated and of unmatched queries.

    Returns:
        The table, followed by a note for each dataset that lacks camera labels, and one for any post-processing.
    """
    counts = {name: scores[name].map(format_count) for name in ("queries", "unmatched")}
    table = scores[columns].assign(**counts)
    text = table.to_string(index=False, float_format="{:.1f}".format, na_rep="unavailable")
    notes = build_camera_notes(scores)
    if "postprocessing" in scores:
        notes.append(f"Evaluated with {scores.postprocessing.iloc[0]}.")
    return "\n".join([text, *notes])


def format_cmc(cmc: pd.DataFrame) -> str:
    """Format CMC curves, as `Run.compute_cmc` returns them, with a line for each rank."""
    table = cmc.set_axis([get_column_name(*key) for key in cmc.columns], axis="columns").reset_index()
    return table.to_string(index=False, float_format="{:.1f}".format, na_rep="unavailable")
