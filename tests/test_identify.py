"""Open-set identification: its threshold, its error rates, and the forms of a query."""

import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from helpers import run_cli
from PIL import Image
from torch.nn.functional import normalize

import score
from score.retrieval import identification
from score.retrieval.gallery import Gallery, PackedStrings


@pytest.fixture
def embedder(train, stream):
    return score.load_encoder(train("sft", stream[:1]))


@pytest.fixture
def crops():
    """Three nearly equal crops of each of four identities, [4, 3, h, w, 3]."""
    rng = np.random.default_rng(0)
    patterns = rng.integers(250, size=(4, 1, 4, 2, 3)).repeat(4, 2).repeat(4, 3)
    return (patterns + rng.integers(5, size=(4, 3, 16, 8, 3))).astype(np.uint8)


@pytest.fixture
def index_path(embedder, crops, tmp_path):
    path = tmp_path / "gallery.index"
    score.index(embedder, np.concatenate(crops[:, :2]), path, identities=list("aabbccdd"))
    return path


def create_gallery(embedder, features, identities):
    names = PackedStrings.from_strings(map(str, range(len(features))))
    return Gallery(embedder, features, names, identities=pd.Categorical(identities))


def create_features(embedder, degrees):
    """Return unit vectors at the given angles in one plane, [n, d]."""
    angles = torch.tensor(degrees, dtype=torch.float32).deg2rad()
    features = torch.zeros(len(angles), embedder.dim)
    features[:, 0], features[:, 1] = angles.cos(), angles.sin()
    return features


def compute_cosines(*degrees):
    return np.cos(np.radians(degrees))


def test_threshold_is_a_quantile_of_the_similarities_to_the_closest_other_identity(embedder):
    # The templates are at 0, 60 and 150 degrees, and the images are 70, 50, 40, 70, 80 and 100 from the closest other.
    features = create_features(embedder, [-10, 10, 40, 80, 140, 160, 25])
    gallery = create_gallery(embedder, features, [*"aabbcc", None])
    queries = create_features(embedder, [5, 180, 240])
    margin = 2 * compute_cosines(70, 50, 40, 70, 80, 100).std() / 3**0.5
    low_threshold, high_threshold = compute_cosines(70, 50) + margin
    for rate, threshold, expected in [(0.4, high_threshold, "---"), (0.8, low_threshold, "ac-")]:
        table = score.identify(embedder, queries, gallery, rate)
        assert "".join(table.identity.fillna("-")) == expected
        assert table.similarity.to_numpy() == pytest.approx(compute_cosines(5, 30, 90), abs=1e-6)
        assert table.threshold.to_numpy() == pytest.approx(threshold, abs=1e-6)

    tracklet_row = score.identify(embedder, [create_features(embedder, [130, 240])], gallery, 0.8).iloc[0]
    assert tracklet_row.similarity == pytest.approx(compute_cosines(35)[0])
    assert tracklet_row.threshold == pytest.approx(low_threshold / compute_cosines(55)[0] ** 0.5)
    assert pd.isna(tracklet_row.identity)


@pytest.mark.parametrize("offset", [0, 0.5])
@pytest.mark.parametrize("num_repeats", [0, 5000])
def test_false_accept_rate_holds_in_any_feature_space_and_beside_a_long_track(offset, num_repeats, embedder):
    generator = torch.Generator().manual_seed(0)
    centers = torch.randn(2200, 1, embedder.dim, generator=generator) + offset
    features = normalize(centers + 0.5 * torch.randn(2200, 6, embedder.dim, generator=generator), dim=2)
    gallery_features = torch.cat([features[:200, 1:].flatten(0, 1), features[0, 1].expand(num_repeats, -1)])
    gallery = create_gallery(embedder, gallery_features, [*np.arange(200).repeat(5), *[0] * num_repeats])
    table = score.identify(embedder, features[:, 0], gallery, 0.05)
    assert table.identity[:200].tolist() == list(range(200))
    assert 0.005 < table.identity[200:].notna().mean() < 0.05


def test_person_under_two_labels_is_reported_and_matches_neither(embedder, capsys):
    gallery = create_gallery(embedder, create_features(embedder, [0, 4, 1, 3, 90, 94]), list("aabbcc"))
    assert score.identify(embedder, create_features(embedder, [2]), gallery, 0.4).identity.isna().all()
    assert "An image of b has the similarity 1.000 to a" in capsys.readouterr().err


def test_large_gallery_is_subsampled_evenly_over_its_identities(embedder):
    identities = [0] * 50 + [1, 1, 1, 2, None]
    identifier = identification.Identifier(create_gallery(embedder, create_features(embedder, range(55)), identities))
    assert np.bincount(identifier.codes[identifier.select_probes(5)]).tolist() == [2, 2, 1]


