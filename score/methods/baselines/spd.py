"""SPD (Tung and Mori, ICCV 2019): distill the pairwise similarities between the images' last feature maps."""

from torch import Tensor
from torch.nn.functional import mse_loss, normalize

from score.config import setting
from score.methods.base import Batch, LossTerms
from score.methods.baselines.base import BaselineMethod


def similarity_preserving_loss(new_maps: Tensor, old_maps: Tensor) -> Tensor:
    """Compute the mean squared error between the row-normalized Gram matrices of two batches of feature maps.

    Args:
        new_maps: The student's feature maps, [B, d, h, w].
        old_maps: The teacher's feature maps, [B, d, h, w].

    Returns:
        The scalar loss.
    """
    new_features = new_maps.permute(0, 2, 3, 1).flatten(1).float()  # [B, h * w * d]
    old_features = old_maps.permute(0, 2, 3, 1).flatten(1).float()
    return mse_loss(normalize(new_features @ new_features.T), normalize(old_features @ old_features.T))


class SPD(BaselineMethod):
    """Adds similarity-preserving distillation to the identity losses."""

    distillation: float = setting(
        3000.0, "The distillation loss is multiplied by this weight. The default is the paper's for CIFAR.", later=True
    )

    static = True

    def compute_anti_forgetting_losses(self, batch: Batch, logits: Tensor) -> LossTerms:
        """Return the weighted similarity-preserving loss of the first view."""
        return {"similarity": self.distillation * similarity_preserving_loss(batch.new[0].maps, batch.old[0].maps)}
