"""DKP (Xu et al., CVPR 2024): each image is a Gaussian, and each old identity is stored as a Gaussian prototype."""

import torch
from torch import Tensor, nn
from torch.nn.functional import normalize, softplus

from score.config import setting
from score.io.tensors import get_sub_state_dict
from score.losses import (
    affinity_kl_loss,
    draw,
    mine_hard_examples,
    pairwise_cosine_similarity,
    pairwise_euclidean_distance,
)
from score.methods.base import Batch, LossTerms, Stage
from score.methods.baselines.base import BaselineMethod
from score.model import Features, fuse


def sampled_triplet_loss(samples: Tensor, means: Tensor, labels: Tensor) -> Tensor:
    """Compute a batch-hard soft-margin triplet loss between samples and means.

    Args:
        samples: The anchors: n samples of the whole batch in sequence, [nB, d].
        means: The candidates for the hardest positive and negative, [B, d].
        labels: Identity labels, [B].

    Returns:
        The scalar loss.
    """
    positive_mask = labels.repeat(len(samples) // len(means))[:, None] == labels
    distances = pairwise_euclidean_distance(samples, means)
    positive_distances, negative_distances = mine_hard_examples(distances, positive_mask)
    return softplus(positive_distances - negative_distances).mean()


def prototype_transfer_loss(features: Tensor, prototypes: Tensor, temperature: float) -> Tensor:
    """Make images similar if they have similar distributions over the old prototypes.

    Args:
        features: The student's features, [B, d].
        prototypes: One sample of each old prototype, [old identities, d].
        temperature: The softmax temperature.

    Returns:
        The scalar KL divergence between the affinities of those distributions and of the features.
    """
    prototype_probs = (pairwise_cosine_similarity(features, prototypes) / temperature).softmax(1)
    return affinity_kl_loss(prototype_probs, features, temperature)


class DKP(BaselineMethod):
    """Implements DKP on the shared encoder, whose L2-normalized feature is the mean of an image's Gaussian.

    Attributes:
        uncertainty: The linear layer that predicts σ from the pooled features.
        means: The means of this stage's prototypes, which `end` saves, [identities, d].
        variances: Their variances, [identities, d].
        old_means: The previous stage's `means`.
        old_variances: The previous stage's `variances`.
    """

    fusion = 0.5
    samples: int = setting(6, "This many samples are drawn from each image's Gaussian.", low=1, high=100)
    triplet_weight: float = setting(1.5, "The triplet loss on the samples is multiplied by this weight.")
    transfer: float = setting(
        0.1, "The knowledge transfer loss from the old prototypes is multiplied by this weight.", later=True
    )
    temperature: float = setting(0.1, "The knowledge transfer loss uses this temperature.", low=1e-4, later=True)

    teacher = False
    static = True

    old_means: Tensor
    old_variances: Tensor

    def begin(self, stage: Stage) -> None:
        """Create the uncertainty layer, and load the previous stage's layer and prototypes."""
        super().begin(stage)
        self.uncertainty = nn.Linear(stage.encoder.dim, stage.encoder.dim)
        if stage.previous:
            self.uncertainty.load_state_dict(get_sub_state_dict(stage.previous, "uncertainty"))
            self.register_buffer("old_means", stage.previous["means"], persistent=False)
            self.register_buffer("old_variances", stage.previous["variances"], persistent=False)

    def predict_variance(self, pooled: Tensor) -> Tensor:
        """Return the variance [B, d] of each image's Gaussian from its `pooled` features [B, d]."""
        std = normalize(self.uncertainty(pooled + 1e-4)).relu() + 1e-4
        return std.square()

    def compute_identity_losses(self, views: tuple[Features, ...], labels: Tensor) -> tuple[LossTerms, Tensor]:
        """Classify each image's mean and samples, and use the samples as the triplet loss's anchors."""
        logits_per_view = []
        classification_losses = []
        triplet_losses = []
        for view in views:
            samples = normalize(draw(view.unit, self.predict_variance(view.pooled), self.samples))
            logits = self.head(torch.cat([view.unit, samples]))  # [(1 + samples) * B, classes]
            logits_per_view.append(logits)
            classification_losses.append(self.classification_loss(logits, labels.repeat(1 + self.samples)))
            triplet_losses.append(self.triplet_weight * sampled_triplet_loss(samples, view.unit, labels))
        terms = {"identity": torch.stack(classification_losses).sum(), "triplet": torch.stack(triplet_losses).sum()}
        return terms, logits_per_view[0][: len(labels)]

    def compute_anti_forgetting_losses(self, batch: Batch, logits: Tensor) -> LossTerms:
        """Sample each old prototype once, and compute the losses on those samples."""
        return self.compute_prototype_losses(batch, draw(self.old_means, self.old_variances, 1))

    def compute_prototype_losses(self, batch: Batch, prototypes: Tensor) -> LossTerms:
        """Return the weighted knowledge transfer loss from the sampled `prototypes` [old identities, d]."""
        return {"transfer": self.transfer * prototype_transfer_loss(batch.new[0].unit, prototypes, self.temperature)}

    @torch.no_grad()
    def end(self, stage: Stage) -> None:
        """Fuse the uncertainty layer, and save the mean and variance of each identity's mixture of Gaussians."""
        super().end(stage)
        old_state = get_sub_state_dict(stage.previous, "uncertainty")
        if old_state:
            self.uncertainty.load_state_dict(fuse(self.uncertainty.state_dict(), old_state, self.fusion))
        pooled = stage.embed(pooled=True)
        features = normalize(pooled)
        means = stage.means(features)
        squared_residuals = (features - means[stage.labels]).square()
        self.register_buffer("means", means)
        self.register_buffer("variances", stage.means(self.predict_variance(pooled) + squared_residuals))
