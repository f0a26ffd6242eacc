"""One optimization step. On a GPU it is captured once as a CUDA graph and replayed."""

import warnings
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager

import torch
from torch import Tensor, nn

from score.errors import ScoreError
from score.methods.base import Batch, LossTerms, Method, Stage
from score.model import Encoder, Features
from score.optimizers import ParamGroup
from score.runtime import compile_function


def build_teacher(method: Method, stage: Stage) -> Encoder | None:
    """Create a frozen copy of the previous stage's encoder.

    Args:
        method: The method. With `teacher_batch_statistics`, the copy's batch norm layers stay in training mode.
        stage: The stage, before its first step.

    Returns:
        The copy, or None in stage 1 and for a method that does not declare `teacher`.
    """
    if not method.teacher or stage.number == 1:
        return None
    teacher = stage.encoder.copy_for_inference(fold=stage.runtime.use_fast_path and not method.teacher_batch_statistics)
    if method.teacher_batch_statistics:
        for layer in teacher.modules():
            layer.training = isinstance(layer, nn.BatchNorm1d | nn.BatchNorm2d)
    return teacher


class TrainStep:
    """The forward pass, the backward pass and the optimizer step, without a device-to-host synchronization.

    Attributes:
        method: The method that computes the losses.
        encoder: The encoder that is trained.
        teacher: The frozen previous encoder, or None.
        optimizer: The optimizer of the encoder and the method.
        scaler: The gradient scaler, which is enabled only in float16.
        base_lrs: Each parameter group's learning rate before the schedule's factor.
        is_static: Whether the method's own class, not a base class, declares `static`: that it is CUDA-graph safe.
        term_names: The names of the loss terms, known after the first step.
        compiled_batch_size: The batch size that runs under `torch.compile`, or 0 if the stage is not compiled.
        compiled_forward: `Encoder.forward`, compiled if the stage is.
        compiled_losses: `method.losses`, compiled if the stage is and `is_static`.
    """

    def __init__(self, method: Method, stage: Stage) -> None:
        runtime = stage.runtime
        self.method, self.encoder = method, stage.encoder
        self.teacher = build_teacher(method, stage)
        self.optimizer = method.optimizer(stage)
        self.scaler = torch.amp.GradScaler(runtime.device.type, 1024.0, enabled=runtime.dtype == torch.float16)
        self.base_lrs = [float(group["lr"]) for group in self.optimizer.param_groups]
        for group in self.optimizer.param_groups:
            if group.get("fused") or group.get("capturable"):
                # A CUDA graph sees a change of the learning rate only if that is a tensor.
                group["lr"] = torch.tensor(float(group["lr"]), device=runtime.device)
            if isinstance(self.optimizer, torch.optim.SGD) and group["momentum"]:
                # In float16 the scaler may skip the first step, which would leave the momentum uninitialized.
                for parameter in group["params"]:
                    self.optimizer.state[parameter]["momentum_buffer"] = torch.zeros_like(parameter)
        self.is_static = bool(vars(type(method)).get("static"))
        self.term_names: list[str] = []
        # Only full batches are compiled: recompiling for each pass's short last batch would cost more than it saves.
        self.compiled_batch_size = (
            stage.settings.people_per_batch * stage.settings.images_per_person if stage.compile else 0
        )
        self.compiled_forward = compile_function(Encoder.forward) if stage.compile else Encoder.forward
        self.compiled_losses = compile_function(method.losses) if stage.compile and self.is_static else method.losses

    def set_lr(self, get_factor: Callable[[ParamGroup], float]) -> None:
        """Set each parameter group's learning rate to its base value times `get_factor(group)`."""
        for group, base_lr in zip(self.optimizer.param_groups, self.base_lrs, strict=True):
            lr = base_lr * get_factor(group)
            if isinstance(group["lr"], Tensor):
                group["lr"].fill_(lr)
            else:
                group["lr"] = lr

    def forward(self, labels: Tensor, indices: Tensor, cameras: Tensor, *inputs: Tensor) -> Batch:
        """Run the teacher and the encoder on a batch of B images.

        Args:
            labels: Identity labels, [B].
            indices: Each image's index in the stage's training set, or -1 for a replay sample, [B].
            cameras: Camera labels, or -1 for a replay sample, [B].
            *inputs: One tensor per forward pass, each with v >= 1 augmented views of the batch, [v * B, 3, h, w].

        Returns:
            The batch, with the encoder's features of every view and the teacher's of each pass's first view.
        """
        batch_size = len(labels)
        encode = self.compiled_forward if batch_size == self.compiled_batch_size else Encoder.forward
        with torch.no_grad():
            teacher_features = [encode(self.teacher, images[:batch_size]) for images in inputs] if self.teacher else []
        student_features: list[Features] = []
        for images in inputs:
            student_features.extend(encode(self.encoder, images).split(batch_size))
        views = tuple(view for images in inputs for view in images.split(batch_size))
        return Batch(labels, indices, tuple(student_features), tuple(teacher_features), views, cameras)

    def compute_losses(self, batch: Batch) -> LossTerms:
        """Return the method's weighted loss terms by name."""
        if len(batch.labels) == self.compiled_batch_size:
            return self.compiled_losses(batch)
        return self.method.losses(batch)

    def check_loss_terms(self, terms: LossTerms) -> None:
        """Check that the method returned scalar tensors, under the same names as in the previous steps."""
        hook_name = f"{type(self.method).__name__}.losses"
        if not isinstance(terms, dict):
            raise ScoreError(f"{hook_name} must return a dict of scalar tensors, not a {type(terms).__name__}.")
        for name, term in terms.items():
            if not isinstance(term, Tensor) or term.ndim != 0:
                actual = f"has shape {list(term.shape)}" if isinstance(term, Tensor) else f"is a {type(term).__name__}"
                raise ScoreError(f"{hook_name} must return a dict of scalar tensors, but the term {name!r} {actual}.")
        if self.term_names and self.term_names != list(terms):
            raise ScoreError(
                f"The loss terms changed within a stage, from {self.term_names} to {list(terms)}. "
                f"Return the same keys in the same order from {hook_name}, with a zero tensor for an inactive term."
            )

    def __call__(self, labels: Tensor, indices: Tensor, cameras: Tensor, *inputs: Tensor) -> Tensor:
        """Take one optimization step. The arguments are those of `forward`.

        Returns:
            The detached value of each loss term, in the order of `term_names`, [num_terms].
        """
        batch = self.forward(labels, indices, cameras, *inputs)
        terms = self.compute_losses(batch)
        self.check_loss_terms(terms)
        self.term_names = list(terms)
        loss_values = torch.stack(list(terms.values()))
        self.scaler.scale(loss_values.sum()).backward()
        self.scaler.step(self.optimizer)
        self.scaler.update()
        self.optimizer.zero_grad()
        with torch.no_grad():
            self.method.after_step(batch)
        return loss_values.detach()


