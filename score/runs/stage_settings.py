"""Adjust a stage's settings to the size of its data. docs/own-photos.md has the measurements behind the constants.

The adjusted settings follow from the run's settings and the training labels, which are both in the cache key.
"""

import math
from collections.abc import Sequence

import attrs

from score.config import Profile, Settings
from score.config.profiles import get_defaults
from score.data_manager.dataset_split import DatasetSplit
from score.errors import ScoreError
from score.methods.base import Method

MAX_COUNTED_IMAGES = 20
"""The number of images per identity that count toward `reference_images`. A track's further frames add little."""
SAFE_BATCH_IDENTITIES = 16
"""A `people_per_batch` of at least this is accepted with any dataset."""
MIN_BATCH_IDENTITIES = 8
"""A `people_per_batch` of at least this is accepted with `LARGE_STAGE_IDENTITIES` or more training identities."""
LARGE_STAGE_IDENTITIES = 100
MAX_HARMLESS_STEPS = 4
"""A stage of at most this many steps is accepted with any batch."""


def compute_lr_multiplier(batch_identities: int, full_batch_identities: int) -> float:
    """Return the factor on the learning rate with which a reduced batch does not erase the earlier stages."""
    return 0.5 * (batch_identities / full_batch_identities) ** 2


def get_stage_settings(settings: Settings, stage_number: int, splits: Sequence[DatasetSplit]) -> Settings:
    """Return the settings that a stage is trained with.

    Args:
        settings: The run's settings.
        stage_number: The stage, counted from 1.
        splits: Its training sets.

    Returns:
        `settings`, with `epoch_steps` scaled as `reference_images` specifies. A stage with fewer identities than
        `people_per_batch` has all of them in each batch and, from stage 2 on, a lower `later_rate`.
    """
    if not splits:
        return settings
    if settings.reference_images and settings.epoch_steps:
        image_counts = [split.table.person.value_counts().clip(upper=MAX_COUNTED_IMAGES).sum() for split in splits]
        step_factor = math.sqrt(sum(image_counts) / len(splits) / settings.reference_images)
        settings = attrs.evolve(settings, epoch_steps=max(1, round(settings.epoch_steps * step_factor)))

    num_identities = sum(split.num_usable_identities for split in splits)
    if num_identities >= settings.people_per_batch:
        return settings
    lr_multiplier = compute_lr_multiplier(num_identities, settings.people_per_batch) if stage_number > 1 else 1
    return attrs.evolve(settings, people_per_batch=num_identities, later_rate=settings.later_rate * lr_multiplier)


def describe_small_stage(settings: Settings, stage_number: int, splits: Sequence[DatasetSplit]) -> str:
    """Return a log line for a stage with fewer identities than `people_per_batch`, and "" for any other."""
    adjusted = get_stage_settings(settings, stage_number, splits)
    if adjusted.people_per_batch == settings.people_per_batch:
        return ""
    description = (
        f"Stage {stage_number} has only {adjusted.people_per_batch} identities with two or more images, fewer than "
        f"people_per_batch={settings.people_per_batch}, so each batch has all of them."
    )
    if stage_number > 1:
        description += f" To preserve the earlier stages, it uses later_rate={adjusted.later_rate:.2g}."
    return description


def check_batch_size(split: DatasetSplit, settings: Settings, profile: Profile, method_class: type[Method]) -> None:
    """Raise if `people_per_batch` was lowered so far that a stage after the first would erase the earlier ones.

    Args:
        split: The stage's training set.
        settings: The run's settings.
        profile: The profile, whose learning rate was tuned for its own batch size.
        method_class: The method, which selects the profile's recipe.
    """
    batch_identities = settings.people_per_batch
    is_large_stage = split.num_usable_identities >= LARGE_STAGE_IDENTITIES
    if batch_identities >= (MIN_BATCH_IDENTITIES if is_large_stage else SAFE_BATCH_IDENTITIES):
        return
    overrides = {"backbone": settings.backbone, "recipe": settings.recipe}
    defaults = attrs.asdict(Settings()) | get_defaults(profile, method_class.get_builtin_base_name(), overrides)
    default_identities = defaults["people_per_batch"]
    epoch_steps = get_stage_settings(settings, 2, [split]).epoch_steps
    epoch_steps = epoch_steps or max(1, len(split.table) // (batch_identities * settings.images_per_person))
    if batch_identities >= default_identities or settings.later_epochs * epoch_steps <= MAX_HARMLESS_STEPS:
        return

    max_lr = defaults["lr"] * compute_lr_multiplier(batch_identities, default_identities)
    if settings.lr * settings.later_rate > 1.05 * max_lr:  # the margin covers the rounding of the advised value
        raise ScoreError(
            f"people_per_batch={batch_identities} is too small for lr={settings.lr} and "
            f"later_rate={settings.later_rate}: training on {split.dataset.name} would erase much of what the earlier "
            f"stages learned. Set people_per_batch={default_identities}, which also works for a dataset with fewer "
            f"identities. If that batch does not fit in memory, set later_rate={max_lr / settings.lr:.2g} instead."
        )
