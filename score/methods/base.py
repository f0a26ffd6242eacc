"""The base class of all methods: a module that holds its settings and heads, and returns named loss terms."""

from collections.abc import Iterator
from typing import ClassVar

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import normalize

from score.config import Settings, setting
from score.data.transforms import augment_batch
from score.io.tensors import StateDict, get_sub_state_dict
from score.losses import identity_loss
from score.methods.options import Configurable
from score.methods.registry import get_builtin_name
from score.methods.stage import Batch, Stage
from score.model import Encoder, Features, Head, fuse
from score.optimizers import ParamGroup, build_optimizer

__all__ = ["Batch", "LossTerms", "Method", "Stage"]

LossTerms = dict[str, Tensor]
"""Weighted scalar losses by name."""


class Method(Configurable):
    """A lifelong learning method. Subclass it and override `losses`.

    Annotated class attributes with plain defaults are settings. Every stage gets a new instance, whose `state_dict()`
    is saved and passed to the next stage as `stage.previous`. Only the trainer steps, saves and evaluates.

    Attributes:
        teacher: Whether `losses` needs `batch.old`, the features of the frozen previous encoder.
        teacher_batch_statistics: Whether the teacher's batch norm uses batch statistics instead of running ones.
        joint: Whether to train a single stage on all datasets together.
        static: Whether `losses` and `after_step` have fixed shapes, no host reads and no Python side effects, so that
            they can be replayed as a CUDA graph. It is not inherited.
        head: The classifier, which `begin` creates.
    """

    second_view: bool = setting(False, "Training also uses an independent view of each image, with RandAugment.")
    fusion: float = setting(
        0.0, "Eq. (13) gives the previous encoder's weights this coefficient. 0 disables fusion.", high=1, later=True
    )

    teacher: ClassVar[bool] = True
    teacher_batch_statistics: ClassVar[bool] = False
    joint: ClassVar[bool] = False
    static: ClassVar[bool] = False

    @classmethod
    def get_builtin_base_name(cls) -> str:
        """Return the name of the nearest built-in class in the MRO, or "". It selects a profile's recipe."""
        for base in cls.__mro__:
            if name := get_builtin_name(base):
                return name
        return ""

    @classmethod
    def has_adapter(cls) -> bool:
        """Return whether the class overrides `adapt` or `adapt_stage`."""
        return cls.adapt is not Method.adapt or cls.has_stage_adapter()

    @classmethod
    def has_stage_adapter(cls) -> bool:
        """Return whether the class overrides `adapt_stage`."""
        return cls.adapt_stage is not Method.adapt_stage

    def apply_adapters(self, encoder: Encoder, num_stages: int) -> None:
        """Give a newly built encoder the architecture that it has after `num_stages` stages."""
        self.adapt(encoder)
        for stage_number in range(1, num_stages + 1):
            self.adapt_stage(encoder, stage_number)

    def check(self, settings: Settings) -> None:
        """Validate the settings, or download what the method needs. Called once, before any training.

        Args:
            settings: The trainer's settings.
        """

    def adapt(self, encoder: Encoder) -> None:
        """Modify `encoder.backbone` or `encoder.pool` in place, to add adapters, LoRA or prompts.

        It is called on every newly built encoder, so it may depend on the settings but not on a stage.

        Args:
            encoder: The encoder, before any trained weights are loaded. Register every new parameter on it.
        """

    def adapt_stage(self, encoder: Encoder, stage_number: int) -> None:
        """Add one stage's modules to the encoder, such as a new adapter, and freeze what that stage must not train.

        It is called after `adapt`, once for each stage so far, on every newly built encoder. What it adds must leave
        the features unchanged at first, since the teacher and fusion take that encoder for the previous stage's.

        Args:
            encoder: The encoder, with the modules of all earlier stages.
            stage_number: The stage, counted from 1.
        """

    def begin(self, stage: Stage) -> None:
        """Create the stage's parameters and buffers. The default is a new classifier, initialized to the class means.

        Args:
            stage: The stage that is about to be trained.
        """
        self.head = Head(normalize(stage.means(stage.first_features)))
        if stage.previous:
            self.head.neck.load_state_dict(get_sub_state_dict(stage.previous, "head.neck"))

    def parameter_groups(self) -> list[ParamGroup]:
        """Group the method's own parameters for the optimizer.

        Returns:
            PyTorch parameter groups. A group's optional `share` multiplies its learning rate.
        """
        return [{"params": self.parameters()}]

    def optimizer(self, stage: Stage) -> torch.optim.Optimizer:
        """Build the optimizer of the encoder and of `parameter_groups()`.

        Args:
            stage: The current stage.

        Returns:
            The optimizer. The trainer steps it, and scales each group's learning rate by the schedule.
        """
        return build_optimizer(stage.encoder, self.parameter_groups(), stage.settings, stage.runtime)

    def extra_images(self, rng: np.random.Generator) -> tuple[Tensor, Tensor] | None:
        """Select replay samples to append to this step's batch.

        Args:
            rng: The epoch's random generator.

        Returns:
            uint8 images [m, 3, h, w] and their labels [m], or None for no extra images.
        """
        return None

    def inputs(self, images: Tensor, rng: np.random.Generator) -> list[Tensor]:
        """Augment and normalize a batch.

        Args:
            images: uint8 images, [B, 3, h, w].
            rng: The epoch's random generator.

        Returns:
            One tensor per forward pass of the encoder, each with one or more views of the batch, [views * B, 3, h, w].
        """
        return [augment_batch(images, rng, self.second_view)]

    def losses(self, batch: Batch) -> LossTerms:
        """Compute the loss terms, whose sum the trainer minimizes.

        Args:
            batch: The labels, and the student's and the teacher's features.

        Returns:
            The weighted scalar terms by name.
        """
        return {"base": self.base_loss(batch)}

    def base_loss(self, batch: Batch) -> Tensor:
        """Eq. (2): compute the cross-entropy plus the triplet loss.

        Args:
            batch: The labels and the student's features.

        Returns:
            The scalar sum over the views.
        """
        features = torch.cat([view.unit for view in batch.new])  # [views * B, d]
        logits_per_view = self.head(features).chunk(len(batch.new))
        view_losses = [
            identity_loss(logits, view.unit, batch.labels)
            for logits, view in zip(logits_per_view, batch.new, strict=True)
        ]
        return torch.stack(view_losses).sum()

    def batches(self, stage: Stage, num_batches: int) -> Iterator[Batch]:
        """Iterate over training batches outside the training loop, as EWC does for its Fisher information.

        The encoder and the method are in evaluation mode meanwhile, so batch norm statistics do not change.

        Args:
            stage: The current stage.
            num_batches: The number of batches.

        Yields:
            Augmented batches whose features have gradients. `old` is empty.
        """
        rng = np.random.default_rng([stage.settings.seed, stage.number])
        training_modes = {module: module.training for module in (*stage.encoder.modules(), *self.modules())}
        try:
            for module in training_modes:
                module.training = False
            for indices in stage.sampler.sample_batches(num_batches, rng):
                device_indices, images = stage.gather_images(indices)
                views: list[Tensor] = []
                features: list[Features] = []
                for inputs in self.inputs(images, rng):
                    views += inputs.split(len(indices))
                    features += stage.encoder(inputs).split(len(indices))
                labels, cameras = stage.labels[device_indices], stage.camera_labels[device_indices]
                yield Batch(labels, device_indices, tuple(features), (), tuple(views), cameras)
        finally:
            for module, was_training in training_modes.items():
                module.training = was_training

    def after_step(self, batch: Batch) -> None:
        """Update parameters and buffers in place after an optimizer step. Called without gradients.

        Args:
            batch: The batch that `losses` received.
        """

    def after_epoch(self, stage: Stage, epoch: int) -> None:
        """Update parameters and buffers in place after an epoch. Their shapes must not change.

        Args:
            stage: The current stage.
            epoch: The finished epoch, counted from 0.
        """

    def merge(self, stage: Stage, new: StateDict, old: StateDict) -> StateDict:
        """Average the trained encoder with the previous one, by default with Eq. (13). Called from stage 2 on.

        Args:
            stage: The current stage.
            new: The trained encoder's state dict.
            old: The previous stage's encoder state dict.

        Returns:
            The encoder's final state dict for this stage.
        """
        return fuse(new, old, self.fusion)

    def end(self, stage: Stage) -> None:
        """Register what the next stage needs as buffers. Called last, after fusion.

        Args:
            stage: The finished stage, whose encoder has its final weights.
        """
