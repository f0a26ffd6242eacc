"""Batched augmentation against the per-image PIL pipeline, and the sampler and schedule against the authors'."""

import random

import numpy as np
import pytest
import torch
from PIL import Image
from scipy.stats import ks_2samp
from torchvision.transforms import InterpolationMode, RandAugment
from torchvision.transforms.autoaugment import _apply_op

from benchmarks.conventional import build_transforms
from score.config import Settings
from score.data import transforms
from score.data.randaugment import OPERATIONS
from score.data.sampler import IdentitySampler
from score.optimizers import compute_lr_factor


def create_image(size=(64, 32), seed=0):
    low_resolution = Image.fromarray(np.random.default_rng(seed).integers(30, 225, (12, 6, 3), dtype=np.uint8))
    return low_resolution.resize(size[::-1], Image.Resampling.BICUBIC)


def stack_images(*images):
    return torch.from_numpy(np.stack(images)).permute(0, 3, 1, 2).contiguous()


@pytest.mark.parametrize("size", [(256, 128), (48, 24)])
@pytest.mark.parametrize("operation_index", range(14))
def test_randaugment_operation_matches_torchvision(operation_index, size):
    name, (magnitudes, is_signed) = list(RandAugment()._augmentation_space(31, size).items())[operation_index]
    magnitude = float(magnitudes[10]) if magnitudes.ndim else 0.0
    images = create_image(size), create_image(size, 1), Image.new("RGB", size[::-1], (9, 9, 200))
    signs = [1, -1 if is_signed else 1, 1]
    expected = [
        _apply_op(image, name, sign * magnitude, InterpolationMode.NEAREST, None)
        for image, sign in zip(images, signs, strict=True)
    ]
    actual = OPERATIONS[operation_index](stack_images(*images), torch.tensor([0, 1, 0]))
    errors = (actual.int() - stack_images(*expected).int()).abs()
    assert (errors > 1).float().mean() < (0.005 if "Shear" in name else 1e-9)


@pytest.mark.parametrize("view", ["first", "second"])
def test_view_distribution_matches_the_pil_pipeline(view):
    torch.manual_seed(0)
    random.seed(0)
    image, num_samples = create_image(), 1500
    transform = build_transforms((64, 32))[view]
    reference = torch.stack([transform(image) for _ in range(num_samples)])
    both_views = transforms.augment_batch(stack_images(*[image] * num_samples), np.random.default_rng(0), True)
    actual = both_views.chunk(2)[view == "second"]
    statistics = [
        lambda x: x.mean((1, 2, 3)),
        lambda x: x.std((1, 2, 3)),
        lambda x: x[:, 0, :, :8].mean((1, 2)),
        lambda x: x[:, 2, :8].mean((1, 2)),
        lambda x: x.diff(dim=2).abs().mean((1, 2, 3)),
        lambda x: (x[:, 0] == 0.485).any(1).sum(1).float(),
        lambda x: (x[:, 0] == 0.485).any(2).sum(1).float(),
    ]
    for statistic in statistics:
        samples = [statistic(images).mul(50).round() for images in (actual, reference)]
        assert ks_2samp(*samples, method="asymp").pvalue > 1e-3


def test_sampler_keeps_a_short_last_batch_and_prefers_other_cameras():
    identity_ids = np.r_[np.arange(77).repeat(10), 77]  # the last identity has one image
    cameras = np.where(identity_ids < 70, np.arange(len(identity_ids)) % 2, 0)
    sampler = IdentitySampler(identity_ids, cameras, 32, 4, Settings().short_batch)
    batches = sampler.sample_batches(4, np.random.default_rng(0))
    assert [len(indices) for indices in batches] == [128, 128, 52, 128]
    groups = np.concatenate(batches[:3]).reshape(-1, 4)
    assert sorted(identity_ids[groups[:, 0]]) == list(range(77))
    for anchor, *positives in groups:
        assert (identity_ids[positives] == identity_ids[anchor]).all()
        assert len({anchor, *positives}) == 4
        assert identity_ids[anchor] >= 70 or (cameras[positives] != cameras[anchor]).all()


@pytest.mark.parametrize(
    ("num_identities", "overrides", "expected_sizes"),
    [
        (35, {}, [32, 32, 32]),
        (42, {}, [32, 32, 32]),
        (43, {}, [32, 11, 32]),
        (3, {}, [3, 3, 3]),
        (35, {"short_batch": 0}, [32, 3, 32]),
        (33, {"short_batch": 0}, [32, 32, 32]),
        (63, {"short_batch": 1}, [32, 32, 32]),
    ],
)
def test_sampler_drops_a_small_last_batch_but_covers_all_identities_over_passes(
    num_identities, overrides, expected_sizes
):
    identity_ids = np.arange(num_identities).repeat(4)
    sampler = IdentitySampler(identity_ids, identity_ids * 0, 32, 4, Settings(**overrides).short_batch)
    batches = sampler.sample_batches(30, np.random.default_rng(0))
    assert [len(indices) // 4 for indices in batches[:3]] == expected_sizes
    assert set(identity_ids[np.concatenate(batches)]) == set(range(num_identities))


@pytest.mark.parametrize("stage_number", [1, 2])
def test_lr_schedule_matches_the_paper(stage_number):
    lrs = [0.008 * compute_lr_factor(Settings(), stage_number, epoch + 0.5) for epoch in (0, 1, 9, 10, 29, 30, 79)]
    assert lrs == pytest.approx([0.00008, 0.008 * 0.109, 0.008 * 0.901, 0.008, 0.008, 0.0008, 0.0008])
