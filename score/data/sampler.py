"""The identity sampler: batches of P identities with K images each."""

import numpy as np


def select_evenly(identity_ids: np.ndarray, max_images: int) -> np.ndarray:
    """Select evenly spaced images of each identity. Files are ordered by camera, so these cover its cameras.

    Args:
        identity_ids: Identity labels from 0, [n].
        max_images: The maximum number of images per identity.

    Returns:
        The indices of the selected images, grouped by identity.
    """
    selections = []
    for indices in group_by_identity(identity_ids):
        positions = np.linspace(0, len(indices) - 1, min(max_images, len(indices)))
        selections.append(indices[positions.round().astype(int)])
    return np.concatenate(selections)


def group_by_identity(identity_ids: np.ndarray) -> list[np.ndarray]:
    """Return the image indices of each identity, for labels from 0, [n]."""
    boundaries = np.cumsum(np.bincount(identity_ids))[:-1]
    return np.split(np.argsort(identity_ids, kind="stable"), boundaries)


class IdentitySampler:
    """Sample batches of P identities with K images each.

    One pass visits every identity that has two or more images once, except those of a last batch that is too short.
    A step on so few identities is as large as any other step and mostly noise. In a small dataset it recurs so often
    that the model forgets the earlier stages.

    Attributes:
        indices_by_identity: The image indices of each identity that has two or more images.
        camera_ids: Camera labels, [n].
        identities_per_batch: P.
        images_per_identity: K.
        min_batch_identities: A batch with fewer identities is dropped.
    """

    def __init__(
        self,
        identity_ids: np.ndarray,
        camera_ids: np.ndarray,
        identities_per_batch: int,
        images_per_identity: int,
        min_batch_fraction: float = 0,
    ) -> None:
        """Group the images by identity.

        Args:
            identity_ids: Identity labels from 0, [n].
            camera_ids: Camera labels, [n].
            identities_per_batch: P, the setting `people_per_batch`.
            images_per_identity: K, the setting `images_per_person`.
            min_batch_fraction: The setting `short_batch`. The last batch of a pass is dropped if it is smaller than
                this fraction of a full batch.
        """
        self.indices_by_identity = [indices for indices in group_by_identity(identity_ids) if len(indices) > 1]
        self.camera_ids = camera_ids
        self.identities_per_batch = identities_per_batch
        self.images_per_identity = images_per_identity
        full_batch_identities = min(identities_per_batch, len(self.indices_by_identity))
        # A batch of one identity has no negatives.
        self.min_batch_identities = max(2, min_batch_fraction * full_batch_identities)

    def sample_images(self, image_indices: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        """Sample an anchor and K - 1 positives of one identity.

        The positives come from other cameras than the anchor's or, if there are none, from the identity's other
        images. They are drawn with replacement if there are fewer than K candidates.

        Args:
            image_indices: The indices of the identity's images.
            rng: The random number generator.

        Returns:
            Image indices with the anchor first, [K].
        """
        anchor = image_indices[rng.integers(len(image_indices))]
        candidates = image_indices[self.camera_ids[image_indices] != self.camera_ids[anchor]]
        if not len(candidates):
            candidates = image_indices[image_indices != anchor]
        num_positives = self.images_per_identity - 1
        if len(candidates) >= self.images_per_identity:
            positives = rng.permutation(candidates)[:num_positives]
        else:
            positives = candidates[rng.integers(len(candidates), size=num_positives)]
        return np.concatenate([[anchor], positives])

    def sample_batches(self, num_steps: int, rng: np.random.Generator) -> list[np.ndarray]:
        """Sample the batches of one epoch. Every call starts a new pass.

        Args:
            num_steps: The number of batches.
            rng: The random number generator.

        Returns:
            The image indices of each batch, [P * K] or shorter, with each identity's images adjacent.
        """
        batches: list[np.ndarray] = []
        while len(batches) < num_steps:
            identity_order = rng.permutation(len(self.indices_by_identity))
            for start in range(0, len(identity_order), self.identities_per_batch):
                identities = identity_order[start : start + self.identities_per_batch]
                if len(identities) >= self.min_batch_identities and len(batches) < num_steps:
                    samples = [self.sample_images(self.indices_by_identity[identity], rng) for identity in identities]
                    batches.append(np.concatenate(samples))
        return batches
