"""The photo stream's builder, simulations, test sets and profiles, on generated images."""

import json
import shutil

import attrs
import layouts
import numpy as np
import pytest

import score
from score.cache.store import Store
from score.cli import main
from score.cli.commands import PHOTO_SOURCE_HELP
from score.config.profiles import load_profile
from score.data.dataset import REAL_DATA, USER_DATA, describe_data_source
from score.data.decoding import open_image
from score.data.loading import PHOTO_DATASET_SIZES, open_dataset
from score.data.photo_stream.builder import SOURCES, build_datasets
from score.data.photo_stream.garments import HEIGHT, WIDTH, swap_garments
from score.data.photo_stream.sources import PKU_IDENTITIES, list_caviar_rows, list_pku_rows
from score.data.readers.layout import ReaderOptions, build_table
from score.data_manager import sources
from score.data_manager.manager import DataManager
from score.errors import ScoreError
from score.study import pipeline


def write_ward(directory, identities=range(32, 40)):
    for identity in identities:
        for camera in (1, 2, 3):
            layouts.write_image(directory / f"{identity:04d}{camera:04d}0001.png")
    return directory


def write_caviar(directory):
    """Identities 1 and 2 appear in both cameras, 3 only in camera 1, and 4 only in camera 2."""
    for identity, numbers in {1: (10, 11), 2: (1, 20), 3: (1,), 4: (11,)}.items():
        for number in numbers:
            layouts.write_image(directory / f"CAVIARa/{identity:04d}{number:03d}.jpg")
    return directory


def read_files(directory):
    return {path.relative_to(directory): path.read_bytes() for path in directory.rglob("*") if path.is_file()}


@pytest.fixture
def raw_directory(tmp_path, monkeypatch):
    monkeypatch.setattr(sources, "get_raw_directory", lambda: tmp_path / "raw")
    return tmp_path / "raw"


def test_tint_depends_on_outfit(tmp_path):
    build_datasets({"ward": write_ward(tmp_path / "ward")}, tmp_path)
    rows = score.load_dataset(tmp_path / "ward-changed").query("person in ('35', '36')")
    assert rows.split.tolist() == ["train"] * 3 + ["gallery", "query", "query"]
    top_colors = [np.asarray(open_image(path))[30:58, 20:44].mean((0, 1)) for path in rows.path.iloc[3:]]
    assert np.abs(top_colors[0] - top_colors[1]).max() < 20 < np.abs(top_colors[0] - top_colors[2]).max()


def test_swap_pastes_from_one_donor_per_outfit_in_the_same_split_and_camera():
    rows = [
        ("", str(identity), str(camera), str(camera % 3), "train" if identity < 5 else ("query", "gallery")[camera % 2])
        for identity, camera in np.ndindex(10, 6)
    ]
    images = np.zeros((len(rows), HEIGHT, WIDTH, 3), np.uint8)
    images[..., :2] = np.array(list(np.ndindex(10, 6)))[:, None, None]  # red is the identity, and green the camera
    swapped = np.array(list(swap_garments("example", rows, images)))
    assert np.array_equal(swapped[:, :12], images[:, :12])
    for y in (44, 90):  # the centers of the top and the trousers
        donors, donor_cameras, _ = swapped[:, y, 32].T.reshape(3, 10, 6)
        assert (donor_cameras == np.arange(6)).all()
        assert np.array_equal(donors[:, :3], donors[:, 3:])
        for identity, outfit_donors in enumerate(donors):
            assert len(set(outfit_donors) - {identity}) == 3
            assert ((outfit_donors < 5) == (identity < 5)).all()


def test_swap_uses_another_camera_if_the_donor_has_no_image_in_the_same_one():
    rows = [("", str(identity), str(identity), "0", "train") for identity in range(4)]
    images = np.broadcast_to(np.arange(4, dtype=np.uint8)[:, None, None, None], (4, HEIGHT, WIDTH, 3))
    assert all(pixels[44, 32, 0] != pixels[0, 0, 0] for pixels in swap_garments("example", rows, images))


