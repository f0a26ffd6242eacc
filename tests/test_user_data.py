"""User datasets: manifests, one directory per identity, unusual image formats, and validation before training."""

import shutil

import numpy as np
import pandas as pd
import pytest
from PIL import Image

import score
from score.config import Settings
from score.data import decoding
from score.data.loading import open_dataset
from score.data.readers.layout import ReaderOptions, list_images

MANIFEST = "path,person,camera,outfit,split\na/1.jpg,007,1,,train\na/2.jpg,NA,2,x,query\na/é.jpg,anna,1,y,gallery\n"


def load_manifest(tmp_path, content):
    (tmp_path / "manifest.csv").write_bytes(content.encode() if isinstance(content, str) else content)
    return score.load_dataset(tmp_path)


@pytest.mark.parametrize(
    "content",
    [
        MANIFEST.replace(",", ";"),
        MANIFEST.replace(",", "\t"),
        MANIFEST.replace(",", ", "),
        "\ufeff" + MANIFEST.replace("\n", "\r\n").replace("/", "\\"),
        'My "identities, by path\n\n' + MANIFEST,
        "sep=;\n" + MANIFEST.replace(",", ";"),
        MANIFEST.replace("path,person", " Path ,PERSON").replace("train", "Train"),
        MANIFEST.replace("\na/2", "\n\n,,,,\na/2") + ",,,,\n\n",
        "".join(f"{index or ''},{line},\n" for index, line in enumerate(MANIFEST.splitlines())),
        MANIFEST.replace("path,person,camera,outfit,split", "img_path,pid,camid,clothes_id,subset"),
        MANIFEST.replace("path,person,camera,outfit,split", "File Name,Person ID,Camera_ID,Clothing,Partition"),
        MANIFEST.replace("query", "Probe").replace("train", "training"),
        MANIFEST.replace(",1,y", ",1.0,y").replace(",1,,", ",1,NaN,").replace("a/1", "./a/1"),
        MANIFEST + "a/3.jpg,-1,1,,gallery\n",
    ],
)
def test_manifest_variants_load_like_the_canonical_form(content, tmp_path):
    expected = load_manifest(tmp_path, MANIFEST)
    assert expected.person.tolist() == ["007", "NA", "anna"]
    pd.testing.assert_frame_equal(load_manifest(tmp_path, content), expected)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("a,b\n1.jpg,3\n", "no header"),
        (MANIFEST.encode("utf-16"), "UTF-8"),
        (MANIFEST.replace("anna", ""), "row 4: no person"),
        ("title\n" + MANIFEST.replace("query", "val"), "row 4: a split"),
        (MANIFEST.replace("camera", "Person"), "more than one column"),
        (MANIFEST + "a,b,c,d,e,f\n", "not a regular table"),
        (MANIFEST.replace("camera", "camid").replace("outfit", "cam"), "more than one column for the camera"),
        (MANIFEST.replace("camera", "cam_number"), "no column camera, but has cam_number"),
        (MANIFEST.replace("split", "is_query"), "no column split, but has is_query"),
        (MANIFEST.replace("NA", "Anna"), "differ only in letter case"),
    ],
)
def test_invalid_manifest_raises(content, message, tmp_path):
    with pytest.raises(score.ScoreError, match=message):
        load_manifest(tmp_path, content)


def test_only_path_and_person_columns_are_required(make_dataset, train, tmp_path):
    directory = make_dataset(tmp_path / "campus")
    pd.read_csv(directory / "manifest.csv")[["path", "person"]].to_csv(directory / "manifest.csv")
    table = score.load_dataset(directory)
    test_rows = table[table.split != "train"]
    assert not set(test_rows.person) & set(table[table.split == "train"].person)
    assert table.equals(score.load_dataset(directory))
    assert not table.equals(score.load_dataset(directory, split_seed=1))
    run = train("sft", [directory], out=tmp_path / "run")
    assert run.results.queries.tolist() == [test_rows.person.nunique()]
    assert pd.read_csv(tmp_path / "run/results.csv").cameras.tolist() == ["none"]
    assert "campus has no cameras" in repr(run)


def test_split_assignment_is_independent_of_row_order_and_other_identities(tmp_path):
    manifest = pd.DataFrame(
        [(f"{identity}/{index}.jpg", identity, index % 2) for identity in range(400) for index in range(4)]
    )

    def assign_splits(rows):
        return (
            load_manifest(tmp_path, rows.to_csv(header=["path", "person", "camera"], index=False))
            .set_index("path")
            .split
        )

    full_splits = assign_splits(manifest)
    subset_splits = assign_splits(manifest[12:].sample(frac=1, random_state=0))
    assert subset_splits.equals(full_splits[subset_splits.index])
    assert (full_splits != "train").mean() == pytest.approx(0.3, abs=0.06)


