"""CRL (Zhao et al., WACV 2021), after a third party's code: relaxed distillation of each old stage's top classes."""

import torch
from torch import Tensor

from score.config import setting
from score.methods.baselines.base import rowwise_kl_divergence
from score.methods.baselines.lwf import LwF


def neighborhood_distillation_loss(
    logits: Tensor, old_logits: Tensor, num_neighbors: int, temperature: float, slack: float
) -> Tensor:
    """Distill the teacher's most likely classes among those of one previous stage.

    Args:
        logits: The student's logits of that stage's classes, [B, classes].
        old_logits: The teacher's logits of the same classes, [B, classes].
        num_neighbors: The number of classes to distill per image.
        temperature: The softmax temperature.
        slack: The KL divergence that is not penalized, as a fraction of the target's entropy.

    Returns:
        The scalar loss.
    """
    top_logits, top_indices = old_logits.topk(min(num_neighbors, old_logits.shape[1]), dim=1)
    target_log_probs = (top_logits / temperature).log_softmax(1)
    entropy = -(target_log_probs.exp() * target_log_probs).sum(1)
    target_probs = target_log_probs.exp()
    log_probs = (logits.gather(1, top_indices) / temperature).log_softmax(1)
    return (rowwise_kl_divergence(target_probs, log_probs) - slack * entropy).relu().mean()


class CRL(LwF):
    """Replaces LwF's distillation with a neighborhood distillation for each previous stage."""

    neighbours: int = setting(10, "This many identities of each previous stage are distilled.", low=2, later=True)
    slack: float = setting(
        1e-3, "The KL divergence is not penalized up to this fraction of the target's entropy.", later=True
    )

    teacher_batch_statistics = False
    static = True

    def distillation_loss(self, logits: Tensor, old_logits: Tensor) -> Tensor:
        """Sum the neighborhood distillation losses of the previous stages."""
        logits_per_stage = logits[:, : self.known].split(self.previous_class_counts, 1)
        old_logits_per_stage = old_logits.split(self.previous_class_counts, 1)
        stage_losses = [
            neighborhood_distillation_loss(new, old, self.neighbours, self.temperature, self.slack)
            for new, old in zip(logits_per_stage, old_logits_per_stage, strict=True)
        ]
        return torch.stack(stage_losses).sum()