def test_build_is_deterministic_and_skips_existing_datasets(tmp_path, capsys):
    source_directories, output_directory = {"ward": write_ward(tmp_path / "ward")}, tmp_path / "output"
    build_datasets(source_directories, output_directory)
    expected = read_files(output_directory)
    assert len({content for path, content in expected.items() if path.name == "manifest.csv"}) == 1
    shutil.rmtree(output_directory / "ward-swapped")
    build_datasets(source_directories, output_directory)
    assert read_files(output_directory) == expected
    assert "ward-changed already exists" in capsys.readouterr().out


def test_caviar_identities_in_one_camera_are_distractors(tmp_path):
    rows = list_caviar_rows(write_caviar(tmp_path))
    assert rows == list_caviar_rows(tmp_path / "CAVIARa")
    assert [(identity, camera, split) for _, identity, camera, _, split in rows] == [
        *(("1", "1", "gallery"), ("1", "2", "query"), ("2", "1", "gallery"), ("2", "2", "query")),
        *(("3", "1", "gallery"), ("4", "2", "gallery")),
    ]


def test_both_pku_layouts_give_the_same_labels(tmp_path):
    for identity, subdirectory in {1: "train", 2: "train", 4: "val/all_imgs", 7: "train"}.items():
        for name in ("01_1.png", "01_2.png", "02_1.png"):
            layouts.write_image(tmp_path / f"official/PKUv1a_128x48/{identity:03d}_{name}")
            layouts.write_image(tmp_path / f"copy/{subdirectory}/{identity:03d}/{name}")
    layouts.write_image(tmp_path / "copy/val/query/004/01_1.png")
    official, copy = (build_table(list_pku_rows(tmp_path / name)).drop(columns="path") for name in ("official", "copy"))
    assert official.equals(copy)
    assert official.person.unique().tolist() == ["1", "4", "7"]
    assert official.split.tolist() == ["gallery", "gallery", "query"] * 3
    assert PHOTO_DATASET_SIZES["pku-part"] == (0, 8 * len(PKU_IDENTITIES), 8 * len(PKU_IDENTITIES))


def test_test_sets_are_optional_and_recognized_by_name_and_count(tmp_path, raw_directory, monkeypatch, capsys):
    assert sources.filter_available(["caviar", "pku-part", "user/path"]) == ["user/path"]
    with pytest.raises(ScoreError, match="photo-stream` builds it when given `--pku DIR`"):
        sources.open_installed("pku-part", ReaderOptions())
    build_datasets({"caviar": write_caviar(tmp_path / "source")}, raw_directory)
    assert "warning: profiles will not accept this as caviar" in capsys.readouterr().out
    assert sources.filter_available(["caviar", "pku-part"]) == ["caviar"]
    assert open_dataset(raw_directory / "caviar", ReaderOptions()).source_type == USER_DATA
    monkeypatch.setitem(PHOTO_DATASET_SIZES, "caviar", (0, 2, 4))
    dataset = sources.open_installed("caviar", ReaderOptions())
    assert (dataset.name, dataset.source_type, dataset.protocols) == ("caviar", REAL_DATA, ("general",))
    DataManager(Store(tmp_path / "store")).validate([], [dataset], (16, 8))


def test_pipeline_skips_missing_test_sets_that_a_user_profile_inherits(tmp_path, raw_directory, monkeypatch):
    dataset_directory = layouts.write_market1501(tmp_path / "custom")
    profile = attrs.evolve(load_profile("photo"), name="custom", streams={"order1": [str(dataset_directory)]})
    params = pipeline.load_params("photo")
    monkeypatch.setattr(pipeline, "load_profile", lambda name: profile)
    monkeypatch.setattr(pipeline, "load_params", lambda name: params)
    monkeypatch.setattr(pipeline, "get_build_directory", lambda name: tmp_path / "build")
    monkeypatch.setattr("score.cache.store.Store", lambda: Store(tmp_path / "store"))
    pipeline.hash_inputs("custom")
    assert list(json.loads((tmp_path / "build/datasets.json").read_text())["datasets"]) == ["custom"]


