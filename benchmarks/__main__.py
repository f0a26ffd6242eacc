"""The command `python -m benchmarks [ROW ...]`."""

import argparse
import os
import tempfile
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch

from benchmarks.evaluation import benchmark_embedding, benchmark_ranking
from benchmarks.galleries import benchmark_search
from benchmarks.order1 import benchmark_order1
from benchmarks.parts import benchmark_step_parts
from benchmarks.training import benchmark_training
from score.config import load_profile, resolve_settings
from score.methods.base import Method
from score.runtime import Runtime

BENCHMARKS = {
    "training": benchmark_training,
    "parts": benchmark_step_parts,
    "embedding": benchmark_embedding,
    "ranking": benchmark_ranking,
    "searching": benchmark_search,
    "order1": benchmark_order1,
}
"""The benchmark function for each ROW argument. All have the same signature."""
DEFAULT_ROWS = [row for row in BENCHMARKS if row != "order1"]


def main(argv: list[str] | None = None) -> None:
    """Run the selected benchmarks, each in its own temporary directory, and print their timings.

    Args:
        argv: Command-line arguments, or None for `sys.argv[1:]`.
    """
    parser = argparse.ArgumentParser("python -m benchmarks", description="Time this package against its baselines.")
    parser.add_argument("rows", nargs="*", metavar="ROW", help=f"{', '.join(BENCHMARKS)} (default: all but order1)")
    parser.add_argument("--profile", default="paper")
    parser.add_argument("--set", nargs="+", action="extend", default=[], metavar="KEY=VALUE")
    parser.add_argument("--rounds", type=int, default=5)
    args = parser.parse_args(argv)
    if unknown_rows := set(args.rows) - set(BENCHMARKS):
        parser.error(f"unknown row {unknown_rows.pop()}; choose from {', '.join(BENCHMARKS)}")

    overrides = {"weights": "none"} | dict(pair.split("=", 1) for pair in args.set)
    settings, _ = resolve_settings(load_profile(args.profile), overrides, Method)
    runtime = Runtime.from_settings(settings.device, settings.precision, settings.compile)
    runtime = runtime.select_convolutions(settings.winograd, settings.precision)
    if args.profile.startswith("paper"):
        # The real stages of these profiles are long enough to compile, although the benchmark is not.
        runtime = replace(runtime, compile="always" if runtime.should_compile(np.inf) else "never")
    print(f"{runtime.describe()}; torch {torch.__version__}; compile={runtime.compile}")
    print(f"{settings.backbone} at {settings.height} x {settings.width}; synthetic images; {args.rounds} rounds")

    if settings.deterministic:
        os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
    torch.backends.cudnn.benchmark = not settings.deterministic
    torch.use_deterministic_algorithms(settings.deterministic)
    for row in args.rows or DEFAULT_ROWS:
        with tempfile.TemporaryDirectory() as directory:
            BENCHMARKS[row](Path(directory), settings, runtime, args.rounds)


if __name__ == "__main__":
    main()
