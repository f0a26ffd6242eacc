"""Connect a plan to the algorithm in score/lifelong.py: load a stage's inputs from the cache, and train it."""

from pathlib import Path

import torch

from score.data_manager.dataset_split import merge_splits
from score.io.filenames import ENCODER_FILE, STATE_FILE
from score.io.tensors import read_tensors
from score.lifelong import PreviousStage, StageResult, begin_stage, build_initial_encoder, train_stage
from score.methods.base import Method, Stage
from score.model import Encoder
from score.runs.plan import Plan, StageData
from score.runs.stage_settings import get_stage_settings
from score.trainer import Callback


def load_previous_stage(directory: Path | None, device: torch.device) -> PreviousStage | None:
    """Read the weights in a stage's or a run's `directory`. Stage 1 has no such directory, and gets None."""
    if directory is None:
        return None
    encoder_state, encoder_config = read_tensors(directory / ENCODER_FILE)
    method_state, _ = read_tensors(directory / STATE_FILE, str(device))
    return PreviousStage(encoder_config, encoder_state, method_state)


def train_planned_stage(plan: Plan, stage_data: StageData, parent: Path | None, callback: Callback) -> StageResult:
    """Train one stage of a plan.

    Args:
        plan: The run.
        stage_data: One of `plan.stages`.
        parent: The directory of the previous stage, or None in stage 1.
        callback: Is told of each step and epoch.

    Returns:
        The trained stage, which is not yet saved.
    """
    training_set = merge_splits(stage_data.splits) if stage_data.splits else None
    previous = load_previous_stage(parent, plan.runtime.device)
    settings = get_stage_settings(plan.settings, stage_data.number, stage_data.splits)
    return train_stage(plan.create_method, stage_data.number, training_set, previous, settings, plan.runtime, callback)


def begin_planned_stage(plan: Plan, stage_data: StageData, parent: Path | None, method: Method) -> Stage:
    """Prepare one stage of a plan without training it, to measure its steps.

    Args:
        plan: The run.
        stage_data: One of `plan.stages`.
        parent: The directory of the previous stage, or None in stage 1.
        method: A new instance of the plan's method, or of another.

    Returns:
        The stage, after the method's `begin` hook.
    """
    settings, runtime = get_stage_settings(plan.settings, stage_data.number, stage_data.splits), plan.runtime
    previous = load_previous_stage(parent, runtime.device)
    encoder = build_initial_encoder(plan.create_method, previous, settings, runtime, method)
    return begin_stage(method, encoder, stage_data.number, merge_splits(stage_data.splits), previous, settings, runtime)


def build_planned_encoder(plan: Plan) -> Encoder:
    """Build the encoder that a plan's first stage starts from, without changing the global random state."""
    with plan.method.import_scope.activate(), torch.random.fork_rng([]):
        return build_initial_encoder(plan.create_method, None, plan.settings, plan.runtime)
