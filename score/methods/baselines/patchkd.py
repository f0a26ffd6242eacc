"""PatchKD (Sun and Mu, ACM MM 2022): LwF, plus distillation at three learned positions of the feature map."""

import torch
from torch import Tensor, nn
from torch.nn.functional import gumbel_softmax, normalize, smooth_l1_loss

from score.config import setting
from score.io.tensors import get_sub_state_dict
from score.losses import pairwise_euclidean_distance
from score.methods.base import Batch, LossTerms, Stage
from score.methods.baselines.lwf import LwF
from score.model import Head
from score.optimizers import ParamGroup

NUM_PATCHES = 3


def flatten_feature_maps(maps: Tensor) -> Tensor:
    """Convert feature maps [B, d, h, w] to float32 local features [B, h * w, d]."""
    return maps.flatten(2).transpose(1, 2).float()


def compute_relative_distances(points: Tensor) -> Tensor:
    """Return the pairwise distances [groups, n, n] of `points` [groups, n, d], divided by their off-diagonal mean."""
    num_groups, num_points = points.shape[:2]
    distances = pairwise_euclidean_distance(points, points) * (1 - torch.eye(num_points, device=points.device))
    mean_distance = distances.sum() / (num_groups * num_points * (num_points - 1))
    return distances / mean_distance


def patch_relation_loss(new_patches: Tensor, old_patches: Tensor) -> Tensor:
    """Distill the distances between the patches of one image, and between the images at one patch index.

    Args:
        new_patches: The student's patch features, [B, 3, d].
        old_patches: The teacher's features at the same positions, [B, 3, d].

    Returns:
        The scalar sum of both losses.
    """
    intra_image_loss = smooth_l1_loss(compute_relative_distances(new_patches), compute_relative_distances(old_patches))
    new_distances = compute_relative_distances(new_patches.transpose(0, 1))  # [3, B, B]
    old_distances = compute_relative_distances(old_patches.transpose(0, 1))
    inter_image_loss = smooth_l1_loss(new_distances, old_distances)
    return intra_image_loss + inter_image_loss


def patch_diversity_loss(patches: Tensor) -> Tensor:
    """Return the mean cosine similarity between different patches of one image, for `patches` [B, 3, d]."""
    normalized = normalize(patches, dim=2)
    off_diagonal_sums = (normalized @ normalized.mT).sum((1, 2)) - normalized.square().sum((1, 2))
    return off_diagonal_sums.mean() / (NUM_PATCHES * (NUM_PATCHES - 1))


class PatchKD(LwF):
    """Learns to select patches, and distills their logits and their pairwise distances.

    Attributes:
        sampler: The network that scores each position of the feature map for each of the three patches.
        patch_head: The classifier of patch features.
    """

    patch_distillation: float = setting(
        0.1, "The distillation loss on the patches' logits is multiplied by this weight.", later=True
    )
    relation: float = setting(
        100.0, "The distillation loss on the distances between patches is multiplied by this weight.", later=True
    )
    confidence: float = setting(
        1.0, "The teacher's entropy on the selected patches is penalized with this weight.", later=True
    )
    diversity: float = setting(
        0.5, "The similarity between an image's selected patches is penalized with this weight.", later=True
    )

    teacher_batch_statistics = False  # only the teacher's heads use batch statistics
    static = True

    def begin(self, stage: Stage) -> None:
        """Create the patch sampler and the patch classifier, and load the previous stage's."""
        super().begin(stage)
        dim = stage.encoder.dim
        # The paper's 1 x 1 convolutions, as linear layers over positions.
        self.sampler = nn.Sequential(
            nn.Linear(dim, 2 * dim), nn.BatchNorm1d(2 * dim), nn.ReLU(), nn.Linear(2 * dim, NUM_PATCHES)
        )
        self.patch_head = Head(self.head.rows.detach())
        if stage.previous:
            self.sampler.load_state_dict(get_sub_state_dict(stage.previous, "sampler"))
            self.patch_head.neck.load_state_dict(get_sub_state_dict(stage.previous, "patch_head.neck"))
            self.patch_head.rows.data[: self.known] = stage.previous["patch_head.rows"]

    def parameter_groups(self) -> list[ParamGroup]:
        """Give the patch sampler its own learning rate decay."""
        head_group = {"params": [*self.head.parameters(), *self.patch_head.parameters()]}
        sampler_group = {"params": self.sampler.parameters(), "decays": {75: 0.1, 85: 0.1}}
        return [head_group, sampler_group]

    def select_patches(self, features: Tensor, dtype: torch.dtype) -> Tensor:
        """Sample three positions of each image with the straight-through Gumbel-softmax.

        Args:
            features: The student's local features, [B, h * w, d].
            dtype: The backbone's precision. The sampler runs in bfloat16 if the backbone does.

        Returns:
            One-hot selections whose gradient reaches only the sampler, [B, 3, h * w].
        """
        with torch.autocast(features.device.type, torch.bfloat16, dtype == torch.bfloat16, cache_enabled=False):
            scores = self.sampler(features.detach().flatten(0, 1)).view(len(features), -1, NUM_PATCHES)
        return gumbel_softmax(scores.float().transpose(1, 2), hard=True)

    def standardize_patches(self, patches: Tensor) -> Tensor:
        """Apply the patch classifier's neck in evaluation mode to `patches` [B, 3, d]."""
        neck = self.patch_head.neck
        assert neck.running_mean is not None and neck.running_var is not None
        return (patches - neck.running_mean) * (neck.weight / (neck.running_var + neck.eps).sqrt())

    def compute_anti_forgetting_losses(self, batch: Batch, logits: Tensor) -> LossTerms:
        """Add two patch distillation losses and two patch selection losses to LwF's distillation."""
        new_features = flatten_feature_maps(batch.new[0].maps)
        old_features = flatten_feature_maps(batch.old[0].maps)
        selection = self.select_patches(new_features, batch.new[0].maps.dtype)
        new_patches = selection.detach() @ new_features  # [B, 3, d]
        old_patches = selection @ old_features
        new_patch_logits = self.patch_head(new_patches.flatten(0, 1))
        old_patch_logits = self.compute_old_logits(old_patches.flatten(0, 1))
        old_log_probs = (old_patch_logits / self.temperature).log_softmax(1)
        entropy = -(old_log_probs.exp() * old_log_probs).sum(1).mean()
        return super().compute_anti_forgetting_losses(batch, logits) | {
            "patch_distillation": self.patch_distillation * self.distillation_loss(new_patch_logits, old_patch_logits),
            "relation": self.relation * patch_relation_loss(new_patches, old_patches),
            "confidence": self.confidence * self.temperature**2 * entropy,
            "diversity": self.diversity * patch_diversity_loss(self.standardize_patches(selection @ new_features)),
        }
