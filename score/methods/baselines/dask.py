"""DASK (Xu et al., AAAI 2025): learn to transfer any image to the previous dataset's style, and rehearse on that."""

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import l1_loss, pad

from score.backbones.factory import build_backbone
from score.backbones.tiny import TinyBackbone
from score.config import Settings, setting
from score.data.transforms import flip_and_crop
from score.errors import ScoreError
from score.io.progress import create_progress_bar
from score.io.tensors import get_sub_state_dict
from score.losses import affinity_kl_loss, soft_triplet_loss
from score.methods.base import Batch, LossTerms, Stage
from score.methods.baselines.base import BaselineMethod
from score.model import MEAN, STD, Features, normalize_images
from score.runtime import Runtime

PUBLISHED_STEP_RATIO = 20_000 / 5_680
"""The authors' step count for the kernel predictor, divided by that of the paper's first stage."""


def convolve_per_image(images: Tensor, kernels: Tensor) -> Tensor:
    """Apply a different 3 x 3 convolution to each image.

    Args:
        images: Float images, [B, 3, h, w].
        kernels: Each image's 81 weights followed by its 3 biases, [B, 84].

    Returns:
        The convolved images, [B, 3, h, w].
    """
    height, width = images.shape[2:]
    padded = pad(images, [1] * 4)
    shifted = [padded[..., y : y + height, x : x + width] for y, x in np.ndindex(3, 3)]
    patches = torch.stack(shifted, dim=2)  # [B, 3, 9, h, w]
    biases = kernels[:, 81:, None]
    weights = kernels[:, :81].view(-1, 3, 27)
    return torch.baddbmm(biases, weights, patches.view(len(images), 27, -1)).view(images.shape)


def resample_channel_statistics(images: Tensor) -> Tensor:
    """Replace each image's channel means and standard deviations with samples from Gaussians fitted to the batch's.

    Args:
        images: Float images, [B, 3, h, w].

    Returns:
        The images in a random style, [B, 3, h, w].
    """
    std, mean = torch.std_mean(images, (2, 3), keepdim=True)
    new_std = std.mean(0) + std.std(0) * torch.randn_like(std)
    new_mean = mean.mean(0) + mean.std(0) * torch.randn_like(mean)
    return (images - mean) / std.clamp(min=1e-3) * new_std + new_mean


