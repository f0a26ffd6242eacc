"""Extract a test set's features with an encoder or a callable, and evaluate them."""

from collections.abc import Callable, Iterable
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from score.data_manager.dataset_split import DatasetSplit
from score.embedder import Embedder
from score.errors import ScoreError
from score.io.progress import create_progress_bar
from score.metrics import Scores, evaluate_protocols
from score.protocols import GroundTruth
from score.runtime import Runtime, to_device
from score.similarity.postprocessing import NO_POSTPROCESSING, Postprocessing, get_centering_cameras

BATCH_SIZE = 64


def check_postprocessing(postprocessing: Postprocessing, tests: Iterable[DatasetSplit]) -> None:
    """Raise before any training or embedding if camera centering is on and a test set lacks usable cameras."""
    if postprocessing.camera_centering:
        for test in tests:
            ground_truth = GroundTruth(test.table[: test.num_queries], test.table[test.num_queries :])
            get_centering_cameras(ground_truth, test.dataset.name)


class CallableExtractor:
    """Wrap an external model in the part of `Embedder`'s interface that evaluation needs.

    Attributes:
        function: Maps uint8 RGB images [n, 3, height, width] to features [n, d].
        size: Its input height and width.
        runtime: The device that the images are sent to.
    """

    def __init__(self, function: Callable[[Tensor], Any], size: tuple[int, int], runtime: Runtime) -> None:
        if isinstance(function, nn.Module) and function.training:
            raise ScoreError(
                f"`encoder` is a {type(function).__name__} in training mode, so a feature would depend on its batch. "
                "Call .eval() on it."
            )
        self.function = function
        self.size = size
        self.runtime = runtime

    @torch.no_grad()
    def embed_unprojected(self, images: np.ndarray) -> Tensor:
        """Apply the function in batches.

        Args:
            images: uint8 RGB images, [n, 3, height, width].

        Returns:
            The features, [n, d].
        """
        outputs = []
        with create_progress_bar("embedding", len(images)) as progress:
            for start in range(0, len(images), BATCH_SIZE):
                batch = to_device(np.array(images[start : start + BATCH_SIZE]), self.runtime.device)
                features = self.function(batch)
                shape = list(getattr(features, "shape", ()))
                if len(shape) != 2 or shape[0] != len(batch):
                    raise ScoreError(
                        f"The function given as `encoder` must give features [{len(batch)}, d], not "
                        f"{shape or type(features)}. Return a tensor or an array with one row per image."
                    )
                outputs.append(torch.as_tensor(features))
                progress.update(len(batch))
        return torch.cat(outputs)

    def project(self, features: Tensor) -> Tensor:
        """Return `features` unchanged, since a callable has no projection apart from its own output."""
        return features


class TestFeatures[Extractor: Embedder | CallableExtractor]:
    """A test set's features under one encoder. The queries and the gallery are each embedded on first use.

    Attributes:
        embedder: The encoder.
        test: The test set.
        postprocessing: The evaluation options.
    """

    def __init__(
        self, embedder: Extractor, test: DatasetSplit, postprocessing: Postprocessing = NO_POSTPROCESSING
    ) -> None:
        self.embedder: Extractor = embedder
        self.test = test
        self.postprocessing = postprocessing

    @cached_property
    def query(self) -> Tensor:
        """The query features before any projection, [queries, d]."""
        return self.embedder.embed_unprojected(self.test.images.load_array()[: self.test.num_queries])

    @cached_property
    def gallery(self) -> Tensor:
        """The gallery features before any projection, [gallery images, d]."""
        return self.embedder.embed_unprojected(self.test.images.load_array()[self.test.num_queries :])

    def evaluate(self, gallery: Tensor | None = None) -> dict[str, Scores]:
        """Evaluate the queries against the gallery.

        Args:
            gallery: Other unprojected features of the gallery, [gallery images, d]. By default this encoder's.

        Returns:
            The scores by protocol.
        """
        query_features = self.embedder.project(self.query)
        gallery_features = self.embedder.project(self.gallery if gallery is None else gallery)
        query_rows = self.test.table[: self.test.num_queries]
        gallery_rows = self.test.table[self.test.num_queries :]
        protocols = self.test.dataset.protocols
        return evaluate_protocols(
            query_features, gallery_features, query_rows, gallery_rows, protocols, self.postprocessing
        )
