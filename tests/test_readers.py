"""The benchmark readers, on miniature trees and, if available, on listings of the real files."""

import gzip
import os
import shutil
from dataclasses import replace
from functools import partial
from pathlib import Path

import layouts
import numpy as np
import pytest
from scipy.io import savemat

import score
from score.config import Settings
from score.data.decoding import open_image
from score.data.loading import BENCHMARKS_BY_NAME, open_dataset
from score.data.readers.layout import ReaderOptions
from score.protocols import GroundTruth

LISTINGS_DIRECTORY = Path(os.environ.get("SCORE_LISTINGS", Path(__file__).parents[2] / "shared/listings"))
needs_listings = pytest.mark.skipif(not LISTINGS_DIRECTORY.is_dir(), reason="no listings of the real files")
MISLEADING_PARENT = "data_cc/0001_c2_x"
"""A parent path that looks like labels, which a reader must not parse."""


def count_splits(table):
    """Return the image count and the identity count of the train, query and gallery splits, as one flat list."""
    splits = [table[table.split == split] for split in ("train", "query", "gallery")]
    return [count for rows in splits for count in (len(rows), rows.person.nunique())]


def create_empty_files(root, names):
    for directory in {(root / name).parent for name in names}:
        directory.mkdir(parents=True, exist_ok=True)
    for name in names:
        os.close(os.open(root / name, os.O_CREAT))
    return root


def create_tree_from_listing(root, name):
    paths = gzip.decompress((LISTINGS_DIRECTORY / name).read_bytes()).decode().split()
    return create_empty_files(root / MISLEADING_PARENT, paths)


def count_valid_queries(dataset, protocol):
    ground_truth = GroundTruth(dataset.select_splits("query"), dataset.select_splits("gallery"))
    pairs = [ground_truth.get_positive_pairs(chunk) for chunk in ground_truth.get_chunks()]
    return sum(len(set(query[ground_truth.get_valid_mask(query, gallery, protocol)])) for query, gallery in pairs)


@pytest.mark.parametrize(
    ("name", "write_layout"),
    [
        ("market1501", layouts.write_market1501),
        ("msmt17", layouts.write_msmt17),
        ("msmt17", partial(layouts.write_msmt17, version=1)),
        ("ltcc", layouts.write_ltcc),
        ("prcc", layouts.write_prcc),
        ("duke", layouts.write_duke),
        ("cuhk03", layouts.write_cuhk03_np),
        ("cuhk03", layouts.write_cuhk03_extracted),
        ("cuhk03", layouts.write_cuhk03_raw),
        ("cuhksysu", layouts.write_cuhksysu_cropped),
        ("cuhksysu", layouts.write_cuhksysu_raw),
    ],
)
def test_layout_is_recognized_under_any_parent_directory(name, write_layout, tmp_path, monkeypatch):
    monkeypatch.setitem(BENCHMARKS_BY_NAME, name, replace(BENCHMARKS_BY_NAME[name], sizes=((48, 8, 24),)))
    write_layout(tmp_path / MISLEADING_PARENT / "any")
    dataset = open_dataset(tmp_path, ReaderOptions())
    is_cloth_changing = name in ("ltcc", "prcc")
    assert (dataset.name, count_splits(dataset.table)) == (name, [48, 6, 8, 4, 24, 4])
    assert dataset.table.person.nunique() == 10
    expected_query_counts = {"ltcc": [8, 8], "prcc": [4, 4]}.get(name, [8])
    assert [count_valid_queries(dataset, protocol) for protocol in dataset.protocols] == expected_query_counts
    train_rows = dataset.apply_settings(Settings(max_people=3)).select_splits("train")
    assert train_rows.person.nunique() == (6 if is_cloth_changing else 3)
    expected_size = (5, 12) if write_layout is layouts.write_cuhksysu_raw else (8, 16)
    assert {open_image(path).size for path in dataset.table.path} == {expected_size}


@pytest.mark.parametrize(
    ("directory_name", "expected_name"), [("campus", "campus"), ("market1501", "market1501 (own)")]
)
def test_benchmark_name_is_reserved_for_the_complete_benchmark(directory_name, expected_name, train, tmp_path):
    run = train("sft", layouts.write_market1501(tmp_path / directory_name), max_people=4)
    assert (run.results.dataset[0], run.record["source"]) == (expected_name, "Measured on your own data")
    assert run.evaluator.plan.stages[0].splits[0].table.person.nunique() == 6


