"""The optimizer, its parameter groups, and the learning-rate schedule."""

import math
from collections.abc import Iterable
from typing import Any

import torch
from torch import nn

from score.config import Settings
from score.errors import ScoreError
from score.model import Encoder
from score.runtime import Runtime

ParamGroup = dict[str, Any]
"""A `torch.optim` parameter group. It may also have `share` (see `build_optimizer`) and `decays`
(see `compute_lr_factor`)."""


def build_encoder_groups(encoder: Encoder, settings: Settings) -> list[ParamGroup]:
    """Group the encoder's parameters by learning rate and weight decay.

    The last block has the full learning rate, and each earlier block has `layer_decay` times that of the next. AdamW
    applies weight decay only to weight matrices, and not to tokens, position embeddings, or the parameters that a timm
    model lists in `no_weight_decay()`.

    Args:
        encoder: The encoder to train.
        settings: The trainer's settings.

    Returns:
        One group for each combination of learning rate and weight decay.
    """
    depths: dict[nn.Parameter, int] = {}  # counted from the last block
    if settings.layer_decay < 1:
        for depth, block in enumerate(reversed(encoder.backbone.get_block_parameters())):
            depths.update(dict.fromkeys(block, depth))

    no_decay_parameters: set[nn.Parameter] = getattr(encoder.backbone, "get_no_decay_parameters", set)()
    grouped_parameters: dict[tuple[int, bool], list[nn.Parameter]] = {}
    for parameter in encoder.parameters():
        is_matrix = parameter.ndim > 1 and len(parameter) > 1
        has_weight_decay = settings.optimizer != "adamw" or (is_matrix and parameter not in no_decay_parameters)
        grouped_parameters.setdefault((depths.get(parameter, 0), has_weight_decay), []).append(parameter)

    groups = []
    for (depth, has_weight_decay), parameters in grouped_parameters.items():
        lr = settings.lr * settings.layer_decay**depth
        weight_decay = settings.weight_decay if has_weight_decay else 0.0
        groups.append({"params": parameters, "lr": lr, "weight_decay": weight_decay})
    return groups


def freeze_early_blocks(encoder: Encoder, trained_blocks: int) -> None:
    """Freeze the backbone's stem and all of its blocks except the last ones.

    Args:
        encoder: The encoder, which is modified in place.
        trained_blocks: The number of blocks that stay trainable, at least 1.
    """
    blocks = encoder.backbone.get_block_parameters()
    if trained_blocks >= len(blocks):
        raise ScoreError(
            f"trained_blocks={trained_blocks} is too large: {encoder.name} has {len(blocks) - 1} blocks after its "
            f"stem. Set it to at most {len(blocks) - 1}, or to 0 to train the whole backbone."
        )
    for block in blocks[:-trained_blocks]:
        for parameter in block:
            parameter.requires_grad_(False)


def build_optimizer(
    encoder: Encoder, method_groups: Iterable[ParamGroup], settings: Settings, runtime: Runtime
) -> torch.optim.Optimizer:
    """Build one optimizer for the encoder and a method's own parameters.

    Args:
        encoder: The encoder to train.
        method_groups: The method's parameter groups. A group's learning rate is `lr * head_gain`, times its optional
            multiplier `share`. Options that a group sets itself take precedence.
        settings: The trainer's settings.
        runtime: Determines whether the optimizer is fused, and whether a CUDA graph can capture it.

    Returns:
        SGD, Adam or AdamW, according to `settings.optimizer`.
    """
    is_adamw = settings.optimizer == "adamw"
    groups = build_encoder_groups(encoder, settings)
    seen_parameters = set(encoder.parameters())
    for method_group in method_groups:
        # A method that keeps the encoder as an attribute lists the encoder's parameters again.
        new_parameters = [parameter for parameter in method_group["params"] if parameter not in seen_parameters]
        seen_parameters.update(new_parameters)
        group_lr = settings.lr * settings.head_gain * method_group.get("share", 1)
        groups.append(
            {"lr": group_lr, "weight_decay": 0 if is_adamw else settings.weight_decay}
            | method_group
            | {"params": new_parameters}
        )
    groups = [group for group in groups if group["params"]]
    options: dict[str, Any] = {"lr": settings.lr, "weight_decay": settings.weight_decay, "fused": runtime.use_fast_path}
    if settings.optimizer == "sgd":
        return torch.optim.SGD(groups, momentum=settings.momentum, **options)
    optimizer_class = torch.optim.AdamW if is_adamw else torch.optim.Adam
    is_capturable = runtime.use_fast_path and runtime.device.type == "cuda"
    return optimizer_class(groups, betas=(settings.momentum, 0.999), capturable=is_capturable, **options)


def compute_lr_factor(
    settings: Settings, stage_number: int, elapsed_epochs: float, decays: dict[int, float] | None = None
) -> float:
    """Compute the learning-rate multiplier from the training progress alone, so that the schedule has no state.

    Args:
        settings: The trainer's settings.
        stage_number: The stage, counted from 1.
        elapsed_epochs: The fractional number of epochs since the start of this stage.
        decays: A parameter group's own milestones, as {first epoch: factor}. With `schedule=stream` they replace
            `decay_epoch` and `second_decay_epoch`. The other schedules ignore them.

    Returns:
        The factor for the group's base learning rate.
    """
    stage_factor = settings.later_rate if stage_number > 1 else 1.0
    if settings.schedule == "cosine":
        num_epochs = settings.epochs if stage_number == 1 else settings.later_epochs
        cosine = math.cos(math.pi * elapsed_epochs / num_epochs)
        return stage_factor * compute_warmup_factor(elapsed_epochs, settings) * (1 + cosine) / 2

    epoch = int(elapsed_epochs)  # the step schedules change once per epoch
    if settings.schedule == "stream" and stage_number > 1:
        epoch += settings.epochs + (stage_number - 2) * settings.later_epochs
    if settings.schedule == "stream" and decays:
        decay_factors = [factor for milestone, factor in decays.items() if epoch >= milestone]
    else:
        milestones = (settings.decay_epoch, settings.second_decay_epoch or math.inf)
        decay_factors = [0.1 for milestone in milestones if epoch >= milestone]
    return stage_factor * compute_warmup_factor(epoch, settings) * math.prod(decay_factors)


def compute_warmup_factor(elapsed_epochs: float, settings: Settings) -> float:
    """Compute the warmup multiplier, which rises linearly from 0.01 to 1 over `warmup_epochs`."""
    if elapsed_epochs < settings.warmup_epochs:
        return 0.01 + 0.99 * elapsed_epochs / settings.warmup_epochs
    return 1.0
