"""LwF (Li and Hoiem, T-PAMI 2017), as lifelong ReID uses it: distill the previous model's logits on the new images."""

from torch import Tensor
from torch.nn.functional import batch_norm, nll_loss

from score.config import setting
from score.losses import mine_hard_examples, pairwise_euclidean_distance
from score.methods.base import Batch, LossTerms, Stage
from score.methods.baselines.base import BaselineMethod
from score.model import Features

STREAM_IDENTITY_COUNT = 2500
"""The authors' label smoothing divides by the identity count of all their stages, though a head has one stage's."""


def logit_distillation_loss(logits: Tensor, old_logits: Tensor, temperature: float) -> Tensor:
    """Compute the cross-entropy with the teacher's softmax, which is padded with zeros for the new classes.

    Args:
        logits: The student's logits, [B, classes].
        old_logits: The teacher's logits, [B, old classes].
        temperature: The softmax temperature.

    Returns:
        The scalar loss, multiplied by the squared temperature.
    """
    target_probs = (old_logits / temperature).softmax(1).detach()
    log_probs = (logits / temperature).log_softmax(1)[:, : target_probs.shape[1]]
    return -(temperature**2) * (target_probs * log_probs).sum(1).mean()


class LwF(BaselineMethod):
    """Distills logits. As in AKA's and PatchKD's code, it classifies pooled features among this stage's classes only.

    Attributes:
        old_rows: The previous classifier's weights, multiplied by its neck's scale, [old classes, d].
    """

    distillation: float = setting(1.0, "The logit distillation loss is multiplied by this weight.", later=True)
    temperature: float = setting(2.0, "The logit distillation uses this softmax temperature.", low=1e-4, later=True)
    smoothing: float = setting(0.1, "The cross-entropy uses this amount of label smoothing.", high=1)
    margin: float = setting(0.3, "The triplet loss uses this margin.")
    unit_triplet: bool = setting(
        False, "The triplet loss uses L2-normalized features. On pooled features it collapses at high learning rates."
    )

    teacher_batch_statistics = True
    static = True

    old_rows: Tensor

    def begin(self, stage: Stage) -> None:
        """Keep a frozen copy of the previous stage's classifier."""
        super().begin(stage)
        if self.known:
            old_weights = stage.previous["head.rows"] * stage.previous["head.neck.weight"]
            self.register_buffer("old_rows", old_weights, persistent=False)

    def compute_logits(self, view: Features) -> Tensor:
        """Classify the pooled features."""
        return self.head(view.pooled)

    def compute_old_logits(self, features: Tensor) -> Tensor:
        """Apply the previous stage's head, with batch statistics, to `features` [B, d], giving [B, old classes]."""
        return batch_norm(features, None, None, training=True) @ self.old_rows.T

    def classification_loss(self, logits: Tensor, labels: Tensor) -> Tensor:
        """Return the cross-entropy over this stage's classes, with label smoothing."""
        log_probs = logits[:, self.known :].log_softmax(1)
        uniform_loss = -log_probs.sum(1).mean() / max(log_probs.shape[1], STREAM_IDENTITY_COUNT)
        return (1 - self.smoothing) * nll_loss(log_probs, labels) + self.smoothing * uniform_loss

    def get_metric_features(self, view: Features) -> Tensor:
        """Return the features that the triplet loss uses, [B, d]."""
        return view.unit if self.unit_triplet else view.pooled

    def metric_loss(self, view: Features, labels: Tensor) -> Tensor:
        """Return the batch-hard triplet loss with `margin`."""
        features = self.get_metric_features(view)
        distances = pairwise_euclidean_distance(features, features)
        positive_distances, negative_distances = mine_hard_examples(distances, labels[:, None] == labels)
        return (positive_distances - negative_distances + self.margin).relu().mean()

    def compute_anti_forgetting_losses(self, batch: Batch, logits: Tensor) -> LossTerms:
        """Return the weighted distillation loss from the teacher's logits."""
        old_logits = self.compute_old_logits(batch.old[0].pooled)
        return {"distillation": self.distillation * self.distillation_loss(logits, old_logits)}

    def distillation_loss(self, logits: Tensor, old_logits: Tensor) -> Tensor:
        """Return the unweighted loss between `logits` [B, classes] and `old_logits` [B, old classes]."""
        return logit_distillation_loss(logits, old_logits, self.temperature)
