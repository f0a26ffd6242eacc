"""The encoder, the classification head, and fusion (Eq. 13)."""

import copy
from collections.abc import Callable, Mapping, Sequence
from functools import cache
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.functional import normalize

from score.backbones.adapters import disable_merging
from score.backbones.factory import build_backbone, fold_batch_norm
from score.backbones.timm_models import is_resnet
from score.backbones.tiny import IMAGENET_STATISTICS
from score.backbones.winograd import enable_winograd
from score.runtime import Runtime

MEAN, STD = IMAGENET_STATISTICS


@cache
def to_channel_tensor(values: tuple[float, ...], device: torch.device) -> Tensor:
    """Return one value per RGB channel as a cached tensor that broadcasts over images, [1, 3, 1, 1]."""
    return torch.tensor(values, device=device).view(1, 3, 1, 1)


def normalize_images(images: Tensor) -> Tensor:
    """Scale images to [0, 1] and normalize them with ImageNet's mean and standard deviation.

    Args:
        images: uint8 images, [n, 3, h, w].

    Returns:
        float32 images, [n, 3, h, w].
    """
    scale = tuple(1 / (255 * std) for std in STD)
    shift = tuple(-mean / std for mean, std in zip(MEAN, STD, strict=True))
    return torch.addcmul(to_channel_tensor(shift, images.device), images, to_channel_tensor(scale, images.device))


class GeM(torch.autograd.Function):
    """Generalized mean pooling with exponent 3: [n, d, h, w] -> [n, d] in float32.

    The backward pass is explicit, because autograd's makes seven float32 passes over the network's largest feature map.
    """

    @staticmethod
    def forward(ctx: Any, maps: Tensor) -> Tensor:
        dtype = torch.promote_types(maps.dtype, torch.float32)
        cubed = maps.to(dtype, copy=True).clamp_(min=1e-6).pow_(3)
        pooled = cubed.mean((2, 3)).pow(1 / 3)
        ctx.save_for_backward(maps, pooled)
        return pooled

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> Tensor:  # type: ignore[override]
        # d pooled / d maps = (maps / pooled)² / (h * w)
        maps, pooled = ctx.saved_tensors
        scale = grad_output / maps[0, 0].numel()
        pooled = pooled.to(maps.dtype)[..., None, None]
        scale = scale.to(maps.dtype)[..., None, None]
        return maps.relu().div_(pooled).square_().mul_(scale)


class Pool(nn.Module):
    """Global pooling: [n, d, h, w] -> [n, d] in float32.

    Attributes:
        pool_type: "gem", "mean", or "token" for a transformer's class token, which is the map's first position.
        final_norm: The backbone's function that normalizes the pooled features, or None if it has none.
    """

    def __init__(self, pool_type: str, final_norm: Callable[[Tensor], Tensor] | None = None) -> None:
        super().__init__()
        self.pool_type = pool_type
        self.final_norm = final_norm

    def forward(self, maps: Tensor) -> Tensor:
        if self.pool_type == "gem":
            pooled = GeM.apply(maps)
        elif self.pool_type == "mean":
            pooled = maps.float().mean((2, 3))
        else:
            pooled = maps[:, :, 0, 0].float()
        return pooled if self.final_norm is None else self.final_norm(pooled)


class Features(NamedTuple):
    """The encoder's output for a batch of images.

    Attributes:
        maps: The backbone's feature maps, [n, d, h, w], in the backbone's precision.
        pooled: The pooled embeddings, [n, d], in float32.
        unit: The L2-normalized embeddings, [n, d], in float32: the paper's f, used for the losses and for retrieval.
    """

    maps: Tensor
    pooled: Tensor
    unit: Tensor

    def split(self, size: int) -> list["Features"]:
        """Split along the batch dimension into the features of `size` images each."""
        chunks = zip(self.maps.split(size), self.pooled.split(size), self.unit.split(size), strict=True)
        return [Features(maps, pooled, unit) for maps, pooled, unit in chunks]


