"""Draw the rankings and the saliency of trained models, and the images that are assigned to each subprototype."""

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from score.data_manager.dataset_split import DatasetSplit
from score.data_manager.manager import DataManager
from score.errors import ScoreError, check_choice
from score.explorer.features import StageFeatures
from score.explorer.saliency import compute_saliency, compute_target_directions, draw_overlay
from score.io.filenames import STATE_FILE
from score.io.tensors import read_tensors
from score.protocols import GroundTruth
from score.retrieval.visualization import Tile, draw_contact_sheet
from score.runs.results import Run
from score.similarity.postprocessing import build_similarity_function

MAX_CACHED_FEATURE_SETS = 4


def evict_oldest(cache: dict[Any, Any]) -> None:
    """Delete the oldest entry of a cache that has `MAX_CACHED_FEATURE_SETS`."""
    if len(cache) >= MAX_CACHED_FEATURE_SETS:
        del cache[next(iter(cache))]


def build_ground_truth(test: DatasetSplit) -> GroundTruth:
    return GroundTruth(test.table[: test.num_queries], test.table[test.num_queries :])


class Explorer:
    """Inspect the rankings and subprototypes of runs, as in `Explorer({"SCORE": run, "SFT": other}).widget()`.

    Attributes:
        runs: Runs by name, as `score.train` returns them. They must have the same test sets.
        top: How many images to show in a row.
        evaluators: Each run's evaluator, by run name.
        tests: The test sets, by dataset name.
        feature_cache: The most recently computed features, by weights file and split key.
        similarity_cache: The most recently built similarity functions, by run name, stage number and dataset name.
    """

    def __init__(self, runs: Mapping[str, Run], top: int = 10) -> None:
        self.runs = dict(runs)
        self.top = top
        self.evaluators = {name: run.get_evaluator() for name, run in runs.items()}
        self.tests = next(iter(self.evaluators.values())).plan.tests
        self.feature_cache: dict[tuple[Path, str], np.ndarray] = {}
        self.similarity_cache: dict[tuple[str, int, str], Callable[[slice], np.ndarray]] = {}
        for run_name, evaluator in self.evaluators.items():
            for dataset_name, reference in self.tests.items():
                test = evaluator.plan.tests.get(dataset_name)
                if test is None or test.content_hash != reference.content_hash:
                    raise ScoreError(
                        f"runs[{run_name!r}] was not tested on the same {dataset_name} as the first run. "
                        "Give runs that have the same datasets and splits."
                    )

    def get_test(self, run_name: str, dataset_name: str) -> DatasetSplit:
        """Return a test set at a run's image size."""
        check_choice("run", run_name, self.runs)
        check_choice("dataset", dataset_name, self.tests)
        return self.evaluators[run_name].plan.tests[dataset_name]

    def get_weights_path(self, run_name: str, stage_number: int, unfused: bool = False) -> Path:
        """Return a stage's encoder file. The arguments are those of `get_features`."""
        evaluator = self.evaluators[run_name]
        if evaluator.plan.method.method_class.joint:
            stage_number = evaluator.last_stage_number
        if stage_number not in evaluator.stage_directories:
            raise ScoreError(
                f"The cache has no stage {stage_number} of the run {run_name}. "
                f"Choose one of the stages {sorted(evaluator.stage_directories)}."
            )
        return evaluator.get_weights_path(stage_number, unfused)

    def get_features(self, run_name: str, stage_number: int, split: DatasetSplit, unfused: bool = False) -> np.ndarray:
        """Embed a split, unless its features are cached.

        Args:
            run_name: A key of `runs`.
            stage_number: The stage, counted from 1. Joint training has one stage, which is used for any number.
            split: The n images.
            unfused: Whether to use the weights before fusion.

        Returns:
            The features, [n, d].
        """
        evaluator = self.evaluators[run_name]
        weights_path = self.get_weights_path(run_name, stage_number, unfused)
        key = weights_path, split.key
        if key not in self.feature_cache:
            evict_oldest(self.feature_cache)
            with evaluator.activate():
                embedder = evaluator.load_embedder(weights_path)
                self.feature_cache[key] = embedder.embed_decoded(split.images.load_array()).cpu().numpy()
        return self.feature_cache[key]

    def rank_gallery(
        self, run_name: str, stage_number: int, dataset_name: str, protocol: str, query_index: int
    ) -> list[Tile]:
        """Rank the gallery for one query under the run's evaluation options, without images that the protocol drops.

        Args:
            run_name: A key of `runs`.
            stage_number: The stage, counted from 1.
            dataset_name: A key of `tests`.
            protocol: One of the dataset's protocols.
            query_index: The query's index in the test set.

        Returns:
            A tile of path, caption and correctness for the query, and then for each of its `top` matches.
        """
        test = self.get_test(run_name, dataset_name)
        gallery_rows = test.table[test.num_queries :]
        ground_truth = build_ground_truth(test)
        key = run_name, stage_number, dataset_name
        if key not in self.similarity_cache:
            evict_oldest(self.similarity_cache)
            query, gallery = np.split(self.get_features(run_name, stage_number, test), [test.num_queries])
            postprocessing = self.runs[run_name].postprocessing
            self.similarity_cache[key] = build_similarity_function(query, gallery, ground_truth, postprocessing)

        query_indices, positive_indices = ground_truth.get_positive_pairs(slice(query_index, query_index + 1))
        dropped_indices = positive_indices[~ground_truth.get_valid_mask(query_indices, positive_indices, protocol)]
        ranking = np.argsort(-self.similarity_cache[key](slice(query_index, query_index + 1))[0], kind="stable")
        top_indices = ranking[~np.isin(ranking, dropped_indices)][: self.top]

        tiles: list[Tile] = [(test.table.path.iloc[query_index], "query", None)]
        match_flags = np.isin(top_indices, positive_indices).tolist()
        for path, is_match in zip(gallery_rows.path.iloc[top_indices], match_flags, strict=True):
            tiles.append((path, "right" if is_match else "wrong", is_match))
        return tiles

    def list_valid_queries(self, dataset_name: str, protocol: str) -> list[int]:
        """Return the indices of a test set's queries that have a true match under `protocol`."""
        test = self.tests[dataset_name]
        ground_truth = build_ground_truth(test)
        valid_indices = []
        for chunk in ground_truth.get_chunks():
            query_indices, gallery_indices = ground_truth.get_positive_pairs(chunk)
            valid_indices.append(query_indices[ground_truth.get_valid_mask(query_indices, gallery_indices, protocol)])
        return np.unique(np.concatenate(valid_indices)).tolist()

    def draw_rankings(
        self, stage_number: int, dataset_name: str, protocol: str, query_index: int, run_names: list[str] | None = None
    ) -> Image.Image:
        """Draw one query's top matches.

        Args:
            stage_number: The stage, counted from 1.
            dataset_name: A key of `tests`.
            protocol: One of the dataset's protocols.
            query_index: The query's index in the test set.
            run_names: The runs to show. By default all.

        Returns:
            A contact sheet with a row for each run.
        """
        tiles_by_run = {
            name: self.rank_gallery(name, stage_number, dataset_name, protocol, query_index)
            for name in run_names or self.runs
        }
        titles = []
        for name in tiles_by_run:
            options = self.runs[name].postprocessing.describe_options()
            titles.append(f"{name}, with {options}" if options else name)
        return draw_contact_sheet(tiles_by_run.values(), titles)

    def compute_saliency(
        self, run_name: str, stage_number: int, dataset_name: str, protocol: str, query_indices: list[int]
    ) -> np.ndarray:
        """Compute the Grad-CAM of n queries, [n, height, width]. The arguments are as for `rank_gallery`."""
        test = self.get_test(run_name, dataset_name)
        check_choice("protocol", protocol, test.dataset.protocols)
        gallery_features = self.get_features(run_name, stage_number, test)[test.num_queries :]
        directions = compute_target_directions(gallery_features, build_ground_truth(test), protocol, query_indices)
        evaluator = self.evaluators[run_name]
        with evaluator.activate():
            embedder = evaluator.load_embedder(self.get_weights_path(run_name, stage_number))
            return compute_saliency(embedder, test.images.load_array()[query_indices], directions)

    def draw_saliency(
        self,
        stage_number: int,
        dataset_name: str,
        protocol: str,
        query_indices: list[int],
        run_names: list[str] | None = None,
    ) -> Image.Image:
        """Draw a row of the queries' Grad-CAM for each run. The arguments are as for `draw_rankings`."""
        names = list(dict.fromkeys(run_names or self.runs))
        tile_rows: list[list[Tile]] = []
        for name in names:
            heat_maps = self.compute_saliency(name, stage_number, dataset_name, protocol, query_indices)
            images = self.get_test(name, dataset_name).images.load_array()[query_indices]
            tile_rows.append([(overlay, "Grad-CAM", None) for overlay in map(draw_overlay, images, heat_maps)])
        return draw_contact_sheet(tile_rows, names)

    def find_training_split(self, run_name: str, dataset_name: str) -> tuple[int, DatasetSplit]:
        """Return the number of the stage that trained on a dataset, and the dataset's training split."""
        plan = self.evaluators[run_name].plan
        for stage_data in plan.stages:
            for split in stage_data.splits:
                if split.dataset.name == dataset_name:
                    return stage_data.number, split

        # The plan of a continued run lacks the training splits of its earlier stages, so the dataset is opened again.
        origin = self.tests[dataset_name].dataset.origin
        (dataset,) = DataManager(plan.store).open_datasets([origin], plan.profile, plan.settings)
        split = DatasetSplit.from_dataset(dataset, True, plan.settings.size, plan.store)
        for record in self.runs[run_name].record["stages"]:
            if record["data"] == [split.key]:
                return record["stage"], split
        raise ScoreError(
            f"The run {run_name} was not trained on the current contents of {dataset_name}. "
            "Choose a dataset of its stream that is unchanged."
        )

    def get_stage_features(self, run_name: str, dataset_name: str) -> StageFeatures:
        """Embed a dataset's training images with the encoder of its own stage, before fusion.

        Args:
            run_name: A key of `runs`.
            dataset_name: A dataset that the run was trained on.

        Returns:
            The features, with their labels and the method's state.
        """
        stage_number, split = self.find_training_split(run_name, dataset_name)
        features = self.get_features(run_name, stage_number, split, unfused=True)
        state, _ = read_tensors(self.evaluators[run_name].stage_directories[stage_number] / STATE_FILE)
        return StageFeatures(split.dataset.select_splits("train"), features, split.table.person.to_numpy(), state)

    def draw_subprototypes(self, run_name: str, dataset_name: str, identity_id: int) -> Image.Image | None:
        """Draw one identity's training images, grouped by their most likely subprototype.

        Args:
            run_name: A key of `runs`.
            dataset_name: A dataset that the run was trained on.
            identity_id: The identity's index among the training identities, from 0.

        Returns:
            A contact sheet with a row for each subprototype, or None if the method has no subprototypes.
        """
        stage_features = self.get_stage_features(run_name, dataset_name)
        if "centres" not in stage_features.state:
            return None
        identity_rows, assignments = stage_features.assign_images(identity_id)
        num_subprototypes = int((stage_features.state["owners"] == identity_id).sum())

        tile_rows: list[list[Tile]] = []
        titles = []
        for index in range(num_subprototypes):
            assigned_rows = identity_rows[assignments == index]
            samples = assigned_rows[: self.top].itertuples()
            tile_rows.append([(row.path, f"outfit {row.outfit}" if row.outfit else "", None) for row in samples])
            titles.append(f"subprototype {index + 1}: {len(assigned_rows)} of {len(identity_rows)}")
        return draw_contact_sheet(tile_rows, titles)

    def widget(self) -> Any:
        """Return an interactive ipywidgets view of the rankings, the saliency and the subprototypes, for JupyterLab."""
        from score.explorer.panel import ExplorerPanel  # it imports this module

        if not self.tests:
            raise ScoreError("The runs are all training data, so there is no query. Train them with `unseen`.")
        return ExplorerPanel(self).layout
