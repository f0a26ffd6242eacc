"""Training callbacks: checkpoints, the progress bar and TensorBoard. None of them changes a result."""

from pathlib import Path

from tqdm import tqdm

from score.cache.checkpoints import Checkpointer
from score.cache.recorder import Recorder
from score.embedder import Embedder
from score.runs.feature_extraction import TestFeatures
from score.runs.plan import Plan, StageData
from score.runs.tensorboard_log import VALIDATION_GROUP, TensorBoardLogger
from score.step import TrainStep
from score.trainer import Callback, History


class CallbackList(Callback):
    """All callbacks of one stage.

    Attributes:
        plan: The run.
        stage_number: The stage, counted from 1.
        progress: The progress bar, which counts epochs.
        checkpointer: Saves and restores the stage's checkpoint.
        logger: The TensorBoard logger, or None with `watch=0`.
    """

    def __init__(
        self, plan: Plan, stage_data: StageData, checkpoint_path: Path, recorder: Recorder | None, progress: tqdm
    ) -> None:
        self.plan = plan
        self.stage_number = stage_data.number
        self.progress = progress
        self.checkpointer = Checkpointer(checkpoint_path, recorder)
        key = checkpoint_path.stem
        self.logger = TensorBoardLogger(plan, self.stage_number, key) if plan.settings.watch else None
        progress.set_description_str(f"{plan.method.name}, stage {self.stage_number}", refresh=False)

    def restore(self, step: TrainStep) -> History:
        """Load the checkpoint into `step`, if there is one, and return the losses of its finished epochs."""
        history = self.checkpointer.restore(step)
        self.progress.update(len(history))
        if self.logger:
            self.logger.open_log(history)
        return history

    def on_step_end(self, epoch_fraction: float) -> None:
        """Advance the progress bar."""
        self.progress.update(epoch_fraction)

    def on_epoch_end(self, step: TrainStep, history: History) -> None:
        """Log the epoch, validate every `watch` epochs, and then save a checkpoint if one is due."""
        if self.logger:  # before the checkpoint, since a resumed run cannot compute an earlier epoch's mAP
            scalars = self.logger.get_epoch_scalars(history)
            if self.plan.settings.validation and len(history) % self.plan.settings.watch == 0:
                scalars |= self.compute_validation_scores(step)
            self.logger.log_scalars(scalars, len(history))
        self.checkpointer.save_if_due(step, history)

    def compute_validation_scores(self, step: TrainStep) -> dict[str, float]:
        """Return the current encoder's mAP on the datasets of this stage and all previous ones, by TensorBoard tag."""
        embedder = Embedder(step.encoder, self.plan.runtime)
        scalars = {}
        for dataset in self.plan.datasets:
            test = self.plan.tests.get(dataset["name"])
            if test and 0 < dataset["learned_at"] <= self.stage_number:
                for protocol, scores in TestFeatures(embedder, test, self.plan.postprocessing).evaluate().items():
                    scalars[f"{VALIDATION_GROUP}/{dataset['name']} {protocol}"] = scores.mAP
        return scalars
