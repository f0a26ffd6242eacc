"""Measure the mAP of a random ranking on each test set of the photo profiles, and write docs/chance.csv."""

import numpy as np
import pandas as pd

from score.cache.store import Store
from score.config import Settings, load_profile
from score.data.dataset import Dataset
from score.data_manager.manager import DataManager
from score.io.files import write_text
from score.io.paths import find_project_root
from score.metrics import evaluate_protocols
from score.runs.display_names import get_column_name

PROFILES = ("photo", "photo-swapped")
NUM_REPEATS = 20
FEATURE_DIM = 64


def measure_chance(dataset: Dataset) -> dict[str, float]:
    """Return the mean mAP of `NUM_REPEATS` draws of random features, by column name."""
    rng = np.random.default_rng(0)
    query, gallery = dataset.select_splits("query"), dataset.select_splits("gallery")
    draws = []
    for _ in range(NUM_REPEATS):
        query_features = rng.standard_normal((len(query), FEATURE_DIM), np.float32)
        gallery_features = rng.standard_normal((len(gallery), FEATURE_DIM), np.float32)
        scores = evaluate_protocols(query_features, gallery_features, query, gallery, dataset.protocols)
        draws.append({get_column_name(dataset.name, protocol): scores[protocol].mAP for protocol in scores})
    return {str(column): mean_ap for column, mean_ap in pd.DataFrame(draws).mean().items()}


def main() -> None:
    """Measure every dataset of `PROFILES`, which must be installed."""
    data_manager = DataManager(Store())
    chance_levels: dict[str, float] = {}
    for profile in map(load_profile, PROFILES):
        for dataset in data_manager.open_datasets([*profile.streams["order1"], *profile.unseen], profile, Settings()):
            chance_levels |= measure_chance(dataset)
    table = pd.Series(chance_levels, name="mAP").rename_axis("column").round(2)
    write_text(find_project_root() / "docs/chance.csv", table.to_csv())


if __name__ == "__main__":
    main()
