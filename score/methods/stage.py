"""The arguments of a method's hooks: a stage, and its batches."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from score.config import Settings
from score.data.sampler import IdentitySampler, select_evenly
from score.embedder import Embedder
from score.io.tensors import StateDict
from score.model import Encoder, Features
from score.runtime import Runtime, to_device


class FrozenEncoder(nn.Module):
    """A copy of an encoder without gradients, which stays in evaluation mode as a submodule of a method.

    Its state dict has the same tensors in the same order as the original's.
    """

    def __init__(self, encoder: Encoder) -> None:
        super().__init__()
        self.encoder = encoder.copy_for_inference(fold=False)

    def train(self, mode: bool = True) -> "FrozenEncoder":
        return super().train(False)

    def forward(self, images: Tensor) -> Features:
        """Encode normalized images [n, 3, h, w]."""
        return self.encoder(images)


@dataclass
class Stage:
    """Everything that a method may access in one stage. It has no outfit labels and no images of other stages.

    Attributes:
        number: The stage, counted from 1.
        images: The training images, uint8 [n, 3, h, w].
        labels: Identity labels from 0 to `people` - 1, [n].
        encoder: The encoder that is being trained.
        previous: The method's `state_dict()` at the end of the previous stage. Empty in stage 1.
        settings: The trainer's settings.
        runtime: The device and the precision.
        cameras: Camera labels from 0, [n]. Images without a camera share one label.
        compile: Whether the encoder runs under `torch.compile`.
        initial_embedder: A frozen copy of the encoder from before the stage's training.
    """

    number: int
    images: Tensor
    labels: Tensor
    encoder: Encoder
    previous: StateDict
    settings: Settings
    runtime: Runtime
    cameras: np.ndarray | None = None
    compile: bool = False
    initial_embedder: Embedder | None = None

    @cached_property
    def camera_labels(self) -> Tensor:
        """`cameras` as a tensor on the device, [n]."""
        if self.cameras is None:
            return torch.zeros_like(self.labels)
        return torch.from_numpy(self.cameras).to(self.labels.device)

    def copy_encoder(self) -> "FrozenEncoder":
        """Return a frozen copy of the encoder as it is now, such as the starting point of an EMA teacher."""
        return FrozenEncoder(self.encoder)

    @cached_property
    def sampler(self) -> IdentitySampler:
        """The sampler of batches with P identities and K images of each."""
        labels = self.labels.cpu().numpy()
        cameras = np.zeros_like(labels) if self.cameras is None else self.cameras
        settings = self.settings
        return IdentitySampler(
            labels, cameras, settings.people_per_batch, settings.images_per_person, settings.short_batch
        )

    @cached_property
    def people(self) -> int:
        """The number of identities."""
        return int(self.labels.max()) + 1

    @property
    def epochs(self) -> int:
        """The number of epochs of this stage."""
        return self.settings.epochs if self.number == 1 else self.settings.later_epochs

    @cached_property
    def epoch_steps(self) -> int:
        """The number of steps per epoch. A method with cheaper steps may assign a larger number in `begin`."""
        batch_size = self.settings.people_per_batch * self.settings.images_per_person
        return self.settings.epoch_steps or max(1, len(self.labels) // batch_size)

    def gather_images(self, indices: np.ndarray) -> tuple[Tensor, Tensor]:
        """Load a batch of training images onto the device.

        Args:
            indices: Indices into the training set, [B].

        Returns:
            The indices [B] and the uint8 images [B, 3, h, w], both on the device.
        """
        device_indices = to_device(indices, self.runtime.device)
        images = self.images.index_select(0, torch.from_numpy(indices) if self.images.is_cpu else device_indices)
        return device_indices, to_device(images, self.runtime.device)

    def embed(self, pooled: bool = False) -> Tensor:
        """Embed the training set with the encoder's current weights, without augmentation.

        Args:
            pooled: Whether to return the pooled features instead of the L2-normalized ones.

        Returns:
            The features, [n, d].
        """
        return Embedder(self.encoder, self.runtime, self.compile).embed_decoded(self.images, pooled)

    @cached_property
    def first_features(self) -> Tensor:
        """The initial features: the output of `embed()` before the stage is trained, [n, d]. Computed on first use."""
        if self.initial_embedder is None:
            return self.embed()
        return self.initial_embedder.embed_decoded(self.images)

    def subsample(self, images_per_identity: int) -> "Stage":
        """Select evenly spaced images of each identity, to estimate a statistic at a lower cost.

        Args:
            images_per_identity: The maximum number of images of each identity. 0 selects all images.

        Returns:
            A stage with those images and the same encoder.
        """
        if not images_per_identity:
            return self
        labels = self.labels.cpu().numpy()
        indices = select_evenly(labels, images_per_identity)
        cameras = None if self.cameras is None else self.cameras[indices]
        return replace(self, images=self.images[indices], labels=self.labels[indices], cameras=cameras)

    def means(self, values: Tensor) -> Tensor:
        """Average per-image values over each identity.

        Args:
            values: One vector per training image, [n, d].

        Returns:
            The class means, [`people`, d].
        """
        sums = values.new_zeros(self.people, values.shape[1]).index_add_(0, self.labels, values)
        return sums / self.labels.bincount()[:, None]


class Batch(NamedTuple):
    """The labels and features of one training step.

    Attributes:
        labels: Identity labels, [B]. The images of an identity are contiguous.
        rows: Indices into the stage's training set, [B]. It is -1 for a method's `extra_images`.
        new: The student's features of each view.
        old: The teacher's features of the first view of each forward pass. The teacher is the previous stage's
            encoder, so this is empty in stage 1, and if the method's `teacher` is False.
        images: The augmented and normalized images of each view in `new`, each [B, 3, h, w].
        cameras: Camera labels, [B]. It is -1 for a method's `extra_images`.
    """

    labels: Tensor
    rows: Tensor
    new: tuple[Features, ...]
    old: tuple[Features, ...]
    images: tuple[Tensor, ...] = ()
    cameras: Tensor | None = None
