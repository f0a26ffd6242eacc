"""Readers for the training benchmarks, as downloaded. They read file names and split files, never pixels.

Each `read_<benchmark>` is a `Reader`: it takes the dataset's directory and the options, and returns one row per image.
"""

import json
import os
import re
from pathlib import Path, PureWindowsPath

import pandas as pd

from score.data.decoding import MEMBER_SEPARATOR
from score.data.readers.layout import (
    Benchmark,
    ReaderOptions,
    Row,
    count_split_sizes,
    has_matching_images,
    list_subdirectories,
    parse_filenames,
)
from score.errors import ScoreError
from score.labels import JUNK_PATTERN

BOX_DIRECTORIES = {"train": "bounding_box_train", "query": "query", "gallery": "bounding_box_test"}
BOX_PREFIX_PATTERN = r"(0*-0*1|\d+)_c0*(\d+)"
"""The identity, which may be a padded -1, and the camera without leading zeros."""
MARKET_PATTERN = BOX_PREFIX_PATTERN + r"s\d"
DUKE_PATTERN = BOX_PREFIX_PATTERN + r"_f\d"
CUHK03_NP_PATTERN = BOX_PREFIX_PATTERN + r"_\d+\.png"
LTCC_PATTERN = r"(\d+)_(\d+)_c(\d+)_"
CUHK03_BOXES = ("labeled", "detected")
CUHK03_SIZES: dict[tuple[int, ...], str] = {(7368, 1400, 5328): "labeled", (7365, 1400, 5332): "detected"}
PRCC_OUTFIT_BY_CAMERA = {"A": "1", "B": "1", "C": "2"}


def read_box_directories(root: Path, pattern: str) -> list[Row]:
    """Read Market-1501's layout. Identity -1 is junk and is removed; identity 0000 is a distractor and is kept."""
    rows = []
    for split, directory_name in BOX_DIRECTORIES.items():
        for path, identity, camera in parse_filenames(root / directory_name, pattern):
            if not JUNK_PATTERN.fullmatch(identity):
                rows.append((path, identity, camera, "", split))
    return rows


def read_msmt17(root: Path, options: ReaderOptions) -> list[Row]:
    """Read MSMT17 V1 or V2 without its validation list.

    Training and test identities are both numbered from 0, so each label gets a prefix.
    """
    is_v2 = (root / "mask_train_v2").is_dir()
    rows = []
    for split, subset in [("train", "train"), ("query", "test"), ("gallery", "test")]:
        image_directory = root / f"mask_{subset}_v2" if is_v2 else root / subset
        list_path = root / f"list_{split}.txt"
        for line_number, line in enumerate(list_path.read_text(encoding="utf-8-sig").splitlines(), 1):
            if not line.strip():
                continue
            try:
                relative_path, identity_number = line.split()
                camera = str(int(relative_path.split("_")[2]))
                identity = f"{subset}-{int(identity_number):04d}"
            except (ValueError, IndexError) as error:
                raise ScoreError(
                    f"{list_path}, line {line_number}, is {line!r}, not an image path and an identity number. "
                    "Restore the file from the download."
                ) from error
            rows.append((f"{image_directory}{os.sep}{relative_path}", identity, camera, "", split))
    return rows


def read_cuhk03_split(root: Path, box_type: str) -> dict[str, list[str]]:
    """Return the 767/700 protocol's image names by split, from its MAT or JSON file in `root` or its parent."""
    for directory in (root, root.parent):
        mat_path = directory / f"cuhk03_new_protocol_config_{box_type}.mat"
        if mat_path.exists():
            from scipy.io import loadmat

            config = loadmat(mat_path, squeeze_me=True)
            return {split: list(config["filelist"][config[f"{split}_idx"] - 1]) for split in BOX_DIRECTORIES}

        json_path = directory / f"splits_new_{box_type}.json"
        if json_path.exists():
            entries_by_split = json.loads(json_path.read_bytes())[0]
            filenames_by_split = {}
            for split in BOX_DIRECTORIES:
                filenames_by_split[split] = [PureWindowsPath(path).name for path, *_ in entries_by_split[split]]
            return filenames_by_split
    raise ScoreError(
        f"CUHK03 in {root} lacks its split file, cuhk03_new_protocol_config_{box_type}.mat. "
        "Download it into that directory from https://github.com/zhunzhong07/person-re-ranking."
    )


