"""The earlier models that an encoder descends from, and the linear maps that align their features to its own."""

import hashlib
import math
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import normalize

from score.data.color_transforms import shuffle_colors
from score.embedder import Embedder
from score.errors import ScoreError
from score.io.filenames import MAPS_FILE
from score.io.tensors import read_tensors, write_tensors

if TYPE_CHECKING:
    from score.methods.stage import Stage

RIDGE = 1.0
"""The ridge penalty, chosen on validation identities; see docs/galleries.md."""
CHUNK_ROWS = 16_384
"""The number of gallery features that are transformed at a time."""


def fit_feature_alignment(stage: "Stage", previous_embedder: Embedder) -> Tensor:
    """Fit a linear map from the previous model's features to the current model's, by ridge regression.

    It is fitted on a subset of the stage's training images. Their colors are shuffled, because the map is applied to
    galleries from other cameras than this stage's.

    Args:
        stage: The finished stage, with its encoder after fusion.
        previous_embedder: The previous stage's model.

    Returns:
        W [d, d], such that `old_features + old_features @ W` approximates the new features.
    """
    max_images = max(2048, 4 * stage.encoder.dim)
    stride = math.ceil(len(stage.images) / max_images)
    rng = np.random.default_rng([stage.settings.seed, stage.number])
    images = shuffle_colors(stage.images[::stride].cpu(), rng)

    old_features = previous_embedder.embed_unprojected(images).double()  # [n, d]
    new_features = Embedder(stage.encoder, stage.runtime).embed_unprojected(images).double()
    identity_matrix = torch.eye(old_features.shape[1], dtype=old_features.dtype, device=old_features.device)
    gram_matrix = old_features.T @ old_features + RIDGE * identity_matrix
    return torch.linalg.solve(gram_matrix, old_features.T @ (new_features - old_features)).float()


def compute_model_id(encoder_path: Path) -> str:
    """Hash everything in an encoder file that determines its features before the projection."""
    tensors, metadata = read_tensors(encoder_path, copy=False)
    hasher = hashlib.sha256(f"{metadata['backbone']} {metadata['height']} {metadata['width']}".encode())
    hasher.update(f"{metadata.get('pooling', 'gem')} {metadata.get('statistics')}".encode())
    for name in sorted(tensors.keys() - {"projection"}):
        hasher.update(tensors[name].reshape(-1).view(torch.uint8).numpy().data)
    return hasher.hexdigest()[:20]


@dataclass
class Lineage:
    """The models of one stream, and the feature alignment between consecutive ones.

    Attributes:
        model_ids: The `compute_model_id` of each model, from the oldest to the encoder itself.
        alignment_matrices: Element i is the `fit_feature_alignment` from model i to model i + 1, [d, d].
    """

    model_ids: list[str]
    alignment_matrices: list[Tensor]

    @classmethod
    def from_encoder_file(cls, encoder_path: Path) -> "Lineage":
        """Read the lineage from the `MAPS_FILE` beside an encoder file.

        Args:
            encoder_path: The encoder file.

        Returns:
            The stored lineage if it ends with this encoder, and otherwise a lineage of the encoder alone.
        """
        model_id = compute_model_id(encoder_path)
        maps_path = encoder_path.with_name(MAPS_FILE)
        if maps_path.exists():
            tensors, metadata = read_tensors(maps_path)
            if metadata["models"][-1] == model_id:
                return cls(metadata["models"], [tensors[str(index)] for index in range(len(tensors))])
        return cls([model_id], [])

    def append_model(self, encoder_path: Path, alignment_matrix: Tensor) -> "Lineage":
        """Return a copy that ends with the encoder in `encoder_path`, to which `alignment_matrix` [d, d] maps."""
        model_ids = [*self.model_ids, compute_model_id(encoder_path)]
        return Lineage(model_ids, [*self.alignment_matrices, alignment_matrix])

    def write(self, path: Path) -> None:
        """Write the lineage as a safetensors file."""
        tensors = {str(index): matrix for index, matrix in enumerate(self.alignment_matrices)}
        write_tensors(path, tensors, models=self.model_ids)

    def compose_alignment(self, model_id: str, device: torch.device) -> Tensor | None:
        """Return the matrix [d, d] that maps a model's features to the newest model's, or None for the newest."""
        matrices = self.alignment_matrices[self.model_ids.index(model_id) :]
        if not matrices:
            return None
        identity_matrix = torch.eye(len(matrices[0]), device=device)
        composed_matrix = identity_matrix
        for matrix in matrices:  # scaling commutes with a linear map, so normalizing once at the end is enough
            composed_matrix = composed_matrix @ (identity_matrix + matrix.to(device))
        return composed_matrix

    def align_features_(self, features: Tensor, model_id: str, description: str) -> Tensor:
        """Map an earlier model's features into the newest model's feature space, in place.

        Args:
            features: L2-normalized features before any projection, [n, d].
            model_id: The model that computed them.
            description: What to call them in the error message.

        Returns:
            `features`, aligned and L2-normalized.
        """
        if model_id not in self.model_ids:
            raise ScoreError(
                f"{description} was embedded by the model {model_id}, and this model, {self.model_ids[-1]}, does not "
                f"descend from it. Pass that run or a later one of its stream, as a directory with its {MAPS_FILE}."
            )
        composed_matrix = self.compose_alignment(model_id, features.device)
        if composed_matrix is not None:
            for chunk in features.split(CHUNK_ROWS):
                chunk.copy_(normalize(chunk @ composed_matrix))
        return features