def test_every_form_of_a_query_gives_the_same_rows(embedder, crops, index_path, tmp_path):
    def assert_rows(query, expected_similarities):
        table = score.identify(embedder, query, index_path, 0.25)
        assert table.identity.tolist() == list("abcd")[: len(expected_similarities)]
        assert table.similarity.to_numpy() == pytest.approx(expected_similarities, abs=1e-5)
        return table["query"].tolist()

    features = torch.stack([torch.from_numpy(embedder.embed(tracklet)) for tracklet in crops])
    templates = normalize(features[:, :2].mean(1))
    images, vectors = crops[:, 2], features[:, 2]
    expected = (vectors * templates).sum(1).numpy()
    for query in (images, map(Image.fromarray, images), vectors, 3 * vectors.double().numpy(), vectors.tolist()):
        assert assert_rows(query, expected) == ["query 0", "query 1", "query 2", "query 3"]
    Image.fromarray(images[0]).save(tmp_path / "a.png")
    for query in (images[0], vectors[0], vectors[0].tolist(), vectors[0].clone().requires_grad_(), tmp_path / "a.png"):
        assert_rows(query, expected[:1])
    assert_rows([tmp_path / "a.png", vectors[1], [images[2]], {1: images[3]}.values()], expected)

    expected = (normalize(features.mean(1)) * templates).sum(1).numpy()
    for query in (crops, list(features), [list(tracklet) for tracklet in crops]):
        assert_rows(query, expected)
    assert assert_rows({7: crops[0], "x": features[1]}, expected[:2]) == ["7", "x"]
    assert score.identify(embedder, [], index_path, 0.25).shape == (0, 4)


def test_threshold_follows_a_later_model_and_a_removed_identity_is_not_returned(train, stream, crops, index_path):
    tables = [score.identify(train("sft", stream[:count]), crops[:, 2], index_path, 0.4) for count in (1, 2)]
    assert tables[0].identity.tolist() == tables[1].identity.tolist() == list("abcd")
    assert tables[0].threshold[0] != pytest.approx(tables[1].threshold[0], abs=1e-4)
    score.remove_from_index(index_path, "d")
    identities = score.identify(train("sft", stream[:2]), crops[:, 2], index_path, 0.4).identity.tolist()
    assert identities[:3] == list("abc")
    assert identities[3] != "d"
    with pytest.raises(score.ScoreError, match="does not descend"):
        score.identify(train("sft", stream[1:2]), crops[0, 0], index_path, 0.4)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"false_accept_rate": 0.01}, "needs 100 identities and 200 labeled images. It has 4 and 8.* at least 0.25"),
        ({"false_accept_rate": 0.249}, "too small"),
        ({"false_accept_rate": 0}, "between 0 and 1"),
        ({"false_accept_rate": 1}, "between 0 and 1"),
        ({"false_accept_rate": np.nan}, "between 0 and 1"),
        ({"query": np.ones(3)}, "has 3 values"),
        ({"query": np.zeros(64)}, "the norm 0"),
        ({"query": np.full(64, np.nan)}, "the norm nan"),
        ({"query": np.ones((16, 8, 3))}, "must be uint8"),
        ({"query": [[]]}, "empty or nested"),
        ({"query": [[["a.png"]]]}, "empty or nested"),
        ({"query": "absent.png"}, "no such file"),
        ({"gallery": ["a.png"]}, "is a list"),
        ({"gallery": "."}, "no index at"),
    ],
)
def test_invalid_arguments_raise(arguments, message, embedder, crops, index_path):
    with pytest.raises(score.ScoreError, match=message):
        score.identify(embedder, **{"query": crops[0, 0], "gallery": index_path, "false_accept_rate": 0.25} | arguments)


def test_commands_go_from_directories_to_identities(embedder, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    rng = np.random.default_rng(0)
    for name in ("anna", "ben", "cleo"):
        Path("people", name).mkdir(parents=True)
        Image.fromarray(rng.integers(256, size=(4, 2, 3), dtype=np.uint8)).save(f"people/{name}/0.png")
        shutil.copy(f"people/{name}/0.png", f"people/{name}/1.png")
    index_command = ["index", embedder.path, "--gallery", "people", "--out", "gallery.index"]
    identify_command = ["identify", embedder.path, "--gallery", "gallery.index", "--false-accept-rate", 0.34, "--query"]
    assert run_cli(*index_command) == 0
    assert run_cli(*identify_command, "people/ben") == 1
    assert "again with `identities` or --identities" in capsys.readouterr().err
    assert run_cli(*index_command, "--identities") == 0
    for arguments, expected_queries in [
        ([], ["people/ben/0.png", "people/ben/1.png"]),
        (["--tracklets"], ["people/ben"]),
    ]:
        capsys.readouterr()
        assert run_cli(*identify_command, "people/ben", *arguments) == 0
        rows = [line.split()[:3] for line in capsys.readouterr().out.splitlines()[1:]]
        assert rows == [[query, "ben", "1.000"] for query in expected_queries]
