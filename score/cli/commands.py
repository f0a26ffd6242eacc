"""One function per subcommand. Each imports its dependencies when it runs, so that startup is fast."""

import argparse
from collections.abc import Sequence
from typing import Any

from score.errors import ScoreError

TRAIN_ARGUMENTS = ("method", "profile", "data", "unseen", "after", "store", "out")
"""The options of `train` that are parameters of `score.train`, not settings."""
PHOTO_SOURCE_HELP = {
    "market": "Market-1501, for market-changed and market-swapped",
    "ward": "WARD, for ward-changed and ward-swapped",
    "cuhk03": "crops of CUHK03's first camera pair, for cuhk03-part",
    "caviar": "CAVIAR4REID, for the optional test set caviar",
    "pku": "PKU-Reid, for the optional test set pku-part",
}


def parse_settings(assignments: Sequence[str]) -> dict[str, Any]:
    """Parse the KEY=VALUE arguments of `--set`. The values remain strings."""
    overrides = {}
    for assignment in assignments:
        name, separator, value = assignment.partition("=")
        if not separator:
            raise ScoreError(f"--set takes KEY=VALUE, not {assignment!r}. For example: --set seed=1")
        if name in TRAIN_ARGUMENTS:
            raise ScoreError(f"--set {assignment}: {name} is not a setting. Use --{name} instead.")
        overrides[name] = value
    return overrides


def get_encoder_options(args: argparse.Namespace) -> dict[str, Any]:
    """Return the keyword arguments that select how an inference command loads its encoder."""
    return {"device": args.device, "method": args.method, "precision": args.precision}


def run_train(args: argparse.Namespace) -> None:
    arguments = {name: getattr(args, name) for name in TRAIN_ARGUMENTS}
    overrides = parse_settings(args.set)  # before the slow import, so that a typo fails at once
    from score.runs.runner import train

    print(train(**arguments, **overrides))


def run_show(args: argparse.Namespace) -> None:
    from score.runs.printing import format_cmc
    from score.runs.results import load_run

    run = load_run(args.run)
    print(run)
    if args.cmc and len(run.scores("last")):
        print(format_cmc(run.compute_cmc(args.cmc)))


def run_compare(args: argparse.Namespace) -> None:
    from score.runs.comparison import build_comparison

    comparison, notes = build_comparison(args.runs, args.against)
    coverage = comparison.covers[0]
    print(f"The difference, and its 95% interval over {coverage}.")
    if coverage == "people only":
        print("The interval omits the variance between seeds. To include it, pass two or more runs on each side.")
    if "postprocessing" in comparison:
        print(f"Both sides are evaluated with {comparison.pop('postprocessing')[0]}.")
    print(comparison.drop(columns="covers").to_string(index=False, float_format="{:.1f}".format))
    for note in notes:
        print(note)


def run_settings(args: argparse.Namespace) -> None:
    from score.methods.listing import list_settings

    for name, value, description in list_settings(args.method, args.profile):
        assignment = f"{name}={value}"
        print(f"{assignment:<32} {description}")


def run_evaluate(args: argparse.Namespace) -> None:
    from score.runs.encoder_evaluation import evaluate_encoder
    from score.runs.printing import format_cmc, format_scores
    from score.runs.results import METRICS, tabulate_cmc

    options = {"profile": args.profile, "rerank": args.rerank, "camera_centering": args.camera_centering, "cmc": True}
    options |= get_encoder_options(args)
    scores = evaluate_encoder(args.encoder, args.data, store=args.store, split_seed=args.split_seed, **options)
    print(format_scores(scores, ["dataset", "protocol", *METRICS]))
    if args.cmc:
        print(format_cmc(tabulate_cmc(scores, args.cmc)))


def run_index(args: argparse.Namespace) -> None:
    from score.retrieval.indexing import index

    num_images = index(args.encoder, args.gallery, args.out, identities=args.identities, **get_encoder_options(args))
    print(f"{args.out} holds {num_images:,} images.")


def run_identify(args: argparse.Namespace) -> None:
    from score.retrieval.identification import identify

    query = {path: path for path in args.query} if args.tracklets else args.query
    table = identify(args.encoder, query, args.gallery, args.false_accept_rate, **get_encoder_options(args))
    print(table.to_string(index=False, na_rep="-", float_format="{:.3f}".format))


def run_remove(args: argparse.Namespace) -> None:
    from score.retrieval.indexing import remove_from_index

    print(f"Erased {remove_from_index(args.index, args.identities, args.names):,} images from {args.index}.")


def run_search(args: argparse.Namespace) -> None:
    from score.retrieval.searching import search

    matches = search(args.encoder, args.query, args.gallery, args.top, args.out, **get_encoder_options(args))
    if args.out:
        num_queries = matches["query"].nunique()
        print(f"Wrote the matches of {num_queries} queries to {args.out / 'matches.csv'} and matches.png beside it.")
    else:
        print(matches.to_string(index=False, float_format="{:.3f}".format))


def run_export(args: argparse.Namespace) -> None:
    from score.export import export_onnx

    difference = export_onnx(args.encoder, args.out, args.method, args.input_type)
    print(f"Wrote {args.out}. Its features differ from PyTorch's by at most {difference:.1e}.")


def run_store(args: argparse.Namespace) -> None:
    from score.cache.pruning import inspect_store

    inspect_store(args.store, args.prune, args.yes, args.forget)


def run_photo_stream(args: argparse.Namespace) -> None:
    from score.data.photo_stream.builder import build_datasets
    from score.data_manager.sources import get_raw_directory

    source_directories = {name: getattr(args, name) for name in PHOTO_SOURCE_HELP if getattr(args, name)}
    build_datasets(source_directories, args.out or get_raw_directory())
