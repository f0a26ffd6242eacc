"""Estimate how long a run will take, from a few timed steps of a disposable model."""

import time
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import attrs
import numpy as np

from score.data.dataset import TrainingSet
from score.embedder import Embedder
from score.lifelong import begin_stage, build_initial_encoder
from score.methods.base import Method
from score.methods.registry import get_builtin_name
from score.runs.plan import Plan, StageData
from score.runs.stage_settings import get_stage_settings
from score.trainer import Trainer

NUM_TIMED_STEPS = 2
NOMINAL_EPOCH_STEPS = 1000
"""The `epoch_steps` of the timed stage, which shows by what factor the method's `begin` hook multiplies it."""


class Speed(NamedTuple):
    """The measured speed of a method on this machine.

    Attributes:
        training_seconds: The duration of a step, per image of its batch.
        embedding_seconds: The duration of embedding one image.
        step_factor: The method's steps per step of the settings.
        has_teacher: Whether a step also embeds its batch with the previous encoder, from stage 2 on.
    """

    training_seconds: float
    embedding_seconds: float
    step_factor: float
    has_teacher: bool


def create_builtin_method(plan: Plan) -> Method:
    """Instantiate the plan's method or its nearest built-in base class, since a user's hooks may have side effects."""
    base = next(base for base in plan.method.method_class.__mro__ if get_builtin_name(base) or base is Method)
    assert issubclass(base, Method)
    setting_names = attrs.fields_dict(base.get_settings_class())
    return base(**{name: value for name, value in plan.options.items() if name in setting_names})


def measure_speed(plan: Plan) -> Speed:
    """Time uncompiled steps and embeddings of one batch of noise, with random weights. The RNG state is restored."""
    settings = attrs.evolve(plan.settings, weights="none", epoch_steps=NOMINAL_EPOCH_STEPS)
    runtime = replace(plan.runtime, compile="never")
    rng = np.random.default_rng(0)
    labels = np.arange(settings.people_per_batch).repeat(settings.images_per_person)
    images = rng.integers(256, size=(len(labels), 3, *settings.size), dtype=np.uint8)
    training_set = TrainingSet(images, labels, np.zeros_like(labels))
    indices = np.arange(len(labels))

    with plan.method.import_scope.activate(), runtime.activate(settings.deterministic, settings.threads):
        method = create_builtin_method(plan)
        encoder = build_initial_encoder(lambda: method, None, settings, runtime)
        stage = begin_stage(method, encoder, 1, training_set, None, settings, runtime)
        trainer = Trainer(method, stage)
        trainer.step_function = trainer.step
        trainer.step.set_lr(lambda group: 0.0)
        embedder = Embedder(encoder, runtime)
        encoder.train()

        # Each `tolist` waits for the device. The first step allocates memory, and is not timed.
        trainer.train_step(indices, rng).tolist()
        start_time = time.perf_counter()
        for _ in range(NUM_TIMED_STEPS):
            trainer.train_step(indices, rng).tolist()
        step_seconds = (time.perf_counter() - start_time) / NUM_TIMED_STEPS
        start_time = time.perf_counter()
        embedder.embed_pooled(images).tolist()
        batch_seconds = time.perf_counter() - start_time
    step_factor = stage.epoch_steps / NOMINAL_EPOCH_STEPS
    return Speed(step_seconds / len(labels), batch_seconds / len(labels), step_factor, method.teacher)


def estimate_seconds(plan: Plan, stage_data: StageData, speed: Speed) -> float:
    """Estimate the duration of training one stage and of evaluating it on every test set."""
    num_embedded_images = float(sum(len(test.table) for test in plan.tests.values()))
    if not stage_data.splits:
        return num_embedded_images * speed.embedding_seconds

    settings = get_stage_settings(plan.settings, stage_data.number, stage_data.splits)
    is_first = stage_data.number == 1
    num_images = sum(len(split.table) for split in stage_data.splits)
    batch_size = settings.people_per_batch * settings.images_per_person
    images_per_epoch = settings.epoch_steps * len(stage_data.splits) * batch_size or num_images
    num_trained_images = (settings.epochs if is_first else settings.later_epochs) * images_per_epoch * speed.step_factor

    num_embedded_images += 2 * num_images  # before and after training
    if not is_first:
        num_embedded_images += 2 * min(num_images, 2048)  # see `fit_feature_alignment`
        num_embedded_images += num_trained_images if speed.has_teacher else 0
    return num_trained_images * speed.training_seconds + num_embedded_images * speed.embedding_seconds


def format_duration(seconds: float) -> str:
    """Format a duration in the largest unit of which it has at least two."""
    if seconds < 120:
        return f"{max(2, seconds):.0f} seconds"
    return f"{seconds / 60:.0f} minutes" if seconds < 7200 else f"{seconds / 3600:.1f} hours"


def describe_expected_time(plan: Plan, stages: Sequence[StageData]) -> str:
    """Return a log line with the profile, the network, and the expected duration of training and testing `stages`."""
    speed = measure_speed(plan)
    seconds = sum(estimate_seconds(plan, stage_data, speed) for stage_data in stages)
    return (
        f"Expected time: about {format_duration(seconds)} on this machine "
        f"(profile={plan.profile.name}, backbone={plan.settings.backbone})."
    )
