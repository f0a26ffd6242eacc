"""The training loop of one stage. It receives the method as an argument, and imports no specific method."""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from score.errors import ScoreError
from score.methods.base import Method, Stage
from score.optimizers import compute_lr_factor
from score.runtime import to_device
from score.step import CUDAGraphStep, TrainStep, can_capture_graph

History = list[dict[str, float]]
"""The mean of each loss term in each finished epoch."""


class Callback:
    """Hooks into the training loop. These do nothing. Subclasses save and restore checkpoints, and report progress."""

    def restore(self, step: TrainStep) -> History:
        """Load a checkpoint, if there is one. It is called once, before training.

        Args:
            step: The encoder, the method, the optimizer and the scaler to load it into.

        Returns:
            The history of the finished epochs. Training continues after them.
        """
        return []

    def on_step_end(self, epoch_fraction: float) -> None:
        """Handle the end of a step.

        Args:
            epoch_fraction: The fraction of an epoch that one step is.
        """

    def on_epoch_end(self, step: TrainStep, history: History) -> None:
        """Handle the end of an epoch.

        Args:
            step: The encoder, the method, the optimizer and the scaler in their current state.
            history: The mean losses of each finished epoch, including this one.
        """


def seed_rng(*seed_sequence: int) -> np.random.Generator:
    """Seed torch's global generator, and create a NumPy generator.

    All randomness derives from (seed, stage, epoch), so a checkpoint needs no RNG state.

    Args:
        *seed_sequence: The run's seed, optionally followed by the stage number and a counter within the stage.

    Returns:
        The NumPy generator.
    """
    rng = np.random.default_rng(seed_sequence)
    torch.manual_seed(int(rng.integers(2**62)))
    return rng


class Trainer:
    """Samples the batches of one stage, and takes an optimization step on each.

    Attributes:
        method: The method, after its `begin` hook.
        stage: The stage's data, encoder and settings.
        step: The optimization step.
        step_function: The callable that executes the step: `step` itself, or its `CUDAGraphStep`.
    """

    def __init__(self, method: Method, stage: Stage) -> None:
        self.method, self.stage, self.step = method, stage, TrainStep(method, stage)
        self.step_function: Callable[..., Tensor] = self.step
        if can_capture_graph(self.step, stage) and type(method).extra_images is Method.extra_images:
            batch_sizes = {
                len(indices) for indices in stage.sampler.sample_batches(stage.epoch_steps, np.random.default_rng(0))
            }
            self.step_function = CUDAGraphStep(self.step, batch_sizes)

    def update_lr(self, elapsed_epochs: float) -> None:
        """Set the learning rates for a fractional number of epochs since the start of the stage."""
        stage = self.stage
        self.step.set_lr(
            lambda group: compute_lr_factor(stage.settings, stage.number, elapsed_epochs, group.get("decays"))
        )

    def train_step(self, batch_indices: np.ndarray, rng: np.random.Generator) -> Tensor:
        """Load and augment one batch, and take an optimization step.

        Args:
            batch_indices: Indices into the stage's training set, [B].
            rng: The generator for replay samples and augmentation.

        Returns:
            The value of each loss term, on the device, [num_terms].
        """
        indices, images = self.stage.gather_images(batch_indices)
        labels = self.stage.labels[indices]
        cameras = self.stage.camera_labels[indices]
        with torch.no_grad():
            replay_samples = self.method.extra_images(rng)
            if replay_samples:
                replay_images, replay_labels = replay_samples
                images = torch.cat([images, to_device(replay_images, images.device)])
                labels = torch.cat([labels, to_device(replay_labels, labels.device)])
                indices = pad(indices, (0, len(replay_labels)), value=-1)
                cameras = pad(cameras, (0, len(replay_labels)), value=-1)
            inputs = self.method.inputs(images, rng)
        return self.step_function(labels, indices, cameras, *inputs)

    def train_one_epoch(self, epoch: int, callback: Callback) -> dict[str, float]:
        """Train for one epoch.

        Args:
            epoch: The epoch within the stage, counted from 0.
            callback: Is called after each step.

        Returns:
            The mean of each loss term.
        """
        stage = self.stage
        num_steps = stage.epoch_steps
        rng = seed_rng(stage.settings.seed, stage.number, 1 + epoch)
        stage.encoder.train()
        self.method.train()
        step_losses = []
        for step_index, batch_indices in enumerate(stage.sampler.sample_batches(num_steps, rng)):
            self.update_lr(epoch + step_index / num_steps)
            step_losses.append(self.train_step(batch_indices, rng))
            callback.on_step_end(1 / num_steps)
        loss_values = torch.stack(step_losses).cpu()  # the epoch's only device-to-host copy
        check_finite(loss_values, self.step.term_names, f"stage {stage.number}, epoch {epoch + 1}")
        self.method.after_epoch(stage, epoch)
        return dict(zip(self.step.term_names, loss_values.mean(0).tolist(), strict=True))


def check_finite(loss_values: Tensor, term_names: list[str], epoch_label: str) -> None:
    """Raise a `ScoreError` for the first step in `loss_values` [num_steps, num_terms] that has a NaN or an infinity."""
    for step_index, finite_flags in enumerate(loss_values.isfinite().tolist()):
        non_finite_names = [name for name, is_finite in zip(term_names, finite_flags, strict=True) if not is_finite]
        if non_finite_names:
            raise ScoreError(
                f"The loss term {', '.join(non_finite_names)} is not finite at {epoch_label}, step {step_index + 1}. "
                "Lower lr, or the weight of that term."
            )


def find_non_finite_tensor(module: torch.nn.Module) -> str | None:
    """Return the name of the first tensor in the module's state dict that has a NaN or an infinity, if any."""
    return next((name for name, tensor in module.state_dict().items() if not tensor.isfinite().all()), None)


def fit(method: Method, stage: Stage, callback: Callback) -> History:
    """Train `stage.encoder` and the method in place, for all epochs of the stage.

    Args:
        method: The method, after its `begin` hook.
        stage: The stage's data, encoder and settings.
        callback: Is called after each step and epoch, and may restore a checkpoint to resume from.

    Returns:
        The mean of each loss term in each epoch, including the restored ones.
    """
    trainer = Trainer(method, stage)
    history = callback.restore(trainer.step)
    for epoch in range(len(history), stage.epochs):
        history.append(trainer.train_one_epoch(epoch, callback))
        callback.on_epoch_end(trainer.step, history)
    if name := find_non_finite_tensor(stage.encoder):
        raise ScoreError(
            f"The encoder's tensor {name} is not finite after the last step of stage {stage.number}. "
            f"Lower lr={stage.settings.lr}."
        )
    return history
