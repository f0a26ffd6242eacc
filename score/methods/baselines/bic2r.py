"""Bi-C2R (Cui et al., TPAMI 2026): LSTKC, plus networks that transfer features between the old and the new space."""

import torch
from torch import Tensor, nn
from torch.nn.functional import batch_norm, cosine_similarity, mse_loss, normalize

from score.config import setting
from score.io.tensors import StateDict, get_sub_state_dict
from score.methods.base import Batch, LossTerms, Stage
from score.methods.baselines.base import BottleneckPaths
from score.methods.baselines.lstkc import LSTKC

NUM_VECTORS = 16


def build_gating_network(dim: int, num_outputs: int) -> nn.Sequential:
    """Return three linear layers and a softmax, which map [B, `dim`] to [B, `num_outputs`]."""
    layers = nn.Linear(dim, dim // 2), nn.Linear(dim // 2, dim // 4), nn.Linear(dim // 4, num_outputs)
    for layer in layers:
        nn.init.kaiming_normal_(layer.weight, mode="fan_out")
        nn.init.zeros_(layer.bias)
    return nn.Sequential(*layers, nn.Softmax(dim=1))


class TransferBlock(nn.Module):
    """A residual block that adds a gated mixture of bottleneck paths and of learned vectors."""

    def __init__(self, dim: int) -> None:
        super().__init__()
        self.paths = BottleneckPaths(dim)
        self.mixing = build_gating_network(dim, NUM_VECTORS)
        self.gate = build_gating_network(dim, 2)
        self.vectors = nn.Parameter(torch.zeros(NUM_VECTORS, dim))

    def forward(self, x: Tensor) -> Tensor:
        """Map features [B, d] to features [B, d]."""
        gate = self.gate(x)
        return x + gate[:, :1] * self.paths(x) + gate[:, 1:] * (self.mixing(x) @ self.vectors)


def build_transfer_network(dim: int) -> nn.Sequential:
    """Return two transfer blocks in sequence."""
    return nn.Sequential(TransferBlock(dim), TransferBlock(dim))


def negative_pair_kl_loss(source: Tensor, transferred: Tensor, labels: Tensor) -> Tensor:
    """Compute the KL divergence between the affinities of negative pairs before and after the transfer.

    As in the authors' code, column j is divided by the sum of row j.

    Args:
        source: L2-normalized features, [B, d].
        transferred: The same features in the other space, [B, d].
        labels: Identity labels, [B].

    Returns:
        The scalar loss.
    """
    negative_mask = labels[:, None] != labels
    target_probs = (source @ source.T).softmax(1)
    probs = (transferred @ transferred.T).softmax(1)
    target_probs = target_probs / (target_probs * negative_mask).sum(1)
    probs = probs / (probs * negative_mask).sum(1)
    return (negative_mask * target_probs * (target_probs.log() - probs.log())).sum(1).mean()


def restore_feature_statistics(normalized: Tensor, pooled: Tensor) -> Tensor:
    """Scale and shift each `normalized` feature [B, d] by the channel std and mean of its `pooled` feature [B, d]."""
    std, mean = torch.std_mean(pooled.detach(), 1, correction=0, keepdim=True)
    return normalized * std + mean


def soft_cross_entropy(logits: Tensor, target_logits: Tensor) -> Tensor:
    """Distill logits [B, classes] at temperature 2. As in the authors' code, the target is not detached."""
    return -4 * ((target_logits / 2).softmax(1) * (logits / 2).log_softmax(1)).sum(1).mean()


class BiC2R(LSTKC):
    """Trains a transfer network in each direction together with LSTKC.

    Attributes:
        to_new: The network from the previous encoder's feature space to the current one's.
        to_old: The network in the opposite direction.
        new_share: The trained encoder's fusion coefficient, which `end` saves for `transfer_gallery_features`.
    """

    alignment: float = setting(
        100.0, "The error between transferred features and their targets is multiplied by this weight.", later=True
    )
    relations: float = setting(
        1.0, "The affinity distillation across the feature transfer is multiplied by this weight.", later=True
    )
    discrimination: float = setting(
        0.007, "The logit distillation across the feature transfer is multiplied by this weight.", later=True
    )
    direction: float = setting(
        0.0005, "The loss that aligns the transfer with the feature drift is multiplied by this weight.", later=True
    )

    static = True

    def begin(self, stage: Stage) -> None:
        """Create both transfer networks, and load the previous stage's."""
        super().begin(stage)
        self.to_new = build_transfer_network(stage.encoder.dim)
        self.to_old = build_transfer_network(stage.encoder.dim)
        if stage.previous:
            self.to_new.load_state_dict(get_sub_state_dict(stage.previous, "to_new"))
            self.to_old.load_state_dict(get_sub_state_dict(stage.previous, "to_old"))
            self.old_head_state = get_sub_state_dict(stage.previous, "head")

    def compute_old_logits(self, pooled: Tensor) -> Tensor:
        """Apply the previous stage's head in evaluation mode to `pooled` [B, d], giving [B, old classes]."""
        state = self.old_head_state
        standardized = batch_norm(pooled, state["neck.running_mean"], state["neck.running_var"], state["neck.weight"])
        return standardized @ state["rows"].T

    def compute_anti_forgetting_losses(self, batch: Batch, logits: Tensor) -> LossTerms:
        """Add four losses on the transfer, each in both directions, to LSTKC's distillation."""
        new, old = batch.new[0], batch.old[0]
        old_to_new = normalize(self.to_new(old.unit))
        new_to_old = normalize(self.to_old(new.unit))
        alignment_loss = mse_loss(old_to_new, new.unit) + mse_loss(new_to_old, old.unit)

        forward_relation_loss = negative_pair_kl_loss(old.unit, old_to_new, batch.labels)
        backward_relation_loss = negative_pair_kl_loss(new.unit, new_to_old, batch.labels)
        relation_loss = forward_relation_loss + backward_relation_loss

        forward_logits = self.compute_old_logits(restore_feature_statistics(old_to_new, old.pooled))
        forward_logit_loss = soft_cross_entropy(forward_logits, self.compute_old_logits(old.pooled))
        backward_logits = self.head(restore_feature_statistics(new_to_old, new.pooled))
        backward_logit_loss = soft_cross_entropy(backward_logits, logits)

        drift = new.unit - old.unit
        cosine_sum = cosine_similarity(drift, old_to_new - old.unit) + cosine_similarity(drift, new_to_old - old.unit)
        return super().compute_anti_forgetting_losses(batch, logits) | {
            "alignment": self.alignment * alignment_loss,
            "relations": self.relations * relation_loss,
            "logits": self.discrimination * (forward_logit_loss + backward_logit_loss),
            "direction": self.direction * (2 - cosine_sum).mean(),
        }

    def end(self, stage: Stage) -> None:
        """Save the trained encoder's fusion coefficient, which is 1 in stage 1."""
        super().end(stage)
        new_coefficient = 1.0 - self.get_fusion_coefficient() if self.known else 1.0
        self.register_buffer("new_share", torch.tensor(new_coefficient))

    @staticmethod
    @torch.no_grad()
    def transfer_gallery_features(state: StateDict, features: Tensor) -> Tensor:
        """Update stored gallery features to a stage's feature space, by the authors' procedure.

        Args:
            state: The method's state dict at the end of that stage.
            features: L2-normalized features in the previous stage's space, [n, d].

        Returns:
            L2-normalized features, [n, d].
        """
        network = build_transfer_network(features.shape[1]).to(features.device).eval()
        network.load_state_dict(get_sub_state_dict(state, "to_new"))
        transferred = normalize(network(features))
        return normalize(features.lerp(transferred, state["new_share"]))