def find_cuhk03_archive(root: Path) -> Path | None:
    """Return the path of `cuhk-03.mat`, or None if there is none."""
    for path in (root / "cuhk-03.mat", root / "cuhk03_release/cuhk-03.mat"):
        if path.exists():
            return path
    return None


def is_cuhk03(root: Path) -> bool:
    """Return whether `root` has one of the layouts that `read_cuhk03` reads."""
    directories = [root, *(root / box_type for box_type in CUHK03_BOXES)]
    return (
        any(has_matching_images(directory / "bounding_box_train", CUHK03_NP_PATTERN) for directory in directories)
        or any((root / f"images_{box_type}").is_dir() for box_type in CUHK03_BOXES)
        or find_cuhk03_archive(root) is not None
    )


def read_cuhk03(root: Path, options: ReaderOptions) -> list[Row]:
    """Read CUHK03 from the CUHK03-NP directories, the extracted images or the raw archive.

    In the last two, an image is named like `1_001_1_01.png`: camera pair, identity within the pair, camera and image
    number. The first two fields together are the identity label.
    """
    box_type = options.cuhk03_boxes
    for directory in (root, root / box_type):
        if (directory / "bounding_box_train").is_dir():
            return read_box_directories(directory, CUHK03_NP_PATTERN)

    image_directory = root / f"images_{box_type}"
    if image_directory.is_dir():
        prefix = f"{image_directory}{os.sep}"
    elif archive_path := find_cuhk03_archive(root):
        prefix = f"{archive_path}{MEMBER_SEPARATOR}{box_type}/"
    else:
        raise ScoreError(
            f"cuhk03_boxes={box_type}, but CUHK03 in {root} has no {box_type} boxes. Add them, or change cuhk03_boxes."
        )
    rows = []
    for split, filenames in read_cuhk03_split(root, box_type).items():
        for filename in sorted(filenames):
            camera_pair, identity_number, camera, _ = filename.split("_")
            rows.append((prefix + filename, f"{camera_pair}_{identity_number}", camera, "", split))
    return rows


def detect_cuhk03_boxes(root: Path, table: pd.DataFrame) -> str:
    """Return which boxes were read, from the split sizes or else from the image paths. Empty if neither tells."""
    split_sizes = count_split_sizes(table)
    if split_sizes in CUHK03_SIZES:
        return CUHK03_SIZES[split_sizes]
    box_types_in_path = re.findall("labeled|detected", table.path.iloc[0]) if len(table) else []
    return box_types_in_path[-1] if box_types_in_path else ""


def read_ltcc(root: Path, options: ReaderOptions) -> list[Row]:
    """Read LTCC, whose file names give the identity, the outfit and the camera."""
    rows = []
    for split, directory_name in [("train", "train"), ("query", "query"), ("gallery", "test")]:
        for path, identity, outfit, camera in parse_filenames(root / directory_name, LTCC_PATTERN):
            rows.append((path, identity, camera, outfit, split))
    return rows


def is_prcc(root: Path) -> bool:
    """Return whether `root` or its `rgb` subdirectory has a test directory for each of PRCC's cameras."""
    for directory in (root, root / "rgb"):
        if all((directory / "test" / camera).is_dir() for camera in PRCC_OUTFIT_BY_CAMERA):
            return True
    return False