@pytest.mark.parametrize("template", ["{}_c{}s1_{:06d}_00.jpg", "{}_c{}_f{:07d}.jpg", "{}_c{}_{}.png"])
def test_box_layouts_accept_any_camera_number_and_omit_junk(template, tmp_path):
    names = [
        f"{directory}/{template.format(identity, camera, index)}"
        for index, directory in enumerate(layouts.BOX_DIRECTORIES.values())
        for identity in ("0001", "-1", "00-1")
        for camera in ("0", "2", "002", "10", "135")
    ]
    table = score.load_dataset(create_empty_files(tmp_path, names))
    assert table.camera.value_counts().to_dict() == {"0": 3, "2": 6, "10": 3, "135": 3}
    assert set(table.person) == {"0001"}


def test_cuhk03_box_type_and_msmt17_version_are_recorded(train, tmp_path):
    detected = layouts.write_box_directories(tmp_path / "np/detected", "{:04d}_c{}_{}.png")
    assert train("sft", detected).settings["cuhk03_boxes"] == "detected"
    with pytest.raises(score.ScoreError, match="has detected boxes"):
        train("sft", detected, cuhk03_boxes="labeled")
    assert train("sft", layouts.write_msmt17(tmp_path / "m", version=1)).record["datasets"][0]["variant"] == "V1"


def test_raw_cuhk03_archive_decodes_to_the_right_pixels(tmp_path):
    table = score.load_dataset(layouts.write_cuhk03_raw(tmp_path))
    (path,) = table.path[table.path.str.endswith("1_003_2_07.png")]
    assert np.array_equal(open_image(path), layouts.generate_pixels([3, 7]))
    with pytest.raises(score.ScoreError, match=r"config_detected\.mat"):
        score.load_dataset(tmp_path, cuhk03_boxes="detected")


def test_duke_identity_order_matches_the_lifelong_benchmark():
    actual = sorted(["0001", "0005", "2050", "4097"], key=BENCHMARKS_BY_NAME["duke"].identity_sort_key)
    assert actual == ["0001", "4097", "2050", "0005"]


@pytest.mark.parametrize(
    ("name", "files", "expected"),
    [
        (
            "viper",
            [f"cam_{camera}/{identity:03d}_45.bmp" for camera in "ab" for identity in range(632)],
            [316, 316, 316, 316],
        ),
        (
            "prid2011",
            [
                f"single_shot/cam_{camera}/person_{identity + 1:04d}.png"
                for camera, n in [("a", 385), ("b", 749)]
                for identity in range(n)
            ],
            [100, 100, 649, 649],
        ),
        (
            "grid",
            [
                f"{subset}/{identity + 1:04d}_{camera}_1.jpeg"
                for subset, camera in [("probe", 1), ("gallery", 2)]
                for identity in range(250)
            ]
            + [f"gallery/0000_3_{n}.jpeg" for n in range(775)],
            [125, 125, 900, 126],
        ),
        (
            "ilids",
            [f"Persons/{identity:04d}{n:03d}.jpg" for identity in range(1, 120) for n in range(1, 5)],
            [60, 60, 60, 60],
        ),
        (
            "cuhk01",
            [f"campus/{identity:04d}{n:03d}.png" for identity in range(1, 972) for n in range(1, 5)],
            [972, 486, 972, 486],
        ),
        (
            "cuhk02",
            [
                f"Dataset/P5/cam{camera}/{identity:03d}_{n}.png"
                for camera in (1, 2)
                for identity in range(239)
                for n in (1, 2)
            ],
            [478, 239] * 2,
        ),
        (
            "sensereid",
            [
                f"test_{subset}/{identity:05d}_{camera}.jpg"
                for subset, camera, n in [("probe", 0, 1040), ("gallery", 1, 3388)]
                for identity in range(n)
            ],
            [1040, 1040, 3388, 3388],
        ),
    ],
)
def test_unseen_benchmarks_have_standard_sizes_and_seeded_splits(name, files, expected, tmp_path):
    create_empty_files(tmp_path, files)
    if name == "grid":
        partitions = np.empty((1, 2), dtype=object)
        partitions[0] = [{"a": 0, "b": 0, "idxtrain": np.arange(first, 251, 2)} for first in (1, 2)]
        savemat(tmp_path / "features_and_partitions.mat", {"trainIdxAll": partitions})
    dataset = open_dataset(tmp_path, ReaderOptions())
    assert (dataset.name, count_splits(dataset.table)) == (name, [0, 0, *expected])
    assert count_valid_queries(dataset, "general") == expected[0]
    assert score.load_dataset(tmp_path).equals(dataset.table)
    has_fixed_split = name in ("grid", "cuhk02", "sensereid")
    assert score.load_dataset(tmp_path, split_seed=1).equals(dataset.table) == has_fixed_split


