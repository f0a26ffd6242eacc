"""Measure the error rates of `score.identify`: `python -m benchmarks.identification DATASET RUN [LATER_RUN]`.

Every second test identity of the dataset is used. The others served to choose the constants of the threshold.
"""

import argparse
from collections.abc import Iterator

import numpy as np
import pandas as pd
import torch
from torch import Tensor

import score
from score.embedder import Embedder, iter_decoded_blocks
from score.retrieval.gallery import Gallery, PackedStrings
from score.retrieval.loading import get_lineage

GALLERY_SIZES = {0.01: 100, 0.05: 20}
"""The number of enrolled identities for each false accept rate, which is the smallest that `identify` accepts."""
MAX_IMAGES, ENROLLED_IMAGES, TRACKLET_LENGTH, NUM_TRIALS = 10, 5, 3, 20


def select_images(dataset: str, num_trained_identities: int) -> pd.DataFrame:
    """Return up to `MAX_IMAGES` rows of every second test identity, and of the first training identities."""
    table = score.load_dataset(dataset).query("person not in ('0', '0000')")  # Market-1501's distractors
    test, train = (table[table.split == split] for split in ("gallery", "train"))
    test = test[test.person.isin(sorted(test.person.unique())[1::2])]
    train = train[train.person.isin(sorted(train.person.unique(), key=int)[:num_trained_identities])]
    table = pd.concat([test, train]).sample(frac=1, random_state=0)
    return table.groupby("person").head(MAX_IMAGES).reset_index(drop=True)


def embed_images(embedder: Embedder, table: pd.DataFrame) -> Tensor:
    """Return the features that an index would store, [n, d]."""
    blocks = iter_decoded_blocks(table.path.tolist(), embedder.size)
    return torch.cat([embedder.embed_unprojected(block) for block in blocks])


def draw_trial(table: pd.DataFrame, split: str, size: int, seed: int) -> tuple[pd.DataFrame, pd.DataFrame]:
    """Enroll `size` identities of `split`, each without one of its cameras, and return the gallery and the queries.

    The queries are the images from those cameras, and all images of the other test identities.
    """
    rows = table.sample(frac=1, random_state=seed)
    other_camera_rows = rows[rows.camera != rows.groupby("person").camera.transform("first")]
    candidates = np.unique(other_camera_rows.person[other_camera_rows.split == split])
    identities = np.random.default_rng(seed).choice(candidates, min(size, len(candidates)), replace=False)
    enrolled = other_camera_rows[other_camera_rows.person.isin(identities)]
    queries = rows[(rows.split == "gallery") | rows.person.isin(identities)].drop(enrolled.index)
    return enrolled.groupby("person").head(ENROLLED_IMAGES), queries


def iter_trials(
    embedder: Embedder, table: pd.DataFrame, gallery_features: Tensor, query_features: Tensor
) -> Iterator[dict[str, object]]:
    """Yield each trial's rates in percent, for single crops and for tracklets from one camera."""
    for split in table.split.unique():
        for rate, size in GALLERY_SIZES.items():
            for seed in range(NUM_TRIALS):
                enrolled, queries = draw_trial(table, split, size, seed)
                names, identities = PackedStrings.from_strings(enrolled.path), pd.Categorical(enrolled.person)
                gallery = Gallery(embedder, gallery_features[enrolled.index.tolist()], names, identities=identities)
                min_rate = max(rate, 1 / enrolled.person.nunique())  # an identity may have only one camera
                groups = queries.groupby(["person", "camera"]).groups.values()
                tracklets = [list(group[:TRACKLET_LENGTH]) for group in groups if len(group) >= TRACKLET_LENGTH]
                for kind, indices in {
                    "crop": np.array(queries.index)[:, None],
                    "tracklet": np.array(tracklets),
                }.items():
                    predicted = score.identify(embedder, list(query_features[indices]), gallery, min_rate).identity
                    expected = table.person.to_numpy()[indices[:, 0]]
                    is_enrolled = np.isin(expected, identities.categories)
                    yield {
                        "enrolled": split,
                        "rate": min_rate,
                        "query": kind,
                        "false accepts": 100 * predicted[~is_enrolled].notna().mean(),
                        "true accepts": 100 * (predicted == expected)[is_enrolled].mean(),
                    }


def main(argv: list[str] | None = None) -> None:
    """Print the mean and the maximum of the rates over `NUM_TRIALS` random galleries."""
    parser = argparse.ArgumentParser("python -m benchmarks.identification", description=__doc__)
    parser.add_argument("dataset", help="a dataset with numbered identities and cameras")
    parser.add_argument("runs", nargs="+", metavar="RUN", help="the run that indexes, then any later runs")
    parser.add_argument("--trained", type=int, default=0, help="also enroll from this many first training identities")
    args = parser.parse_args(argv)
    table = select_images(args.dataset, args.trained)
    print(table.groupby("split").person.agg(["nunique", "size"]))
    embedders = [score.load_encoder(run, "cpu") for run in args.runs]
    features = [embed_images(embedder, table) for embedder in embedders]
    for run, embedder, query_features in zip(args.runs, embedders, features, strict=True):
        aligned = get_lineage(embedder).align_features_(
            features[0].clone(), get_lineage(embedders[0]).model_ids[-1], run
        )
        trials = pd.DataFrame(iter_trials(embedder, table, embedder.project(aligned), embedder.project(query_features)))
        trials["over twice the rate"] = 100 * (trials["false accepts"] > 200 * trials.rate)
        summary = trials.groupby(["enrolled", "rate", "query"]).agg(["mean", "max"])
        print(f"\n{run}\n{summary.round(1).to_string()}")


if __name__ == "__main__":
    main()
