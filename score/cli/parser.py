"""The subcommands' arguments and help texts."""

import argparse
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from score.cli import commands


def parse_rank(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not a rank. Give an integer of at least 1.")
    return int(text)


MULTIPLE_VALUES: dict[str, Any] = {"nargs": "+", "action": "extend"}
SHARED_ARGUMENTS: dict[str, dict[str, Any]] = {
    "encoder": {"type": Path, "help": "a run's directory, or an encoder.safetensors file"},
    "--method": {"metavar": "FILE.py:CLASS", "help": "the method's class, if it modified the network"},
    "--profile": {
        "help": "the preset of datasets and settings: own-photos (the default with --data of real images), "
        "demo (the default otherwise), smoke, first-stage, photo, photo-vit, photo-r50, "
        "photo-swapped, photo-vit-swapped, photo-reduced, photo-reduced-swapped, paper, paper-vit, or a custom profile"
    },
    "--store": {
        "type": Path,
        "metavar": "DIR",
        "help": "the cache directory for finished stages and decoded images (default: data/store)",
    },
    "--cmc": {"type": parse_rank, "metavar": "RANK", "help": "also print the CMC curves, up to this rank"},
    "--device": {"default": "auto", "help": "auto (default), cpu, cuda or cuda:N"},
    "--precision": {
        "default": "auto",
        "help": "auto (default), float32, bfloat16, float16, or int8, which is faster for a transformer on a CPU",
    },
}
METHOD_HELP = (
    "score, score-released, score-plus, sft, joint, a baseline's name, or FILE.py:CLASS "
    "(default: score-plus under own-photos, else score)"
)


def build_parser() -> argparse.ArgumentParser:
    """Build the parser. It sets `command` to the function that runs the selected subcommand."""
    parser = argparse.ArgumentParser("python -m score", description="Cloth-hybrid lifelong person re-identification.")
    subparsers = parser.add_subparsers(required=True, metavar="COMMAND")

    def add_command(
        name: str, handler: Callable[[argparse.Namespace], None], summary: str, shared_arguments: Sequence[str] = ()
    ) -> argparse.ArgumentParser:
        subparser = subparsers.add_parser(name, help=summary, description=summary)
        subparser.set_defaults(command=handler)
        for argument in shared_arguments:
            subparser.add_argument(argument, **SHARED_ARGUMENTS[argument])
        return subparser

    train = add_command(
        "train",
        commands.run_train,
        "train a method on a sequence of datasets and print its metrics",
        ["--profile", "--store"],
    )
    train.add_argument("--method", help=METHOD_HELP)
    train.add_argument(
        "--data", **MULTIPLE_VALUES, metavar="PATH", help="the training datasets, in order (default: the profile's)"
    )
    train.add_argument("--unseen", **MULTIPLE_VALUES, default=[], metavar="PATH", help="test-only datasets")
    train.add_argument("--after", type=Path, metavar="RUN", help="a finished run to continue with --data")
    train.add_argument(
        "--set", **MULTIPLE_VALUES, default=[], metavar="KEY=VALUE", help="override settings, such as seed=1"
    )
    train.add_argument(
        "--out", type=Path, required=True, metavar="DIR", help="the output directory for the results and the encoder"
    )

    show = add_command("show", commands.run_show, "print a finished run's metrics", ["--cmc"])
    show.add_argument("run", type=Path, help="the run's directory")

    compare = add_command(
        "compare", commands.run_compare, "print the difference between two methods, with its interval"
    )
    compare.add_argument("runs", nargs="+", type=Path, metavar="RUN", help="one method's runs, one per seed")
    compare.add_argument(
        "--against",
        **MULTIPLE_VALUES,
        type=Path,
        required=True,
        metavar="RUN",
        help="the baseline's runs, one per seed",
    )

    settings = add_command(
        "settings", commands.run_settings, "list the trainer's and a method's settings under a profile", ["--profile"]
    )
    settings.add_argument("--method", help=METHOD_HELP)

    inference_arguments = ["encoder", "--method", "--device", "--precision"]
    evaluate = add_command(
        "evaluate", commands.run_evaluate, "evaluate an encoder on datasets", [*inference_arguments, "--store", "--cmc"]
    )
    evaluate.add_argument("--data", **MULTIPLE_VALUES, required=True, metavar="PATH", help="the test datasets")
    evaluate.add_argument(
        "--split-seed", type=int, help="the seed that splits a dataset without a split (default: the encoder's)"
    )
    evaluate.add_argument("--profile", help="the profile that sets the size of synthetic datasets (default: the run's)")
    evaluate.add_argument("--rerank", action="store_true", help="apply k-reciprocal re-ranking")
    evaluate.add_argument("--camera-centering", action="store_true", help="subtract each camera's mean feature")

    index = add_command(
        "index", commands.run_index, "embed a gallery into an index for this model and later ones", inference_arguments
    )
    index.add_argument(
        "--gallery", **MULTIPLE_VALUES, required=True, metavar="PATH", help="image files, directories or manifests"
    )
    labels = index.add_mutually_exclusive_group()
    labels.add_argument(
        "--identities",
        action="store_true",
        help="label the images from each directory's manifest.csv, or else by the names of its subdirectories",
    )
    labels.add_argument("--identity", dest="identities", metavar="LABEL", help="give all the images this identity")
    index.add_argument("--out", type=Path, required=True, metavar="FILE", help="the .index file to create or append to")

    identify = add_command(
        "identify",
        commands.run_identify,
        "print each query's identity in an index, or - for a stranger",
        inference_arguments,
    )
    identify.add_argument(
        "--query", **MULTIPLE_VALUES, required=True, metavar="PATH", help="image files or directories"
    )
    identify.add_argument("--gallery", type=Path, required=True, metavar="FILE", help="an index with identities")
    identify.add_argument("--tracklets", action="store_true", help="treat each directory in --query as one query")
    identify.add_argument(
        "--false-accept-rate",
        type=float,
        default=0.01,
        metavar="RATE",
        help="the tolerated fraction of strangers that get an identity (default: 0.01, which needs 100 identities)",
    )

    remove = add_command("remove", commands.run_remove, "erase identities or images from an index")
    remove.add_argument("index", type=Path, help="the index file")
    remove.add_argument("--identities", **MULTIPLE_VALUES, metavar="LABEL", help="erase all images of these identities")
    remove.add_argument("--names", **MULTIPLE_VALUES, metavar="NAME", help="erase the images with these names or paths")

    search = add_command("search", commands.run_search, "rank a gallery for each query image", inference_arguments)
    search.add_argument("--query", **MULTIPLE_VALUES, required=True, metavar="PATH", help="image files or directories")
    search.add_argument(
        "--gallery", **MULTIPLE_VALUES, required=True, metavar="PATH", help="image files or directories, or one index"
    )
    search.add_argument("--top", type=int, default=10, help="the number of matches per query (default: 10)")
    search.add_argument(
        "--out",
        type=Path,
        metavar="DIR",
        help="the output directory for matches.csv and matches.png (default: print the matches)",
    )

    export = add_command("export", commands.run_export, "export an encoder to ONNX", ["encoder", "--method"])
    export.add_argument("--out", type=Path, required=True, metavar="FILE", help="the ONNX file to write")
    export.add_argument(
        "--input-type",
        choices=["uint8", "float32"],
        default="uint8",
        help="raw pixels (default), or ImageNet-normalized float32, as trackers such as BoxMOT supply",
    )

    store = add_command(
        "store", commands.run_store, "print the cache's disk usage, and prune unreferenced entries", ["--store"]
    )
    store.add_argument(
        "--prune",
        action="store_true",
        help="list the entries that no run refers to, and delete them after confirmation",
    )
    store.add_argument(
        "--forget",
        **MULTIPLE_VALUES,
        default=[],
        metavar="NAME",
        help="first drop the references of runs with these methods or profiles",
    )
    store.add_argument("--yes", action="store_true", help="skip the confirmation")

    photo_stream = add_command(
        "photo-stream", commands.run_photo_stream, "build the photo profiles' stages and test sets from public datasets"
    )
    for name, description in commands.PHOTO_SOURCE_HELP.items():
        is_required = name not in ("caviar", "pku")
        photo_stream.add_argument(f"--{name}", type=Path, required=is_required, metavar="DIR", help=description)
    photo_stream.add_argument("--out", type=Path, metavar="DIR", help="the output directory (default: data/raw)")
    return parser
