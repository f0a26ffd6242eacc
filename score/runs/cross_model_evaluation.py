"""Evaluation without re-indexing: the stage that trained on a dataset embeds its gallery, and the last its queries."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from score.embedder import Embedder
from score.io.filenames import STATE_FILE
from score.io.tensors import read_tensors
from score.methods.base import Method
from score.retrieval.lineage import Lineage, compute_model_id
from score.runs.feature_extraction import TestFeatures

GALLERY_MODE_LABELS = {
    "again": "again",
    "untouched": "once, no map",
    "mapped": "once, with the map",
    "own": "once, its own network",
}
"""The table label of each source of gallery features: re-indexed by the last encoder, stored and used unchanged,
stored and multiplied by the alignment matrices, or stored and passed through the method's own transfer network."""


def evaluate_cross_model(
    indexed_features: TestFeatures[Embedder],
    final_features: TestFeatures[Embedder],
    later_directories: Sequence[Path],
    method_class: type[Method],
) -> dict[str, Any]:
    """Evaluate the last encoder's queries against gallery features that an earlier encoder has stored.

    Args:
        indexed_features: A test set under the encoder of the stage that trained on its dataset.
        final_features: The same test set under the last stage's encoder.
        later_directories: The cache directories of the stages after that of `indexed_features`.
        method_class: The method. If it defines `transfer_gallery_features`, the mode `own` is evaluated too.

    Returns:
        The summary of the scores by gallery mode (`untouched`, `mapped`, `own`) and then by protocol.
    """
    assert indexed_features.embedder.path and final_features.embedder.path
    gallery = indexed_features.gallery  # [gallery images, d]
    lineage = Lineage.from_encoder_file(final_features.embedder.path)
    model_id = compute_model_id(indexed_features.embedder.path)
    aligned_gallery = lineage.align_features_(gallery.clone(), model_id, final_features.test.dataset.name)
    galleries = {"untouched": gallery, "mapped": aligned_gallery}

    if transfer_features := getattr(method_class, "transfer_gallery_features", None):
        for directory in later_directories:
            method_state, _ = read_tensors(directory / STATE_FILE, str(gallery.device))
            gallery = transfer_features(method_state, gallery)
        galleries["own"] = gallery

    summaries = {}
    for mode, features in galleries.items():
        summaries[mode] = {protocol: scores.summary() for protocol, scores in final_features.evaluate(features).items()}
    return summaries
