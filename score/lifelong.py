"""One stage of the paper's algorithm: train on a dataset, then fuse with the previous model."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import attrs
import torch
from torch import Tensor

from score.config import Settings
from score.data.dataset import TrainingSet
from score.embedder import Embedder
from score.errors import ScoreError
from score.io.progress import log_message
from score.io.tensors import StateDict
from score.methods.base import Method, Stage
from score.model import Adapter, Encoder
from score.optimizers import freeze_early_blocks
from score.retrieval.encoder_file import check_serializable, get_num_adapted_stages
from score.retrieval.lineage import fit_feature_alignment
from score.runtime import Runtime
from score.trainer import Callback, History, find_non_finite_tensor, fit, seed_rng


class PreviousStage(NamedTuple):
    """What a stage inherits from the one before it.

    Attributes:
        encoder_config: The output of `Encoder.get_config`.
        encoder_state: The encoder's state dict after fusion.
        method_state: The method's state dict, on the training device.
    """

    encoder_config: dict[str, Any]
    encoder_state: StateDict
    method_state: StateDict


class StageResult(NamedTuple):
    """The outcome of one stage.

    Attributes:
        encoder: The encoder after fusion.
        unfused_state: The encoder's state dict before fusion.
        method_state: The method's state dict, without the encoder's tensors.
        losses: The mean of each loss term in each epoch.
        num_steps: The number of optimizer steps.
        is_compiled: Whether the step ran under `torch.compile`.
        alignment_matrix: The map from the previous encoder's features to this one's, [d, d]. None in stage 1.
    """

    encoder: Encoder
    unfused_state: StateDict
    method_state: StateDict
    losses: History
    num_steps: int = 0
    is_compiled: bool = False
    alignment_matrix: Tensor | None = None


def train_stage(
    create_method: Callable[[], Method],
    stage_number: int,
    training_set: TrainingSet | None,
    previous: PreviousStage | None,
    settings: Settings,
    runtime: Runtime,
    callback: Callback,
) -> StageResult:
    """Train one stage and fuse its encoder with the previous stage's.

    Args:
        create_method: Returns a new instance of the method, with its settings.
        stage_number: The stage, counted from 1.
        training_set: The stage's data, or None to return the initial encoder untrained (`epochs=0`).
        previous: The previous stage's weights, or None in stage 1.
        settings: The trainer's settings.
        runtime: The device and the precision.
        callback: Is told of each step and epoch, and may restore a checkpoint.

    Returns:
        The weights before and after fusion, the method's state, and the losses.
    """
    method = create_method()
    encoder = build_initial_encoder(create_method, previous, settings, runtime, method)
    initial_state = copy_state_dict(encoder)
    if training_set is None:
        return StageResult(encoder, initial_state, {}, [])

    previous_embedder = Embedder(encoder, runtime) if previous else None
    stage = begin_stage(method, encoder, stage_number, training_set, previous, settings, runtime)
    if method.has_adapter() and stage_number == 1:
        check_trainable(encoder, method, settings)
    losses = fit(method, stage, callback)
    check_serializable(encoder, stage.images)
    trained_state = copy_state_dict(encoder)

    seed_rng(settings.seed, stage_number, 1 + stage.epochs)
    if stage_number > 1:
        encoder.load_state_dict(method.merge(stage, trained_state, initial_state))  # Eq. (13)
    method.end(stage)
    if name := find_non_finite_tensor(encoder):
        raise ScoreError(
            f"The encoder's tensor {name} is not finite after the `merge` and `end` hooks of {type(method).__name__} "
            f"in stage {stage_number}, so the stage is not saved. Check those hooks and their settings."
        )

    alignment_matrix = fit_feature_alignment(stage, previous_embedder) if previous_embedder else None
    num_steps = stage.epochs * stage.epoch_steps
    method_state = get_method_state(method, encoder)
    return StageResult(encoder, trained_state, method_state, losses, num_steps, stage.compile, alignment_matrix)


def build_initial_encoder(
    create_method: Callable[[], Method],
    previous: PreviousStage | None,
    settings: Settings,
    runtime: Runtime,
    method: Method | None = None,
) -> Encoder:
    """Build the encoder that a stage starts from.

    Args:
        create_method: Returns a new instance of the method, whose `adapt` hook modifies each copy of the encoder.
        previous: The previous stage's weights, or None for the backbone's initial weights.
        settings: The trainer's settings.
        runtime: The device and the precision.
        method: The instance that adapts this encoder, so that it can keep what it adds. By default a new one.

    Returns:
        The encoder, on the device.
    """
    method = create_method() if method is None else method
    seed_rng(settings.seed)
    if previous:
        encoder = Encoder.from_config(previous.encoder_config)
    else:
        encoder = Encoder(settings.backbone, *settings.size, settings.weights, settings.pooling)
    if settings.trained_blocks:
        freeze_early_blocks(encoder, settings.trained_blocks)
    num_previous_stages = get_num_adapted_stages(previous.encoder_config) if previous else 0

    def adapt_copy(encoder_copy: Encoder) -> None:
        create_method().apply_adapters(encoder_copy, num_previous_stages + 1)

    if method.has_adapter():
        encoder.adapt(partial(method.apply_adapters, num_stages=num_previous_stages), adapt_copy)
    if previous:
        encoder.load_weights(previous.encoder_state)
        encoder.projection = None
    if method.has_stage_adapter():
        add_stage_adapter(encoder, method, num_previous_stages + 1, adapt_copy)
    encoder.apply_runtime(runtime)
    if encoder.precision != runtime.dtype and not previous:
        log_message("At this input size bfloat16 convolutions are wrong on a CPU, so the network runs in float32.")
    return encoder


def add_stage_adapter(encoder: Encoder, method: Method, stage_number: int, adapt_copy: Adapter) -> None:
    """Call the hook `adapt_stage`, and check from stage 2 on that it leaves the encoder's features unchanged."""
    images = torch.randn(2, 3, *encoder.size, generator=torch.Generator().manual_seed(0))
    with torch.no_grad():
        expected = encoder.eval()(images).unit
    encoder.adapt(lambda adapted: method.adapt_stage(adapted, stage_number), adapt_copy)
    with torch.no_grad():
        actual = encoder.eval()(images).unit
    encoder.train()
    if stage_number > 1 and (actual.shape != expected.shape or not torch.allclose(actual, expected, atol=1e-5)):
        raise ScoreError(
            f"{type(method).__name__}.adapt_stage changed the encoder's features at stage_number={stage_number}, so "
            "the previous model would be lost. Initialize each new module as the identity, such as with a zero output."
        )


