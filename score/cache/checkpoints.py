"""Checkpoints within a stage: the weights, method state and optimizer state at the end of an epoch."""

import os
import time
from pathlib import Path

from score.cache.reads import describe_input, find_changed_inputs
from score.cache.recorder import Recorder
from score.errors import ScoreError
from score.io.progress import log_message
from score.io.tensors import get_sub_state_dict, read_tensors, write_tensors
from score.step import TrainStep
from score.trainer import History


class Checkpointer:
    """Saves and restores the checkpoint of one stage.

    The sampler, the schedule and all random state follow from the epoch number, so they are not saved.

    Attributes:
        path: The checkpoint file.
        recorder: Tracks the files that the user's code reads, so that a change to one invalidates the checkpoint.
        interval: The target number of seconds between saves: `SCORE_RESUME_SECONDS`, or 60 by default.
        last_save_time: The monotonic time of the last save.
        last_epoch_end_time: The monotonic time of the last call of `save_if_due`.
    """

    def __init__(self, path: Path, recorder: Recorder | None = None) -> None:
        self.path = path
        self.recorder = recorder
        self.interval = float(os.environ.get("SCORE_RESUME_SECONDS", 60))
        self.last_save_time = time.monotonic()
        self.last_epoch_end_time = self.last_save_time

    def save_if_due(self, step: TrainStep, history: History) -> None:
        """Save after an epoch, unless the next epoch would still end within `interval` of the last save.

        Args:
            step: Holds the encoder, the method, the optimizer and the gradient scaler.
            history: The losses of each finished epoch.
        """
        current_time = time.monotonic()
        epoch_seconds = current_time - self.last_epoch_end_time
        self.last_epoch_end_time = current_time
        if current_time + epoch_seconds - self.last_save_time < self.interval:
            return

        state_dicts = {"encoder": step.encoder.state_dict(), "method": step.method.state_dict()}
        for index, state in step.optimizer.state_dict()["state"].items():
            state_dicts[f"optimizer.{index}"] = state
        tensors = {}
        for prefix, state in state_dicts.items():
            for name, tensor in state.items():
                tensors[f"{prefix}.{name}"] = tensor
        reads = self.recorder.get_reads() if self.recorder else {}
        write_tensors(self.path, tensors, history=history, scaler=step.scaler.state_dict(), reads=reads)
        self.last_save_time = current_time

    def restore(self, step: TrainStep) -> History:
        """Load the checkpoint, unless it is missing or damaged, or an input that it depends on has changed.

        Args:
            step: Holds the encoder, the method, the optimizer and the gradient scaler, which are updated in place.

        Returns:
            The losses of each finished epoch. Empty if the stage starts from the beginning.
        """
        if not self.path.exists():
            return []
        try:
            tensors, metadata = read_tensors(self.path)
        except ScoreError:
            log_message(f"This stage starts again, because its checkpoint {self.path} cannot be read.")
            return []
        reads = metadata.get("reads", {})  # absent in format 1
        changed_inputs = find_changed_inputs(reads)
        if changed_inputs:
            log_message(f"This stage starts again, because {describe_input(next(iter(changed_inputs)))} has changed.")
            return []

        if self.recorder:
            self.recorder.inputs |= reads
        step.encoder.load_state_dict(get_sub_state_dict(tensors, "encoder"))
        step.method.load_state_dict(get_sub_state_dict(tensors, "method"))
        parameters = []
        for group in step.optimizer.param_groups:
            parameters += group["params"]
        for index, parameter in enumerate(parameters):
            for name, tensor in get_sub_state_dict(tensors, f"optimizer.{index}").items():
                # Saved tensors are contiguous, and fused optimizers need state in the parameter's own memory format.
                if tensor.shape == parameter.shape:
                    tensor = parameter.detach().clone().copy_(tensor)
                step.optimizer.state[parameter][name] = tensor.to(parameter.device)
        if metadata["scaler"]:
            step.scaler.load_state_dict(metadata["scaler"])
        log_message(f"Resuming after epoch {len(metadata['history'])}.")
        return metadata["history"]
