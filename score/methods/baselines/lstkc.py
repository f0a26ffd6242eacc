"""LSTKC (Xu et al., AAAI 2024): distill only correctly ranked affinities, and fuse by the measured change."""

from typing import Literal

import torch
from torch import Tensor

from score.config import setting
from score.io.tensors import StateDict
from score.losses import pairwise_cosine_similarity
from score.methods.base import Batch, LossTerms, Stage
from score.methods.baselines.base import BaselineMethod, rowwise_kl_divergence
from score.model import Features, fuse


def compute_rectified_target(old_affinities: Tensor, new_affinities: Tensor, labels: Tensor) -> Tensor:
    """Build the distillation target: for each pair, the teacher's affinity if it is ranked correctly.

    Otherwise it is the student's if that is ranked correctly, or else the nearest value that would be for both.

    Args:
        old_affinities: The teacher's row-wise softmax of cosine similarities, [B, B].
        new_affinities: The student's, [B, B].
        labels: Identity labels, [B].

    Returns:
        Target affinities whose rows sum to 1, [B, B].
    """
    positive_mask = labels[:, None] == labels
    diagonal = torch.eye(len(labels), dtype=torch.bool, device=labels.device)

    def find_correct_pairs(affinities: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        max_negative = affinities.masked_fill(positive_mask, 0).amax(1, keepdim=True)
        min_positive = affinities.masked_fill(~positive_mask | diagonal, 1).amin(1, keepdim=True)
        correct = diagonal | torch.where(positive_mask, affinities > max_negative, affinities <= min_positive)
        return correct, max_negative, min_positive

    old_correct, old_max_negative, old_min_positive = find_correct_pairs(old_affinities)
    new_correct, new_max_negative, new_min_positive = find_correct_pairs(new_affinities)
    max_negative = old_max_negative.maximum(new_max_negative)
    min_positive = old_min_positive.minimum(new_min_positive)
    threshold = torch.where(positive_mask, max_negative, min_positive)
    fallback = torch.where(new_correct, new_affinities, threshold)
    target = torch.where(old_correct, old_affinities, fallback)
    return target / target.sum(1, keepdim=True)


def compute_affinity_change(old_features: Tensor, new_features: Tensor) -> float:
    """Compute the mean L1 distance between the rows of two encoders' affinity matrices over a training set.

    Args:
        old_features: The previous encoder's L2-normalized features, [n, d].
        new_features: The trained encoder's L2-normalized features of the same images, [n, d].

    Returns:
        The distance, clamped to at most 1.
    """
    total = new_features.new_zeros(())
    for old_chunk, new_chunk in zip(old_features.split(1024), new_features.split(1024), strict=True):
        old_affinities = (old_chunk @ old_features.T / 0.01).softmax(1)
        new_affinities = (new_chunk @ new_features.T / 0.01).softmax(1)
        total += (old_affinities - new_affinities).abs().sum()
    return min(1.0, float(total) / len(old_features))


class LSTKC(BaselineMethod):
    """Distills rectified affinities, and keeps more of the previous model the more the affinities have changed.

    Attributes:
        fusion_coefficient: The previous model's fusion coefficient, which `merge` sets.
    """

    fusion: float | Literal["measured"] = setting(  # type: ignore[assignment]
        "measured",
        "The previous encoder's fusion coefficient is this number or, if measured, the change of the affinities.",
        high=1,
        later=True,
    )
    distillation: float = setting(1.0, "The rectified distillation loss is multiplied by this weight.", later=True)
    temperature: float = setting(0.1, "The affinities use this softmax temperature.", low=1e-4, later=True)

    static = True

    def compute_logits(self, view: Features) -> Tensor:
        """Classify the pooled features."""
        return self.head(view.pooled)

    def compute_anti_forgetting_losses(self, batch: Batch, logits: Tensor) -> LossTerms:
        """Return the weighted KL divergence from the rectified affinities to the student's."""
        old_logits = pairwise_cosine_similarity(batch.old[0].unit) / self.temperature
        new_logits = pairwise_cosine_similarity(batch.new[0].unit) / self.temperature
        target = compute_rectified_target(old_logits.softmax(1), new_logits.softmax(1), batch.labels)
        return {"relation": self.distillation * rowwise_kl_divergence(target, new_logits.log_softmax(1)).mean()}

    def merge(self, stage: Stage, new: StateDict, old: StateDict) -> StateDict:
        """Fuse with the measured affinity change as the coefficient, unless `fusion` is a number."""
        if self.fusion == "measured":
            self.fusion_coefficient = compute_affinity_change(stage.first_features, stage.embed())
        else:
            self.fusion_coefficient = self.fusion
        return fuse(new, old, self.fusion_coefficient)

    def get_fusion_coefficient(self) -> float:
        """Return the coefficient that `merge` used."""
        return self.fusion_coefficient
