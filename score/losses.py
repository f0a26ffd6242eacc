"""Equations 1-11 as pure functions, in the paper's order.

Shapes use B images, d dimensions, N identities and k subprototypes per identity. A subprototype is a Gaussian with a
center and a diagonal variance. Shapes never depend on values and nothing is copied to the host, so a training step can
be compiled and captured as a CUDA graph. Selections are therefore masks, not indices.
"""

import math

import torch
from torch import Tensor
from torch.nn.functional import binary_cross_entropy_with_logits, cross_entropy, normalize, softplus

MASKED_LOGIT = -1e9
"""The logit of a masked entry. Unlike -inf, it keeps gradients finite."""


def pairwise_cosine_similarity(a: Tensor, b: Tensor | None = None) -> Tensor:
    """Compute the cosine similarity of every row of `a` with every row of `b`.

    Args:
        a: Vectors, [n, d].
        b: Vectors, [m, d]. By default `a`.

    Returns:
        Similarities, [n, m].
    """
    a = normalize(a, dim=1)
    b = a if b is None else normalize(b, dim=1)
    return a @ b.T


def pairwise_euclidean_distance(a: Tensor, b: Tensor) -> Tensor:
    """Compute the Euclidean distance from every row of `a` to every row of `b`.

    Args:
        a: Vectors, [..., n, d].
        b: Vectors, [..., m, d].

    Returns:
        Distances, [..., n, m].
    """
    squared_distances = a.square().sum(-1)[..., None] + b.square().sum(-1)[..., None, :] - 2 * a @ b.mT
    return squared_distances.clamp(min=1e-12).sqrt()  # the clamp keeps the square root's gradient finite at 0


def mine_hard_examples(distances: Tensor, positive_mask: Tensor) -> tuple[Tensor, Tensor]:
    """Find each anchor's hardest positive and hardest negative.

    Args:
        distances: Distances from n anchors to m samples, [n, m].
        positive_mask: Whether the anchor and the sample have the same identity, [n, m].

    Returns:
        The distance to the farthest positive, [n], and to the nearest negative, [n].
    """
    positive_distances = distances.masked_fill(~positive_mask, 0).amax(1)
    negative_distances = distances.masked_fill(positive_mask, -MASKED_LOGIT).amin(1)
    return positive_distances, negative_distances


def soft_triplet_loss(features: Tensor, labels: Tensor) -> Tensor:
    """Compute the batch-hard triplet loss with a soft margin, on Euclidean distances.

    Args:
        features: Embeddings, which are not normalized here, [B, d].
        labels: Identity labels, [B].

    Returns:
        The scalar loss.
    """
    distances = pairwise_euclidean_distance(features, features)
    positive_distances, negative_distances = mine_hard_examples(distances, labels[:, None] == labels)
    return softplus(positive_distances - negative_distances).mean()


def triplet(features: Tensor, labels: Tensor) -> Tensor:
    """Eq. (1), L_tri: the soft-margin triplet loss on L2-normalized embeddings.

    Args:
        features: Embeddings, [B, d].
        labels: Identity labels, [B].

    Returns:
        The scalar loss.
    """
    return soft_triplet_loss(normalize(features, dim=1), labels)


def identity_loss(logits: Tensor, features: Tensor, labels: Tensor) -> Tensor:
    """Eq. (2) on images, and Eq. (3), Prototype Separating, on centers: cross-entropy plus the triplet loss.

    Args:
        logits: The classifier's output, [n, N].
        features: Image embeddings or subprototype centers, [n, d].
        labels: Identity labels, [n].

    Returns:
        The scalar loss.
    """
    return cross_entropy(logits, labels) + triplet(features, labels)


def log_likelihood(features: Tensor, centers: Tensor, variances: Tensor) -> Tensor:
    """Eq. (4) in log space: the density of every embedding under every subprototype, by two matrix products.

    Args:
        features: Embeddings, [B, d].
        centers: The subprototypes' means, [kN, d].
        variances: Their diagonal variances, [kN, d].

    Returns:
        Log-likelihoods, [B, kN].
    """
    precisions = variances.reciprocal()
    weighted_centers = centers * precisions
    constant = (centers * weighted_centers + variances.log()).sum(1) + features.shape[1] * math.log(2 * math.pi)
    return features @ weighted_centers.T - 0.5 * (features.square() @ precisions.T + constant)


def instance_assembling(features: Tensor, centers: Tensor, log_likelihoods: Tensor, identity_mask: Tensor) -> Tensor:
    """Eq. (5): the mean squared distance from each embedding to the most likely subprototype of its identity.

    Args:
        features: Embeddings, [B, d].
        centers: The subprototypes' means, [kN, d].
        log_likelihoods: The output of `log_likelihood`, [B, kN].
        identity_mask: Whether the subprototype belongs to the image's identity, [B, kN].

    Returns:
        The scalar loss.
    """
    assigned_indices = log_likelihoods.masked_fill(~identity_mask, -math.inf).argmax(1)
    return (features - centers.index_select(0, assigned_indices)).square().sum(1).mean()