class KernelPredictor(nn.Module):
    """Predicts a convolution for each image that transfers it to the style of the predictor's training set.

    Attributes:
        features: The backbone.
        kernels: The MLP from the backbone's max-pooled features to the 84 parameters of a convolution.
        use_bfloat16: Whether the backbone runs under bfloat16 autocast.
    """

    def __init__(self, backbone: str, weights: str, size: tuple[int, int]) -> None:
        super().__init__()
        self.features = build_backbone(backbone, weights, size)
        self.use_bfloat16 = False
        dim = self.features.dim
        hidden_layer = nn.Linear(dim, dim // 2)
        output_layer = nn.Linear(dim // 2, 84)
        self.kernels = nn.Sequential(hidden_layer, nn.ReLU(), output_layer)
        # The initial kernel is plain normalization. A short schedule would otherwise spend all its steps learning that.
        kernel_center = torch.diag(1 / torch.tensor(STD))[..., None, None]
        initial_weights = pad(kernel_center, [1] * 4).flatten()
        initial_biases = -torch.tensor(MEAN) / torch.tensor(STD)
        output_layer.bias.data = torch.cat([initial_weights, initial_biases])
        output_layer.weight.data.zero_()

    def configure_device(self, runtime: Runtime) -> "KernelPredictor":
        """Move to the device and select the precision. `Encoder.configure_device` explains the exception on a CPU."""
        self.use_bfloat16 = runtime.dtype == torch.bfloat16 and not (
            self.features.has_single_column_map and runtime.device.type == "cpu"
        )
        return self.to(runtime.device)

    def forward(self, images: Tensor) -> Tensor:
        """Map `images` [B, 3, h, w] in [0, 1] to ImageNet-normalized images [B, 3, h, w] in the learned style."""
        with torch.autocast(images.device.type, torch.bfloat16, self.use_bfloat16):
            maps = self.features(images.contiguous(memory_format=torch.channels_last))
        return convolve_per_image(images, self.kernels(maps.amax((2, 3)).float()))


class DASK(BaselineMethod):
    """Also trains on a view of each batch that is transferred to the previous dataset's style.

    Attributes:
        predictor: The kernel predictor of this stage's style, which `end` trains for the next stage.
        transfer_style: The forward function of the previous stage's frozen predictor.
    """

    fusion = 0.5
    rehearsal: float = setting(4.5, "All losses on the transferred view are multiplied by this weight.", later=True)
    distillation: float = setting(1.0, "The affinity distillation loss is multiplied by this weight.", later=True)
    temperature: float = setting(0.1, "The affinities use this softmax temperature.", low=1e-4, later=True)
    unit_triplet: bool = setting(
        False, "The triplet loss uses L2-normalized features. On pooled features it collapses at high learning rates."
    )
    predictor_backbone: str = setting(
        "auto", "The kernel predictor has this backbone. auto selects MobileNetV3-Small, or tiny if backbone=tiny."
    )
    predictor_weights: str = setting(
        "auto",
        "The kernel predictor starts from these weights: pretrained, none or a file. auto selects pretrained, unless "
        "weights=none or the predictor is tiny.",
    )
    predictor_steps: int = setting(
        0,
        "The kernel predictor trains for this many steps. 0 keeps the published ratio to the stage's steps, up to the "
        "published 20,000.",
    )

    static = True

    def build_predictor(self, settings: Settings, load_initial_weights: bool = True) -> KernelPredictor:
        """Build a kernel predictor.

        Args:
            settings: The trainer's settings.
            load_initial_weights: Whether to load `predictor_weights`. Pass False if trained weights will replace them.

        Returns:
            The predictor, on the CPU.
        """
        backbone = self.predictor_backbone
        if backbone == "auto":
            backbone = "tiny" if settings.backbone == "tiny" else "mobilenetv3_small_100.lamb_in1k"
        weights = self.predictor_weights
        if weights == "auto":
            weights = "none" if backbone == "tiny" or settings.weights == "none" else "pretrained"
        return KernelPredictor(backbone, weights if load_initial_weights else "none", settings.size)

    def check(self, settings: Settings) -> None:
        """Build the kernel predictor once, so that its weights are downloaded or rejected before any training."""
        try:
            self.build_predictor(settings)
        except ScoreError as error:
            raise ScoreError(
                f"{error}\nThis concerns DASK's kernel predictor, which has "
                f"predictor_backbone={self.predictor_backbone} and predictor_weights={self.predictor_weights}. "
                "Change those settings instead of backbone and weights."
            ) from error

    def begin(self, stage: Stage) -> None:
        """Load and freeze the previous stage's kernel predictor."""
        super().begin(stage)
        if self.known:
            predictor = self.build_predictor(stage.settings, load_initial_weights=False)
            predictor.configure_device(stage.runtime).requires_grad_(False)
            predictor.load_state_dict(get_sub_state_dict(stage.previous, "predictor"))
            self.transfer_style = predictor.forward  # in training mode, as in the authors' code

    def inputs(self, images: Tensor, rng: np.random.Generator) -> list[Tensor]:
        """Append a forward pass of the transferred view, from stage 2 on."""
        passes = super().inputs(images, rng)
        if not self.known:
            return passes
        return [*passes, self.transfer_style(flip_and_crop(images, rng) / 255)]

    def compute_logits(self, view: Features) -> Tensor:
        """Classify the pooled features."""
        return self.head(view.pooled)

    def metric_loss(self, view: Features, labels: Tensor) -> Tensor:
        """Return the soft-margin triplet loss."""
        return soft_triplet_loss(view.unit if self.unit_triplet else view.pooled, labels)

    def compute_task_losses(self, batch: Batch) -> tuple[LossTerms, Tensor]:
        """Compute the identity losses of all views but the transferred one."""
        views = batch.new[:-1] if self.known else batch.new
        return self.compute_identity_losses(views, batch.labels)

    def compute_anti_forgetting_losses(self, batch: Batch, logits: Tensor) -> LossTerms:
        """Distill the first view's affinities, and rehearse all three losses on the last, transferred view."""
        original_kl = affinity_kl_loss(batch.old[0].unit, batch.new[0].unit, self.temperature)
        transferred_kl = affinity_kl_loss(batch.old[-1].unit, batch.new[-1].unit, self.temperature)
        terms, _ = self.compute_identity_losses(batch.new[-1:], batch.labels)
        return {
            "relation": self.distillation * original_kl,
            "rehearsal": self.rehearsal * (terms["identity"] + terms["triplet"] + self.distillation * transferred_kl),
        }

    def end(self, stage: Stage) -> None:
        """Train a new kernel predictor to restore this dataset's images from random style changes."""
        super().end(stage)
        self.predictor = self.build_predictor(stage.settings).configure_device(stage.runtime)
        is_tiny = isinstance(self.predictor.features, TinyBackbone)
        lr = 1e-3 if is_tiny else 2e-4
        step_ratio = 1.0 if is_tiny else PUBLISHED_STEP_RATIO
        num_steps = self.predictor_steps or min(20_000, round(step_ratio * stage.epochs * stage.epoch_steps))
        batch_size = stage.settings.people_per_batch * stage.settings.images_per_person
        optimizer = torch.optim.Adam(self.predictor.parameters(), lr, betas=(0.0, 0.999), fused=True)
        rng = np.random.default_rng([stage.settings.seed, stage.number])
        with create_progress_bar("DASK's kernel predictor", num_steps) as progress:
            for _ in range(num_steps):
                _, images = stage.gather_images(rng.integers(len(stage.images), size=batch_size))
                images = flip_and_crop(images, rng)
                restored = self.predictor(resample_channel_statistics(images / 255))
                l1_loss(restored, normalize_images(images)).backward()
                optimizer.step()
                optimizer.zero_grad()
                progress.update()
