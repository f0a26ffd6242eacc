"""Measure the share of a model's saliency that lies on the clothes, before and after a cloth-changing stage."""

import copy
import tempfile
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cache
from pathlib import Path

import numpy as np
import pandas as pd
from PIL import Image

from score.data.dataset import SYNTHETIC_DATA
from score.data.photo_stream.garments import TINT_BOXES, create_masks
from score.data.synthetic.domains import write_domain
from score.data.synthetic.drawing import Camera, Outfit, Person, draw_pedestrian
from score.data_manager.dataset_split import DatasetSplit
from score.explorer.retrieval import Explorer
from score.report.tables import SALIENCY_METRIC
from score.runs.comparison import VarianceTerm, bootstrap_identities, compute_half_width
from score.runs.display_names import get_column_name
from score.runs.results import Run

AREA_ROW = "Uniform saliency"
"""The label of the share of the image that the clothes cover."""


def draw_clothes_mask(person: Person, outfit: Outfit, camera: Camera, rng: np.random.Generator) -> Image.Image:
    """Draw the visible clothes of `draw_pedestrian`: the pixels that differ between a dark and a light outfit."""
    images = []
    for level, generator in ((40, copy.deepcopy(rng)), (140, rng)):  # `rng` advances as for one image
        color = (level,) * 3
        plain_outfit = replace(outfit, top_color=color, pattern_color=color, trousers_color=color)
        images.append(np.asarray(draw_pedestrian(person, plain_outfit, camera, generator), dtype=float).sum(2))
    difference = images[1] - images[0]
    return Image.fromarray((255 * difference / difference.max()).astype(np.uint8))


@cache
def render_synthetic_masks(name: str, num_train_identities: int) -> dict[str, Image.Image]:
    """Return the clothes mask of each image of a synthetic dataset, by file name."""
    with tempfile.TemporaryDirectory() as directory:
        write_domain(name, num_train_identities, Path(directory), draw_clothes_mask)
        return {path.name: Image.open(path).convert("L") for path in Path(directory).glob("images/*")}


def build_clothes_masks(test: DatasetSplit, num_synthetic_identities: int) -> np.ndarray:
    """Return how much of each pixel of each query is clothes, from 0 to 1, [queries, height, width].

    The masks of a synthetic dataset are exact. Any other dataset gets two fixed boxes, for the top and the trousers.
    They are the regions that the photo stream tints, and only an approximation on real clothes.
    """
    height, width = test.images.size

    def resize_mask(mask: Image.Image) -> np.ndarray:
        return np.asarray(mask.resize((width, height), Image.Resampling.BILINEAR), dtype=np.float32) / 255

    if test.dataset.source_type == SYNTHETIC_DATA:
        masks = render_synthetic_masks(test.dataset.name, num_synthetic_identities)
        return np.stack([resize_mask(masks[Path(path).name]) for path in test.table.path[: test.num_queries]])
    boxes = np.max(list(create_masks(TINT_BOXES).values()), axis=0)[..., 0]
    mask = resize_mask(Image.fromarray((255 * boxes).astype(np.uint8)))
    return np.broadcast_to(mask, (test.num_queries, height, width))


def measure_clothes_shares(run: Run, stage_number: int, dataset_name: str) -> pd.DataFrame:
    """Measure each query's saliency on its clothes, under each protocol.

    Args:
        run: A run that `score.train` returned.
        stage_number: The stage, counted from 1.
        dataset_name: One of the run's test sets.

    Returns:
        The columns dataset, protocol, person, area (the percentage of the image that is clothes) and share (the
        percentage of the saliency that is on them). A query without any positive saliency counts as uniform.
    """
    explorer = Explorer({run.name: run})
    test = explorer.get_test(run.name, dataset_name)
    all_masks = build_clothes_masks(test, run.get_evaluator().plan.profile.synthetic_people)
    tables = []
    for protocol in test.dataset.protocols:
        query_indices = explorer.list_valid_queries(dataset_name, protocol)
        heat_maps = explorer.compute_saliency(run.name, stage_number, dataset_name, protocol, query_indices)
        heat_maps[~heat_maps.any((1, 2))] = 1
        masks = all_masks[query_indices]
        columns = {
            "dataset": dataset_name,
            "protocol": protocol,
            "person": test.table.person.to_numpy()[query_indices],
            "area": 100 * masks.mean((1, 2), dtype=float),
            "share": 100 * (heat_maps * masks).sum((1, 2), dtype=float) / heat_maps.sum((1, 2), dtype=float),
        }
        tables.append(pd.DataFrame(columns))
    return pd.concat(tables, ignore_index=True)