class Encoder(nn.Module):
    """A backbone, global pooling and L2 normalization.

    Its input is ImageNet-normalized, as the output of every augmentation is. It converts that to the backbone's own
    input statistics.

    Attributes:
        name: The backbone's name.
        size: The input size, (height, width).
        pooling: The pooling type: "gem", "mean" or "token".
        backbone: The network, [n, 3, height, width] -> [n, d, h, w].
        backbone_options: The options in effect in the backbone; see `TimmBackbone.apply_options`.
        pool: The pooling layer, [n, d, h, w] -> [n, d].
        statistics: The per-channel (mean, standard deviation) that the backbone's input is normalized with.
        dim: The embedding dimension d.
        has_single_column_map: Whether a strided convolution's output is one column wide. See `configure_device`.
        adapter: The function that modifies each copy of this encoder as `adapt` modified it, or None.
        precision: The backbone's autocast dtype.
        layout: The memory format of the backbone's input and weights.
        projection: An affine map, [d + 1, d] with the bias in the last row, that a method may set at the end of a
            stage, or None. It applies to retrieval, never to training.
    """

    projection: Tensor | None

    def __init__(
        self,
        backbone: str,
        height: int,
        width: int,
        weights: str = "none",
        pooling: str = "gem",
        statistics: Sequence[Sequence[float]] | None = None,
        backbone_options: Sequence[str] | None = None,
        network: nn.Module | None = None,
    ) -> None:
        """Build the encoder on the CPU, in float32.

        Args:
            backbone: "tiny" or the name of a timm model.
            height: The input height in pixels.
            width: The input width in pixels.
            weights: "pretrained", "none" for random initialization, or the path of a checkpoint.
            pooling: "gem", "mean" or "token".
            statistics: The per-channel (mean, standard deviation) of the input. By default the backbone's.
            backbone_options: See `TimmBackbone.apply_options`. By default those that match `weights`.
            network: See `build_backbone`.
        """
        super().__init__()
        self.name = backbone
        self.size = (height, width)
        self.pooling = pooling
        self.backbone = build_backbone(backbone, weights, self.size, pooling == "token", backbone_options, network)
        self.backbone_options = self.backbone.options
        final_norm: Any = self.backbone.normalize_pooled if "fc_norm" in self.backbone_options else None
        self.pool: nn.Module = Pool(pooling, final_norm)
        self.statistics = tuple(map(tuple, statistics or self.backbone.statistics))
        self.dim: int = self.backbone.dim
        self.has_single_column_map: bool = self.backbone.has_single_column_map
        self.adapter: Adapter | None = None
        self.precision = torch.float32
        self.layout = torch.contiguous_format
        self.register_buffer("projection", None)

    def get_config(self) -> dict[str, Any]:
        """Return the JSON-serializable arguments from which `from_config` rebuilds this architecture."""
        height, width = self.size
        return {
            "backbone": self.name,
            "height": height,
            "width": width,
            "pooling": self.pooling,
            "statistics": self.statistics,
            **({"backbone_options": self.backbone_options} if self.backbone_options else {}),
        }

    @classmethod
    def from_config(cls, config: Mapping[str, Any], network: nn.Module | None = None) -> "Encoder":
        """Build an encoder, which is randomly initialized unless `network` is given.

        Args:
            config: The output of `get_config`. Files of format 1 store neither the pooling nor the statistics: they
                used GeM and ImageNet's.
            network: See `build_backbone`.

        Returns:
            The encoder, on the CPU.
        """
        pooling = config.get("pooling", "gem")
        statistics = config.get("statistics", IMAGENET_STATISTICS)
        options = config.get("backbone_options", ())
        return cls(config["backbone"], config["height"], config["width"], "none", pooling, statistics, options, network)

    def adapt(self, adapter: "Adapter", copy_adapter: "Adapter | None" = None) -> "Encoder":
        """Let a method modify the backbone or the pooling in place, and update `dim`.

        Args:
            adapter: The function that modifies this encoder.
            copy_adapter: The function that makes the same change to each copy, which is built from scratch. By
                default `adapter`.

        Returns:
            This encoder, in training mode.
        """
        original_layers = set(self.modules())
        adapter(self)
        disable_merging(self, original_layers)
        self.adapter = copy_adapter or adapter
        self.eval()
        with torch.no_grad():
            self.dim = self(torch.zeros(2, 3, *self.size)).pooled.shape[1]
        return self.train()

    def configure_device(self, device: torch.device, precision: torch.dtype, layout: torch.memory_format) -> "Encoder":
        """Move the encoder to a device, and set its precision and memory format.

        Args:
            device: The target device.
            precision: The backbone's autocast dtype. On a CPU, float32 replaces bfloat16 if `has_single_column_map`,
                because oneDNN's bfloat16 kernel gives wrong results for such a convolution.
            layout: The memory format of the backbone's input and weights.

        Returns:
            This encoder.
        """
        needs_float32 = self.has_single_column_map and device.type == "cpu" and precision == torch.bfloat16
        self.precision, self.layout = torch.float32 if needs_float32 else precision, layout
        return self.to(device, memory_format=layout)  # type: ignore[call-overload]

    def apply_runtime(self, runtime: Runtime) -> "Encoder":
        """Apply `configure_device`, and `runtime.use_winograd` if this is an unmodified ResNet. Return this encoder."""
        if runtime.use_winograd and is_resnet(self.name) and not self.adapter:
            enable_winograd(self.backbone)
        return self.configure_device(runtime.device, runtime.dtype, runtime.layout)

    def forward(self, images: Tensor) -> Features:
        """Encode a batch. Only the backbone runs in reduced precision, so every loss is computed in float32.

        Args:
            images: ImageNet-normalized images, [n, 3, height, width].

        Returns:
            The feature maps [n, d, h, w], and the pooled and the L2-normalized embeddings [n, d].
        """
        if self.statistics != IMAGENET_STATISTICS:
            # Each is [mean, standard deviation]. Undo ImageNet's normalization, then apply the backbone's.
            source, target = (
                [to_channel_tensor(values, images.device) for values in mean_and_std]
                for mean_and_std in (IMAGENET_STATISTICS, self.statistics)
            )
            images = (images * source[1] + source[0] - target[0]) / target[1]
        with torch.autocast(images.device.type, self.precision, self.precision != torch.float32, cache_enabled=False):
            maps = self.backbone(images.contiguous(memory_format=self.layout))
        pooled = self.pool(maps if isinstance(self.pool, Pool) else maps.float())
        return Features(maps, pooled, normalize(pooled))

    def project(self, embeddings: Tensor) -> Tensor:
        """Apply `projection`, if there is one.

        Args:
            embeddings: L2-normalized embeddings, [n, d].

        Returns:
            The L2-normalized embeddings that retrieval compares, [n, d].
        """
        if self.projection is None:
            return embeddings
        weight, bias = self.projection[:-1], self.projection[-1]
        return normalize(embeddings @ weight + bias)

    def rebuild(self) -> "Encoder":
        """Build the same architecture as loading a file does, with random weights and without advancing the RNG."""
        with torch.random.fork_rng([]):
            encoder_copy = Encoder.from_config(self.get_config())
            if self.adapter:
                encoder_copy.adapt(self.adapter)
        return encoder_copy.configure_device(next(self.parameters()).device, self.precision, self.layout)

    def load_weights(self, state_dict: dict[str, Tensor]) -> "Encoder":
        """Load a state dict, with or without a `projection`, and return this encoder."""
        self.projection = state_dict["projection"].clone() if "projection" in state_dict else None
        self.load_state_dict(state_dict)
        return self

    def copy_for_inference(self, fold: bool = True) -> "Encoder":
        """Create a frozen copy in evaluation mode.

        Args:
            fold: Whether to fold batch norm into the convolutions where that is exact, and to cast the folded and the
                linear layers' weights to `precision`.

        Returns:
            The copy, on the same device.
        """
        # An adapted encoder is rebuilt, because a deep copy of a hook would still refer to the original's parameters.
        encoder_copy = self.rebuild().load_weights(self.state_dict()) if self.adapter else copy.deepcopy(self)
        encoder_copy.eval().requires_grad_(False)
        if not fold:
            return encoder_copy
        if not self.adapter and getattr(self.backbone, "is_foldable", False):
            fold_batch_norm(encoder_copy)
            encoder_copy.backbone.to(self.precision, memory_format=self.layout)  # type: ignore[call-overload]
        for layer in encoder_copy.backbone.modules():
            if type(layer) is nn.Linear:  # cast once here, or autocast would cast the weights for every batch
                layer.to(self.precision)
        return encoder_copy


