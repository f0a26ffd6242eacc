"""FCS (Li et al., CVPR 2024), adapted by us: a learned affine map moves the old class means into the new space."""

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import softplus

from score.config import setting
from score.losses import MASKED_LOGIT, pairwise_cosine_similarity
from score.methods.base import Batch, LossTerms, Stage
from score.methods.baselines.replay import FeatureReplay


def contrastive_loss(queries: Tensor, keys: Tensor, positive_mask: Tensor, temperature: float = 0.07) -> Tensor:
    """Average log(1 + exp(-s_pos) Σ exp(s_neg)) over each query's positive keys.

    Args:
        queries: The first view's features, [B, d].
        keys: The features to compare with, [m, d]. The first B are of the queries' own images, which count twice.
        positive_mask: Whether a key has the query's identity, [B, m].
        temperature: The divisor of the cosine similarities.

    Returns:
        The scalar mean over the queries.
    """
    logits = pairwise_cosine_similarity(queries, keys) / temperature
    negative_logsumexp = logits.masked_fill(positive_mask, MASKED_LOGIT).logsumexp(1, keepdim=True)
    pair_weights = positive_mask + torch.eye(*positive_mask.shape, device=positive_mask.device)
    pair_losses = softplus(negative_logsumexp - logits)
    return ((pair_losses * pair_weights).sum(1) / pair_weights.sum(1)).mean()


class FCS(FeatureReplay):
    """Replays calibrated Gaussian samples of the old classes, and adds a contrastive loss.

    As in the authors' code, the second view provides the contrastive loss's keys and gets no gradient.

    Attributes:
        variances: Each old class's variance, averaged over the dimensions, [old classes].
        shift: The residual branch of the calibration map g.
    """

    second_view = True
    distillation = 10.0
    replay = 10.0
    calibration: float = setting(
        1.0, "The error of the map g from old features to new ones is multiplied by this weight.", later=True
    )
    separation: float = setting(0.1, "The contrastive loss is multiplied by this weight.")

    static = True

    variances: Tensor

    def begin(self, stage: Stage) -> None:
        """Load the old classes' variances, and initialize the map g to the identity."""
        super().begin(stage)
        self.register_buffer("variances", stage.previous.get("variances", self.means[:, 0]).clone())  # empty in stage 1
        self.shift = nn.Linear(stage.encoder.dim, stage.encoder.dim)
        nn.init.zeros_(self.shift.weight)
        nn.init.zeros_(self.shift.bias)

    def inputs(self, images: Tensor, rng: np.random.Generator) -> list[Tensor]:
        """Give each view its own forward pass, so that the keys do not enter the first view's batch statistics."""
        (views,) = super().inputs(images, rng)
        return list(views.split(len(images)))

    def calibrate_features(self, features: Tensor) -> Tensor:
        """Apply the map g from the old feature space to the new one to `features` [n, d]."""
        return features + self.shift(features)

    def losses(self, batch: Batch) -> LossTerms:
        """Return the first view's identity losses, the replay and calibration losses, and the contrastive loss."""
        terms, _ = self.compute_identity_losses(batch.new[:1], batch.labels)
        features = batch.new[0].unit
        labels = batch.labels + self.known
        keys = batch.new[-1].unit.detach()
        key_labels = labels
        if self.known:
            old_labels = self.sample_old_identities(len(features))
            pseudo_features = self.means[old_labels] + self.variances.mean().sqrt() * torch.randn_like(features)
            calibrated = self.calibrate_features(pseudo_features).detach()
            anti_forgetting_terms = self.compute_replay_losses(batch, calibrated, old_labels)
            residuals = features - self.calibrate_features(batch.old[0].unit)
            anti_forgetting_terms["calibration"] = self.calibration * residuals.norm(dim=1).mean()
            terms |= {name: self.scale * term for name, term in anti_forgetting_terms.items()}
            keys = torch.cat([keys, pseudo_features])
            key_labels = torch.cat([labels, old_labels])
        terms["contrast"] = self.separation * contrastive_loss(features, keys, labels[:, None] == key_labels)
        return terms

    @torch.no_grad()
    def end(self, stage: Stage) -> None:
        """Calibrate the old class means, and append this stage's means and variances."""
        super().end(stage)
        self.means = self.calibrate_features(self.means)
        features = self.update_class_means(stage)
        residuals = features - self.means[self.known + stage.labels]
        self.variances = torch.cat([self.variances, stage.means(residuals.square()).mean(1)])
