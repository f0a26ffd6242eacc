"""SCORE, with every loss term effective. docs/method.md explains the choices that the paper leaves open.

Shapes use B images, d dimensions, N identities in the stage, P identities in the batch, and k subprototypes each.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.functional import normalize

from score import losses as eq
from score.config import setting
from score.methods.base import Batch, LossTerms, Method, Stage

VARIANCE_FLOOR = 1e-5


class PrototypeMatch(NamedTuple):
    """The assignment of a batch to the stage's subprototypes: Eqs. (4) and (6).

    Attributes:
        features: The first view's L2-normalized features, [B, d].
        centers: The subprototypes' centers, [kN, d].
        variances: The subprototypes' variances, [kN, d].
        log_likelihood: The log-likelihood of each image under each subprototype, [B, kN].
        identity_mask: Whether a subprototype belongs to the image's identity, [B, kN].
        best: The index of each image's most likely subprototype, [B].
        correct: The paper's z: whether that subprototype belongs to the image's identity, [B].
    """

    features: Tensor
    centers: Tensor
    variances: Tensor
    log_likelihood: Tensor
    identity_mask: Tensor
    best: Tensor
    correct: Tensor


class Score(Method):
    """Models each identity as k Gaussian subprototypes, and transfers knowledge from the previous stage's.

    Attributes:
        centres: The subprototypes' centers, [kN, d]. The k of an identity are contiguous.
        spread: The initial estimate of their variances, [kN, d].
        growth: The learned logarithm of the factor on `spread`, divided by √d, [kN, d].
        variances: The final variances, which replace `spread` and `growth` in `end`, [kN, d].
        owners: Each subprototype's identity label, [kN].
        old_centres: The previous stage's `centres`.
        old_variances: The previous stage's `variances`.
    """

    second_view = True
    fusion = 0.5

    alpha: float = setting(0.75, "The three subdistribution losses are multiplied by this weight, α in Eq. (12).")
    beta: float = setting(
        0.5, "The two anti-forgetting losses are multiplied by this weight, β in Eq. (12).", later=True
    )
    k: int = setting(5, "Each identity has this many subprototypes.", low=1, high=100)
    s: int = setting(1, "Eq. (9) draws this many samples from each subprototype.", low=1, high=100, later=True)
    lambda1: float = setting(0.8, "Eq. (9) uses this softmax temperature, λ1.", low=1e-4, high=1e4, later=True)
    lambda2: float = setting(
        0.8, "Eqs. (10) and (11) use this softmax temperature, λ2.", low=1e-4, high=1e4, later=True
    )

    separating: bool = setting(True, "The loss includes Prototype Separating, Eq. (3).")
    assembling: bool = setting(True, "The loss includes Instance Assembling, Eq. (5).")
    purifying: bool = setting(True, "The loss includes Distribution Purifying, Eq. (7).")
    asd: bool = setting(True, "The loss includes Eq. (8). If false, separating, assembling and purifying are all off.")
    dkr: bool = setting(True, "The loss includes Distributional Knowledge Reinforcement, Eq. (10).", later=True)
    isk: bool = setting(True, "The loss includes Structural Knowledge Retention, Eq. (11).", later=True)

    # The paper does not specify these.
    following: float = setting(
        0.3, "After each step, a center moves this fraction of the distance to the mean of its images.", high=1
    )
    assembling_scale: float = setting(1.0, "Eq. (5) assumes this squared feature norm, |f|².")
    sharpness: float = setting(
        3.0,
        "ρ in Eq. (7) is a softmax of the log-likelihoods. Its inverse temperature is this value divided by the "
        "batch's mean squared Mahalanobis distance.",
    )
    shift_scale: float = setting(
        16.0, "Eq. (9) assumes this squared feature norm, |f|².", low=1e-4, high=1e4, later=True
    )
    affinity_scale: float = setting(
        8.0, "Eqs. (10) and (11) assume this squared feature norm, |f|².", low=1e-4, high=1e4, later=True
    )

    static = True

    spread: Tensor
    owners: Tensor
    old_centres: Tensor
    old_variances: Tensor

    @property
    def teacher(self) -> bool:  # type: ignore[override]
        """Only Eq. (11) needs the previous encoder."""
        return self.isk

    def begin(self, stage: Stage) -> None:
        """Create k subprototypes per identity, each with the variance of that identity's features."""
        super().begin(stage)
        self.images_per_person = stage.settings.images_per_person
        class_means, class_variances = compute_class_moments(stage)
        means = class_means.repeat_interleave(self.k, dim=0)
        variances = class_variances.repeat_interleave(self.k, dim=0)
        self.centres = nn.Parameter(normalize(self.initialize_centers(stage, means, variances)))
        self.growth = nn.Parameter(torch.zeros_like(means))
        self.register_buffer("spread", (variances + 5e-6 * torch.randn_like(variances)).clamp(min=0))
        self.register_buffer("owners", torch.arange(len(means), device=means.device) // self.k)
        self.has_old_prototypes = bool(stage.previous)
        if self.has_old_prototypes:
            self.register_buffer("old_centres", stage.previous["centres"], persistent=False)
            self.register_buffer("old_variances", stage.previous["variances"], persistent=False)

    def initialize_centers(self, stage: Stage, means: Tensor, variances: Tensor) -> Tensor:
        """Place an identity's centers halfway between its mean and k of its features that are far apart.

        The release adds noise to the mean instead, which is almost orthogonal to the directions that separate outfits.

        Args:
            stage: The current stage.
            means: The class mean of each subprototype's identity, [kN, d].
            variances: The class variance of each subprototype's identity, [kN, d].

        Returns:
            The centers before normalization, [kN, d].
        """
        farthest_points = sample_farthest_points(stage.first_features, stage.labels, means[:: self.k], self.k)
        return eq.draw((means + farthest_points) / 2, variances / 100, 1)

    def compute_variances(self, spread: Tensor, growth: Tensor) -> Tensor:
        """Multiply the initial variances by a learned factor, so that they stay positive.

        Args:
            spread: The initial variances, [m, d].
            growth: The factor's parameter, [m, d]. Its gradient per dimension is about 1/d of a center's, and the
                multiplication by √d compensates for that.

        Returns:
            The variances, [m, d].
        """
        factor = (math.sqrt(growth.shape[1]) * growth).clamp(-8, 8).exp()
        return spread * factor + VARIANCE_FLOOR

    def get_subprototypes(self) -> tuple[Tensor, Tensor]:
        """Return the centers and the variances, each [kN, d]. The k of an identity are contiguous."""
        return self.centres, self.compute_variances(self.spread, self.growth)

    def get_prototype_indices(self, batch: Batch) -> Tensor:
        """Return the indices of the subprototypes of the batch's identities, [kP]."""
        identity_ids = batch.labels[:: self.images_per_person]
        return (self.k * identity_ids[:, None] + torch.arange(self.k, device=identity_ids.device)).flatten()

    def centres_of(self, batch: Batch, centers: Tensor) -> tuple[Tensor, Tensor]:
        """Select the paper's P*: the centers of the batch's identities.

        Args:
            batch: The current batch.
            centers: All centers, [kN, d].

        Returns:
            The selected centers [kP, d] and their identity labels [kP].
        """
        indices = self.get_prototype_indices(batch)
        return centers.index_select(0, indices), indices // self.k

    def match_prototypes(self, batch: Batch) -> PrototypeMatch:
        """Eqs. (4) and (6): assign each image of the batch's first view to its most likely subprototype."""
        features = batch.new[0].unit
        identity_mask = batch.labels[:, None] == self.owners
        centers, variances = self.get_subprototypes()
        log_likelihood = self.mask_candidates(features, eq.log_likelihood(features, centers, variances))
        best, correct = eq.best_match(log_likelihood, identity_mask)
        return PrototypeMatch(features, centers, variances, log_likelihood, identity_mask, best, correct)

    def mask_candidates(self, features: Tensor, log_likelihood: Tensor) -> Tensor:
        """Mask the subprototypes that Eq. (6) must not select. This class masks none.

        Args:
            features: L2-normalized features, [B, d].
            log_likelihood: Their log-likelihood under each subprototype, [B, kN].

        Returns:
            `log_likelihood` with `MASKED_LOGIT` in the excluded entries, [B, kN].
        """
        return log_likelihood

    def losses(self, batch: Batch) -> LossTerms:
        """Eq. (12): return each enabled term with its weight."""
        terms = super().losses(batch)
        match = self.match_prototypes(batch)
        if self.asd and self.separating:
            terms["separating"] = self.separating_loss(*self.centres_of(batch, match.centers))
        if self.asd and self.assembling:
            terms["assembling"] = self.alpha * self.assembling_scale * self.assembling_loss(batch, match)
        if self.asd and self.purifying:
            terms["purifying"] = self.alpha * self.purifying_loss(match)
        if self.dkr and self.has_old_prototypes:
            terms["transfer"] = self.beta * self.transfer_loss(match)
        if self.isk and batch.old:
            terms["structure"] = self.beta * self.structure_loss(batch.old[0].unit, match.features)
        return terms

    def separating_loss(self, centers: Tensor, labels: Tensor) -> Tensor:
        """Eq. (3), multiplied by α: return the identity loss of `centers` [kP, d] with their `labels` [kP]."""
        return self.alpha * eq.identity_loss(self.head(centers), centers, labels)

    def assembling_loss(self, batch: Batch, match: PrototypeMatch) -> Tensor:
        """Eq. (5): return the mean squared distance to the most likely center of each image's identity."""
        return eq.instance_assembling(match.features, match.centers, match.log_likelihood, match.identity_mask)

    def purifying_loss(self, match: PrototypeMatch) -> Tensor:
        """Eq. (7): return the binary cross-entropy between each assignment's confidence and its correctness."""
        squared_mahalanobis = eq.misfit(match.features, match.centers, match.variances, match.best)
        matched_identity_mask = (match.best // self.k)[:, None] == self.owners  # [B, kN]
        logits = match.log_likelihood * (self.sharpness / squared_mahalanobis)
        return eq.distribution_purifying(logits, matched_identity_mask, match.correct)

    def transfer_loss(self, match: PrototypeMatch) -> Tensor:
        """Eqs. (9) and (10): return the knowledge transfer loss between samples of new and old subprototypes."""
        new_samples, valid_mask = self.sample_matched_prototypes(match)
        old_samples = eq.draw(self.old_centres, self.old_variances, self.s)
        shift = eq.knowledge_shift(new_samples, old_samples, self.lambda1 / self.shift_scale)
        return eq.knowledge_transfer(shift, new_samples, self.lambda2 / self.affinity_scale, valid_mask)

    def sample_matched_prototypes(self, match: PrototypeMatch) -> tuple[Tensor, Tensor]:
        """Draw the paper's G_t: s samples from each image's most likely subprototype.

        Args:
            match: The batch's assignment.

        Returns:
            The samples [sB, d], and a mask [sB] that selects s of them per correctly matched subprototype.
        """
        same_prototype = match.best[:, None] == match.best
        is_duplicate = (same_prototype & match.correct).tril(-1).any(1)
        centers = match.centers.index_select(0, match.best)
        variances = match.variances.index_select(0, match.best)
        return eq.draw(centers, variances, self.s), (match.correct & ~is_duplicate).repeat(self.s)

    def structure_loss(self, old_features: Tensor, new_features: Tensor) -> Tensor:
        """Eq. (11): return the affinity distillation loss between teacher and student features, each [B, d]."""
        return eq.structural_retention(old_features, new_features, self.lambda2 / self.affinity_scale)

    def after_step(self, batch: Batch) -> None:
        """Update the centers directly on Eq. (5). At the encoder's learning rate they would lag behind its features."""
        if self.asd and self.assembling and self.following:
            features = batch.new[0].unit
            indices = self.get_prototype_indices(batch)
            centers = self.centres[indices]
            log_likelihood = self.compute_log_likelihood(features, indices)
            identity_mask = batch.labels[:, None] == indices // self.k
            displacement = eq.following(features, centers, log_likelihood, identity_mask)
            self.centres.index_copy_(0, indices, centers + self.following * displacement)

    def compute_log_likelihood(self, features: Tensor, indices: Tensor) -> Tensor:
        """Eq. (4): return the log-likelihood [B, m] of `features` [B, d] under the subprototypes at `indices` [m]."""
        variances = self.compute_variances(self.spread[indices], self.growth[indices])
        return eq.log_likelihood(features, self.centres[indices], variances)

    def end(self, stage: Stage) -> None:
        """Replace the subprototypes' parameters with the buffers `centres` and `variances`."""
        centers, variances = self.get_subprototypes()
        del self.centres, self.growth, self.spread
        self.register_buffer("centres", centers.detach())
        self.register_buffer("variances", variances.detach())


def compute_class_moments(stage: Stage) -> tuple[Tensor, Tensor]:
    """Compute the mean and the sample variance of each identity's initial features.

    Args:
        stage: The current stage.

    Returns:
        The means and the variances, each [N, d]. An identity with one image gets the mean variance of the others.
    """
    features = stage.first_features
    image_counts = stage.labels.bincount()[:, None]
    means = stage.means(features)
    biased_variances = stage.means((features - means[stage.labels]).square())
    variances = biased_variances * image_counts / (image_counts - 1).clamp(min=1)
    has_variance = image_counts > 1
    mean_variance = variances.sum(0) / has_variance.sum().clamp(min=1)
    return means, torch.where(has_variance, variances, mean_variance)


def sample_farthest_points(features: Tensor, labels: Tensor, means: Tensor, k: int) -> Tensor:
    """Select k features of each identity by farthest point sampling.

    The first is the farthest from the class mean. Each following one is the farthest from those already selected.

    Args:
        features: The training set's features, [n, d].
        labels: Identity labels, [n].
        means: The class means, [N, d].
        k: The number of features to select per identity.

    Returns:
        The selected features, [kN, d]. The k of an identity are contiguous.
    """
    last_indices = labels.bincount().cumsum(0) - 1  # of each identity, when the images are sorted by identity
    distances = (features - means[labels]).norm(dim=1)
    selected = []
    for iteration in range(k):
        by_distance = distances.argsort(stable=True)
        by_identity_then_distance = by_distance[labels[by_distance].argsort(stable=True)]
        farthest = features[by_identity_then_distance[last_indices]]  # [N, d]
        selected.append(farthest)
        new_distances = (features - farthest[labels]).norm(dim=1)
        distances = new_distances if iteration == 0 else distances.minimum(new_distances)
    return torch.stack(selected, dim=1).flatten(0, 1)
