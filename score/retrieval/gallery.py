"""An embedded gallery in memory, and `open_index`, which loads one for the model that wrote it or a later one."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor
from torch.nn.functional import normalize

from score.data.dataset import Source
from score.embedder import Embedder
from score.errors import ScoreError
from score.io.filenames import MAPS_FILE
from score.io.progress import log_message
from score.retrieval.index_database import Format2Index, IndexDatabase, decode_string, encode_string
from score.retrieval.index_file import read_index
from score.retrieval.lineage import Lineage
from score.retrieval.loading import get_lineage, load_encoder

if TYPE_CHECKING:
    from score.methods.base import Method

READ_CHUNK_ROWS = 1024
"""The number of features that are read and aligned at a time. They stay in the CPU's cache, and reuse their memory."""


class PackedStrings:
    """A sequence of strings in one byte array, which takes far less memory than a million `str` objects.

    Attributes:
        buffer: The UTF-8 bytes of the strings, each followed by a null byte, uint8 [num_bytes].
        end_offsets: The offset of each null byte, [n].
    """

    def __init__(self, buffer: bytes | bytearray) -> None:
        self.buffer = np.frombuffer(buffer, np.uint8)
        self.end_offsets = np.flatnonzero(self.buffer == 0)

    @classmethod
    def from_strings(cls, strings: Iterable[str]) -> "PackedStrings":
        """Pack `strings`, replacing null characters with spaces."""
        return cls(b"".join(encode_string(string) + b"\0" for string in strings))

    def __len__(self) -> int:
        return len(self.end_offsets)

    def __getitem__(self, index: int) -> str:
        start = self.end_offsets[index - 1] + 1 if index else 0
        return decode_string(self.buffer[start : self.end_offsets[index]].tobytes())

    def tolist(self) -> list[str]:
        """Decode all strings."""
        return decode_string(self.buffer.tobytes()).split("\0")[:-1]


@dataclass
class Gallery:
    """An embedded gallery, which `score.search` and `score.identify` accept as `gallery`.

    Attributes:
        embedder: The model whose feature space `features` are in.
        features: L2-normalized features on the CPU, [n, d].
        names: The name of each image.
        pixel_hashes: The `hash_pixels` of each image, int64 [n]. None unless the gallery is an index.
        identities: The identity of each image, missing where it has none. None if no image has one.
        identifier: The `Identifier` that `score.identify` builds on first use.
    """

    embedder: Embedder
    features: Tensor
    names: PackedStrings
    pixel_hashes: np.ndarray | None = None
    identities: pd.Categorical | None = None
    identifier: Any = field(default=None, repr=False)


def check_descent(lineage: Lineage, stored_model_ids: list[str], path: Path) -> None:
    """Raise unless the newest model of `lineage` is, or descends from, one of `stored_model_ids`."""
    if stored_model_ids and not set(stored_model_ids) & set(lineage.model_ids):
        raise ScoreError(
            f"The index {path} was embedded by the model {stored_model_ids[0]}, and this model, "
            f"{lineage.model_ids[-1]}, does not descend from it. Pass that run or a later one of its stream, as a "
            f"directory with its {MAPS_FILE}."
        )


def read_images(database: IndexDatabase | Format2Index) -> tuple[np.ndarray, PackedStrings, np.ndarray, pd.Categorical]:
    """Return the ID in ascending order, the name, the pixel hash and the identity of each image in an index."""
    image_ids: list[int] = []
    pixel_hashes: list[int] = []
    identity_codes = []
    name_buffer = bytearray()
    code_by_identity = {b"": -1}
    for image_id, name, identity, pixel_hash in database.iter_images():
        image_ids.append(image_id)
        name_buffer += name + b"\0"
        pixel_hashes.append(pixel_hash)
        identity_codes.append(code_by_identity.setdefault(identity, len(code_by_identity) - 1))
    labels = pd.Index([decode_string(identity) for identity in code_by_identity][1:], dtype=object)
    identities = pd.Categorical.from_codes(identity_codes, labels)
    return np.array(image_ids), PackedStrings(name_buffer), np.array(pixel_hashes, np.int64), identities


