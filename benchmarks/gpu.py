"""Run the tests and benchmarks that need a GPU, one suite at a time. A rerun skips the finished suites."""

import argparse
import subprocess
import sys
from pathlib import Path

import torch

SUITE_TIMEOUT = 570
"""In seconds."""
VIT_ARGUMENTS = ["--profile", "paper-vit"]
SUITES = {
    "tests": ["pytest", "-q", "-o", "addopts=", "-p", "no:cacheprovider", "tests/test_gpu.py"],
    "resnet-step": ["benchmarks", "training"],
    "resnet-embedding": ["benchmarks", "embedding"],
    "vit-step": ["benchmarks", "training", *VIT_ARGUMENTS],
    "vit-embedding": ["benchmarks", "embedding", *VIT_ARGUMENTS],
    "deterministic": ["benchmarks", "training", "--set", "deterministic=true"],
    "order1": ["benchmarks", "order1"],
}
"""The arguments of `python -m` for each suite. The `training` benchmarks also report GPU memory."""


def build_arguments(suite: str, on_cpu: bool) -> list[str]:
    """Build a suite's command line.

    Args:
        suite: A key of `SUITES`.
        on_cpu: Whether to run on the CPU with tiny networks, as `--rehearse` does.

    Returns:
        The arguments of `python -m`.
    """
    arguments = SUITES[suite]
    if arguments[0] != "benchmarks":
        return arguments
    if not on_cpu:
        return [*arguments, "--rounds", "3"]
    overrides = ["device=cpu", "epochs=3"]
    if suite.startswith("vit"):
        overrides += ["backbone=test_vit", "height=16", "width=16"]
    return [*arguments, "--rounds", "1", "--profile", "smoke", "--set", *overrides]


def run_suite(arguments: list[str], log_path: Path) -> int:
    """Run a suite in a subprocess, so that it inherits no memory or compiled code from another.

    Args:
        arguments: The arguments of `python -m`.
        log_path: The file that receives stdout and stderr.

    Returns:
        The exit code, or 1 after `SUITE_TIMEOUT`.
    """
    command = [sys.executable, "-u", "-m", *arguments]
    with log_path.open("w") as log_file:
        try:
            return subprocess.run(command, stdout=log_file, stderr=subprocess.STDOUT, timeout=SUITE_TIMEOUT).returncode
        except subprocess.TimeoutExpired:
            log_file.write(f"\nTimed out after {SUITE_TIMEOUT} s.\n")
            return 1


def main(argv: list[str] | None = None) -> None:
    """Run each selected suite that has no report yet, and print all their reports.

    Args:
        argv: Command-line arguments, or None for `sys.argv[1:]`.
    """
    parser = argparse.ArgumentParser("python -m benchmarks.gpu", description=__doc__)
    parser.add_argument("suites", nargs="*", metavar="SUITE", help=f"{', '.join(SUITES)} (default: all)")
    parser.add_argument("--out", type=Path, help="the output directory for the reports (default: build/gpu)")
    parser.add_argument("--rehearse", action="store_true", help="run on the CPU, with tiny networks")
    args = parser.parse_args(argv)
    if unknown_suites := set(args.suites) - set(SUITES):
        parser.error(f"unknown suite {unknown_suites.pop()}; choose from {', '.join(SUITES)}")
    if not args.rehearse and not torch.cuda.is_available():
        sys.exit("error: no GPU is available. Use --rehearse to run the command on the CPU.")

    output_directory = args.out or Path("build/gpu-rehearsal" if args.rehearse else "build/gpu")
    output_directory.mkdir(parents=True, exist_ok=True)
    failed_suites = []
    for suite in args.suites or SUITES:
        report_path = output_directory / f"{suite}.txt"
        log_path = output_directory / f"{suite}.log"
        if not report_path.exists():
            if run_suite(build_arguments(suite, args.rehearse), log_path) == 0:
                log_path.rename(report_path)
            else:
                failed_suites.append(suite)
        output = (log_path if suite in failed_suites else report_path).read_text()
        print(f"== {suite}\n{output}", flush=True)
    if failed_suites:
        sys.exit(f"error: {', '.join(failed_suites)} did not finish. Rerun the command to retry only these suites.")


if __name__ == "__main__":
    main()
