"""score-plus: our own method under the benchmark's rules. Notebook 11 shows what each component contributes."""

import math

import numpy as np
import torch
from torch import Tensor, nn

from score.config import setting
from score.data.color_transforms import jitter_exposure
from score.data.transforms import crop_views, normalize_and_erase
from score.errors import ScoreError
from score.io.tensors import StateDict
from score.losses import affinity_kl_loss, supervised_contrastive_loss
from score.methods.base import Batch, LossTerms, Method, Stage
from score.methods.least_squares import compute_input_moments, fuse_layer
from score.model import Encoder, fuse, normalize_images
from score.optimizers import ParamGroup
from score.runtime import to_device

MAX_MOMENT_IMAGES = 256


def compute_whitening(mean: Tensor, scatter: Tensor, shrinkage: float) -> Tensor:
    """Compute the map that centers features and shrinks their within-identity variation, such as camera and outfit.

    Args:
        mean: The mean feature, [d].
        scatter: The within-identity covariance, [d, d].
        shrinkage: The constant that is added to its eigenvalues, relative to their mean.

    Returns:
        An affine map whose last row is the bias, [d + 1, d].
    """
    eigenvalues, eigenvectors = torch.linalg.eigh(scatter.double().cpu())
    # The scatter is zero if each identity's images are copies of one frame. The map then only centers.
    mean_eigenvalue = eigenvalues.mean().clamp(min=torch.finfo(torch.float64).tiny)
    scales = (eigenvalues / mean_eigenvalue + shrinkage).rsqrt()
    matrix = (eigenvectors * scales) @ eigenvectors.T
    bias = -mean.double().cpu()[None] @ matrix
    return torch.cat([matrix, bias]).to(mean)


def add_patch_dropout(encoder: Encoder, drop_rate: float) -> None:
    """Drop random patches of each image before the first block, in training only. Retrieval uses all patches.

    Args:
        encoder: An encoder whose backbone is a plain ViT. It is modified in place.
        drop_rate: The fraction of patches to drop.
    """
    from timm.layers import PatchDropout

    network = getattr(encoder.backbone, "net", encoder.backbone)
    if not isinstance(getattr(network, "patch_drop", None), nn.Identity):
        raise ScoreError(
            f"dropping={drop_rate} needs a plain ViT, which {encoder.name} is not. "
            "Set dropping=0, or choose a ViT as the backbone."
        )
    network.patch_drop = PatchDropout(drop_rate, encoder.backbone.num_prefix_tokens)


