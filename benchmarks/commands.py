"""Time each feature from the shell and from Python: `python -m benchmarks.commands` prints rows of docs/timings.csv.

The images are synthetic and the weights are random. A shell time is that of a new process. A Python time is that of a
call in a running process, which includes loading the encoder from its file.
"""

import argparse
import csv
import io
import os
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from contextlib import chdir, redirect_stderr, redirect_stdout
from functools import partial
from pathlib import Path
from statistics import median
from typing import NamedTuple

from PIL import Image

import score
from benchmarks.galleries import write_index, write_model
from benchmarks.timing import Workload, time_calls
from benchmarks.workload import render_base_images, write_dataset
from score.cache.store import Store
from score.cli.parser import build_parser
from score.config import Settings, load_profile
from score.data_manager.manager import DataManager
from score.explorer.clothes import measure_clothes_shares
from score.runs.results import Run
from score.runtime import Runtime
from score.source_snapshot import PACKAGE_DIRECTORY

TABLE = "features"
ENCODERS = {"resnet": ("resnet18", 128, 64), "vit": ("vit_small_patch14_dinov2", 182, 70)}
"""By directory name, the backbone, height and width of `photo` and of `own-photos`."""
IMAGE_COUNTS = {"small": 20, "medium": 200, "large": 1000}
ROW_COUNTS = {"small": 1000, "large": 100_000}
MAX_SECONDS_TO_REPEAT = 3
"""A case is not repeated once its rounds have taken this long in total."""


class Case(NamedTuple):
    """One row of the table.

    Attributes:
        label: The row's label.
        command: The arguments of `python -m score`, which write only below `out`. None if there is no such command.
        function: The Python call of a feature without a command.
    """

    label: str
    command: str | None
    function: Workload | None = None


