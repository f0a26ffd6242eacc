"""Grad-CAM, the share of it on the clothes, and the explorer's controls."""

import numpy as np
import pandas as pd
import pytest
import torch
from helpers import VIT_SETTINGS
from PIL import Image

import score
from score.data.synthetic.domains import write_domain
from score.explorer import Explorer, clothes
from score.explorer.panel import ExplorerPanel
from score.explorer.saliency import (
    compute_contributions,
    compute_target_directions,
    get_token_grid,
    measure_grid_offset,
    resize_maps,
)
from score.model import Encoder, normalize_images
from score.protocols import GroundTruth


def build_inputs(backbone, pooling):
    """Return a random encoder of size 64 x 48, two images and two directions."""
    torch.manual_seed(0)
    encoder = Encoder(backbone, 64, 48, pooling=pooling).copy_for_inference()
    return encoder, torch.randint(256, (2, 3, 64, 48), dtype=torch.uint8), torch.randn(2, encoder.dim)


@pytest.mark.parametrize("pooling", ["gem", "mean"])
@pytest.mark.parametrize(("backbone", "grid"), [("tiny", (8, 6)), ("resnet18", (4, 3)), ("test_vit", (4, 3))])
def test_contributions_sum_to_the_target_score(backbone, grid, pooling):
    encoder, images, directions = build_inputs(backbone, pooling)
    contributions = compute_contributions(encoder, images, directions)
    assert contributions.shape == (2, *grid)
    expected = (encoder(normalize_images(images)).unit * directions).sum(1)
    torch.testing.assert_close(contributions.sum((1, 2)), expected, atol=1e-4, rtol=1e-3)


def test_contributions_follow_the_retrieval_projection():
    encoder, images, directions = build_inputs("tiny", "gem")
    encoder.projection = torch.randn(encoder.dim + 1, encoder.dim)
    expected = (encoder(normalize_images(images)).unit @ encoder.projection[:-1] * directions).sum(1)
    actual = compute_contributions(encoder, images, directions).sum((1, 2))
    torch.testing.assert_close(actual, expected, atol=1e-3, rtol=1e-3)


