"""Extrapolate the duration of Order-1 from three epochs of each stage at its real size."""

from pathlib import Path

from attrs import asdict, evolve

import score
from benchmarks.timing import read_clock
from benchmarks.workload import write_dataset
from score.config import Settings
from score.methods.base import Stage
from score.methods.score import Score
from score.runtime import Runtime

DATASET_SIZES = {
    "market": (500, 9173, 750, 3368, 15_913),
    "ltcc": (77, 9576, 75, 493, 7050),
    "prcc": (150, 17_896, 71, 7416, 3384),
    "msmt17": (500, 13_212, 3060, 11_659, 82_161),
    "cuhk03": (500, 4867, 700, 1400, 5328),
}
"""The numbers of training identities, training images, test identities, queries and gallery images."""
TIMED_EPOCHS = 3


def benchmark_order1(directory: Path, settings: Settings, runtime: Runtime, num_rounds: int) -> None:
    """Print the duration of a shortened run, with all decoding and evaluation, and its extrapolation.

    Args:
        directory: An empty temporary directory.
        settings: The resolved settings, whose epoch counts are the full schedule.
        runtime: Unused, since `score.train` builds its own from `settings`.
        num_rounds: Unused, since the run is timed once.
    """
    epoch_end_times: dict[int, list[float]] = {}

    class TimedScore(Score):
        static = True

        def begin(self, stage: Stage) -> None:
            # Shortened here and not in `settings`, so that the full schedule decides whether to compile.
            stage.settings = evolve(stage.settings, epochs=TIMED_EPOCHS, later_epochs=TIMED_EPOCHS)
            super().begin(stage)

        def after_epoch(self, stage: Stage, epoch: int) -> None:
            epoch_end_times.setdefault(stage.number, []).append(read_clock())

    datasets = [write_dataset(directory, name, *sizes) for name, sizes in DATASET_SIZES.items()]
    start_time = read_clock()
    score.train(TimedScore, "paper", datasets, store=directory / "store", **asdict(settings))
    total_seconds = read_clock() - start_time
    print(
        f"\nOrder-1 with {TIMED_EPOCHS} epochs a stage, all decoding, compiling and evaluation: {total_seconds:.0f} s"
    )

    for name, (stage_number, end_times) in zip(DATASET_SIZES, epoch_end_times.items(), strict=True):
        epoch_seconds = end_times[-1] - end_times[-2]
        num_epochs = settings.epochs if stage_number == 1 else settings.later_epochs
        total_seconds += epoch_seconds * (num_epochs - TIMED_EPOCHS)
        print(f"  {name:<8}{epoch_seconds:.2f} s an epoch")
    print(f"  Extrapolated to the full schedule: {total_seconds / 60:.1f} minutes")
