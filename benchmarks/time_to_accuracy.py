"""Time a cold start to the paper's first-stage accuracy on Market-1501, beside the conventional pipeline.

Each pipeline is a new process with an empty cache, so its time includes imports, decoding, training and evaluation.
"""

import argparse
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from score.runs.results import load_run

PROFILE = "first-stage"
TARGET_MAP = 74.5
"""What the paper's recipe reaches with 500 training identities; see docs/results.md."""


def run_module(module: str, arguments: list[str]) -> tuple[float, str]:
    """Run `python -m module` to completion, and return its duration in seconds and its standard output."""
    start_time = time.perf_counter()
    process = subprocess.run([sys.executable, "-m", module, *arguments], stdout=subprocess.PIPE, text=True)
    if process.returncode:
        sys.exit(f"error: python -m {module} failed with exit code {process.returncode}.")
    return time.perf_counter() - start_time, process.stdout


def measure_score(arguments: list[str]) -> tuple[float, float]:
    """Return the seconds and the mAP of `python -m score train`, which also saves the run."""
    with tempfile.TemporaryDirectory() as directory:
        output_directory = Path(directory) / "run"
        paths = ["--store", str(Path(directory) / "store"), "--out", str(output_directory)]
        seconds, _ = run_module("score", ["train", *paths, *arguments])
        return seconds, float(load_run(output_directory).scores("last").mAP.iloc[0])


def measure_conventional(arguments: list[str]) -> tuple[float, float]:
    """Return the seconds and the mAP of the same recipe in the conventional pipeline."""
    seconds, output = run_module("benchmarks.conventional_run", arguments)
    return seconds, float(output.splitlines()[-1])


PIPELINES = {"score": measure_score, "conventional": measure_conventional}


def main(argv: list[str] | None = None) -> None:
    """Run each pipeline once per seed, and print its time and its mAP.

    Args:
        argv: Command-line arguments, or None for `sys.argv[1:]`.
    """
    parser = argparse.ArgumentParser("python -m benchmarks.time_to_accuracy", description=__doc__)
    parser.add_argument("market", help="the directory of Market-1501")
    parser.add_argument("--pipelines", nargs="+", choices=PIPELINES, default=list(PIPELINES))
    parser.add_argument("--seeds", nargs="+", type=int, default=[0])
    parser.add_argument("--set", nargs="+", action="extend", default=[], metavar="KEY=VALUE")
    args = parser.parse_args(argv)

    for seed in args.seeds:
        arguments = ["--profile", PROFILE, "--data", args.market, "--set", f"seed={seed}", *args.set]
        for name in args.pipelines:
            seconds, mean_ap = PIPELINES[name](arguments)
            verdict = "reaches" if mean_ap >= TARGET_MAP else "misses"
            print(f"{name}, seed {seed}: {seconds:.1f} s, {mean_ap:.1f} mAP, which {verdict} {TARGET_MAP}", flush=True)


if __name__ == "__main__":
    main()