def read_prcc(root: Path, options: ReaderOptions) -> list[Row]:
    """Read PRCC without its validation set. Cameras A and B share an outfit and C has another. A is the gallery."""
    if (root / "rgb").is_dir():
        root = root / "rgb"
    rows = []
    for identity_directory in list_subdirectories(root / "train"):
        for path, camera_letter in parse_filenames(identity_directory, r"([ABC])_"):
            camera = camera_letter.upper()
            rows.append((path, identity_directory.name, camera, PRCC_OUTFIT_BY_CAMERA[camera], "train"))
    for camera, split in [("B", "query"), ("C", "query"), ("A", "gallery")]:
        for identity_directory in list_subdirectories(root / "test" / camera):
            for (path,) in parse_filenames(identity_directory, ""):
                rows.append((path, identity_directory.name, camera, PRCC_OUTFIT_BY_CAMERA[camera], split))
    return rows


BOX_TREE = "{bounding_box_train,query,bounding_box_test}"
BENCHMARKS = [
    Benchmark(
        name="market1501",
        title="Market-1501",
        matches_layout=lambda root: has_matching_images(root / "bounding_box_train", MARKET_PATTERN),
        read=lambda root, options: read_box_directories(root, MARKET_PATTERN),
        download_source="the page of its authors, Zheng et al. (2015), for research only",
        expected_layout=f"Market-1501-v15.09.15/{BOX_TREE}/0002_c1s1_000451_03.jpg",
        sizes=((12_936, 3368, 15_913),),
        identity_sort_key=int,
    ),
    Benchmark(
        name="msmt17",
        title="MSMT17",
        matches_layout=lambda root: (root / "list_train.txt").exists() and (root / "list_gallery.txt").exists(),
        read=read_msmt17,
        download_source="https://www.pkuvmc.com, with a signed agreement",
        expected_layout="MSMT17_V2/{mask_train_v2,mask_test_v2,list_train.txt,list_query.txt,list_gallery.txt}",
        sizes=((30_248, 11_659, 82_161),),
        identity_sort_key=str,
        detect_variant=lambda root, table: "V2" if (root / "mask_train_v2").is_dir() else "V1",
    ),
    Benchmark(
        name="cuhk03",
        title="CUHK03",
        matches_layout=is_cuhk03,
        read=read_cuhk03,
        download_source=(
            "https://www.ee.cuhk.edu.hk/~xgwang/CUHK_identification.html; "
            "the split from https://github.com/zhunzhong07/person-re-ranking"
        ),
        expected_layout=(
            "cuhk03/{cuhk03_release/cuhk-03.mat,cuhk03_new_protocol_config_labeled.mat} "
            f"or cuhk03-np/labeled/{BOX_TREE}"
        ),
        sizes=tuple(CUHK03_SIZES),
        identity_sort_key=str,
        detect_variant=detect_cuhk03_boxes,
    ),
    Benchmark(
        name="ltcc",
        title="LTCC",
        matches_layout=lambda root: has_matching_images(root / "train", LTCC_PATTERN),
        read=read_ltcc,
        download_source="https://naiq.github.io/LTCC_Perosn_ReID.html, with a signed agreement",
        expected_layout="LTCC_ReID/{train,query,test}/094_1_c9_015923.png",
        sizes=((9576, 493, 7050),),
    ),
    Benchmark(
        name="prcc",
        title="PRCC",
        matches_layout=is_prcc,
        read=read_prcc,
        download_source="https://www.isee-ai.cn/~yangqize/clothing.html",
        expected_layout="prcc/rgb/{train/092/A_cropped_rgb001.jpg,test/{A,B,C}/001/cropped_rgb001.jpg}",
        sizes=((17_896, 7416, 3384),),
    ),
    Benchmark(
        name="duke",
        title="DukeMTMC",
        matches_layout=lambda root: has_matching_images(root / "bounding_box_train", DUKE_PATTERN),
        read=lambda root, options: read_box_directories(root, DUKE_PATTERN),
        download_source="none: its authors withdrew it",
        expected_layout=f"DukeMTMC-reID/{BOX_TREE}/0001_c2_f0046182.jpg",
        sizes=((16_522, 2228, 17_661),),
        # The lifelong benchmark took the first 500 elements of a Python set, whose hash table has 2,048 slots.
        identity_sort_key=lambda identity: (int(identity) % 2048, int(identity)),
    ),
]
