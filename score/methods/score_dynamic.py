"""SCORE with a data-dependent number of subprototypes (Table 7). The paper gives no rule, so this one is ours."""

import torch
from torch import Tensor

from score import losses as eq
from score.config import setting
from score.methods.base import Stage
from score.methods.score import Score


class ScoreDynamic(Score):
    """Allocates k subprototypes per identity, of which half are active at first.

    At four evenly spaced epochs:

    - A subprototype that is the nearest to none of its identity's images is deactivated.
    - An identity's farthest image becomes a new subprototype if it is an outlier. That is, its distance to its
      identity's nearest center exceeds the training set's mean by more than `outlier` standard deviations.

    Attributes:
        active: Whether each subprototype is in use, [kN].
    """

    k = 10
    outlier: float = setting(
        2.0, "An image is an outlier if its distance to a center exceeds the mean by this many standard deviations."
    )
    static = True

    active: Tensor

    def begin(self, stage: Stage) -> None:
        """Activate the first half of each identity's subprototypes."""
        super().begin(stage)
        indices = torch.arange(len(self.owners), device=self.owners.device)
        self.register_buffer("active", indices % self.k < self.k / 2)

    def get_subprototypes(self) -> tuple[Tensor, Tensor]:
        """Replace each inactive subprototype with its identity's first active one, which keeps all shapes fixed."""
        first_active_offsets = self.active.view(-1, self.k).byte().argmax(1)  # [N]
        fallback_indices = first_active_offsets[self.owners] + self.k * self.owners  # [kN]
        all_indices = torch.arange(len(fallback_indices), device=fallback_indices.device)
        indices = torch.where(self.active, all_indices, fallback_indices)
        centers, variances = super().get_subprototypes()
        return centers.index_select(0, indices), variances.index_select(0, indices)

    def mask_candidates(self, features: Tensor, log_likelihood: Tensor) -> Tensor:
        """Exclude the inactive subprototypes from Eq. (6)."""
        return log_likelihood.masked_fill(~self.active, eq.MASKED_LOGIT)

    def compute_log_likelihood(self, features: Tensor, indices: Tensor) -> Tensor:
        """Mask the inactive subprototypes, so that the center update assigns no image to them."""
        return super().compute_log_likelihood(features, indices).masked_fill(~self.active[indices], eq.MASKED_LOGIT)

    @torch.no_grad()
    def after_epoch(self, stage: Stage, epoch: int) -> None:
        """Update the active subprototypes after each of the first four fifths of the stage."""
        previous_fifth = 5 * epoch // stage.epochs
        current_fifth = 5 * (epoch + 1) // stage.epochs
        if previous_fifth < current_fifth < 5:
            self.update_active_prototypes(stage.embed(), stage.labels)

    def update_active_prototypes(self, features: Tensor, labels: Tensor) -> None:
        """Deactivate the unused subprototypes, and activate one at each identity's farthest outlier.

        Args:
            features: The training set's L2-normalized features, [n, d].
            labels: Identity labels, [n].
        """
        prototype_indices = self.k * labels[:, None] + torch.arange(self.k, device=labels.device)  # [n, k]
        distance_columns = [(features - self.centres[indices]).norm(dim=1) for indices in prototype_indices.T]
        distances = torch.stack(distance_columns, dim=1).masked_fill(~self.active[prototype_indices], torch.inf)
        min_distances, nearest_offsets = distances.min(1)
        self.active.zero_()
        self.active[self.k * labels + nearest_offsets] = True

        threshold = min_distances.mean() + self.outlier * min_distances.std()
        outlier_indices = (min_distances > threshold).nonzero()[:, 0]
        outlier_indices = outlier_indices[min_distances[outlier_indices].argsort()]
        # The order is ascending, so each identity's farthest outlier overwrites its others.
        farthest_by_identity = {int(labels[image_index]): image_index for image_index in outlier_indices}
        for image_index in farthest_by_identity.values():
            candidate_indices = prototype_indices[image_index]
            inactive_indices = candidate_indices[~self.active[candidate_indices]]
            if len(inactive_indices):
                index = inactive_indices[0]
                self.active[index] = True
                self.centres[index] = features[image_index]
                self.growth[index] = 0

    def end(self, stage: Stage) -> None:
        """Save only the active subprototypes."""
        super().end(stage)
        for name in ("centres", "variances", "owners"):
            self.register_buffer(name, getattr(self, name)[self.active])
