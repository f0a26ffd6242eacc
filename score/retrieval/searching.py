"""Rank a gallery for each query."""

from collections.abc import Collection, Iterable
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from score.data.dataset import Source
from score.data.decoding import decode_block
from score.embedder import Embedder, ImageInput, as_image_list
from score.errors import ScoreError
from score.io.csv_io import format_csv
from score.io.files import atomic_write
from score.io.gitignore import ignore_in_git
from score.protocols import MAX_CHUNK_SIMILARITIES
from score.retrieval.gallery import Gallery, PackedStrings, get_opened_gallery
from score.retrieval.index_file import INDEX_SUFFIXES
from score.retrieval.inputs import (
    SHEET_FILE,
    TABLE_FILE,
    drop_repeated_files,
    expand_directories,
    get_image_names,
    has_search_output,
    hash_pixels,
)
from score.retrieval.loading import load_encoder
from score.retrieval.visualization import MAX_COLUMNS, MAX_ROWS, draw_match_sheet

if TYPE_CHECKING:
    from score.methods.base import Method


def find_top_matches(query_features: Tensor, gallery_features: Tensor, top_k: int) -> tuple[np.ndarray, np.ndarray]:
    """Find the most similar gallery features for each query.

    It uses NumPy's matrix product, which for a single query is faster than PyTorch's and than FAISS's flat index.

    Args:
        query_features: L2-normalized features on the CPU, [q, d].
        gallery_features: L2-normalized features on the CPU, [g, d].
        top_k: k, the number of matches per query, at most g.

    Returns:
        Gallery indices [q, k] and cosine similarities [q, k], in descending order of similarity.
    """
    chunk_size = max(1, MAX_CHUNK_SIMILARITIES // len(gallery_features))
    indices = []
    similarities = []
    for chunk in query_features.split(chunk_size):
        top_matches = torch.from_numpy(chunk.numpy() @ gallery_features.numpy().T).topk(top_k)
        indices.append(top_matches.indices)
        similarities.append(top_matches.values)
    return torch.cat(indices).numpy(), torch.cat(similarities).numpy()


def check_output_directory(output_directory: Path) -> None:
    """Raise an error if a search would overwrite files that an earlier search did not write."""
    if has_search_output(output_directory):
        return
    for filename in (TABLE_FILE, SHEET_FILE):
        if (output_directory / filename).exists():
            raise ScoreError(
                f"out={output_directory} already has a {filename} that no search wrote. Choose another directory."
            )


def resolve_gallery(
    embedder: Embedder, gallery: Iterable[ImageInput] | ImageInput | Gallery
) -> tuple[Gallery, list[ImageInput]]:
    """Return the `gallery` argument of `search` as a `Gallery`, with the images that had to be embedded for it."""
    if isinstance(gallery, Gallery):
        return get_opened_gallery(embedder, gallery), []

    inputs = as_image_list(gallery)
    index_paths = [path for path in inputs if isinstance(path, str | PathLike) and Path(path).suffix in INDEX_SUFFIXES]
    if index_paths:
        if len(inputs) > 1:
            raise ScoreError(
                f"`gallery` has the index {index_paths[0]} and {len(inputs) - 1:,} other entries, but an index must "
                "be the whole gallery. Add the other images to it first."
            )
        return get_opened_gallery(embedder, index_paths[0]), []

    images = drop_repeated_files(expand_directories(inputs, "gallery"))
    features = torch.from_numpy(embedder.embed(images))
    names = PackedStrings.from_strings(get_image_names(images, "gallery"))
    return Gallery(embedder, features, names), images


def search(
    encoder: Source | Embedder,
    query: Iterable[ImageInput] | ImageInput,
    gallery: Iterable[ImageInput] | ImageInput | Gallery,
    top: int = 10,
    out: Source | None = None,
    device: str = "auto",
    method: "str | type[Method] | None" = None,
    *,
    precision: str = "auto",
) -> pd.DataFrame:
    """Rank a gallery by cosine similarity to each query image.

    Args:
        encoder: The model, as `load_encoder` accepts it.
        query: Image files, directories of them, or in-memory crops (PIL images or uint8 arrays [h, w, 3]).
        gallery: The same, or an index file, or the result of `open_index`.
        top: The number of matches per query.
        out: An output directory for matches.csv, and for matches.png, a contact sheet of the first 50 queries.
        device: "auto", "cpu", "cuda" or "cuda:N".
        method: The method's class or "file.py:Class", if it modified the network or registers the backbone.
        precision: The precision of the embedding, as for `load_encoder`.

    Returns:
        One row per match, with the columns query, rank (from 1), match and similarity. An index with identities
        adds the column identity.
    """
    if top < 1:
        raise ScoreError(f"top must be at least 1, not {top}.")
    output_directory = Path(out).expanduser() if out else None
    if output_directory:
        check_output_directory(output_directory)
    query_images = drop_repeated_files(expand_directories(query, "query"))
    embedder = load_encoder(encoder, device, precision, method)
    gallery, gallery_images = resolve_gallery(embedder, gallery)

    top_k = min(top, len(gallery.names))
    query_features = torch.from_numpy(embedder.embed(query_images))
    gallery_indices, similarities = find_top_matches(query_features, gallery.features, top_k)
    query_names = get_image_names(query_images, "query")
    matches = pd.DataFrame(
        {
            "query": np.repeat(query_names, top_k),
            "rank": np.tile(np.arange(1, top_k + 1), len(query_images)),
            "match": [gallery.names[index] for index in gallery_indices.ravel()],
            "similarity": similarities.ravel(),
        }
    )
    if gallery.identities is not None:
        matches["identity"] = pd.Series(gallery.identities[gallery_indices.ravel()]).astype(object)
    if output_directory:
        names = query_names + get_image_names(gallery_images, "gallery")
        images_by_name = dict(zip(names, query_images + gallery_images, strict=True))
        unavailable_names = find_unavailable_images(gallery, gallery_indices[:MAX_ROWS, :MAX_COLUMNS])
        write_matches(matches, images_by_name, unavailable_names, output_directory)
    return matches


def find_unavailable_images(gallery: Gallery, indices: np.ndarray) -> set[str]:
    """Return those names at `indices` of an index that are not the path of a file with the indexed pixels."""
    if gallery.pixel_hashes is None:
        return set()
    unavailable_names = set()
    for index in np.unique(indices):
        (pixels,), failures = decode_block([gallery.names[index]], gallery.embedder.size)
        if failures or hash_pixels(pixels) != gallery.pixel_hashes[index]:
            unavailable_names.add(gallery.names[index])
    return unavailable_names


def write_matches(
    matches: pd.DataFrame,
    images_by_name: dict[str, ImageInput],
    unavailable_names: Collection[str],
    output_directory: Path,
) -> None:
    """Write the result of `search` as `TABLE_FILE`, with absolute paths, and as the contact sheet `SHEET_FILE`."""

    def to_absolute_path(name: str) -> str:
        return str(Path(name).absolute()) if isinstance(images_by_name.get(name), str) else name

    table = matches.assign(query=matches["query"].map(to_absolute_path), match=matches.match.map(to_absolute_path))
    ignore_in_git(output_directory, [TABLE_FILE, SHEET_FILE])
    with (
        atomic_write(output_directory / TABLE_FILE) as table_path,
        atomic_write(output_directory / SHEET_FILE) as sheet_path,
    ):
        table_path.write_text(format_csv(table, float_format="%.5f"), encoding="utf-8", errors="surrogateescape")
        draw_match_sheet(matches, images_by_name, unavailable_names).save(sheet_path)
