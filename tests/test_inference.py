"""The command line, and evaluating, searching, exporting and exploring with a trained encoder."""

import re
import shutil
import subprocess
import sys
import textwrap
from pathlib import Path

import numpy as np
import onnxruntime
import pandas as pd
import pytest
import yaml
from helpers import read_encoder_bytes, run_cli
from PIL import Image

import score
from score.data.decoding import decode_images
from score.explorer import Explorer


@pytest.fixture
def encoder_path(train, tmp_path):
    """An encoder file without its run. The method is score-plus, whose encoder also has a whitening projection."""
    return shutil.copy(train("score-plus").directory / "encoder.safetensors", tmp_path / "model.safetensors")


def test_train_command_writes_and_prints_results(stream, shared_store, train, tmp_path, capsys):
    path_arguments = ["--data", *stream, "--store", shared_store, "--out", tmp_path]
    assert run_cli("train", "--profile", "smoke", *path_arguments, "--set", "seed=1", "device=cpu") == 0
    results = pd.read_csv(tmp_path / "results.csv")
    assert list(results)[:5] == ["stage", "dataset", "protocol", "mAP", "rank1"]
    assert results.mAP.tolist() == pytest.approx(train(seed=1).results.mAP.tolist())
    assert f"{results.mAP.iloc[-1]:.1f}" in capsys.readouterr().out
    assert yaml.safe_load((tmp_path / "settings.yaml").read_text())["seed"] == 1

    table = score.load_dataset(stream[2])
    query, gallery = (table[table.split == split] for split in ("query", "gallery"))
    embedder = score.load_encoder(tmp_path, "cpu")
    scores = score.evaluate(embedder.embed(query.path), embedder.embed(gallery.path), query, gallery)
    assert scores.mAP == pytest.approx(results.mAP.iloc[-1], abs=0.5)


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("train --method scroe --out o", "Did you mean 'score'"),
        ("train --set seed --out o", "KEY=VALUE"),
        ("train --set method=sft --out o", "Use --method"),
        ("train --data absent --out o", "no dataset at absent"),
        ("train --out taken", "already has results.csv"),
        ("train --after taken --data x --out o", "not a finished run"),
        ("evaluate taken/results.csv --data x", "damaged"),
        ("search absent --query taken --gallery taken --out o", "no query images"),
        ("store", "no cache"),
    ],
)
def test_invalid_command_prints_an_error_and_overwrites_nothing(command, message, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "taken").mkdir()
    (tmp_path / "taken/results.csv").write_text("user data")
    assert run_cli(*command.split()) == 1
    assert message in capsys.readouterr().err
    assert (tmp_path / "taken/results.csv").read_text() == "user data"


def test_cli_parser_and_load_run_import_no_unused_library(train, tmp_path):
    train().save(tmp_path)
    program = """
        import sys, score, score.cli

        score.cli.parser.build_parser()
        assert "numpy" not in sys.modules
        print(score.load_run(sys.argv[1]))
        score.load_dataset, score.evaluate  # trigger the lazy imports
        assert not {"torch", "scipy", "sklearn", "matplotlib"} & set(sys.modules)
    """
    assert b"overall" in subprocess.check_output([sys.executable, "-c", textwrap.dedent(program), tmp_path])


def test_evaluate_encoder_reproduces_the_run_scores(encoder_path, stream, train, tmp_path):
    scores = score.evaluate_encoder(encoder_path, stream, "cpu", tmp_path / "store")
    assert scores.mAP.tolist() == train("score-plus").results.query("stage == 3").mAP.tolist()


@pytest.fixture
def unsplit_dataset(make_dataset, tmp_path):
    directory = make_dataset(tmp_path / "campus", num_identities=20)
    pd.read_csv(directory / "manifest.csv").drop(columns="split").to_csv(directory / "manifest.csv", index=False)
    return directory


def test_evaluate_encoder_uses_the_split_of_the_run(unsplit_dataset, train, shared_store, tmp_path):
    run = train("sft", unsplit_dataset, split_seed=1, out=tmp_path / "run")
    standalone_path = shutil.copy(tmp_path / "run/encoder.safetensors", tmp_path / "standalone.safetensors")
    expected = run.results.mAP.tolist()
    assert score.evaluate_encoder(standalone_path, unsplit_dataset, "cpu", shared_store).mAP.tolist() == expected
    with pytest.raises(score.ScoreError, match="evaluated on its training images"):
        score.evaluate_encoder(standalone_path, unsplit_dataset, "cpu", shared_store, split_seed=0)

    manifest = pd.read_csv(unsplit_dataset / "manifest.csv")
    for index in range(40):
        Image.new("RGB", (8, 16), (index, 0, 0)).save(unsplit_dataset / f"{index}.png")
        manifest.loc[len(manifest), ["path", "person", "camera"]] = f"{index}.png", 100 + index // 4, index % 2
    manifest.to_csv(unsplit_dataset / "manifest.csv", index=False)
    renamed_directory = unsplit_dataset.rename(tmp_path / "renamed")
    assert score.evaluate_encoder(tmp_path / "run", renamed_directory, "cpu", shared_store).mAP.tolist() == expected


def test_evaluate_encoder_accepts_a_callable(train, stream, shared_store):
    run, embedder = train(), score.load_encoder(train(), "cpu")
    scores = score.evaluate_encoder(
        lambda images: embedder.embed_decoded(images).numpy(), stream, "cpu", shared_store, height=16, width=8
    )
    assert scores.mAP.tolist() == pytest.approx(run.scores("last").mAP.tolist())
    with pytest.raises(score.ScoreError, match=r"must give features \[8, d\]"):
        score.evaluate_encoder(lambda images: images, stream, "cpu", shared_store, height=16, width=8)


