"""DKC (Cui et al., CVPR 2025): DKP, plus distillation that distinguishes each identity's clustered outfits."""

import torch
from torch import Tensor, nn

from score.config import setting
from score.losses import affinity_kl_loss, pairwise_cosine_similarity
from score.methods.base import Batch, LossTerms, Stage
from score.methods.baselines.base import BottleneckPaths, rowwise_kl_divergence
from score.methods.baselines.dkp import DKP


def cluster_outfits(features: Tensor, labels: Tensor, eps: float) -> Tensor:
    """Cluster the images of each identity with DBSCAN.

    With a minimum cluster size of 1, DBSCAN's clusters are the connected components of the eps-neighbor graph.

    Args:
        features: L2-normalized features, [n, d].
        labels: Identity labels, [n].
        eps: The radius, as a fraction of the mean cosine distance between any two images.

    Returns:
        Cluster labels, [n]. No cluster spans two identities.
    """
    from scipy.sparse.csgraph import connected_components

    features = features.cpu()
    cpu_labels = labels.cpu()
    mean_distance = 1 - features.mean(0).square().sum()  # the mean cosine distance of unit vectors
    radius = eps * mean_distance
    cluster_ids = torch.empty_like(cpu_labels)
    num_clusters = 0
    indices_per_identity = cpu_labels.argsort(stable=True).split(cpu_labels.bincount().tolist())
    for indices in indices_per_identity:
        adjacency = 1 - pairwise_cosine_similarity(features[indices]) <= radius
        num_components, component_ids = connected_components(adjacency.numpy(), directed=False)
        cluster_ids[indices] = torch.from_numpy(component_ids).long() + num_clusters
        num_clusters += num_components
    return cluster_ids.to(labels.device)


def compute_differentiated_target(
    new_affinities: Tensor, old_affinities: Tensor, labels: Tensor, cluster_ids: Tensor, coefficient: float
) -> Tensor:
    """Build the distillation target by interpolating the student's and the teacher's affinities.

    Args:
        new_affinities: The student's row-wise softmax of cosine similarities, [B, B].
        old_affinities: The teacher's, [B, B].
        labels: Identity labels, [B].
        cluster_ids: Outfit cluster labels, [B].
        coefficient: The student's coefficient within an outfit. It is 1 - `coefficient` across the outfits of one
            identity, and 0 across identities.

    Returns:
        Detached target affinities whose rows sum to 1, [B, B].
    """
    same_cluster = cluster_ids[:, None] == cluster_ids
    positive_mask = labels[:, None] == labels
    coefficients = torch.where(same_cluster, coefficient, 1 - coefficient) * positive_mask
    target = coefficients * new_affinities + (1 - coefficients) * old_affinities
    return (target / target.sum(1, keepdim=True)).detach()


class ResidualPaths(BottleneckPaths):
    """Bottleneck paths with a skip connection."""

    def forward(self, x: Tensor) -> Tensor:
        return x + super().forward(x)


class DKC(DKP):
    """Adds differentiated distillation, latent distillation and prototype alignment to DKP.

    Attributes:
        to_old: The transfer network from the student's feature space to the teacher's.
        clusters: The outfit cluster of each training image, [n].
    """

    trust: float = setting(
        0.7, "Within an outfit, the student's affinities have this coefficient in the target.", high=1, later=True
    )
    consolidation: float = setting(
        0.1, "The differentiated and the latent distillation loss are multiplied by this weight.", later=True
    )
    alignment: float = setting(0.1, "The two alignment losses together are multiplied by this weight.", later=True)
    instance_share: float = setting(
        0.5, "The per-image loss gets this fraction of the alignment weight.", high=1, later=True
    )
    affinity_temperature: float = setting(
        0.1, "The affinities in DKC's own losses use this softmax temperature.", low=1e-4, later=True
    )
    eps: float = setting(0.4, "DBSCAN's radius is this fraction of the mean distance between images.", later=True)

    teacher = True
    static = True

    clusters: Tensor

    def begin(self, stage: Stage) -> None:
        """Create the transfer network and cluster the outfits, from stage 2 on."""
        super().begin(stage)
        if self.known:
            self.to_old = nn.Sequential(*(ResidualPaths(stage.encoder.dim) for _ in range(4)))
            self.register_buffer("clusters", cluster_outfits(stage.first_features, stage.labels, self.eps))

    def compute_prototype_losses(self, batch: Batch, prototypes: Tensor) -> LossTerms:
        """Add the differentiated, latent and alignment losses to DKP's knowledge transfer."""
        new, old = batch.new[0].unit, batch.old[0].unit
        cluster_ids = self.clusters[batch.rows]
        temperature = self.affinity_temperature
        new_logits = pairwise_cosine_similarity(new) / temperature
        old_logits = pairwise_cosine_similarity(old) / temperature
        target = compute_differentiated_target(
            new_logits.softmax(1), old_logits.softmax(1), batch.labels, cluster_ids, self.trust
        )

        def compute_prototype_probs(features: Tensor) -> Tensor:
            return (pairwise_cosine_similarity(features, prototypes) / self.temperature).softmax(1)

        same_cluster = cluster_ids[:, None] == cluster_ids
        averaging_matrix = same_cluster / same_cluster.sum(1, keepdim=True)  # maps each image to its cluster's mean
        old_cluster_probs = compute_prototype_probs(averaging_matrix @ old)
        new_cluster_probs = compute_prototype_probs(averaging_matrix @ new)
        cluster_loss = affinity_kl_loss(old_cluster_probs, new_cluster_probs, temperature)
        instance_loss = affinity_kl_loss(compute_prototype_probs(old), compute_prototype_probs(new), temperature)

        terms = super().compute_prototype_losses(batch, prototypes)
        terms["differentiated"] = self.consolidation * rowwise_kl_divergence(target, new_logits.log_softmax(1)).mean()
        terms["latent"] = self.consolidation * affinity_kl_loss(old, self.to_old(new), temperature)
        alignment_loss = self.instance_share * instance_loss + (1 - self.instance_share) * cluster_loss
        terms["alignment"] = self.alignment * alignment_loss
        return terms