def test_missing_datasets_raise_one_error_before_training(tmp_path, monkeypatch):
    layouts.write_market1501(tmp_path / "data/raw/anything")
    monkeypatch.chdir(tmp_path)
    with pytest.raises(score.ScoreError) as error:
        score.train(profile="paper")
    for expected in ("LTCC is missing", "PRCC is missing", "naiq.github.io", "MSMT17_V2/{mask_train_v2"):
        assert expected in str(error.value)
    assert "anything is not a complete copy of market1501: it has 80 images" in str(error.value)
    assert not (tmp_path / "data/store/stages").exists()


@needs_listings
def test_market1501_listing(tmp_path):
    dataset = open_dataset(create_tree_from_listing(tmp_path, "market1501.txt.gz"), ReaderOptions())
    assert count_splits(dataset.table) == [12_936, 751, 3368, 750, 15_913, 751]
    assert count_splits(dataset.apply_settings(Settings()).table)[:2] == [9173, 500]


@needs_listings
def test_ltcc_listing(tmp_path):
    dataset = open_dataset(create_tree_from_listing(tmp_path, "ltcc.txt.gz"), ReaderOptions())
    assert count_splits(dataset.table) == [9576, 77, 493, 75, 7050, 75]
    protocols = ("general", "same_clothes", "changed_clothes")
    assert [count_valid_queries(dataset, protocol) for protocol in protocols] == [493, 417, 392]


@needs_listings
def test_prcc_listing(tmp_path):
    dataset = open_dataset(create_tree_from_listing(tmp_path, "prcc.txt.gz"), ReaderOptions())
    assert count_splits(dataset.table) == [17_896, 150, 3873 + 3543, 71, 3384, 71]
    assert [count_valid_queries(dataset, protocol) for protocol in dataset.protocols] == [3873, 3543]


@needs_listings
def test_msmt17_listing(tmp_path):
    for path in (LISTINGS_DIRECTORY / "msmt17").glob("*.gz"):
        (tmp_path / path.stem).write_bytes(gzip.decompress(path.read_bytes()))
    dataset = open_dataset(tmp_path, ReaderOptions())
    assert count_splits(dataset.table) == [30_248, 1041, 11_659, 3060, 82_161, 3060]
    assert (dataset.name, dataset.table.camera.nunique()) == ("msmt17", 15)
    assert count_splits(dataset.apply_settings(Settings()).table)[:2] == [13_212, 500]


@needs_listings
@pytest.mark.parametrize(
    ("filename", "boxes", "train_size", "gallery_size"),
    [
        ("cuhk03_new_protocol_config_labeled.mat", "labeled", 7368, 5328),
        ("cuhk03_new_protocol_config_detected.mat", "detected", 7365, 5332),
        ("splits_new_labeled.json.gz", "labeled", 7368, 5328),
    ],
)
def test_cuhk03_listing(filename, boxes, train_size, gallery_size, tmp_path):
    (tmp_path / f"images_{boxes}").mkdir()
    open_file = gzip.open if filename.endswith(".gz") else open
    with (
        open_file(LISTINGS_DIRECTORY / "cuhk03" / filename, "rb") as source,
        (tmp_path / filename.removesuffix(".gz")).open("wb") as target,
    ):
        shutil.copyfileobj(source, target)
    dataset = open_dataset(tmp_path, ReaderOptions(boxes))
    assert count_splits(dataset.table) == [train_size, 767, 1400, 700, gallery_size, 700]
    train_rows = dataset.apply_settings(Settings()).select_splits("train")
    assert (len(train_rows), train_rows.person.max()) == (4867, "2_154")
