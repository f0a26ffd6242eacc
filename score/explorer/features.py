"""A stage's training features, and their assignment to subprototypes."""

from dataclasses import dataclass

import numpy as np
import pandas as pd
import torch

from score.io.tensors import StateDict
from score.losses import log_likelihood


@dataclass
class StageFeatures:
    """A dataset's training features under its own stage's encoder before fusion: the space of its subprototypes.

    Attributes:
        rows: The training rows of the dataset's table.
        features: Their features, [n, d].
        identity_ids: Their identity labels from 0, [n].
        state: The method's state dict after the stage.
    """

    rows: pd.DataFrame
    features: np.ndarray
    identity_ids: np.ndarray
    state: StateDict

    def assign_images(self, identity_id: int) -> tuple[pd.DataFrame, np.ndarray]:
        """Assign each image of an identity to the most likely of that identity's subprototypes.

        Args:
            identity_id: The identity's label.

        Returns:
            The identity's m rows, and the index of each one's subprototype within the identity, [m].
        """
        prototype_mask = self.state["owners"] == identity_id
        image_mask = self.identity_ids == identity_id
        features = torch.from_numpy(self.features[image_mask])
        centers = self.state["centres"][prototype_mask]
        variances = self.state["variances"][prototype_mask]
        log_likelihoods = log_likelihood(features, centers, variances)  # [m, k]
        return self.rows[image_mask], log_likelihoods.argmax(1).numpy()

    def measure_outfit_purity(self) -> dict[str, float]:
        """Measure how well the subprototypes separate each identity's outfits.

        Returns:
            Three means over identities: "homogeneity", scikit-learn's score, which is 1 if no subprototype mixes
            outfits; "by chance", the same for shuffled assignments; and "subprototypes in use".
        """
        from sklearn.metrics import homogeneity_score

        rng = np.random.default_rng(0)
        measurements = []
        for identity_id in np.unique(self.identity_ids):
            rows, assignments = self.assign_images(identity_id)
            homogeneity = homogeneity_score(rows.outfit, assignments)
            chance_homogeneity = homogeneity_score(rows.outfit, rng.permutation(assignments))
            measurements.append((homogeneity, chance_homogeneity, len(set(assignments))))
        means = np.mean(measurements, axis=0)
        return dict(zip(("homogeneity", "by chance", "subprototypes in use"), means, strict=True))