def test_shuffled_manifest_gives_the_same_results(train, stream, tmp_path):
    directory = shutil.copytree(stream[1], tmp_path / "b")
    pd.read_csv(directory / "manifest.csv").sample(frac=1, random_state=0).to_csv(
        directory / "manifest.csv", index=False
    )
    assert train("sft", directory).record["results"] == train("sft", stream[1]).record["results"]


def test_summary_line_reports_counts_aliases_and_ignored_data(make_dataset, train, tmp_path, capsys):
    directory = make_dataset(tmp_path / "mall", num_outfits=2)
    manifest = pd.read_csv(directory / "manifest.csv").rename(columns={"camera": "camid"}).assign(frame=1)
    manifest.loc[79, "person"] = -1
    manifest.loc[72, "person"] = 77
    manifest.to_csv(directory / "manifest.csv", index=False)
    run = train("sft", directory, out=tmp_path / "run")
    assert (
        "mall: 11 identities, 79 images (48 train, 8 query, 23 gallery), 2 cameras, 21 outfits; split: its own; "
        "camid read as camera; ignored columns: frame; left out 1 junk images of person -1."
    ) in capsys.readouterr().err
    assert pd.read_csv(tmp_path / "run/results.csv").unmatched.tolist() == [1, 1]
    assert repr(run).splitlines()[2].split()[-2:] == ["7", "1"]


@pytest.mark.parametrize(
    ("layout", "expected"),
    [
        ("{person}/cam{camera}/{name}", 2),
        ("cam{camera}/{person}/{name}", "look like videos or cameras"),
        ("hall{camera}/{person}/{name}", "unclear whether"),
        ("video_{camera}/{name}", "look like videos or cameras"),
        ("{split}ing/{person}/{name}", "looks like a split"),
        ("hall{camera}/{person:04d}_c{camera}_{name}", "show 10 identities"),
    ],
)
def test_directories_that_may_not_be_identities_raise(layout, expected, stream, tmp_path):
    """`expected` is the error message, or the number of cameras for a valid layout."""
    for row in pd.read_csv(stream[0] / "manifest.csv").to_dict("records"):
        path = tmp_path / layout.format(**row, name=row["path"].removeprefix("images/"))
        path.parent.mkdir(parents=True, exist_ok=True)
        path.touch()
    if isinstance(expected, str):
        with pytest.raises(score.ScoreError, match=expected):
            score.load_dataset(tmp_path)
    else:
        assert score.load_dataset(tmp_path)[["person", "camera"]].nunique().tolist() == [10, expected]


@pytest.mark.parametrize(
    ("source_stem", "identity", "camera", "split", "message"),
    [
        ("9_3", 0, 0, "train", "1 test images are also in the training set of a, such as .*9_3.bmp"),
        ("9_0", 9, 1, "gallery", "1 queries have the same pixels as a gallery image"),
        ("9_0", 9, 0, "gallery", None),  # from the query's own camera, so no protocol counts it
    ],
)
def test_duplicate_image_is_detected_across_names_and_formats(
    source_stem, identity, camera, split, message, train, stream, tmp_path
):
    directory = shutil.copytree(stream[0], tmp_path / "a")
    Image.open(directory / f"images/{source_stem}.bmp").save(directory / "copy.png")
    with (directory / "manifest.csv").open("a") as manifest_file:
        manifest_file.write(f"copy.png,{identity},{camera},,{split}\n")
    if message:
        with pytest.raises(score.ScoreError, match=message):
            train("sft", directory)
    else:
        assert len(train("sft", directory).splits) == 33


def test_unseen_dataset_with_training_images_raises(train, stream, tmp_path):
    rows = pd.read_csv(stream[0] / "manifest.csv").query("split == 'train'")
    rows.assign(path=f"{stream[0]}/" + rows.path, split="test").to_csv(tmp_path / "other.csv")
    with pytest.raises(score.ScoreError, match="other: 48 test images are also in the training set of a"):
        train("sft", stream[0], unseen=[tmp_path / "other.csv"])


def test_identity_directories_ignore_other_files(make_dataset, tmp_path):
    for path in (make_dataset(tmp_path / "source") / "images").iterdir():
        identity_directory = tmp_path / "identities" / f"anna {path.name[0]}"
        identity_directory.mkdir(parents=True, exist_ok=True)
        path.rename(identity_directory / path.name.upper())
    for filename in ("notes.txt", "anna 1/Thumbs.db", "anna 1/._1_0.bmp"):
        (tmp_path / "identities" / filename).touch()
    table = score.load_dataset(tmp_path / "identities")
    assert (len(table), table.person.nunique()) == (80, 10)