def following(features: Tensor, centers: Tensor, log_likelihoods: Tensor, identity_mask: Tensor) -> Tensor:
    """Eq. (5) as a prototype update: the offset from each center to the point that minimizes that loss.

    That point is the mean of the embeddings assigned to the center. A center with no assigned embedding moves a third
    of the way to the mean embedding of its identity, so that it can still be assigned as the encoder changes.

    Args:
        features: Embeddings, [B, d].
        centers: The means of m subprototypes, [m, d].
        log_likelihoods: The output of `log_likelihood` for them, [B, m].
        identity_mask: Whether the subprototype belongs to the image's identity, [B, m].

    Returns:
        The offset of each center, [m, d].
    """
    assigned_indices = log_likelihoods.masked_fill(~identity_mask, -math.inf).argmax(1)
    assignment_mask = torch.arange(len(centers), device=assigned_indices.device)[:, None] == assigned_indices  # [m, B]
    assigned_offsets = normalize(assignment_mask.to(features.dtype), p=1) @ features - centers
    identity_offsets = normalize(identity_mask.T.to(features.dtype), p=1) @ features - centers
    return torch.where(assignment_mask.any(1, keepdim=True), assigned_offsets, identity_offsets / 3)


def best_match(log_likelihoods: Tensor, identity_mask: Tensor) -> tuple[Tensor, Tensor]:
    """Eq. (6): assign each image to the most likely subprototype of any identity.

    Args:
        log_likelihoods: The output of `log_likelihood`, [B, kN].
        identity_mask: Whether the subprototype belongs to the image's identity, [B, kN].

    Returns:
        The index of that subprototype, [B], and the paper's z: whether it belongs to the image's identity, [B].
    """
    best_indices = log_likelihoods.argmax(1)
    is_correct = identity_mask.gather(1, best_indices[:, None])[:, 0]
    return best_indices, is_correct


def misfit(features: Tensor, centers: Tensor, variances: Tensor, best_indices: Tensor) -> Tensor:
    """Compute the mean squared Mahalanobis distance from each embedding to its best match.

    Args:
        features: Embeddings, [B, d].
        centers: The subprototypes' means, [kN, d].
        variances: Their diagonal variances, [kN, d].
        best_indices: Each image's subprototype, from `best_match`, [B].

    Returns:
        A detached scalar, clamped to at least d, which is its expected value if the Gaussians fit the embeddings.
    """
    residuals = features - centers.index_select(0, best_indices)
    squared_distances = (residuals.square() / variances.index_select(0, best_indices)).sum(1)
    return squared_distances.mean().clamp(min=features.shape[1]).detach()


def distribution_purifying(logits: Tensor, matched_mask: Tensor, is_correct: Tensor) -> Tensor:
    """Eq. (7): the binary cross-entropy between ρ and z.

    ρ is the probability of the best-matched identity: a softmax over all subprototypes, summed over that identity's.
    The probability of a single subprototype would reward it for outscoring the others of the same identity, until all
    of the identity's images were assigned to it.

    Args:
        logits: The logit of each subprototype, [B, kN].
        matched_mask: Whether the subprototype belongs to the image's best-matched identity, [B, kN].
        is_correct: z from `best_match`, [B].

    Returns:
        The scalar loss.
    """
    matched_logits = logits.masked_fill(~matched_mask, MASKED_LOGIT).logsumexp(1)
    other_logits = logits.masked_fill(matched_mask, MASKED_LOGIT).logsumexp(1)
    log_odds = matched_logits - other_logits
    return binary_cross_entropy_with_logits(log_odds, is_correct.to(log_odds.dtype))


def saturating_purifying_loss(log_likelihoods: Tensor, best_indices: Tensor, is_correct: Tensor) -> Tensor:
    """Eq. (7) as in the authors' release: ρ is the sigmoid of the raw log-likelihood, and the loss is clamped at 5.

    Args:
        log_likelihoods: The output of `log_likelihood`, [B, kN].
        best_indices: Each image's subprototype, from `best_match`, [B].
        is_correct: z from `best_match`, [B].

    Returns:
        The scalar loss.
    """
    logits = log_likelihoods.gather(1, best_indices[:, None])[:, 0]
    return binary_cross_entropy_with_logits(logits, is_correct.to(logits.dtype)).clamp(0, 5)


def draw(centers: Tensor, variances: Tensor, num_samples: int) -> Tensor:
    """Sample from diagonal Gaussians by reparameterization.

    Args:
        centers: The means, [n, d].
        variances: The diagonal variances, [n, d].
        num_samples: The number of samples from each Gaussian.

    Returns:
        Samples, [num_samples * n, d]. Row i is from Gaussian i % n.
    """
    noise = torch.randn(num_samples, *centers.shape, dtype=centers.dtype, device=centers.device)
    return torch.addcmul(centers, noise, variances.sqrt()).flatten(0, 1)