def read_features(
    database: IndexDatabase | Format2Index, image_ids: np.ndarray, embedder: Embedder, lineage: Lineage
) -> tuple[Tensor, np.ndarray]:
    """Read each image's feature from the newest model in `lineage` that has one, and map it to `embedder`'s space.

    Returns:
        The features after any projection [n, d], and whether each image has one [n].
    """
    features = np.empty((len(image_ids), embedder.dim), np.float32)  # unlike torch, NumPy requests huge pages
    has_feature = np.zeros(len(image_ids), bool)
    stored_model_ids = database.get_model_ids()
    for model_id in lineage.model_ids:
        if model_id not in stored_model_ids:
            continue
        alignment_matrix = lineage.compose_alignment(model_id, torch.device("cpu"))
        for chunk_ids, stored_features in database.iter_features(model_id, READ_CHUNK_ROWS):
            chunk = torch.from_numpy(stored_features)
            if alignment_matrix is not None:
                chunk = normalize(chunk @ alignment_matrix)
            indices = np.searchsorted(image_ids, chunk_ids)
            features[indices] = embedder.project(chunk.to(embedder.runtime.device)).cpu().numpy()
            has_feature[indices] = True
    return torch.from_numpy(features), has_feature


def open_index(
    encoder: Source | Embedder,
    file: Source,
    device: str = "auto",
    method: "str | type[Method] | None" = None,
    *,
    precision: str = "auto",
) -> Gallery:
    """Load an index for repeated searches. Later changes to the file do not affect the result.

    Args:
        encoder: The model that created the index, or a later one of the same stream, as `load_encoder` accepts it.
        file: The index file.
        device: "auto", "cpu", "cuda" or "cuda:N".
        method: The method's class or "file.py:Class", if it modified the network or registers the backbone.
        precision: The precision of the result's `embedder`, as for `load_encoder`.

    Returns:
        The images that `encoder` or one of its ancestors has embedded, with features [n, d] in its feature space.
    """
    embedder = load_encoder(encoder, device, precision, method)
    lineage = get_lineage(embedder)
    path = Path(file).expanduser()
    with read_index(path) as database:
        stored_model_ids = database.get_model_ids()
        check_descent(lineage, stored_model_ids, path)
        image_ids, names, pixel_hashes, identities = read_images(database)
        if len(image_ids) != database.get_image_count():
            raise ScoreError(f"The index {path} is damaged: some of its rows are missing. Restore it from a copy.")
        features, has_feature = read_features(database, image_ids, embedder, lineage)

    if not has_feature.all():
        check_descent(lineage, stored_model_ids[:1], path)  # such as a later encoder file without its maps
        log_message(
            f"{(~has_feature).sum():,} of the {len(names):,} images in {path} are not searched, because only a later "
            "model or one of another branch has embedded them. Use that model, or index them with this one too."
        )
        indices = np.flatnonzero(has_feature).tolist()
        features, pixel_hashes = features[indices], pixel_hashes[indices]
        names = PackedStrings.from_strings(names[index] for index in indices)
        identities = identities[indices].remove_unused_categories()
    return Gallery(embedder, features, names, pixel_hashes, identities if len(identities.categories) else None)


def is_same_model(first: Embedder, second: Embedder) -> bool:
    """Return whether two embedders have equal lineages and projections. Their devices and precisions may differ."""
    if get_lineage(first).model_ids != get_lineage(second).model_ids:
        return False
    first_projection, second_projection = first.encoder.projection, second.encoder.projection
    if first_projection is None or second_projection is None:
        return first_projection is second_projection
    return torch.equal(first_projection.cpu(), second_projection.cpu())


def get_opened_gallery(embedder: Embedder, gallery: Gallery | Source) -> Gallery:
    """Open an index file, or check that an opened one belongs to `embedder`'s model. The result is not empty."""
    if not isinstance(gallery, Gallery):
        gallery = open_index(embedder, gallery)
    elif embedder is not gallery.embedder and not is_same_model(embedder, gallery.embedder):
        raise ScoreError(
            f"`gallery` was opened for another model, loaded from {gallery.embedder.path}. "
            f"Call `open_index` again with encoder={embedder.path}."
        )
    if not len(gallery.names):
        raise ScoreError("`gallery` is an index without images for this model. Add some with `score.index`.")
    return gallery
