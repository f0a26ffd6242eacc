"""The evaluation options, camera centering and re-ranking, and the similarities that they give."""

from collections.abc import Callable, Mapping
from typing import Any

import attrs
import numpy as np

from score.errors import ScoreError
from score.protocols import GroundTruth
from score.similarity.features import compute_norms, to_float_features, to_numpy


@attrs.frozen
class Postprocessing:
    """The evaluation options. Each uses the whole test set, but no identity label.

    Attributes:
        rerank: Whether to apply k-reciprocal re-ranking.
        camera_centering: Whether to subtract each camera's mean feature. This precedes re-ranking.
    """

    rerank: bool = False
    camera_centering: bool = False

    def __attrs_post_init__(self) -> None:
        for name, value in attrs.asdict(self).items():
            if not isinstance(value, bool | np.bool_):
                raise ScoreError(f"{name} must be True or False, not {value!r}.")

    @classmethod
    def from_settings(cls, settings: Mapping[str, Any]) -> "Postprocessing":
        """Read the options from a run's settings. A run from before release 0.7.0 has none, and used none."""
        return cls(**{name: settings.get(name, False) for name in attrs.fields_dict(cls)})

    def list_enabled_options(self) -> list[str]:
        """Return the names of the options that are on. Only these enter cache keys and scorecard keys."""
        return [name for name, is_enabled in attrs.asdict(self).items() if is_enabled]

    def describe_options(self) -> str:
        """Return the phrase for captions, such as "camera centering". It is empty if no option is on."""
        phrases = {"camera centering": self.camera_centering, "k-reciprocal re-ranking": self.rerank}
        return " and ".join(phrase for phrase, is_enabled in phrases.items() if is_enabled)


NO_POSTPROCESSING = Postprocessing()


def get_centering_cameras(ground_truth: GroundTruth, test_name: str = "the test set") -> np.ndarray:
    """Return the camera codes of the queries and then of the gallery, with -1 for junk, [n].

    Raises:
        ScoreError: If an image has no camera, or is its camera's only one, which centering would map to zero.
    """
    is_junk = ground_truth.get_combined_junk_mask()
    cameras = np.concatenate([ground_truth.query_cameras, ground_truth.gallery_cameras])
    valid_cameras = cameras[~is_junk]
    if num_unknown := (valid_cameras < 0).sum():
        raise ScoreError(
            f"camera_centering=True needs each image's camera, but {num_unknown} of the {len(valid_cameras)} images "
            f"of {test_name} have none. Fill the column camera, or omit camera_centering."
        )
    if num_single := (np.bincount(valid_cameras) == 1).sum():
        raise ScoreError(
            f"camera_centering=True needs two or more images per camera, but {num_single} cameras of {test_name} "
            "have only one. Check the column camera, or omit camera_centering."
        )
    return np.where(is_junk, -1, cameras)


def center_cameras_(features: np.ndarray, cameras: np.ndarray) -> None:
    """Subtract from L2-normalized features [n, d] the mean of their cameras [n], and normalize them again, in place."""
    for camera in np.unique(cameras[cameras >= 0]):
        mask = cameras == camera
        centered = features[mask]
        centered -= centered.mean(0, dtype=np.float64).astype(centered.dtype)
        centered /= compute_norms(centered, "centered", len(centered))[:, None]
        features[mask] = centered


def build_similarity_function(
    query_features: Any, gallery_features: Any, ground_truth: GroundTruth, postprocessing: Postprocessing
) -> Callable[[slice], np.ndarray]:
    """Validate a test set's features, and prepare their comparison. The arguments are not modified.

    Args:
        query_features: An array or a tensor, [num_queries, d].
        gallery_features: An array or a tensor, [gallery_size, d].
        ground_truth: The labels. Post-processing reads only the cameras, and which images are junk.
        postprocessing: The evaluation options.

    Returns:
        A function from a slice of n queries to a new array [n, gallery_size], in which a higher value ranks first.
    """
    query = to_float_features(query_features)
    gallery = to_float_features(gallery_features)
    if query.dtype != gallery.dtype or query.device != gallery.device:
        query, gallery = to_numpy(query), to_numpy(gallery)
    query_norms = compute_norms(query, "query", ground_truth.num_queries)
    gallery_norms = compute_norms(gallery, "gallery", ground_truth.gallery_size)
    if query.shape[1] != gallery.shape[1]:
        raise ScoreError(
            f"query_features has {query.shape[1]} dimensions, and gallery_features has {gallery.shape[1]}. "
            "Compute both with the same encoder."
        )

    junk_mask = ground_truth.get_combined_junk_mask()
    if postprocessing.list_enabled_options() and not junk_mask.all():
        features = np.concatenate([to_numpy(query), to_numpy(gallery)])
        features /= np.concatenate([query_norms, gallery_norms])[:, None]
        if postprocessing.camera_centering:
            center_cameras_(features, get_centering_cameras(ground_truth))
        if hasattr(query, "new_tensor"):  # the matrix products run on the tensors' device
            features = query.new_tensor(features)
        if postprocessing.rerank:
            from score.similarity.reranking import build_reranker  # SciPy is slow to import

            return build_reranker(features, len(query), junk_mask)
        query, gallery = features[: len(query)], features[len(query) :]
        gallery_norms = np.ones_like(gallery_norms)

    def compute_similarities(chunk: slice) -> np.ndarray:
        products = to_numpy(query[chunk] @ gallery.T)  # a query's norm changes no ranking
        return np.divide(products, gallery_norms, out=products)

    return compute_similarities
