"""Build a backbone by name, and fold its batch norm for inference."""

from collections.abc import Collection
from itertools import pairwise
from pathlib import Path

import torch
from torch import nn

from score.backbones.checkpoint_file import Checkpoint, read_checkpoint
from score.backbones.timm_models import TimmBackbone, build_timm
from score.backbones.tiny import IMAGENET_STATISTICS, TinyBackbone
from score.backbones.weights import find_clip_prefix, load_weights
from score.backbones.winograd import WinogradConv2d
from score.errors import ScoreError
from score.io.progress import log_message

CLIP_REID_VIT_STATISTICS = (0.5, 0.5, 0.5), (0.5, 0.5, 0.5)


def build_backbone(
    name: str,
    weights: str,
    size: tuple[int, int],
    keep_class_token: bool = False,
    options: Collection[str] | None = None,
    network: nn.Module | None = None,
) -> TinyBackbone | TimmBackbone:
    """Build a backbone and load its initial weights.

    Args:
        name: "tiny" or the name of a timm model.
        weights: "pretrained", "none" for random initialization, or the path of a checkpoint.
        size: The input size, (height, width).
        keep_class_token: Whether the first position of a transformer's feature map is its class token.
        options: The options that a saved encoder records (see `TimmBackbone.apply_options`), or None for a new one.
        network: A network from `load_inference_network` to use in place of timm's. It has its weights and no options.

    Returns:
        A module that maps images [n, 3, height, width] to feature maps [n, d, h, w].
    """
    if network is not None:
        return TimmBackbone(name, False, size, keep_class_token, network)
    pretrained = weights == "pretrained"
    if name == "tiny" and pretrained:
        raise ScoreError("backbone=tiny has no pretrained weights. Set weights=none, or the path of a checkpoint.")
    backbone = TinyBackbone(size) if name == "tiny" else build_timm(name, pretrained, size, keep_class_token)
    is_new = options is None  # a saved encoder is rebuilt as it was trained, even if it pools a register token
    if keep_class_token and is_new and not (isinstance(backbone, TimmBackbone) and backbone.has_class_token()):
        raise ScoreError(f"backbone={name} has no class token for pooling=token. Set pooling to gem or mean.")

    checkpoint = Checkpoint({}, {}, None)
    if weights not in ("none", "pretrained"):
        path = Path(weights).expanduser()
        checkpoint = read_checkpoint(path)
        load_weights(backbone, name, checkpoint, path)
        backbone.statistics = get_input_statistics(checkpoint) or backbone.statistics
    if isinstance(backbone, TimmBackbone):
        backbone.apply_options(select_options(backbone, checkpoint) if options is None else options)
    return backbone


def get_input_statistics(checkpoint: Checkpoint) -> tuple[tuple[float, ...], ...] | None:
    """Return the per-channel (mean, standard deviation) that a checkpoint was trained with, or None if unknown."""
    if checkpoint.record:
        return tuple(map(tuple, checkpoint.record.get("statistics", IMAGENET_STATISTICS)))
    prefix = find_clip_prefix(checkpoint.tensors) or ""
    if prefix and prefix.replace("image_encoder.", "bottleneck_proj.weight") in checkpoint.tensors:
        statistics = (
            CLIP_REID_VIT_STATISTICS if f"{prefix}class_embedding" in checkpoint.tensors else IMAGENET_STATISTICS
        )
        log_message(f"The weights are CLIP-ReID's, so inputs get its mean {statistics[0]} and std {statistics[1]}.")
        return statistics
    return None


def select_options(backbone: TimmBackbone, checkpoint: Checkpoint) -> list[str]:
    """Select the options of a new backbone (see `TimmBackbone.apply_options`), to match its initial weights."""
    if checkpoint.record:
        return ["qkv_bias_separate", *checkpoint.record.get("backbone_options", ())]
    notes = getattr(backbone.net, "pretrained_cfg", {}).get("notes")
    use_quick_gelu = "quickgelu" in str(notes).lower()
    prefix = find_clip_prefix(checkpoint.tensors) or ""
    has_clip_keys = f"{prefix}class_embedding" in checkpoint.tensors
    if has_clip_keys and "_clip_" in backbone.name and "." not in backbone.name and "quickgelu" not in backbone.name:
        # OpenAI and OpenCLIP use the same keys. CLIP-ReID, which names them `image_encoder`, runs OpenAI's code.
        use_quick_gelu = use_quick_gelu or prefix.endswith("image_encoder.")
        log_message(
            f"backbone={backbone.name} uses {'QuickGELU' if use_quick_gelu else 'GELU'}, which the weights do not "
            "record. A pretrained tag selects it: .openai for QuickGELU, or .laion2b for GELU."
        )
    return ["fc_norm", "qkv_bias_separate", *(["quick_gelu"] if use_quick_gelu else [])]


@torch.no_grad()
def fold_batch_norm(network: nn.Module) -> None:
    """Fold each batch norm into the convolution that is registered directly before it, in place.

    Args:
        network: A network in evaluation mode in which that convolution also computes the batch norm's input, as in
            a ResNet.
    """
    for parent in list(network.modules()):
        children = list(parent.named_children())
        for (conv_name, conv), (norm_name, norm) in pairwise(children):
            if type(conv) in (nn.Conv2d, WinogradConv2d) and type(norm) is nn.BatchNorm2d:
                setattr(parent, conv_name, nn.utils.fuse_conv_bn_eval(conv, norm))  # type: ignore[type-var]
                setattr(parent, norm_name, nn.Identity())
