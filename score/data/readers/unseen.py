"""Readers for the seven test-only datasets of Unseen-Avg.

The random splits that the literature uses are unpublished, so these readers generate theirs from `split_seed`.
"""

from collections.abc import Iterable
from itertools import groupby
from pathlib import Path

import numpy as np

from score.data.readers.layout import Benchmark, Reader, ReaderOptions, Row, has_matching_images, parse_filenames

VIPER_PATTERN = r"(\d{3})_\d+\.bmp"
PRID_PATTERN = r"person_(\d+)"
GRID_PATTERN = r"(\d+)_(\d+)_"
NUMBERED_PATTERN = r"(\d{4})(\d{3})\."
PAIR_PATTERN = r"(\d+)_(\d+)"
PRID_NUM_SHARED_IDENTITIES = 200
DOWNLOAD_SOURCE = "its authors; https://kaiyangzhou.github.io/deep-person-reid/datasets.html lists the links"


def sample_test_identities(identities: Iterable[str], options: ReaderOptions) -> set[str]:
    """Return a random half of the distinct identities, rounded up."""
    shuffled = np.random.default_rng(options.split_seed).permutation(sorted(set(identities)))
    return set(shuffled[len(shuffled) // 2 :].tolist())


def read_two_cameras(query_directory: Path, gallery_directory: Path, pattern: str) -> list[Row]:
    """Read camera a as the queries and camera b as the gallery. The group of `pattern` is the identity."""
    rows = []
    for directory, camera, split in [(query_directory, "a", "query"), (gallery_directory, "b", "gallery")]:
        for path, identity in parse_filenames(directory, pattern):
            rows.append((path, identity, camera, "", split))
    return rows


def read_viper(root: Path, options: ReaderOptions) -> list[Row]:
    """Read VIPeR. Images at the same index in its two sorted directories show the same identity."""
    rows = []
    for camera, split in [("a", "query"), ("b", "gallery")]:
        for index, (path, _) in enumerate(parse_filenames(root / f"cam_{camera}", VIPER_PATTERN)):
            rows.append((path, f"{index:03d}", camera, "", split))
    test_identities = sample_test_identities((identity for _, identity, *_ in rows), options)
    return [row for row in rows if row[1] in test_identities]


def read_prid2011(root: Path, options: ReaderOptions) -> list[Row]:
    """Read PRID2011. Only identities 1-200 appear in both cameras; the others of camera b are distractors."""
    rows = read_two_cameras(root / "single_shot/cam_a", root / "single_shot/cam_b", PRID_PATTERN)
    shared_identities = [identity for _, identity, *_ in rows if int(identity) <= PRID_NUM_SHARED_IDENTITIES]
    test_identities = sample_test_identities(shared_identities, options)
    test_rows = []
    for path, identity, camera, outfit, split in rows:
        is_distractor = split == "gallery" and int(identity) > PRID_NUM_SHARED_IDENTITIES
        if identity in test_identities or is_distractor:
            test_rows.append((path, identity, camera, outfit, split))
    return test_rows


def read_grid(root: Path, options: ReaderOptions) -> list[Row]:
    """Read the first published partition of GRID. Its distractors all have identity 0."""
    from scipy.io import loadmat

    partitions = loadmat(root / "features_and_partitions.mat")["trainIdxAll"]
    train_identities = set(partitions[0, 0][0, 0][2].ravel().tolist())
    rows = []
    for directory_name, split in [("probe", "query"), ("gallery", "gallery")]:
        for path, identity, camera in parse_filenames(root / directory_name, GRID_PATTERN):
            if int(identity) not in train_identities:
                rows.append((path, identity, camera, "", split))
    return rows


def read_ilids(root: Path, options: ReaderOptions) -> list[Row]:
    """Read i-LIDS, with a random query and gallery image per test identity. The image number is the camera label."""
    images = parse_filenames(root / "Persons", NUMBERED_PATTERN)
    test_identities = sample_test_identities((identity for _, identity, _ in images), options)
    rng = np.random.default_rng(options.split_seed)
    rows = []
    for identity, identity_images in groupby(images, key=lambda image: image[1]):
        if identity in test_identities:
            shuffled = rng.permutation(list(identity_images)).tolist()
            for (path, _, image_number), split in zip(shuffled, ("query", "gallery"), strict=False):
                rows.append((path, identity, image_number, "", split))
    return rows


def read_cuhk01(root: Path, options: ReaderOptions) -> list[Row]:
    """Read CUHK01. An identity's first two images are from the query camera, and the others from the gallery's."""
    images = parse_filenames(root / "campus", NUMBERED_PATTERN)
    test_identities = sample_test_identities((identity for _, identity, _ in images), options)
    rows = []
    for path, identity, image_number in images:
        if identity in test_identities:
            camera, split = ("a", "query") if int(image_number) <= 2 else ("b", "gallery")
            rows.append((path, identity, camera, "", split))
    return rows


def read_cuhk02(root: Path, options: ReaderOptions) -> list[Row]:
    """Read the fifth camera pair of CUHK02."""
    return read_two_cameras(root / "P5/cam1", root / "P5/cam2", r"(\d+)_")


def read_sensereid(root: Path, options: ReaderOptions) -> list[Row]:
    """Read SenseReID with its published split."""
    rows = []
    for directory_name, split in [("test_probe", "query"), ("test_gallery", "gallery")]:
        for path, identity, camera in parse_filenames(root / directory_name, PAIR_PATTERN):
            rows.append((path, identity, camera, "", split))
    return rows


def define_unseen_benchmark(
    name: str, title: str, marker_path: str, pattern: str, reader: Reader, test_sizes: tuple[int, int]
) -> Benchmark:
    """Define a benchmark that has no training set.

    Args:
        name: The name in profiles and results.
        title: The name in messages.
        marker_path: A file or directory, relative to the dataset's root, that identifies the layout.
        pattern: If not empty, `marker_path` must be a directory of images whose names match this.
        reader: The function that reads it.
        test_sizes: The numbers of query and gallery images.

    Returns:
        The benchmark.
    """

    def matches_layout(root: Path) -> bool:
        return has_matching_images(root / marker_path, pattern) if pattern else (root / marker_path).exists()

    return Benchmark(
        name=name,
        title=title,
        matches_layout=matches_layout,
        read=reader,
        download_source=DOWNLOAD_SOURCE,
        expected_layout=f"{title}/{marker_path}",
        sizes=((0, *test_sizes),),
        is_split_generated=reader in (read_viper, read_prid2011, read_ilids, read_cuhk01),
    )


UNSEEN_BENCHMARKS = [
    define_unseen_benchmark("viper", "VIPeR", "cam_a", VIPER_PATTERN, read_viper, (316, 316)),
    define_unseen_benchmark("prid2011", "PRID2011", "single_shot/cam_a", PRID_PATTERN, read_prid2011, (100, 649)),
    define_unseen_benchmark("grid", "GRID", "features_and_partitions.mat", "", read_grid, (125, 900)),
    define_unseen_benchmark("ilids", "i-LIDS", "Persons", NUMBERED_PATTERN, read_ilids, (60, 60)),
    define_unseen_benchmark("cuhk01", "CUHK01", "campus", NUMBERED_PATTERN, read_cuhk01, (972, 972)),
    define_unseen_benchmark("cuhk02", "CUHK02", "P5/cam1", "", read_cuhk02, (478, 478)),
    define_unseen_benchmark("sensereid", "SenseReID", "test_probe", "", read_sensereid, (1040, 3388)),
]