def write_inputs() -> Run:
    """Write every input into the working directory, and return one of the two trained runs."""
    runtime = Runtime.from_settings("cpu", "float32")
    for name, (backbone, height, width) in ENCODERS.items():
        Path(name).mkdir()
        dim = write_model(Path(name), Settings(backbone=backbone, height=height, width=width, weights="none"), runtime)
        for size, row_count in ROW_COUNTS.items():
            if name == "resnet" or size == "small":
                write_index(Path(f"{name}-{size}.index"), row_count, dim)
    for size, image_count in IMAGE_COUNTS.items():
        query_count = image_count // 5
        write_dataset(Path(), size, 0, 0, max(2, image_count // 20), query_count, image_count - query_count)

    Path("ward").mkdir()
    images = render_base_images()
    for index in range(IMAGE_COUNTS["medium"]):
        filename = f"{31 + index // 3 % 10:04d}{1 + index % 3:04d}{index:04d}.png"
        Image.fromarray(images[index % len(images)]).save(Path("ward", filename))
    runs = [score.train(name, "smoke", store="store", out=name, device="cpu") for name in ("score", "sft")]
    return runs[0]


def reset_output_directory() -> None:
    """Replace `out` by a directory with only an index to append to, and the photo datasets that are not timed."""
    shutil.rmtree("out", ignore_errors=True)
    for name in ("market-changed", "market-swapped", "cuhk03-part"):
        Path("out", name).mkdir(parents=True)
        Path("out", name, "manifest.csv").touch()
    shutil.copy("resnet-small.index", "out/existing.index")


def check_dataset(path: str) -> None:
    """Read, decode and validate a dataset, as `train` and `evaluate` do before they start."""
    data_manager, settings = DataManager(Store("out/store")), Settings(height=128, width=64)
    data_manager.validate([], data_manager.open_datasets([path], load_profile("demo"), settings), settings.size)


def iter_cases(run: Run) -> Iterator[Case]:
    """Yield the cases. Their paths are those of `write_inputs`."""
    small, medium, large = (f"{count:,} images" for count in IMAGE_COUNTS.values())
    few_rows, many_rows = (f"{count:,} rows" for count in ROW_COUNTS.values())
    query = "small/query0.jpg"
    for name, label in {"resnet": "ResNet-18", "vit": "ViT-S"}.items():
        for command in ("search", "identify"):
            arguments = f"{command} {name} --query {query} --gallery {name}-small.index"
            yield Case(f"`{command}`, one image in {few_rows}, {label}", arguments)
    for command in ("search", "identify"):
        arguments = f"{command} resnet --query {query} --gallery resnet-large.index"
        yield Case(f"`{command}`, one image in {many_rows}", arguments)
    arguments = "search resnet --query medium --gallery resnet-large.index --out out/matches"
    yield Case(f"`search`, {medium} in {many_rows}, with a contact sheet", arguments)

    yield Case(f"`index`, {small}", "index resnet --gallery small --out out/new.index")
    yield Case(f"`index`, {large}", "index resnet --gallery large --out out/new.index")
    yield Case(
        f"`index`, appending one image to {few_rows}", f"index resnet --gallery {query} --out out/existing.index"
    )
    for precision in ("float32", "int8"):
        arguments = f"index vit --gallery medium --out out/new.index --precision {precision}"
        yield Case(f"`index`, {medium}, ViT-S in {precision}", arguments)

    yield Case(f"`evaluate`, {small}", "evaluate resnet --store out/store --data small")
    arguments = "evaluate resnet --store out/store --data large"
    yield Case(f"`evaluate`, {large}", arguments)
    yield Case("The same with `--rerank --camera-centering`", f"{arguments} --rerank --camera-centering")
    yield Case("`export`", "export resnet --out out/model.onnx")
    yield Case("`show`, a `smoke` run", "show score")
    yield Case("`compare`, two `smoke` runs", "compare score --against sft")
    arguments = "photo-stream --market unused --cuhk03 unused --ward ward --out out"
    yield Case(f"`photo-stream`, two datasets from {medium}", arguments)
    yield Case(f"Checking a dataset of {small}", None, partial(check_dataset, "small"))
    yield Case(f"Checking a dataset of {large}", None, partial(check_dataset, "large"))
    dataset_name = run.results.dataset.iloc[0]
    yield Case("Saliency of a `smoke` test set", None, partial(measure_clothes_shares, run, 1, dataset_name))


def run_python(*arguments: str) -> None:
    """Run a new interpreter that imports the same `score` as this one, or raise with its error output."""
    environment = os.environ | {"PYTHONPATH": str(PACKAGE_DIRECTORY.parent)}
    process = subprocess.run([sys.executable, *arguments], env=environment, capture_output=True, text=True)
    if process.returncode:
        raise RuntimeError(f"python {' '.join(arguments)} failed:\n{process.stderr}")


def call_command(command: str) -> None:
    """Call the Python function of a command in this process."""
    args = build_parser().parse_args(command.split())
    args.command(args)


def call_quietly[Result](function: Callable[[], Result]) -> Result:
    with redirect_stdout(io.StringIO()), redirect_stderr(io.StringIO()):
        return function()


def measure_duration(workload: Workload, num_rounds: int) -> str:
    """Return the median duration of up to `num_rounds` calls, formatted for the table."""
    durations: list[float] = []
    while len(durations) < num_rounds and sum(durations) < MAX_SECONDS_TO_REPEAT:
        reset_output_directory()
        durations.append(time_calls(partial(call_quietly, workload)))
    return f"{median(durations):.2f} s"


def main(argv: list[str] | None = None) -> None:
    """Print a CSV row for each case and interface.

    Args:
        argv: Command-line arguments, or None for `sys.argv[1:]`.
    """
    parser = argparse.ArgumentParser("python -m benchmarks.commands", description="Time each feature.")
    parser.add_argument("--rounds", type=int, default=3, help="the most measurements per case (default: 3)")
    num_rounds = parser.parse_args(argv).rounds
    writer = csv.writer(sys.stdout, lineterminator="\n")

    def print_row(label: str, column: str, workload: Workload) -> None:
        writer.writerow([TABLE, label, column, measure_duration(workload, num_rounds)])
        sys.stdout.flush()

    with tempfile.TemporaryDirectory() as directory, chdir(directory):
        run = call_quietly(write_inputs)
        writer.writerow(["table", "row", "column", "value"])
        print_row('`python -c "import torch"`', "Shell", partial(run_python, "-c", "import torch"))
        for label, command, function in iter_cases(run):
            if command:
                print_row(label, "Shell", partial(run_python, "-m", "score", *command.split()))
            print_row(label, "Python", function or partial(call_command, command))


if __name__ == "__main__":
    main()
