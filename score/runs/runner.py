"""`score.train`: plan a run, then train or load each of its stages and evaluate it."""

from collections.abc import Sequence
from os import PathLike
from pathlib import Path
from typing import Any

from tqdm import tqdm

from score.data.dataset import Source
from score.methods.base import Method
from score.runs.context import RunContext
from score.runs.plan import make_plan
from score.runs.records import TestSelection
from score.runs.results import Run
from score.runs.saving import check_run_directory
from score.runs.stage_cache import StageCache


def train(
    method: str | type[Method] | None = None,
    profile: str | None = None,
    data: Sequence[Source] | Source | None = None,
    *,
    unseen: Sequence[Source] = (),
    after: str | PathLike[str] | Run | None = None,
    store: str | PathLike[str] | None = None,
    out: str | PathLike[str] | None = None,
    **settings: Any,
) -> Run:
    """Train a method on a stream of datasets, loading every stage that is already in the cache.

    Args:
        method: A built-in method's name, "FILE.py:CLASS", or a `Method` subclass. By default the profile's, which
            is `score-plus` under `own-photos` and `score` under the others.
        profile: A built-in profile, or one in params.yaml. By default `own-photos` if `data` has a dataset that
            is not synthetic, and otherwise `demo`.
        data: The stream, as paths or names of datasets. By default the profile's.
        unseen: Test-only datasets, which are never trained on.
        after: A finished run, or its directory, to continue on `data`. It supplies the defaults, and its own datasets
            need not be on disk any more.
        store: The cache directory.
        out: A directory to save the run in.
        **settings: The settings that replace the profile's. See docs/settings.md.

    Returns:
        The run, evaluated on every test set after every stage.
    """
    if out:
        check_run_directory(Path(out).expanduser())
    plan = make_plan(method, profile, data, unseen, after, store, **settings)
    run = train_stages(StageCache(plan))
    if out:
        run.save(out)
    return run


def train_stages(stage_cache: StageCache, tests: TestSelection = "all", progress: tqdm | None = None) -> Run:
    """Train the stages of a plan that are not cached, and evaluate all of them.

    Args:
        stage_cache: The plan's stages.
        tests: Which scores to compute now. The others are computed on first use.
        progress: The progress bar of a larger job. By default the run has its own.

    Returns:
        The finished run.
    """
    with RunContext(stage_cache, progress) as context:
        for entry in stage_cache.iter_entries():
            stage_cache.train_if_missing(entry, context.progress)  # calls `score.lifelong.train_stage`
            context.evaluate_stage(entry, tests)
        return context.finish_run(tests)
