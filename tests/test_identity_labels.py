"""Directory names and person labels that are not identities are removed or raise an error."""

import hashlib
import uuid

import numpy as np
import pandas as pd
import pytest

import score
from score.data.loading import open_dataset
from score.data.readers.layout import ReaderOptions

NAMES = ["anna", "bob", "carla", "dmitri", "emil", "fatma", "goran", "hana"]
DIGESTS = [hashlib.sha256(bytes([index])).hexdigest() for index in range(200)]


def create_files(root, paths):
    for path in paths:
        (root / path).parent.mkdir(parents=True, exist_ok=True)
        (root / path).touch()
    return root


def create_directories(root, names):
    return create_files(root, [f"{name}/{frame}.jpg" for name in names for frame in range(2)])


@pytest.mark.parametrize("num_identities", [3, 8])
@pytest.mark.parametrize(
    "template",
    [
        "{identity:03d}_{tracklet:02d}",
        "{identity:04d}_c{tracklet}",
        "{identity:04d}C{tracklet}T0001",
        "{identity}{letter}",
        "person{identity}-track{serial}",
        "t{serial}_person{identity}",
        "{name}_cam{tracklet}",
        "{name} ({tracklet})",
        "{name}{tracklet}",
        "{name}_{scene}",
        "{scene}_{identity:03d}",
        "c{tracklet}_p{identity}",
        "2024_{identity}.{tracklet}",
    ],
)
def test_directories_named_for_an_identity_and_a_tracklet_raise(template, num_identities, tmp_path):
    names = [
        template.format(
            identity=identity,
            name=NAMES[identity],
            tracklet=tracklet,
            serial=3 * identity + tracklet,
            letter="abc"[tracklet],
            scene=["hall", "door", "stairs"][tracklet],
        )
        for identity in range(num_identities)
        for tracklet in range(3)
    ]
    with pytest.raises(score.ScoreError, match=r"Add a manifest\.csv"):
        score.load_dataset(create_directories(tmp_path, names))


def test_one_identity_with_two_tracklets_raises_with_both_names(tmp_path):
    with pytest.raises(score.ScoreError, match="subdirectories 003_01 and 003_02 of"):
        score.load_dataset(create_directories(tmp_path, ["001_01", "002_01", "003_01", "003_02", "004_01"]))


@pytest.mark.parametrize("template", ["{identity:04d}_c1s1_000001_00.jpg", "{identity:04d}C1T0001F001.jpg"])
def test_identity_in_the_filenames_of_two_directories_raises(template, tmp_path):
    create_files(tmp_path, [f"{index}/{template.format(identity=1 + index // 2)}" for index in range(8)])
    with pytest.raises(score.ScoreError, match="show identity 1"):
        score.load_dataset(tmp_path)


@pytest.mark.parametrize(
    "names",
    [
        [f"{index:04d}" for index in range(12)],
        [f"person_{index}" for index in range(12)] + NAMES,
        [f"site1_{index}" for index in range(12)],
        [f"{index:03d}_{'MF'[index % 2]}" for index in range(12)],
        [f"{index:03d}_{NAMES[index % 8]}" for index in range(12)],
        [f"{'staff' if index < 6 else 'visitor'}_{index}" for index in range(12)],
        ["anna_berg", "anna_costa", "bob_berg", "carla_diaz", "emil_frey", "hana_ito", "Na", "Nan", "李明", "Nils"],
        [f"unknown_{index}" for index in range(12)],
        [digest[:8] for digest in DIGESTS],
        [str(uuid.UUID(digest[:32])) for digest in DIGESTS],
    ],
)
def test_ordinary_directory_names_are_identities(names, tmp_path):
    assert set(score.load_dataset(create_directories(tmp_path, names)).person) == set(names)


@pytest.mark.parametrize(
    "names", [("bbox_train", "bbox_test"), ("image_train", "image_query"), ("train2017", "val2017"), ("TrainSet", "x")]
)
def test_flat_split_directories_raise(names, tmp_path):
    with pytest.raises(score.ScoreError, match="looks like a split"):
        score.load_dataset(create_directories(tmp_path, names))


@pytest.mark.parametrize("label", ["unknown", "Unknown Person", "UNLABELED", "NaN", "others", "00-1", "-2", "_junk"])
def test_placeholder_directory_is_left_out_with_a_note(label, tmp_path):
    create_directories(tmp_path, [*NAMES, label, f"{label}/nested"])
    dataset = open_dataset(tmp_path, ReaderOptions())
    assert set(dataset.table.person) == set(NAMES)
    assert dataset.notes == (f"left out 4 images whose person label denotes no identity: {label}",)


@pytest.mark.parametrize(
    ("junk_label", "filename", "expected"),
    [
        ("00-1", "{}C1T0001F001.jpg", {"0001", "0002"}),
        ("-1", "{}_c1s1_000001_00.jpg", {"0001", "0002"}),
        ("-1", "frame.jpg", {"0000", "0001", "0002"}),
    ],
)
def test_identity_0000_is_left_out_only_in_market_and_mars(junk_label, filename, expected, tmp_path):
    create_files(tmp_path, [f"{label}/{filename.format(label)}" for label in (junk_label, "0000", "0001", "0002")])
    assert set(score.load_dataset(tmp_path).person) == expected


@pytest.mark.parametrize(("label", "expected_splits"), [("unknown", ["gallery"]), ("#N/A", ["gallery"]), ("00-1", [])])
def test_placeholder_in_a_manifest_is_only_a_gallery_distractor(label, expected_splits, tmp_path):
    rows = [("anna", "train"), *((label, split) for split in ("train", "query", "gallery", "test", ""))]
    table = pd.DataFrame(rows, columns=["person", "split"])
    table.assign(path=table.index).to_csv(tmp_path / "manifest.csv", index=False)
    assert score.load_dataset(tmp_path).query("person != 'anna'").split.tolist() == expected_splits


@pytest.mark.parametrize(("label", "expected"), [("17", ["17"]), ("JB", ["JB", "NA"])])
def test_label_na_is_a_placeholder_only_among_numbered_identities(label, expected, tmp_path):
    (tmp_path / "manifest.csv").write_text(f"path,person\n1.jpg,{label}\n2.jpg,NA\n")
    assert score.load_dataset(tmp_path).person.tolist() == expected


def test_manifest_with_only_placeholders_raises(tmp_path):
    (tmp_path / "manifest.csv").write_text("path,person\n1.jpg,unknown\n2.jpg,?\n")
    with pytest.raises(score.ScoreError, match=r"denote no identity: \?, unknown"):
        score.load_dataset(tmp_path)


def test_evaluate_ignores_unidentified_queries_and_padded_junk():
    query_features = np.array([[1.0, 0], [0, 1]])
    gallery_features = np.array([[1.0, 0], [1, 0.1], [1, 0.2]])
    scores = score.evaluate(
        query_features, gallery_features, {"person": ["anna", "unknown"]}, {"person": ["00-1", "unknown", "anna"]}
    )
    assert (scores.queries, scores.mAP) == (1, 50)
