"""The docs' tables of results on photographs show each value under its own row, simulation and chance level."""

import pandas as pd
import pytest

from benchmarks import photo_tables
from benchmarks.photo_tables import CHANCE_ROW, ROOT


def read_means(profile, name):
    return pd.read_csv(ROOT / "figures" / profile / f"{name}.csv").set_index(["row", "column"])["mean"]


def test_each_simulation_column_comes_from_its_own_stream():
    table = photo_tables.build_simulations_table("photo", "table_evidence")
    for profile, simulation, dataset in [
        ("photo", "tinted", "ward-changed"),
        ("photo-swapped", "swapped", "ward-swapped"),
    ]:
        expected = read_means(profile, "table_evidence").xs(f"{dataset} changed", level="column")
        actual = table[f"ward changed, {simulation}"].drop(CHANCE_ROW).dropna().str.split(" ±").str[0].astype(float)
        assert actual.to_dict() == pytest.approx(expected.to_dict(), abs=0.051)


def test_chance_levels_of_the_test_identities_are_not_shown_for_validation_identities():
    assert photo_tables.build_evidence_table("photo").index[-1] == CHANCE_ROW
    assert CHANCE_ROW not in photo_tables.build_evidence_table("photo-reduced").index


@pytest.mark.parametrize("profile", ["photo-reduced", "photo-reduced-swapped"])
def test_matched_difference_is_a_row_minus_the_row_named_as_its_control(profile):
    scores, differences = read_means(profile, "table_evidence"), read_means(profile, "table_evidence_matched")
    columns = ["Consistent", "Changing", "Overall", "Unseen-Avg"]
    expected = scores["score-plus"][columns] - scores["score-plus control"][columns]
    assert differences["score-plus"].to_dict() == pytest.approx(expected.to_dict(), abs=0.002)
