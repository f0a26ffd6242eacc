"""Train many runs: in a process pool, in this process, with one worker per GPU, or on Slurm."""

from score.grid.execution import train_all

__all__ = ["train_all"]
