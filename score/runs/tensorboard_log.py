"""A run's TensorBoard events: one file per stage, rewritten from the stage's loss history whenever it is reopened."""

import time
from importlib.util import find_spec
from pathlib import Path

import attrs

from score.config.settings import EXECUTION_SETTINGS
from score.errors import ScoreError
from score.io.hashing import hash_values
from score.optimizers import compute_lr_factor
from score.runs.plan import Plan
from score.runs.records import ResultRow, StageRecord
from score.trainer import History

VALIDATION_GROUP = "mAP"
FUSION_GROUP = "mAP after fusion"


def check_tensorboard(plan: Plan) -> None:
    """Raise if the run is watched and TensorBoard is not installed."""
    if plan.settings.watch and not find_spec("tensorboard"):
        raise ScoreError(
            f"watch={plan.settings.watch} needs TensorBoard, which is not installed. "
            'In the checkout, run: pip install ".[watch]"'
        )


def get_tensorboard_directory(plan: Plan) -> Path:
    """Return a run's log directory, which does not depend on `EXECUTION_SETTINGS`."""
    settings = attrs.asdict(plan.settings) | dict.fromkeys(EXECUTION_SETTINGS)
    request_hash = hash_values(settings, plan.options, plan.method.origin, plan.datasets)
    return plan.store.tensorboard / f"{plan.method.name}-{request_hash[:8]}"


class TensorBoardLogger:
    """Write one stage's events. Their global step is the epoch, counted across stages.

    TensorBoard reads files in the order of their names. `SummaryWriter` names them by the second, which does not order
    short stages, so the records are written directly.

    Attributes:
        plan: The run.
        stage_number: The stage, counted from 1.
        key: The stage's cache key.
        directory: The run's log directory.
        path: The event file, which `open_log` creates.
        marker_path: A file that exists while the events are complete.
    """

    def __init__(self, plan: Plan, stage_number: int, key: str) -> None:
        check_tensorboard(plan)
        self.plan = plan
        self.stage_number = stage_number
        self.key = key
        self.directory = get_tensorboard_directory(plan)
        self.path = self.directory / f"events.out.tfevents.{time.time_ns()}.stage{stage_number}.{key}"
        self.marker_path = self.directory / f"finished.stage{stage_number}.{key}"

    def get_global_step(self, epoch: int) -> int:
        """Return `epoch` plus the number of epochs in all previous stages."""
        if self.stage_number == 1:
            return epoch
        settings = self.plan.settings
        return settings.epochs + (self.stage_number - 2) * settings.later_epochs + epoch

    def open_log(self, history: History) -> None:
        """Replace the events of this stage and of all later ones with those of the finished epochs in `history`."""
        from tensorboard.backend.event_processing.event_file_loader import LegacyEventFileLoader

        self.directory.mkdir(parents=True, exist_ok=True)
        outdated_paths = [path for path in self.directory.glob("*.stage*") if self.is_outdated(path)]
        wall_times: dict[int, float] = {}
        validation_scores: dict[int, dict[str, float]] = {}  # these are not in `history`
        for path in sorted(self.directory.glob(f"events.*.{self.key}")):
            for event in LegacyEventFileLoader(str(path)).Load():
                for value in event.summary.value:
                    wall_times[event.step] = event.wall_time
                    if value.tag.startswith(f"{VALIDATION_GROUP}/"):
                        validation_scores.setdefault(event.step, {})[value.tag] = value.simple_value

        self.write_event(file_version="brain.Event:2")
        # This makes a TensorBoard that is running discard what it has read from this step on.
        self.write_event(step=self.get_global_step(1), session_log={"status": "START"})
        for epoch in range(1, len(history) + 1):
            global_step = self.get_global_step(epoch)
            scalars = self.get_epoch_scalars(history[:epoch]) | validation_scores.get(global_step, {})
            self.log_scalars(scalars, epoch, wall_times.get(global_step))
        for path in sorted(outdated_paths, reverse=True):  # the markers first
            path.unlink(missing_ok=True)

    def is_outdated(self, path: Path) -> bool:
        """Return whether an event file or a marker belongs to this stage or a later one."""
        number = path.suffixes[-2].removeprefix(".stage")
        return number.isdigit() and int(number) >= self.stage_number

    def get_epoch_scalars(self, history: History) -> dict[str, float]:
        """Return the loss terms and the learning rate of the last epoch in `history`, by tag."""
        settings = self.plan.settings
        lr = settings.lr * compute_lr_factor(settings, self.stage_number, len(history) - 1)
        return {f"loss/{term}": value for term, value in history[-1].items()} | {"rate": lr}

    def log_scalars(self, scalars: dict[str, float], epoch: int, wall_time: float | None = None) -> None:
        """Log values by tag, after `epoch` epochs of the stage."""
        values = [{"tag": tag, "simple_value": value} for tag, value in scalars.items()]
        self.write_event(wall_time, step=self.get_global_step(epoch), summary={"value": values})

    def write_event(self, wall_time: float | None = None, **fields: object) -> None:
        """Append an `Event` message with these fields to the file."""
        from tensorboard.compat.proto.event_pb2 import Event
        from tensorboard.summary.writer.record_writer import RecordWriter

        with self.path.open("ab") as file:
            RecordWriter(file).write(Event(wall_time=wall_time or time.time(), **fields).SerializeToString())


def log_finished_stage(plan: Plan, record: StageRecord, result_rows: list[ResultRow]) -> None:
    """Complete a stage's TensorBoard events, once.

    Args:
        plan: The run.
        record: The stage's record, which has its losses.
        result_rows: The stage's scores after fusion. They are logged only if the run has a validation split.
    """
    with plan.store.lock(record["key"]):
        logger = TensorBoardLogger(plan, record["stage"], record["key"])
        if logger.marker_path.exists():
            return
        logger.open_log(record["losses"])
        scores = {}
        for row in result_rows:
            if plan.settings.validation and row["mAP"] is not None:
                scores[f"{FUSION_GROUP}/{row['dataset']} {row['protocol']}"] = row["mAP"]
        logger.log_scalars(scores, len(record["losses"]))
        logger.marker_path.touch()
