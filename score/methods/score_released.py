"""SCORE as its authors released it, for comparison with the published numbers. docs/method.md lists the differences."""

import math

import torch
from torch import Tensor
from torch.nn.functional import cross_entropy, mse_loss, normalize

from score import losses as eq
from score.config import setting
from score.io.tensors import get_sub_state_dict
from score.methods.base import Batch, LossTerms, Stage
from score.methods.score import PrototypeMatch, Score
from score.model import fuse


class ScoreReleased(Score):
    """Overrides each part of `Score` in which the authors' code differs."""

    following = 0.0
    sharpness = 1.0
    shift_scale = 1.0
    affinity_scale = 1.0
    structure_temperature: float = setting(0.1, "Eq. (11) uses this temperature instead of λ2.", low=1e-4, later=True)
    nearest: int = setting(10, "Eq. (6) considers only this many nearest centers.", low=1)
    crowding: float = setting(
        0.0, "A loss that the paper does not report is multiplied by this weight. The release uses 0.5 in Order-2."
    )

    static = True

    def losses(self, batch: Batch) -> LossTerms:
        """Add the release's unreported crowding loss to Eq. (12)."""
        terms = super().losses(batch)
        if self.crowding:
            terms["crowding"] = self.crowding * eq.crowding_loss(*self.centres_of(batch, self.centres))
        return terms

    def initialize_centers(self, stage: Stage, means: Tensor, variances: Tensor) -> Tensor:
        """Add Gaussian noise with the class variance to the normalized class mean."""
        return eq.draw(normalize(means), variances, 1)

    def mask_candidates(self, features: Tensor, log_likelihood: Tensor) -> Tensor:
        """Mask all but the `nearest` centers of each image, by Euclidean distance."""
        distances = eq.pairwise_euclidean_distance(features.detach(), self.centres.detach())
        nearest_indices = distances.topk(min(self.nearest, len(self.centres)), dim=1, largest=False).indices
        masked = torch.full_like(log_likelihood, eq.MASKED_LOGIT)
        return masked.scatter(1, nearest_indices, log_likelihood.gather(1, nearest_indices))

    def separating_loss(self, centers: Tensor, labels: Tensor) -> Tensor:
        """Use weight 1 instead of α, and do not normalize the centers in the triplet loss."""
        return cross_entropy(self.head(centers), labels) + eq.soft_triplet_loss(centers, labels)

    def assembling_loss(self, batch: Batch, match: PrototypeMatch) -> Tensor:
        """Average over the dimensions, where the paper sums.

        The release passes the centers as the variances. A negative entry makes the log-likelihood NaN, and argmax
        selects the first NaN.
        """
        centers_by_identity = match.centers.view(-1, self.k, match.centers.shape[1])  # [N, k, d]
        centers = centers_by_identity.index_select(0, batch.labels)  # [B, k, d]
        with torch.no_grad():
            squared_errors = (match.features[:, None] - centers).square()
            log_likelihood = -(squared_errors / centers + (2 * math.pi * centers).log()).sum(2)
            indices = self.k * batch.labels + log_likelihood.nan_to_num(math.inf).argmax(1)
        return mse_loss(match.features, match.centers.index_select(0, indices))

    def purifying_loss(self, match: PrototypeMatch) -> Tensor:
        """Use a sigmoid of the best match's log-likelihood as the confidence."""
        return eq.saturating_purifying_loss(self.sharpness * match.log_likelihood, match.best, match.correct)

    def sample_matched_prototypes(self, match: PrototypeMatch) -> tuple[Tensor, Tensor]:
        """Select the samples of every correctly matched image, with no gradient to the variances."""
        samples, _ = super().sample_matched_prototypes(match._replace(variances=match.variances.detach()))
        return samples, match.correct.repeat(self.s)

    def structure_loss(self, old_features: Tensor, new_features: Tensor) -> Tensor:
        """Use `structure_temperature` instead of λ2."""
        return eq.structural_retention(old_features, new_features, self.structure_temperature)

    def end(self, stage: Stage) -> None:
        """Also fuse the neck with the previous stage's."""
        super().end(stage)
        if stage.previous:
            neck = self.head.neck
            old_state = get_sub_state_dict(stage.previous, "head.neck")
            neck.load_state_dict(fuse(neck.state_dict(), old_state, self.fusion))