def test_validation_split_uses_only_training_identities(stream):
    dataset = open_dataset(stream[1], ReaderOptions())
    validation_dataset = dataset.apply_settings(Settings(validation=0.34))
    assert set(validation_dataset.table.path) == set(dataset.select_splits("train").path)
    held_out_ids = set(validation_dataset.select_splits("query", "gallery").person)
    assert 2 <= len(held_out_ids) < 6
    assert not held_out_ids & set(validation_dataset.select_splits("train").person)


@pytest.mark.parametrize("variant", ["L", "P", "RGBA", "CMYK", "16-bit", "rotated"])
def test_image_modes_and_exif_rotation_decode_like_rgb(variant, tmp_path):
    gray = np.linspace(0, 255, 32 * 16).reshape(32, 16).astype(np.uint8)
    image = Image.fromarray(gray)
    path = tmp_path / ("x.jpg" if variant in ("CMYK", "rotated") else "x.png")
    if variant == "rotated":
        exif = Image.Exif()
        exif[0x0112] = 6  # the orientation tag: rotate 90° clockwise for display
        image.rotate(90, expand=True).save(path, exif=exif, quality=100)
    elif variant == "16-bit":
        Image.fromarray(gray.astype(np.uint16) * 257).save(path, quality=100)
    else:
        image.convert(variant).save(path, quality=100)
    (block,) = decoding.decode_images([str(path)], (32, 16))
    assert np.abs(block[0].astype(int) - gray).max() <= 2


@pytest.mark.parametrize(
    ("name", "convert"),
    [
        ("x.jfif", lambda gray: gray),
        ("x.avif", lambda gray: gray),
        ("x.tif", lambda gray: (gray / 255).astype(np.float32)),
        ("x.tif", lambda gray: gray.astype(np.float32)),
        ("x.png", lambda gray: gray.astype(np.uint16) * 16),
    ],
)
def test_uncommon_formats_and_bit_depths_are_listed_and_decoded(name, convert, tmp_path):
    gray = np.linspace(0, 255, 32 * 16).reshape(32, 16).astype(np.uint8)
    Image.fromarray(convert(gray)).save(tmp_path / name, **({} if name == "x.tif" else {"quality": 100}))
    (block,) = decoding.decode_images(list_images(tmp_path), (32, 16))
    assert np.abs(block[0].astype(int) - gray).max() <= 3


def test_undecodable_images_raise_with_their_filenames(tmp_path):
    (tmp_path / "phone.heic").write_bytes(b"\0\0\0\x18ftypheic")
    Image.fromarray(np.full((4, 4), -2.5, np.float32)).save(tmp_path / "normalised.tif")
    with pytest.raises(score.ScoreError, match=r"(?s)normalised.tif: its values run from -2.5.*phone.heic: not a read"):
        list(decoding.decode_images(list_images(tmp_path), (4, 4)))


def test_validation_reports_every_problem_with_its_file_and_row(make_dataset, train, tmp_path, monkeypatch):
    monkeypatch.setattr(decoding, "MAX_PIXELS", 1000)
    first = make_dataset(tmp_path / "first")
    second = make_dataset(tmp_path / "second", 1, num_train_identities=1)
    (first / "images/0_0.bmp").unlink()
    (first / "images/0_1.bmp").write_bytes((first / "images/0_2.bmp").read_bytes()[:100])
    Image.new("RGB", (40, 40)).save(first / "images/9_7.bmp")
    table = pd.read_csv(first / "manifest.csv")
    table.assign(
        person=table.person.replace(8, 1),
        camera=np.where(table.split == "query", 0, table.camera * (table.split == "train")),
    ).to_csv(first / "manifest.csv")
    table = pd.read_csv(second / "manifest.csv")
    table.assign(camera=table.person).to_csv(second / "manifest.csv")
    with pytest.raises(score.ScoreError) as error:
        train("sft", [first, second], store=tmp_path / "store")
    for expected in [
        "0_0.bmp (row 2): no such file",
        "0_1.bmp (row 3): not a readable image",
        "9_7.bmp (row 81): 40 x 40 is over the limit",
        "1 identities are in both train and test: 1 (rows 66",
        "single camera",
        "1 training identities have two or more images, and training needs 2",
        "No query has a match",
    ]:
        assert expected in str(error.value)
    assert not (tmp_path / "store/stages").exists()