class ScorePlus(Method):
    """Combines a contrastive loss, affinity distillation, least-squares fusion and whitening of the features.

    Attributes:
        mean: The mean feature, averaged over all stages, [d].
        scatter: The within-identity covariance, averaged over all stages, [d, d].
        people: The number of identities, averaged over all stages, [1].
        inputs/<weight name>: A linear layer's input moment, summed over all stages, [in, in].
        old_features: The previous encoder's features of the training images, [n, d], or None without `retention`.
    """

    fusion = 0.5

    pace: float = setting(
        1.5, "The profile's step count is multiplied by this factor, since one view is cheaper.", low=0.01, high=100
    )
    erasing: float = setting(0.5, "Each image is eligible for random erasing with this probability.", high=1)
    dropping: float = setting(0.0, "Training drops this fraction of a ViT's patches, which saves time.", high=0.9)
    exposure: float = setting(0.2, "The logarithm of each image's brightness gain has this standard deviation.", high=2)
    head_rate: float = setting(
        0.2, "The classifier's learning rate is multiplied by this factor. A low one makes the encoder learn more."
    )
    contrast: float = setting(
        0.3, "The supervised contrastive loss on the retrieval features is multiplied by this weight."
    )
    retention: float = setting(
        0.0, "Eq. (11), on features that are computed once before the stage, is multiplied by this weight.", later=True
    )
    memory: float = setting(
        0.5,
        "Least-squares fusion multiplies each previous stage's Gram matrices by this weight. 0 selects Eq. (13).",
        later=True,
    )
    small: float = setting(
        0.33,
        "A stage with less than this fraction of the previous stages' mean identity count gets fewer steps and a "
        "lower fusion coefficient.",
        later=True,
    )
    shrinkage: float = setting(
        1.0, "The whitening is shrunk toward the identity matrix by this amount. 0 disables whitening."
    )
    statistics_images: int = setting(
        0,
        "The classifier's initialization and the whitening use at most this many images per identity. 0 uses all.",
        neutral=0,
    )

    teacher = False
    static = True
    removed_settings = ("recolouring",)

    old_features: Tensor | None

    def compute_stage_weight(self, stage: Stage) -> float:
        """Compute the weight that scales a stage's step count and the fusion coefficient of its new weights.

        A stage with few identities adds little and causes much forgetting, so its weight is lower.

        Args:
            stage: The current stage.

        Returns:
            `stage.people` divided by `small` times the previous stages' mean identity count, clamped to at most 1.
        """
        min_identity_count = self.small * float(stage.previous.get("people", 0))
        return stage.people / max(stage.people, min_identity_count)

    def begin(self, stage: Stage) -> None:
        """Create the classifier, scale the step count, cache the targets of Eq. (11), and enable patch dropout."""
        super().begin(stage.subsample(self.statistics_images))
        stage.epoch_steps = max(1, round(self.pace * self.compute_stage_weight(stage) * stage.epoch_steps))
        old_features = stage.first_features if self.retention and stage.number > 1 else None
        self.register_buffer("old_features", old_features, persistent=False)
        if self.dropping:
            add_patch_dropout(stage.encoder, self.dropping)

    def parameter_groups(self) -> list[ParamGroup]:
        """Multiply the classifier's learning rate by `head_rate`."""
        return [{"params": self.parameters(), "share": self.head_rate}]

    def inputs(self, images: Tensor, rng: np.random.Generator) -> list[Tensor]:
        """Crop and jitter the images, and apply random erasing to the fraction `erasing` of them."""
        images = crop_views(images, rng, self.second_view)
        images = jitter_exposure(images, self.exposure, rng)
        erasing_mask = to_device(rng.random((len(images), 1, 1, 1)) < self.erasing, images.device)
        return [torch.where(erasing_mask, normalize_and_erase(images, rng), normalize_images(images))]

    def losses(self, batch: Batch) -> LossTerms:
        """Add the supervised contrastive loss to Eq. (2), and from stage 2 on Eq. (11) with `retention`."""
        features = batch.new[0].unit
        terms = super().losses(batch)
        terms["contrast"] = self.contrast * supervised_contrastive_loss(features, batch.labels, 0.05)
        if self.old_features is not None:
            is_cached = batch.rows >= 0  # a subclass's replay samples are not
            targets = self.old_features[batch.rows]
            terms["structure"] = self.retention * affinity_kl_loss(targets, features, 0.1, is_cached)
        return terms

    def accumulate_input_moments(self, stage: Stage) -> dict[str, tuple[Tensor, Tensor]]:
        """Register each linear layer's input moment, summed over all stages, as a buffer.

        Args:
            stage: The current stage.

        Returns:
            By weight name, this stage's moment and the sum of the previous stages', each [in, in]. Empty in stage 1.
        """
        stride = math.ceil(len(stage.images) / MAX_MOMENT_IMAGES)
        moments = {}
        for name, new_moment in compute_input_moments(stage.encoder, stage.images[::stride]).items():
            buffer_name = f"inputs/{name.replace('.', '/')}"
            self.register_buffer(buffer_name, new_moment + stage.previous.get(buffer_name, 0))
            if buffer_name in stage.previous:
                moments[name] = new_moment, stage.previous[buffer_name]
        return moments

    def merge(self, stage: Stage, new: StateDict, old: StateDict) -> StateDict:
        """Fuse the linear layers by least squares and all other tensors by Eq. (13), both with the stage weight."""
        coefficient = self.fusion / (self.fusion + (1 - self.fusion) * self.compute_stage_weight(stage))
        fused = fuse(new, old, coefficient)
        moments = self.accumulate_input_moments(stage)
        if self.memory and 0 < coefficient < 1:
            for name, (new_moment, old_moment) in moments.items():
                fused[name] = fuse_layer(new[name], old[name], new_moment, self.memory * old_moment, coefficient)
        return fused

    def end(self, stage: Stage) -> None:
        """Update the averages `mean`, `scatter` and `people`, and set the encoder's whitening projection."""
        if stage.number == 1:  # later stages do this in `merge`
            self.accumulate_input_moments(stage)
        sample = stage.subsample(self.statistics_images)
        features = sample.embed()
        residuals = features - sample.means(features)[sample.labels]
        statistics = {
            "mean": features.mean(0),
            "scatter": residuals.T @ residuals / len(residuals),
            "people": features.new_tensor([stage.people]),
        }
        for name, value in statistics.items():
            previous_average = stage.previous.get(name, value)
            self.register_buffer(name, previous_average.lerp(value, 1 / stage.number))
        if self.shrinkage:
            stage.encoder.projection = compute_whitening(
                self.get_buffer("mean"), self.get_buffer("scatter"), self.shrinkage
            )
