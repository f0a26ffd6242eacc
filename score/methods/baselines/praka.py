"""PRAKA (Shi and Ye, ICCV 2023), adapted by us: replay old class means that are moved along new features."""

import math

import torch
from torch import Tensor

from score.methods.base import Batch, LossTerms, Stage
from score.methods.baselines.replay import FeatureReplay


def augment_prototypes(means: Tensor, features: Tensor) -> Tensor:
    """Compute μ ± λ (f - μ) with a random sign and λ ~ Beta(0.5, 0.5). A λ above 0.6 is multiplied by 0.6.

    Args:
        means: The old class means μ, [B, d].
        features: The new features f, [B, d].

    Returns:
        Pseudo-features of the old classes, [B, d].
    """
    coefficient_noise, sign_noise = torch.rand(2, len(means), 1, device=means.device)
    coefficients = (coefficient_noise * math.pi / 2).sin().square()  # the inverse CDF of Beta(0.5, 0.5)
    coefficients = torch.where(coefficients > 0.6, 0.6 * coefficients, coefficients)
    coefficients = torch.where(sign_noise < 0.5, coefficients, -coefficients)
    return means + coefficients * (features - means)


class PRAKA(FeatureReplay):
    """Replays old class means that are interpolated toward, or extrapolated away from, the batch's features."""

    distillation = 15.0
    replay = 15.0
    static = True

    def compute_anti_forgetting_losses(self, batch: Batch, logits: Tensor) -> LossTerms:
        """Replay B random old classes, each augmented with a random feature of the batch."""
        features = batch.new[0].unit.detach()
        old_labels = self.sample_old_identities(len(features))
        feature_indices = torch.randint_like(old_labels, len(features))
        pseudo_features = augment_prototypes(self.means[old_labels], features[feature_indices])
        return self.compute_replay_losses(batch, pseudo_features, old_labels)

    def end(self, stage: Stage) -> None:
        """Append this stage's class means."""
        super().end(stage)
        self.update_class_means(stage)