Adapter = Callable[[Encoder], None]
"""A function that modifies an encoder in place, such as `Method.adapt`."""


class Head(nn.Module):
    """The classification head of Eq. (1): embeddings [n, d] -> logits [n, N] over N identities.

    Attributes:
        neck: The batch-norm neck, with its bias fixed at zero.
        rows: The weights W of the bias-free classifier, [N, d].
    """

    def __init__(self, initial_weights: Tensor) -> None:
        super().__init__()
        self.neck = nn.BatchNorm1d(initial_weights.shape[1], device=initial_weights.device)
        self.neck.bias.requires_grad_(False)
        self.rows = nn.Parameter(initial_weights.clone())

    def forward(self, features: Tensor) -> Tensor:
        return self.neck(features) @ self.rows.T


def fuse(new_state: dict[str, Tensor], old_state: dict[str, Tensor], share: float = 0.5) -> dict[str, Tensor]:
    """Eq. (13): average the weights of two models, including their batch-norm statistics.

    Args:
        new_state: The state dict after training on the current stage.
        old_state: The state dict of the previous stage, with the same names and shapes.
        share: The coefficient of `old_state`.

    Returns:
        `(1 - share) * new + share * old` for each floating-point tensor. Other tensors are those of `new_state`.
    """
    fused_state = {}
    for name, tensor in new_state.items():
        fused_state[name] = tensor.lerp(old_state[name], share) if tensor.is_floating_point() else tensor
    return fused_state
