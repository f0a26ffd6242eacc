"""Resolve a profile's dataset names, or a user's paths, to datasets."""

from collections.abc import Sequence
from dataclasses import replace
from os import PathLike
from pathlib import Path

from score.cache.store import Store
from score.cache.synthetic import build_synthetic_dataset
from score.config import Profile
from score.data.dataset import SYNTHETIC_DATA, USER_DATA, Dataset, Source
from score.data.loading import (
    BENCHMARKS_BY_NAME,
    PHOTO_DATASET_SIZES,
    PHOTO_TEST_SET_OPTIONS,
    find_datasets,
    open_dataset,
)
from score.data.readers.layout import ReaderOptions
from score.data.synthetic.domains import DOMAINS
from score.errors import ScoreError
from score.io.paths import find_project_root, resolve_user_path


def as_source_list(sources: Sequence[Source] | Source) -> list[Source]:
    """Return one name or path, or a sequence of them, as a list."""
    return [sources] if isinstance(sources, str | PathLike) else list(sources)


def get_raw_directory() -> Path:
    """Return the project's data/raw, in which datasets are looked up by name."""
    return find_project_root() / "data" / "raw"


def find_installed(name: str) -> list[Path]:
    """Return the directories in data/raw with the layout of the benchmark `name`, or with that name and a manifest."""
    raw_directory = get_raw_directory()
    if not raw_directory.is_dir():
        return []
    roots = []
    for root, benchmark in find_datasets(raw_directory, depth=4):
        dataset_name = benchmark.name if benchmark else root.name
        if dataset_name == name:
            roots.append(root)
    return roots


def is_known_name(source: Source) -> bool:
    """Return whether `source` is the name of a synthetic domain, a benchmark or a photo-stream dataset."""
    return isinstance(source, str) and source in (*DOMAINS, *BENCHMARKS_BY_NAME, *PHOTO_DATASET_SIZES)


def is_synthetic(source: Source, store: Store) -> bool:
    """Return whether `source` is the name of a synthetic domain, or a path in the cache's synthetic datasets."""
    return source in DOMAINS or store.synthetic in resolve_user_path(source).absolute().parents


def filter_available(names: Sequence[str]) -> list[str]:
    """Drop the benchmarks and photo test sets that are not installed. A wrong path is kept, to be reported later."""
    optional_names = (*BENCHMARKS_BY_NAME, *PHOTO_TEST_SET_OPTIONS)
    return [name for name in names if name not in optional_names or find_installed(name)]


def is_present(source: Source) -> bool:
    """Return whether a dataset is synthetic, at the path `source`, or in data/raw under that name."""
    return source in DOMAINS or resolve_user_path(source).exists() or bool(find_installed(str(source)))


def describe_missing_dataset(name: str) -> str:
    """Return an error message that says where to obtain a dataset and where it is expected."""
    raw_directory = get_raw_directory()
    if benchmark := BENCHMARKS_BY_NAME.get(name):
        expected_path = raw_directory / benchmark.expected_layout
        return f"{benchmark.title} is missing.\n  Source: {benchmark.download_source}\n  Expected: {expected_path}"
    if name in PHOTO_DATASET_SIZES:
        condition = f" when given `{PHOTO_TEST_SET_OPTIONS[name]} DIR`" if name in PHOTO_TEST_SET_OPTIONS else ""
        return (
            f"{name} is missing.\n  Source: `python -m score photo-stream` builds it{condition}; see docs/data.md\n"
            f"  Expected: {raw_directory}/{name}/manifest.csv"
        )
    return (
        f"There is no dataset at {name}: no such file or directory, and no dataset of that name in {raw_directory}. "
        "Check the path or the name."
    )


def open_installed(name: str, options: ReaderOptions) -> Dataset:
    """Open the only complete copy of the dataset `name` in data/raw."""
    copies = [open_dataset(root, options) for root in find_installed(name)]
    if not copies:
        raise ScoreError(describe_missing_dataset(name))
    # An incomplete copy of a known dataset is opened as user data.
    complete_copies = [dataset for dataset in copies if dataset.source_type != USER_DATA or not is_known_name(name)]
    if not complete_copies:
        raise ScoreError(
            f"{copies[0].origin} is not a complete copy of {name}: it has {len(copies[0].table):,} images. "
            "Complete it, or pass its path to use it under its own name."
        )
    if len(complete_copies) > 1:
        origins = ", ".join(str(dataset.origin) for dataset in complete_copies)
        raise ScoreError(f"{name} is installed {len(complete_copies)} times. Keep one of: {origins}.")
    return complete_copies[0]


def open_source(source: Source, profile: Profile, options: ReaderOptions, store: Store) -> Dataset:
    """Open a dataset by name or path.

    Args:
        source: A synthetic domain, the name of a dataset in data/raw, or a path, which may be relative to the working
            directory or to the project's root. An installed dataset with a known name takes precedence over a
            directory of the same name.
        profile: The profile, which sets the size of synthetic datasets.
        options: The reader's options.
        store: The cache, which holds the synthetic datasets.

    Returns:
        The dataset, before `Dataset.apply_settings`.
    """
    if isinstance(source, str) and source in DOMAINS:
        directory = build_synthetic_dataset(source, profile.synthetic_people or 100, store)
        return replace(open_dataset(directory, options), source_type=SYNTHETIC_DATA)

    path = resolve_user_path(source)
    if isinstance(source, str) and (not path.exists() or (is_known_name(source) and find_installed(source))):
        return open_installed(source, options)
    dataset = open_dataset(path, options)
    return replace(dataset, source_type=SYNTHETIC_DATA) if is_synthetic(dataset.origin, store) else dataset
