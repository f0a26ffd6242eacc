"""PRD (Asadi et al., ICML 2023), adapted by us: a supervised contrastive loss, and prototype relation distillation."""

import torch
from torch import Tensor, nn
from torch.nn.functional import cosine_similarity, normalize

from score.config import setting
from score.io.tensors import get_sub_state_dict
from score.losses import supervised_contrastive_loss
from score.methods.base import Batch, LossTerms, Stage
from score.methods.baselines.base import BaselineMethod, rowwise_kl_divergence


class PRD(BaselineMethod):
    """Learns a prototype per identity, and distills each image's similarities to the old prototypes.

    Attributes:
        projection: The projection head of the contrastive loss.
        prototypes: The learned prototypes of all classes so far, [classes, d].
        old_prototypes: The previous stage's frozen `prototypes`, [old classes, d].
    """

    second_view = True
    prototype_weight: float = setting(
        2.0, "The cosine distance between prototypes and their identities' features is multiplied by this weight."
    )
    distillation: float = setting(
        4.0, "The distillation loss on similarities to the old prototypes is multiplied by this weight.", later=True
    )
    temperature: float = setting(0.1, "The contrastive loss uses this softmax temperature.", low=1e-4)

    static = True

    old_prototypes: Tensor

    def begin(self, stage: Stage) -> None:
        """Create the projection head, and append the new class means to the prototypes."""
        super().begin(stage)
        self.projection = nn.Sequential(nn.Linear(stage.encoder.dim, 512), nn.ReLU(), nn.Linear(512, 128))
        prototypes = normalize(stage.means(stage.first_features))
        if stage.previous:
            self.projection.load_state_dict(get_sub_state_dict(stage.previous, "projection"))
            self.register_buffer("old_prototypes", stage.previous["prototypes"], persistent=False)
            prototypes = torch.cat([self.old_prototypes, prototypes])
        self.prototypes = nn.Parameter(prototypes)

    def compute_task_losses(self, batch: Batch) -> tuple[LossTerms, Tensor]:
        """Add the contrastive loss, and the loss that moves each prototype toward its identity's features."""
        terms, logits = super().compute_task_losses(batch)
        pooled = torch.cat([view.pooled for view in batch.new])
        labels = batch.labels.repeat(len(batch.new))
        prototypes = self.prototypes.index_select(0, labels + self.known)
        terms["contrast"] = supervised_contrastive_loss(self.projection(pooled), labels, self.temperature)
        terms["prototypes"] = self.prototype_weight * (1 - cosine_similarity(pooled.detach(), prototypes)).mean()
        return terms, logits

    def compute_anti_forgetting_losses(self, batch: Batch, logits: Tensor) -> LossTerms:
        """Distill the softmax over each previous stage's prototypes, and sum over those stages."""
        new_logits = batch.new[0].pooled @ normalize(self.prototypes[: self.known]).T
        old_logits = batch.old[0].pooled @ normalize(self.old_prototypes).T
        old_logits_per_stage = old_logits.split(self.previous_class_counts, 1)
        new_logits_per_stage = new_logits.split(self.previous_class_counts, 1)
        divergences = [
            rowwise_kl_divergence(old.softmax(1), new.log_softmax(1)).mean()
            for old, new in zip(old_logits_per_stage, new_logits_per_stage, strict=True)
        ]
        return {"relation": self.distillation * torch.stack(divergences).sum()}