def test_command_builds_optional_datasets_only_on_request(tmp_path, raw_directory):
    for identity in range(1, 5):
        for name in ("query/{:04d}_c1s1_000001_00.jpg", "bounding_box_test/{:04d}_c2s1_000001_00.jpg"):
            layouts.write_image(tmp_path / "market" / name.format(identity))
    layouts.write_image(tmp_path / "market/bounding_box_train/0005_c1s1_000001_00.jpg")
    layouts.write_image(tmp_path / "cuhk03/0000_00.jpg")
    write_ward(tmp_path / "ward")
    arguments = ["photo-stream", *(f"--{name}={tmp_path / name}" for name in ("market", "ward", "cuhk03"))]
    assert main(arguments) == 0
    assert {path.name for path in raw_directory.iterdir()} == PHOTO_DATASET_SIZES.keys() - {"caviar", "pku-part"}
    assert main([*arguments, f"--caviar={write_caviar(tmp_path / 'caviar')}"]) == 0
    assert (raw_directory / "caviar/.gitignore").read_text() == "*\n"
    assert PHOTO_SOURCE_HELP.keys() == SOURCES.keys()


@pytest.mark.parametrize("source_name", SOURCES)
@pytest.mark.parametrize("exists", [False, True])
def test_missing_or_empty_source_raises_before_writing(source_name, exists, tmp_path):
    if exists:
        (tmp_path / "invalid").mkdir()
    source_directories = {"caviar": write_caviar(tmp_path / "valid")} | {source_name: tmp_path / "invalid"}
    with pytest.raises(ScoreError, match=rf"(?s)--{source_name}=.*invalid.*Set --{source_name} to"):
        build_datasets(source_directories, tmp_path / "output")
    assert not (tmp_path / "output").exists()


def test_corrupt_image_raises(tmp_path):
    (write_caviar(tmp_path) / "CAVIARa/0001010.jpg").write_bytes(b"corrupt")
    with pytest.raises(ScoreError, match=r"--caviar=.*0001010\.jpg: not a readable image"):
        build_datasets({"caviar": tmp_path}, tmp_path / "output")


def test_too_few_donors_raises(tmp_path):
    with pytest.raises(ScoreError, match=r"--ward=.*at least 4 identities per split, and the test split has 3"):
        build_datasets({"ward": write_ward(tmp_path / "ward", range(32, 39))}, tmp_path)
    assert not (tmp_path / "ward-swapped").exists()


def test_source_unpacked_at_the_output_path_raises(tmp_path):
    with pytest.raises(ScoreError, match=r"--out=.* already contains caviar, which has no manifest\.csv"):
        build_datasets({"caviar": write_caviar(tmp_path / "caviar")}, tmp_path)


@pytest.mark.parametrize("name", PHOTO_DATASET_SIZES)
def test_provenance_mentions_simulated_changes(name):
    assert ("simulated" in describe_data_source([(name, REAL_DATA)])) == name.endswith(("-changed", "-swapped"))


@pytest.mark.parametrize("name", ["photo", "photo-vit"])
def test_swapped_profile_differs_from_its_base_only_in_data(name):
    base, swapped = load_profile(name), load_profile(f"{name}-swapped")
    assert attrs.evolve(swapped, name=name, about=base.about, streams=base.streams) == base
    assert swapped.streams == {
        order: [dataset.replace("-changed", "-swapped") for dataset in stream] for order, stream in base.streams.items()
    }
    assert "pasted from other identities" in swapped.about


@pytest.mark.parametrize("name", ["photo", "photo-vit", "photo-r50"])
def test_photo_profile_names_its_simulation_and_unseen_sets(name):
    profile = load_profile(name)
    assert "tinted garments" in profile.about
    assert profile.unseen == ["caviar", "pku-part"]