def knowledge_shift(new_samples: Tensor, old_samples: Tensor, temperature: float) -> Tensor:
    """Eq. (9), K_s: the softmax of each new sample's cosine similarities to all old samples.

    Args:
        new_samples: Samples from the current stage's subprototypes, [n, d].
        old_samples: Samples from the old subprototypes, [m, d].
        temperature: The softmax temperature.

    Returns:
        One distribution per new sample, [n, m].
    """
    return (pairwise_cosine_similarity(new_samples, old_samples) / temperature).softmax(1)


def affinity_kl_loss(target: Tensor, features: Tensor, temperature: float, valid_mask: Tensor | None = None) -> Tensor:
    """Compute the KL divergence between the affinity matrices of two representations of the same n samples.

    An affinity matrix is the row-wise softmax of a representation's pairwise cosine similarities, [n, n].

    Args:
        target: The representation that defines the target distributions, [n, m].
        features: The representation to compare with it, [n, d].
        temperature: The softmax temperature.
        valid_mask: The samples to include, both as rows and as columns, [n]. By default all.

    Returns:
        KL(target || features), averaged over the included rows, as a scalar.
    """
    if valid_mask is None:
        valid_mask = torch.ones(len(features), dtype=torch.bool, device=features.device)
    target_logits = pairwise_cosine_similarity(target) / temperature
    target_log_probs = target_logits.masked_fill(~valid_mask, MASKED_LOGIT).log_softmax(1)
    logits = pairwise_cosine_similarity(features) / temperature
    log_probs = logits.masked_fill(~valid_mask, MASKED_LOGIT).log_softmax(1)
    divergences = (target_log_probs.exp() * (target_log_probs - log_probs)).sum(1)
    return (divergences * valid_mask).sum() / valid_mask.sum().clamp(min=1)


def knowledge_transfer(shift: Tensor, new_samples: Tensor, temperature: float, valid_mask: Tensor) -> Tensor:
    """Eq. (10): match the affinities among the new samples to the affinities among their rows of K_s.

    Args:
        shift: K_s from `knowledge_shift`, [n, m].
        new_samples: Samples from the current stage's subprototypes, [n, d].
        temperature: The softmax temperature.
        valid_mask: The samples to include, [n].

    Returns:
        The scalar loss, which is 0 if fewer than two samples are included.
    """
    return affinity_kl_loss(shift, new_samples, temperature, valid_mask)


def structural_retention(old_features: Tensor, new_features: Tensor, temperature: float) -> Tensor:
    """Eq. (11): preserve the affinities that the previous encoder gives the images of a batch.

    Args:
        old_features: The previous encoder's embeddings, [B, d].
        new_features: The current encoder's embeddings, [B, d].
        temperature: The softmax temperature.

    Returns:
        The scalar loss.
    """
    return affinity_kl_loss(old_features, new_features, temperature)


def crowding_loss(centers: Tensor, labels: Tensor, num_neighbors: int = 5) -> Tensor:
    """Compute the mean Euclidean distance from each center to the most similar centers of other identities.

    The authors' release adds this term for Order-2. The paper does not report it.

    Args:
        centers: Subprototype centers, [n, d].
        labels: Their identity labels, [n].
        num_neighbors: The number of neighbors per center, selected by cosine similarity.

    Returns:
        The scalar loss.
    """
    negative_mask = labels[:, None] != labels
    similarities = pairwise_cosine_similarity(centers).masked_fill(~negative_mask, MASKED_LOGIT)
    neighbor_indices = similarities.topk(min(num_neighbors, len(centers)), dim=1).indices
    valid_mask = negative_mask.gather(1, neighbor_indices)  # a center may have fewer than `num_neighbors` negatives
    distances = pairwise_euclidean_distance(centers, centers).gather(1, neighbor_indices)
    return (distances * valid_mask).sum() / valid_mask.sum()


def supervised_contrastive_loss(features: Tensor, labels: Tensor, temperature: float) -> Tensor:
    """Compute the supervised contrastive loss of Khosla et al. (2020), which PRD and score-plus use.

    Args:
        features: Embeddings, [B, d].
        labels: Identity labels, each of which occurs at least twice, [B].
        temperature: The softmax temperature.

    Returns:
        The scalar loss.
    """
    diagonal_mask = torch.eye(len(labels), dtype=torch.bool, device=labels.device)
    positive_mask = (labels[:, None] == labels) & ~diagonal_mask
    logits = pairwise_cosine_similarity(features) / temperature
    log_probs = logits.masked_fill(diagonal_mask, MASKED_LOGIT).log_softmax(1)
    return -((log_probs * positive_mask).sum(1) / positive_mask.sum(1)).mean()
