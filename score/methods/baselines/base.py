"""What the baselines share: task losses for the new identities, anti-forgetting losses, and a few layers."""

import torch
from torch import Tensor, nn

from score.config import setting
from score.methods.base import Batch, LossTerms
from score.methods.growing import Growing


class BaselineMethod(Growing):
    """A method whose loss consists of task losses in every stage, and anti-forgetting losses from stage 2 on."""

    scale: float = setting(
        1.0, "The published weights of the losses that start in stage 2 are multiplied by this factor.", later=True
    )

    def losses(self, batch: Batch) -> LossTerms:
        """Return the task losses and, from stage 2 on, the anti-forgetting losses multiplied by `scale`."""
        terms, logits = self.compute_task_losses(batch)
        if self.known:
            for name, term in self.compute_anti_forgetting_losses(batch, logits).items():
                terms[name] = self.scale * term
        return terms

    def compute_task_losses(self, batch: Batch) -> tuple[LossTerms, Tensor]:
        """Compute the losses that every stage has.

        Args:
            batch: The labels and the student's features.

        Returns:
            The weighted scalar terms by name, and the first view's logits, [B, classes].
        """
        return self.compute_identity_losses(batch.new, batch.labels)

    def compute_anti_forgetting_losses(self, batch: Batch, logits: Tensor) -> LossTerms:
        """Compute the losses that start in stage 2.

        Args:
            batch: The labels, and the student's and the teacher's features.
            logits: The first view's logits, [B, classes].

        Returns:
            The scalar terms by name, with their published weights.
        """
        raise NotImplementedError


def rowwise_kl_divergence(target_probs: Tensor, log_probs: Tensor) -> Tensor:
    """Compute KL(target ‖ prediction) for each row.

    Args:
        target_probs: The target probabilities, [n, m].
        log_probs: The predicted log-probabilities, [n, m].

    Returns:
        The divergences, [n].
    """
    return (target_probs * (target_probs.clamp(min=1e-30).log() - log_probs)).sum(1)


class BottleneckPaths(nn.Module):
    """Sums four bottleneck MLPs d → 32 → 32 → d: the residual branch in DKC's and Bi-C2R's transfer networks."""

    def __init__(self, dim: int) -> None:
        super().__init__()
        self.paths = nn.ModuleList(
            nn.Sequential(*build_linear_block(dim, 32), *build_linear_block(32, 32), *build_linear_block(32, dim))
            for _ in range(4)
        )

    def forward(self, x: Tensor) -> Tensor:
        """Map features [B, d] to the sum of the paths' outputs, [B, d]."""
        return torch.stack([path(x) for path in self.paths]).sum(0)


def build_linear_block(in_features: int, out_features: int) -> tuple[nn.Module, ...]:
    """Return a bias-free linear layer, a batch norm and a PReLU."""
    linear = nn.Linear(in_features, out_features, bias=False)
    nn.init.kaiming_normal_(linear.weight, mode="fan_out")
    return linear, nn.BatchNorm1d(out_features, eps=2e-5, momentum=0.9), nn.PReLU(out_features)