@pytest.mark.parametrize(("backbone", "pooling"), [("tiny", "mean"), ("test_vit", "mean"), ("test_vit", "token")])
def test_peak_is_on_the_region_that_the_target_depends_on(backbone, pooling):
    encoder, _, _ = build_inputs(backbone, pooling)
    images = torch.full((2, 3, 64, 48), 115, dtype=torch.uint8)
    images[0, 0, 32:48, 32:48] = 255
    marked_features, blank_features = encoder(normalize_images(images)).unit
    marked, blank = compute_contributions(encoder, images, (marked_features - blank_features).expand(2, -1))
    contributions = marked - blank  # without the contributions of the random position embeddings
    cell_size = 64 // len(contributions)
    row, column = np.unravel_index(int(contributions.argmax()), contributions.shape)
    assert (row * cell_size // 16, column * cell_size // 16) == (2, 2)


@pytest.mark.parametrize(("backbone", "expected_pixels"), [("tiny", -3.5), ("resnet18", -5.5), ("test_vit", 0)])
def test_grid_offset_is_that_of_the_receptive_fields(backbone, expected_pixels):
    """Each padded layer of stride 2 adds -0.5 of its input's pixels, and ResNet's unpadded stem pooling adds +0.5."""
    encoder, images, _ = build_inputs(backbone, "mean")
    assert measure_grid_offset(encoder, images) * (64, 48) == pytest.approx([expected_pixels] * 2)


def test_resized_map_peaks_at_the_center_of_the_receptive_field():
    torch.manual_seed(0)
    encoder = Encoder("tiny", 128, 128).copy_for_inference()
    images = torch.randint(256, (1, 3, 128, 128), dtype=torch.uint8)
    inputs = normalize_images(images).requires_grad_()
    (gradients,) = torch.autograd.grad(encoder(inputs).maps[0, :, 7, 9].sum(), inputs)
    receptive_field = gradients[0].any(0).nonzero()
    expected = (receptive_field.amin(0) + receptive_field.amax(0)) / 2

    maps = torch.zeros(1, 16, 16)
    maps[0, 7, 9] = 1
    (heat_map,) = resize_maps(maps, (128, 128), measure_grid_offset(encoder, images))
    assert list(divmod(int(heat_map.argmax()), 128)) == expected.tolist() == [56, 72]


@pytest.mark.parametrize(
    ("size", "grid"), [((126, 70), (9, 5)), ((182, 70), (13, 5)), ((256, 128), (21, 10)), ((32, 16), (2, 1))]
)
def test_token_grid_has_the_input_aspect_ratio(size, grid):
    assert get_token_grid(grid[0] * grid[1], size) == grid


def test_target_is_the_mean_of_the_true_matches_minus_the_gallery_mean():
    gallery = {"person": [1, 1, 1, 2], "camera": [1, 2, 2, 2], "outfit": ["x", "x", "y", "x"]}
    ground_truth = GroundTruth({"person": [1, 3], "camera": [1, 1], "outfit": ["x", "x"]}, gallery)
    directions = compute_target_directions(np.eye(4), ground_truth, "changed_clothes", [0])
    assert directions.tolist() == [[-0.25, -0.25, 0.75, -0.25]]
    with pytest.raises(score.ScoreError, match="query_index=1 has no true match"):
        compute_target_directions(np.eye(4), ground_truth, "general", [1])


def test_synthetic_masks_cover_the_pixels_that_depend_on_the_outfit(tmp_path, monkeypatch):
    """The outfits are replaced by a color that nothing else in the drawings has."""
    masks = clothes.render_synthetic_masks("synthetic-office", 2)
    monkeypatch.setattr("score.data.synthetic.domains.OPPONENT_COLOR_AXES", np.zeros((3, 3)))
    write_domain("synthetic-office", 2, tmp_path / "gray")
    monkeypatch.setattr("score.data.synthetic.domains.OPPONENT_COLOR_AXES", np.eye(3) * 1e3)
    write_domain("synthetic-office", 2, tmp_path / "saturated")
    for name, mask in masks.items():
        gray, saturated = (np.asarray(Image.open(tmp_path / kind / "images" / name)) for kind in ("gray", "saturated"))
        differs = (gray != saturated).any(2)
        assert (differs == (np.asarray(mask) > 0)).mean() > 0.99
        assert 0.05 < differs.mean() < 0.5


@pytest.mark.parametrize(("region", "expected"), [((slice(0, 2), slice(0, 1)), 0), ((slice(4, 7), slice(3, 5)), 100)])
def test_share_is_the_saliency_inside_the_mask(region, expected, train, monkeypatch):
    def compute_saliency(self, *arguments):
        heat_maps = np.zeros((len(arguments[-1]), 16, 8), np.float32)
        heat_maps[1:, *region] = 3
        return heat_maps

    monkeypatch.setattr(Explorer, "compute_saliency", compute_saliency)
    shares = clothes.measure_clothes_shares(train(), 2, "b")
    for _, protocol_shares in shares.groupby("protocol"):
        assert protocol_shares.share[1:].tolist() == pytest.approx([expected] * (len(protocol_shares) - 1), abs=2)
        assert protocol_shares.share.iloc[0] == pytest.approx(protocol_shares.area.iloc[0])


def test_tables_of_the_shares_and_their_differences(train):
    runs = [train(), train(seed=1)]
    shares = clothes.collect_clothes_shares({"control": runs}, ["a", "b"])
    assert set(shares.query("dataset == 'a'").time) == {"after"}
    expected = clothes.measure_clothes_shares(runs[1], 1, "b").query("protocol == 'same_clothes'").share.mean()
    table = clothes.build_clothes_table(shares).set_index(["row", "seed", "column"]).value
    assert table["control, before the stage", 1, "b same"] == pytest.approx(expected)

    shifted_shares = shares.assign(row="shifted", share=shares.share + 5)
    differences = clothes.compare_clothes_shares(pd.concat([shares, shifted_shares]), "control")
    assert differences.value.tolist() == pytest.approx([5, 5, 5])
    seed_means = table["control, after the stage", :, "a"]
    half_width = 4.303 * np.sqrt(seed_means.var())  # two variances of a mean of two seeds: two degrees of freedom
    assert differences.high[0] - 5 == pytest.approx(half_width, rel=1e-3)


@pytest.mark.parametrize("settings", [{}, VIT_SETTINGS, VIT_SETTINGS | {"pooling": "token"}])
def test_explorer_draws_saliency_for_each_backbone(settings, train, stream):
    explorer = Explorer({"run": train("score-plus", stream[:2], **settings)})
    heat_maps = explorer.compute_saliency("run", 2, "b", "changed_clothes", [0, 1, 2])
    assert heat_maps.min() >= 0
    assert heat_maps.std((1, 2)).max() > 0
    assert explorer.draw_saliency(2, "b", "changed_clothes", [0, 1, 2]).width > 3 * 64


def test_explorer_ranks_under_the_evaluation_options_of_the_run(train):
    run = train(rerank=True, camera_centering=True)
    explorer = Explorer({"run": run}, top=24)
    for row in run.queries.query("dataset == 'b'").groupby("protocol").agg(list).itertuples():
        rankings = [explorer.rank_gallery("run", 3, "b", row.Index, index) for index in range(len(row.rank))]
        assert [[is_match for *_, is_match in tiles].index(True) for tiles in rankings] == row.rank


@pytest.mark.parametrize("stale_index", [1, None])
def test_protocol_of_the_previous_dataset_does_not_blank_the_dropdown(stale_index, train, monkeypatch):
    """The browser selects dataset a, and then a protocol of dataset b, whose options it still shows."""
    panel = ExplorerPanel(Explorer({"run": train()}))
    dropdown = panel.protocol_dropdown
    panel.dataset_dropdown.set_state({"index": 1})
    dropdown.set_state({"index": 1})
    assert dropdown.value == "changed_clothes"
    panel.dataset_dropdown.set_state({"index": 0})
    expected_images = panel.rankings_image.value, panel.saliency_image.value

    messages = []
    monkeypatch.setattr(dropdown, "_send", lambda message, buffers=None: messages.append(message))
    dropdown.set_state({"index": stale_index})
    assert (dropdown.options, dropdown.value) == (("general",), "general")
    assert {message["state"]["index"] for message in messages} == {0}
    assert (panel.rankings_image.value, panel.saliency_image.value) == expected_images