def begin_stage(
    method: Method,
    encoder: Encoder,
    stage_number: int,
    training_set: TrainingSet,
    previous: PreviousStage | None,
    settings: Settings,
    runtime: Runtime,
) -> Stage:
    """Collect what the method may know of the stage, and call its `begin` hook.

    Args:
        method: A new instance of the method.
        encoder: The output of `build_initial_encoder`.
        stage_number: The stage, counted from 1.
        training_set: The stage's data.
        previous: The previous stage's weights, or None in stage 1.
        settings: The trainer's settings.
        runtime: The device and the precision.

    Returns:
        The stage, ready for `fit`.
    """
    settings = attrs.evolve(settings, epoch_steps=settings.epoch_steps * training_set.num_datasets)
    images = runtime.preload_images(training_set.images)
    labels = torch.from_numpy(training_set.labels).to(runtime.device)
    method_state = previous.method_state if previous else {}
    stage = Stage(stage_number, images, labels, encoder, method_state, settings, runtime, training_set.cameras)

    num_images = stage.epochs * stage.epoch_steps * settings.people_per_batch * settings.images_per_person
    stage.compile = runtime.should_compile(num_images * (1 + method.second_view) * settings.height * settings.width)
    stage.initial_embedder = Embedder(encoder, runtime, stage.compile)
    seed_rng(settings.seed, stage_number, 0)
    method.begin(stage)
    method.to(runtime.device)
    check_serializable(encoder, stage.images)
    return stage


def check_trainable(encoder: Encoder, method: Method, settings: Settings) -> None:
    """Raise a `ScoreError` if the encoder's features depend on no trainable parameter."""
    trainable_names = {name for name, parameter in encoder.named_parameters() if parameter.requires_grad}
    encoder_copy = encoder.rebuild().eval()
    for name, parameter in encoder_copy.named_parameters():
        parameter.requires_grad_(name in trainable_names)
    images = torch.zeros(2, 3, *encoder.size, device=next(encoder.parameters()).device)
    if not encoder_copy(images).pooled.requires_grad:
        blocks = f" and trained_blocks={settings.trained_blocks}" if settings.trained_blocks else ""
        raise ScoreError(
            f"After {type(method).__name__}.adapt{blocks}, the features of backbone={encoder.name} depend on no "
            "trainable parameter, so training would not change them. Leave a parameter that the forward pass uses "
            "trainable, or set epochs=0 to evaluate the frozen network."
        )


def copy_state_dict(encoder: Encoder) -> StateDict:
    return {name: tensor.clone() for name, tensor in encoder.state_dict().items()}


def get_method_state(method: Method, encoder: Encoder) -> StateDict:
    """Return the method's state dict, without any part of the encoder that it keeps as an attribute."""
    encoder_tensor_ids = {id(tensor) for tensor in encoder.state_dict(keep_vars=True).values()}
    state = method.state_dict(keep_vars=True)
    return {name: tensor for name, tensor in state.items() if id(tensor) not in encoder_tensor_ids}