def test_commands_overwrite_no_user_file_and_back_up_a_replaced_run(train, stream, tmp_path):
    user_directory = tmp_path / "user"
    user_directory.mkdir()
    (user_directory / "run.json").write_text('{"format": 1, "tool": "another"}')
    with pytest.raises(score.ScoreError, match="not a run directory"):
        train(out=user_directory)

    run_directory = tmp_path / "run"
    first_run = train(data=stream[:1], out=run_directory)
    train(data=stream[:1], out=run_directory)
    assert not (run_directory / "replaced").exists()
    train(data=stream[1], after=run_directory, out=run_directory)
    (backup_directory,) = (run_directory / "replaced").iterdir()
    assert score.load_run(backup_directory).results.equals(first_run.results)
    assert read_encoder_bytes(backup_directory) == read_encoder_bytes(first_run.directory)

    original_bytes = read_encoder_bytes(run_directory)
    assert run_cli("export", run_directory, "--out", run_directory / "encoder.safetensors") == 1
    assert read_encoder_bytes(run_directory) == original_bytes
    (user_directory / "matches.csv").write_text("user data")
    assert run_cli("search", run_directory, "--query", stream[0], "--gallery", stream[0], "--out", user_directory) == 1
    assert (user_directory / "matches.csv").read_text() == "user data"


def test_saved_csv_files_escape_spreadsheet_formulas(make_dataset, train, tmp_path):
    directory = make_dataset(tmp_path / "=SUM(A1)")
    manifest = pd.read_csv(directory / "manifest.csv")
    manifest.assign(person="@" + manifest.person.astype(str)).to_csv(directory / "manifest.csv", index=False)
    run = train("sft", directory, out=tmp_path / "run")
    for path in (tmp_path / "run").glob("*.csv"):
        assert not re.search(r"(^|,)[=@]", path.read_text(), re.MULTILINE), path.name
    loaded = score.load_run(tmp_path / "run")
    assert loaded.splits.person.tolist() == run.splits.person.tolist()
    assert loaded.queries.dataset[0] == "=SUM(A1)"


def test_search_command_ranks_a_gallery_directory(encoder_path, stream, tmp_path):
    gallery = stream[0] / "images"
    queries = [gallery / "3_1.bmp", gallery / "7_0.bmp"]
    assert (
        run_cli("search", encoder_path, "--query", *queries, "--gallery", gallery, "--top", 4, "--out", tmp_path) == 0
    )
    matches = pd.read_csv(tmp_path / "matches.csv")
    assert matches["rank"].tolist() == [1, 2, 3, 4] * 2
    assert (matches["query"] == matches.match).tolist() == [True, False, False, False] * 2
    assert matches.similarity[:4].is_monotonic_decreasing
    assert Image.open(tmp_path / "matches.png").height > 2 * 128


def test_onnx_matches_pytorch_at_any_batch_size(encoder_path, stream, tmp_path):
    assert run_cli("export", encoder_path, "--out", tmp_path / "model.onnx") == 0
    assert str(Path(score.__file__).parent).encode() not in (tmp_path / "model.onnx").read_bytes()
    session = onnxruntime.InferenceSession(tmp_path / "model.onnx")
    embedder = score.load_encoder(encoder_path, "cpu", "float32")
    for batch_size in (1, 7):
        paths = score.load_dataset(stream[0]).path.tolist()[:batch_size]
        (images,) = decode_images(paths, embedder.size)
        np.testing.assert_allclose(session.run(["features"], {"images": images})[0], embedder.embed(paths), atol=1e-4)


def test_explorer_rankings_match_the_scores_and_follow_the_controls(train):
    run = train()
    explorer = Explorer({"SCORE": run, "SFT": train("sft"), "Joint": train("joint")})
    for row in run.results.query("stage == 2 and dataset == 'b'").itertuples():
        rank1_hits = [
            explorer.rank_gallery("SCORE", 2, "b", row.protocol, query)[1][2]
            for query in explorer.list_valid_queries("b", row.protocol)
        ]
        assert (100 * np.mean(rank1_hits), len(rank1_hits)) == (pytest.approx(row.rank1), row.queries)
    controls, choices, matches, *_ = explorer.widget().children
    rendered_images = {bytes(matches.children[0].value)}
    for control, value in [
        (choices.children[0], "b"),
        (choices.children[1], "changed_clothes"),
        (controls.children[0], "SFT"),
    ]:
        control.value = value
        rendered_images.add(bytes(matches.children[0].value))
    assert len(rendered_images) == 4


def test_explorer_shows_all_stages_of_a_continued_run_and_hides_absent_subprototypes(train, stream):
    uninterrupted, continued = train(), train(data=stream[2], after=train(data=stream[:2]))
    explorer = Explorer({"continued": continued, "uninterrupted": uninterrupted, "SFT": train("sft")}, top=24)
    rankings = [explorer.rank_gallery("continued", stage, "a", "general", 0) for stage in (1, 2, 3)]
    assert rankings == [explorer.rank_gallery("uninterrupted", stage, "a", "general", 0) for stage in (1, 2, 3)]
    assert rankings[0] != rankings[2]
    image = explorer.draw_subprototypes("continued", "b", 0)
    assert image == explorer.draw_subprototypes("uninterrupted", "b", 0)
    assert image.height > 5 * 128, "Each subprototype needs a row, even if no image is assigned to it."
    controls, *_, groups = explorer.widget().children
    controls.children[0].value = "SFT"
    assert len(groups.children[0].value) < 100