def collect_clothes_shares(runs: Mapping[str, Sequence[Run]], dataset_names: Sequence[str]) -> pd.DataFrame:
    """Run `measure_clothes_shares` before and after the stage that trains on each dataset.

    Args:
        runs: Lifelong runs on one stream by row label, with one run per seed.
        dataset_names: Datasets of that stream.

    Returns:
        Its columns, with row, seed and time, which is "before" or "after". Stage 1 has no "before".
    """
    tables = []
    for label, seed_runs in runs.items():
        for run in seed_runs:
            for name in dataset_names:
                learned_at = run.get_evaluator().get_training_stages()[name]
                for time, stage_number in {"before": learned_at - 1, "after": learned_at}.items():
                    if stage_number:
                        shares = measure_clothes_shares(run, stage_number, name)
                        tables.append(shares.assign(row=label, seed=run.settings["seed"], time=time))
    return pd.concat(tables, ignore_index=True)


def build_clothes_table(shares: pd.DataFrame) -> pd.DataFrame:
    """Average `collect_clothes_shares` over the queries, as the values of a table. The first row is `AREA_ROW`."""
    shares = shares.assign(column=list(map(get_column_name, shares.dataset, shares.protocol)))
    areas = shares.groupby(["seed", "column"], sort=False).area.mean().reset_index(name="value").assign(row=AREA_ROW)
    shares = shares.assign(row=shares.row + ", " + shares.time + " the stage")
    means = shares.groupby(["row", "seed", "column"], sort=False).share.mean().reset_index(name="value")
    return pd.concat([areas, means], ignore_index=True).assign(metric=SALIENCY_METRIC)


def compare_clothes_shares(shares: pd.DataFrame, control_label: str) -> pd.DataFrame:
    """Subtract the control's share after the stage from each other row's, with the interval of `score.compare`.

    Args:
        shares: The output of `collect_clothes_shares`.
        control_label: The control's row.

    Returns:
        The columns row, column, metric, value, low, high and covers.
    """
    records = []
    for (dataset_name, protocol), group in shares[shares.time == "after"].groupby(["dataset", "protocol"], sort=False):
        values = {  # each [seeds, queries]
            label: rows.share.to_numpy().reshape(rows.seed.nunique(), -1)
            for label, rows in group.groupby("row", sort=False)
        }
        control_values = values.pop(control_label)
        queries = group[: control_values.shape[1]]
        num_identities = max(2, queries.person.nunique())
        for label, row_values in values.items():
            differences = row_values.mean(0) - control_values.mean(0)
            resampled = bootstrap_identities(queries, differences, [(dataset_name, protocol)])
            terms: list[VarianceTerm] = [(resampled.var() * num_identities / (num_identities - 1), num_identities - 1)]
            has_several_seeds = min(len(row_values), len(control_values)) > 1
            if has_several_seeds:
                terms += [
                    (side.mean(1).var(ddof=1) / len(side), len(side) - 1) for side in (row_values, control_values)
                ]
            mean, half_width = differences.mean(), float(compute_half_width(terms))
            column = get_column_name(dataset_name, protocol)
            coverage = "seeds and people" if has_several_seeds else "people only"
            records.append((label, column, SALIENCY_METRIC, mean, mean - half_width, mean + half_width, coverage))
    return pd.DataFrame(records, columns=["row", "column", "metric", "value", "low", "high", "covers"])