class CUDAGraphStep:
    """A `TrainStep` as one CUDA graph per batch size, which removes the overhead of launching each kernel.

    The first steps run eagerly, until every batch size has occurred. They are real training steps, so nothing is rolled
    back. A step that synchronizes with the host cannot be captured, for example if the backbone copies from the host in
    `forward`. All steps then stay eager.

    Attributes:
        step: The step to capture.
        pending_sizes: The batch sizes that have not had a warmup step yet.
        is_capturable: Whether the step runs without a synchronization, or None until that has been tested.
        stream: The side stream for warmup and capture.
        pool: The memory pool that the graphs share.
        graphs: For each batch size, the graph, its static inputs and its static output.
    """

    def __init__(self, step: TrainStep, batch_sizes: Collection[int]) -> None:
        self.step, self.pending_sizes = step, set(batch_sizes)
        self.is_capturable: bool | None = None
        self.stream, self.pool = torch.cuda.Stream(), torch.cuda.graph_pool_handle()
        self.graphs: dict[int, tuple[torch.cuda.CUDAGraph, list[Tensor], Tensor]] = {}

    def run_eagerly(self, tensors: tuple[Tensor, ...]) -> Tensor:
        """Run the step without a graph, on the side stream, as the warmup before a capture requires."""
        self.stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(self.stream):
            loss_values = self.step(*tensors)
        torch.cuda.current_stream().wait_stream(self.stream)
        return loss_values.clone()

    def __call__(self, *tensors: Tensor) -> Tensor:
        """Take one optimization step. The arguments and the result are those of `TrainStep.__call__`."""
        batch_size = len(tensors[0])
        if batch_size in self.pending_sizes:
            self.pending_sizes.discard(batch_size)
            return self.run_eagerly(tensors)
        # The first step of each size compiles and fills caches, which synchronizes, so the test uses a later step.
        if self.is_capturable is None:
            with record_cuda_syncs() as sync_warnings:
                loss_values = self.run_eagerly(tensors)
            self.is_capturable = not any("synchronizing" in str(warning.message) for warning in sync_warnings)
            return loss_values
        if self.pending_sizes or not self.is_capturable:
            return self.run_eagerly(tensors)
        if batch_size not in self.graphs:
            graph, static_inputs = torch.cuda.CUDAGraph(), [tensor.clone() for tensor in tensors]
            with torch.cuda.graph(graph, self.pool, self.stream):
                self.graphs[batch_size] = graph, static_inputs, self.step(*static_inputs)
        graph, static_inputs, loss_values = self.graphs[batch_size]
        for static_input, tensor in zip(static_inputs, tensors, strict=True):
            static_input.copy_(tensor)
        graph.replay()
        return loss_values.clone()


def ignore_sync_debug_warning() -> None:
    """Ignore torch's one-time warning that it may miss "synchronizing operations", which reports no synchronization."""
    warnings.filterwarnings("ignore", "Synchronization debug mode is a prototype")


@contextmanager
def record_cuda_syncs() -> Iterator[list[warnings.WarningMessage]]:
    """Yield a list that collects the block's warnings, including one for each CUDA synchronization."""
    previous_mode = torch.cuda.get_sync_debug_mode()
    with warnings.catch_warnings(record=True, action="always") as recorded_warnings:
        ignore_sync_debug_warning()
        torch.cuda.set_sync_debug_mode("warn")
        try:
            yield recorded_warnings
        finally:
            torch.cuda.set_sync_debug_mode(previous_mode)


def can_capture_graph(step: TrainStep, stage: Stage) -> bool:
    """Return whether the device, the method and the optimizer all support capturing `step` as a CUDA graph."""
    groups = step.optimizer.param_groups
    # An optimizer that has the option `capturable`, as Adam does, cannot be captured unless it is set.
    is_capturable = all(isinstance(group["lr"], Tensor) and group.get("capturable", True) for group in groups)
    return stage.runtime.device.type == "cuda" and stage.runtime.use_fast_path and step.is_static and is_capturable
