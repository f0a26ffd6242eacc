"""DKP++ (Zhou et al., TPAMI 2025): DKP, also trained on images transferred to the previous dataset's style."""

import torch
from torch import Tensor
from torch.nn.functional import normalize

from score.config import setting
from score.losses import affinity_kl_loss, draw
from score.methods.base import Batch, LossTerms
from score.methods.baselines.dask import DASK
from score.methods.baselines.dkp import DKP, sampled_triplet_loss
from score.model import Features


class DKPPlusPlus(DASK, DKP):
    """Combines DKP's Gaussian features and prototypes with DASK's kernel predictor.

    DASK is the first base because `DKP.end` disables the gradients that `DASK.end` needs to train the predictor.
    """

    rehearsal: float = setting(
        1.0, "The transferred view's cross-entropy and triplet loss are multiplied by this weight.", later=True
    )
    cross_view_weight: float = setting(
        0.75, "The triplet loss across the two styles is multiplied by this weight.", later=True
    )
    distillation: float = setting(
        0.75, "The affinity distillation loss on the transferred view is multiplied by this weight.", later=True
    )
    transfer: float = setting(
        1.5, "The knowledge transfer loss from the old prototypes is multiplied by this weight.", later=True
    )
    temperature: float = setting(0.1, "All similarities use this softmax temperature.", low=1e-4, later=True)
    unit_triplet = None  # type: ignore[assignment]  # removes DASK's setting: DKP's features are always L2-normalized

    teacher = True
    static = True

    def compute_view_losses(self, view: Features, labels: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Sample each image's Gaussian, and compute DKP's two supervised losses.

        Args:
            view: The features of one view of B images.
            labels: Identity labels, [B].

        Returns:
            The cross-entropy, the weighted triplet loss, and the L2-normalized samples, [`samples` * B, d].
        """
        samples = normalize(draw(view.unit, self.predict_variance(view.pooled), self.samples))
        logits = self.head(torch.cat([view.unit, samples]))
        classification = self.classification_loss(logits, labels.repeat(1 + self.samples))
        return classification, self.triplet_weight * sampled_triplet_loss(samples, view.unit, labels), samples

    def losses(self, batch: Batch) -> LossTerms:
        """Compute DKP's losses and, from stage 2 on, those of the transferred view.

        Args:
            batch: From stage 2 on, the last view of `new` and of `old` is the transferred one.

        Returns:
            The weighted scalar terms. `scale` multiplies all except `identity` and `triplet`.
        """
        if not self.known:
            return super().losses(batch)
        view_results = [self.compute_view_losses(view, batch.labels) for view in batch.new]
        identity_losses, triplet_losses, samples = zip(*view_results, strict=True)
        original, transferred = batch.new[0].unit, batch.new[-1].unit
        anchors = torch.cat([samples[-1], original, samples[0]])
        anti_forgetting_terms = {
            "rehearsal": self.rehearsal * (identity_losses[-1] + triplet_losses[-1]),
            "cross_view": self.cross_view_weight * sampled_triplet_loss(anchors, transferred, batch.labels),
            # KL(student ‖ teacher), the reverse of DASK's direction, as in the authors' code.
            "relation": self.distillation * affinity_kl_loss(transferred, batch.old[-1].unit, self.temperature),
            **self.compute_prototype_losses(batch, draw(self.old_means, self.old_variances, 1)),
        }
        terms = {"identity": torch.stack(identity_losses[:-1]).sum(), "triplet": torch.stack(triplet_losses[:-1]).sum()}
        return terms | {name: self.scale * term for name, term in anti_forgetting_terms.items()}
