"""Time augmentation and SCORE's own loss terms, as fractions of a training step."""

from pathlib import Path

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import normalize

from benchmarks.timing import Workload, time_variants
from benchmarks.training import (
    NUM_IDENTITIES,
    begin_second_stage,
    build_step_workload,
    create_stage,
    create_training_split,
)
from score.config import Settings
from score.data.transforms import augment_batch
from score.methods.base import Batch, Method, Stage
from score.methods.score import Score
from score.methods.sft import SFT
from score.model import Encoder, Features
from score.runtime import Runtime
from score.step import CUDAGraphStep, TrainStep, can_capture_graph

IDENTITY_COUNTS = (NUM_IDENTITIES, 2500, 10_000)
BASE_LOSS_LABEL = "ours, Eq. 2 alone"
FULL_LOSS_LABEL = "ours, all of Eq. 12"


class LossOnlyStep(TrainStep):
    """A training step without the encoder. Its input is [3 * batch_size, d]: two student views, then the teacher's."""

    def forward(self, labels: Tensor, index: Tensor, cameras: Tensor, *inputs: Tensor) -> Batch:
        views = inputs[0].detach().requires_grad_().chunk(3)
        first_view, second_view, teacher_view = (Features(view, view, view) for view in views)
        teacher_view = teacher_view._replace(unit=teacher_view.unit.detach())
        return Batch(labels, index, (first_view, second_view), (teacher_view,))


def build_loss_workload(
    method: Method, num_identities: int, encoder: Encoder, settings: Settings, runtime: Runtime, compile: bool
) -> Workload:
    """Build a stage-2 step on random features: the losses, their gradients and the optimizer's update.

    Args:
        method: A method that has not begun a stage.
        num_identities: The number of identities in the stage.
        encoder: Determines the feature dimension, and is never called.
        settings: The resolved settings.
        runtime: The device and precision.
        compile: Whether to compile the losses.

    Returns:
        A function that runs one step.
    """
    labels = torch.arange(num_identities, device=runtime.device).repeat_interleave(settings.images_per_person)
    stage = Stage(2, torch.empty(0), labels, encoder, {}, settings, runtime, compile=compile)
    begin_second_stage(method, stage)
    batch_size = settings.people_per_batch * settings.images_per_person
    step = LossOnlyStep(method, stage)
    run_step = CUDAGraphStep(step, [batch_size]) if can_capture_graph(step, stage) else step
    features = normalize(torch.rand(3 * batch_size, encoder.dim, device=runtime.device))
    return lambda: run_step(*[labels[:batch_size]] * 3, features)


def benchmark_step_parts(directory: Path, settings: Settings, runtime: Runtime, num_rounds: int) -> None:
    """Print the time of a training step, of its augmentation, and of SCORE's terms at each of `IDENTITY_COUNTS`.

    Args:
        directory: An empty temporary directory.
        settings: The resolved settings.
        runtime: The device and precision.
        num_rounds: The number of measurements per variant.
    """
    split = create_training_split(directory, settings)
    batch_size = settings.people_per_batch * settings.images_per_person
    warmup_calls = 4 if runtime.device.type == "cuda" else 1
    title = f"Training step, stage 2, {batch_size} images x 2 views"
    medians = time_variants(title, {"ours": build_step_workload(split, settings, runtime)}, num_rounds, warmup_calls)
    step_seconds = medians["ours"]

    stage = create_stage(split, settings, runtime)
    images = stage.images[:batch_size].to(runtime.device)
    rng = np.random.default_rng(0)
    medians = time_variants("Augmenting both views", {"ours": lambda: augment_batch(images, rng, True)}, num_rounds)
    print(f"  {medians['ours'] / step_seconds:.1%} of a step")

    for num_identities in IDENTITY_COUNTS:
        variants = {}
        for label, method_class in [(BASE_LOSS_LABEL, SFT), (FULL_LOSS_LABEL, Score)]:
            method = method_class(second_view=True)
            variants[label] = build_loss_workload(
                method, num_identities, stage.encoder, settings, runtime, stage.compile
            )
        title = f"Losses, their gradients and updates, {num_identities:,} identities"
        medians = time_variants(title, variants, num_rounds, warmup_calls)
        extra_seconds = medians[FULL_LOSS_LABEL] - medians[BASE_LOSS_LABEL]
        print(f"  SCORE's own terms: {1000 * extra_seconds:.2f} ms, {extra_seconds / step_seconds:.1%} of a step")
