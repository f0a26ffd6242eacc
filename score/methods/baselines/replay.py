"""The base class of PRAKA and FCS."""

import torch
from torch import Tensor
from torch.nn.functional import batch_norm, cross_entropy

from score.config import setting
from score.methods.base import Batch, LossTerms, Stage
from score.methods.baselines.base import BaselineMethod
from score.model import Features


class FeatureReplay(BaselineMethod):
    """Stores every old identity's mean feature, and trains the classifier on pseudo-features made from those means.

    Attributes:
        means: The class means of all previous stages, [old classes, d]. `update_class_means` appends this stage's.
    """

    distillation: float = setting(0.0, "The feature distillation loss is multiplied by this weight.", later=True)
    replay: float = setting(
        0.0, "The cross-entropy on the old classes' pseudo-features is multiplied by this weight.", later=True
    )
    temperature: float = setting(0.1, "All logits are divided by this temperature.", low=1e-4)

    means: Tensor

    def begin(self, stage: Stage) -> None:
        """Load the old class means, of which stage 1 has none."""
        super().begin(stage)
        self.register_buffer("means", stage.previous.get("means", stage.first_features[:0]).clone())

    def compute_logits(self, view: Features) -> Tensor:
        """Divide the logits by `temperature`."""
        return self.head(view.unit) / self.temperature

    def sample_old_identities(self, num_samples: int) -> Tensor:
        """Return old class indices [`num_samples`], drawn uniformly with replacement."""
        return torch.randint(self.known, (num_samples,), device=self.means.device)

    def compute_replay_losses(self, batch: Batch, pseudo_features: Tensor, old_labels: Tensor) -> LossTerms:
        """Compute the feature distillation loss and the cross-entropy of the pseudo-features.

        The pseudo-features are standardized with the real batch's statistics, and train only the classifier.

        Args:
            batch: The student's and the teacher's features.
            pseudo_features: Generated features of old classes, [m, d].
            old_labels: Their class indices, [m].

        Returns:
            The weighted terms `drift` and `replay`.
        """
        features = batch.new[0].unit
        variance, mean = torch.var_mean(features.detach(), 0, correction=0)
        logits = batch_norm(pseudo_features, mean, variance, self.head.neck.weight.detach()) @ self.head.rows.T
        return {
            "drift": self.distillation * (features - batch.old[0].unit).norm(),
            "replay": self.replay * cross_entropy(logits / self.temperature, old_labels),
        }

    def update_class_means(self, stage: Stage) -> Tensor:
        """Append the stage's class means to `means`, and return the features [n, d] that they were computed from."""
        features = stage.embed()
        self.means = torch.cat([self.means, stage.means(features)])
        return features
