"""Measure what a method's last stage costs: memory, storage, operations and time."""

import time
from collections.abc import Callable, Mapping
from dataclasses import replace
from statistics import median

import numpy as np
import torch

from score.grid.memory import count_saved_bytes
from score.io.filenames import ENCODER_FILE, STATE_FILE
from score.io.tensors import read_tensors
from score.methods.base import Method
from score.model import Features
from score.runs.results import Run
from score.runs.stage_training import begin_planned_stage
from score.study.complexity import count_flops, count_parameters
from score.trainer import Trainer

WARMUP_ROUNDS = 4


class StepProfiler:
    """Set up the start of a run's last stage with one full batch, to measure a training step. The learning rate is 0.

    It uses direct convolutions whatever the setting `winograd`, so that FLOPs and memory do not depend on the machine.

    Args:
        run: A run that `score.train` returned.
        method: A new instance of a method to measure in place of the run's own.

    Attributes:
        evaluator: The run's evaluator.
        hardware: A description of the device and the precision.
        trainer: The stage's trainer.
        rng: The generator for sampling and augmentation.
        sample_indices: The sample indices of the batch, [n].
        inputs: The arguments of the step: the labels [n], the sample indices [n], and the method's inputs.
        batch: The features of the batch, without gradients.
    """

    def __init__(self, run: Run, method: Method | None = None) -> None:
        self.run = run
        self.evaluator = run.get_evaluator()
        plan = replace(self.evaluator.plan, runtime=replace(self.evaluator.plan.runtime, use_winograd=False))
        self.method = method or plan.create_method()
        parent = self.evaluator.stage_directories.get(self.evaluator.last_stage_number - 1)
        with self.evaluator.activate():
            stage = begin_planned_stage(plan, plan.stages[-1], parent, self.method)
            stage.epoch_steps = 1
            self.hardware = plan.runtime.describe(stage.encoder.precision)
            self.trainer = Trainer(self.method, stage)
            self.trainer.step.set_lr(lambda group: 0.0)

            self.rng = np.random.default_rng(0)
            (self.sample_indices,) = stage.sampler.sample_batches(1, self.rng)
            indices, images = stage.gather_images(self.sample_indices)
            self.inputs = (
                stage.labels[indices],
                indices,
                stage.camera_labels[indices],
                *self.method.inputs(images, self.rng),
            )
            with torch.no_grad():
                self.batch = self.trainer.step.forward(*self.inputs)

    def measure_memory(self) -> float:
        """Measure the memory of a training step.

        It is counted tensor by tensor, so that it is the same on a CPU and a GPU. Library workspaces are not included.

        Returns:
            The MB of weights, gradients, momenta and buffers, and of all that one step saves for its backward pass.
        """
        step = self.trainer.step
        resident_tensors = {}
        for module in (step.encoder, step.method, step.teacher):
            if module is not None:
                for tensor in (*module.parameters(), *module.buffers()):
                    resident_tensors[tensor] = 3 if tensor.requires_grad else 1  # with its gradient and momentum
        with self.evaluator.activate():
            return count_saved_bytes(lambda: step.compute_losses(step.forward(*self.inputs)), resident_tensors) / 1e6

    def measure_storage(self, *tensor_names: str) -> float:
        """Measure what the run's last stage stores for the next one.

        Args:
            *tensor_names: The tensors of the method's state to count. By default the whole encoder and state files.

        Returns:
            The size in MB.
        """
        if tensor_names:
            state, _ = read_tensors(self.run.directory / STATE_FILE)
            return sum(state[name].nbytes for name in tensor_names) / 1e6
        return sum((self.run.directory / name).stat().st_size for name in (ENCODER_FILE, STATE_FILE)) / 1e6

    def count_trainable_parameters(self) -> int:
        """Return the number of parameters that the stage trains, in the encoder and in the method."""
        return count_parameters(self.trainer.step.encoder, self.method, trainable_only=True)

    def count_step_flops(self) -> int:
        """Return the FLOPs of one step's forward passes, losses and backward pass, without its augmentation."""
        step = self.trainer.step

        def compute_gradients() -> None:
            terms = step.compute_losses(step.forward(*self.inputs))
            torch.stack(list(terms.values())).sum().backward()

        with self.evaluator.activate():
            num_flops = count_flops(compute_gradients)
        step.optimizer.zero_grad()
        return num_flops

    def run_step(self) -> None:
        """Run one whole training step, and wait for the device."""
        self.trainer.train_step(self.sample_indices, self.rng).cpu()

    def run_losses(self) -> None:
        """Compute the losses and their gradients on fixed features, without the encoder, and wait for the device."""
        student_features = []
        for view in self.batch.new:
            student_features.append(Features(*(tensor.detach().requires_grad_() for tensor in view)))
        batch = self.batch._replace(new=tuple(student_features))
        total_loss = torch.stack(list(self.method.losses(batch).values())).sum()
        total_loss.backward()
        self.method.zero_grad()
        with torch.no_grad():
            self.method.after_step(batch)
        total_loss.cpu()


def time_interleaved(
    profilers: Mapping[str, StepProfiler], operation: Callable[[StepProfiler], None], rounds: int = 20
) -> dict[str, float]:
    """Time an operation on several profilers in turn, so that drift in the machine's speed affects all equally.

    Args:
        profilers: The profilers by name.
        operation: What to time, such as `StepProfiler.run_step`.
        rounds: The number of timed calls per profiler, after `WARMUP_ROUNDS` that are discarded.

    Returns:
        The median milliseconds by name.
    """
    durations: dict[str, list[float]] = {name: [] for name in profilers}
    first_profiler = next(iter(profilers.values()))
    with first_profiler.evaluator.activate():
        for _ in range(WARMUP_ROUNDS + rounds):
            for name, profiler in profilers.items():
                with profiler.evaluator.plan.method.import_scope.activate():
                    start_time = time.perf_counter()
                    operation(profiler)
                    durations[name].append(time.perf_counter() - start_time)
    return {name: 1000 * median(seconds[WARMUP_ROUNDS:]) for name, seconds in durations.items()}
