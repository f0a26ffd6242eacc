"""Add images to an index, and remove them from it."""

from collections.abc import Hashable, Iterable
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from score.data.dataset import Source
from score.embedder import Embedder, ImageInput, iter_decoded_blocks
from score.errors import ScoreError
from score.io.progress import log_message
from score.retrieval.gallery import check_descent
from score.retrieval.index_database import ImageRecord, IndexDatabase
from score.retrieval.index_file import INDEX_SUFFIXES, check_exists, edit_index
from score.retrieval.inputs import get_file_id, hash_pixels, resolve_identities, to_absolute_path, to_label_list
from score.retrieval.lineage import Lineage
from score.retrieval.loading import get_lineage, load_encoder

if TYPE_CHECKING:
    from score.methods.base import Method


def resolve_names(images: list[ImageInput], identities: list[str], names: Any) -> list[str]:
    """Return `names` as strings, one per image and all different. They are "" if `names` is None."""
    if names is None:
        if not all(isinstance(image, str) for image in images) and not identities[0]:
            raise ScoreError(
                f"names=None, but `gallery` has in-memory images. "
                f"Pass {len(images):,} different names, or `identities`."
            )
        return [""] * len(images)
    names = to_label_list(names, "names")
    if not len(images) == len(names) == len(set(names)):
        raise ScoreError(
            f"`gallery` has {len(images):,} images, and there are {len(names):,} names, of which {len(set(names)):,} "
            "are different. Give each image a unique entry in `names`. Pass labels that repeat, such as track IDs, "
            "as `identities` instead."
        )
    return names


class IndexWriter:
    """Adds images to an open index, and recognizes those that it already has.

    Attributes:
        database: The index.
        embedder: The model.
        lineage: The model's lineage.
        names_by_file: The name under which the index has a file, by `get_file_id` or, if the file has been moved, by
            its base name; each together with the pixel hash. It covers the files of `known_hashes`.
        known_hashes: The pixel hashes that have been looked up.
    """

    def __init__(self, database: IndexDatabase, embedder: Embedder, lineage: Lineage) -> None:
        self.database = database
        self.embedder = embedder
        self.lineage = lineage
        self.names_by_file: dict[tuple[Hashable, int], str] = {}
        self.known_hashes: set[int] = set()

    def get_file_name(self, path: str, pixel_hash: int) -> str:
        """Return a file's absolute path, or the other path under which the index has the same file."""
        name = to_absolute_path(path)
        if pixel_hash not in self.known_hashes:
            self.known_hashes.add(pixel_hash)
            for record in self.database.find_images("pixels", pixel_hash):
                if Path(record.name).is_absolute():
                    self.names_by_file[get_file_id(record.name) or Path(record.name).name, pixel_hash] = record.name
        if self.database.find_images("name", name):
            return name
        name_before_move = self.names_by_file.pop((Path(name).name, pixel_hash), name)
        return self.names_by_file.setdefault((get_file_id(name), pixel_hash), name_before_move)

    def register_image(self, name: str, identity: str, pixel_hash: int) -> int:
        """Return the ID of the image `name`, after adding the image or its label if the index lacks it."""
        records = self.database.find_images("name", name)
        if not records:
            return self.database.add_image(name, identity, pixel_hash)
        (record,) = records
        if record.pixel_hash != pixel_hash:
            raise ScoreError(
                f"The index already has another image called {name}. "
                "Rename the new one, or remove the old one with `remove_from_index`."
            )
        if identity and identity != record.identity:
            if record.identity:
                raise ScoreError(
                    f"The image {name} has the identity {record.identity}, and is now given as {identity}. "
                    "Correct the label, or first remove the image with `remove_from_index`."
                )
            self.database.set_identity(record.id, identity)
        return record.id

    def add_images(self, images: list[ImageInput], names: list[str], identities: list[str]) -> int:
        """Embed and store the images of which the model has no feature yet, and return their number."""
        model_id = self.lineage.model_ids[-1]
        # In format 2, a model with ancestors also stored their mapped features as its own, so these are not trusted.
        allow_converted = len(self.lineage.model_ids) == 1
        entries = zip(images, names, identities, strict=True)
        num_embedded = 0
        for block in iter_decoded_blocks(images, self.embedder.size):
            index_by_image_id = {}
            for block_index, pixels in enumerate(block):
                image, name, identity = next(entries)
                pixel_hash = hash_pixels(pixels)
                if not name and isinstance(image, str):
                    name = self.get_file_name(image, pixel_hash)
                image_id = self.register_image(name or f"{identity}#{pixel_hash % 2**64:016x}", identity, pixel_hash)
                if not self.database.has_feature(image_id, model_id, allow_converted):
                    index_by_image_id[image_id] = block_index
            if index_by_image_id:
                features = self.embedder.embed_unprojected(block[list(index_by_image_id.values())]).cpu().numpy()
                if not np.isfinite(features).all():
                    raise ScoreError(f"{self.embedder.path} gives features that are not finite. Use another model.")
                self.database.add_features(model_id, list(index_by_image_id), features)
                num_embedded += len(features)
        return num_embedded


def index(
    encoder: Source | Embedder,
    gallery: Iterable[ImageInput] | ImageInput,
    out: Source,
    names: Any = None,
    device: str = "auto",
    method: "str | type[Method] | None" = None,
    *,
    identities: Any = None,
    precision: str = "auto",
) -> int:
    """Embed gallery images into an index file, or append them to an existing one. All are added, or none.

    Args:
        encoder: The model, as `load_encoder` accepts it.
        gallery: Image files, directories of them, in-memory crops (PIL images or uint8 arrays [h, w, 3]), or manifests.
        out: The index, a .index file. Images that this model has already embedded into it are skipped, and the
            features of other models are kept.
        names: A unique string or number for each image. Files default to their absolute paths, and in-memory crops to
            their identity and a hash.
        device: "auto", "cpu", "cuda" or "cuda:N".
        method: The method's class or "file.py:Class", if it modified the network or registers the backbone.
        identities: A label for each image, or one label for all. With True, the labels are read from each directory
            in `gallery`: from its manifest.csv, or else from the names of its subdirectories.
        precision: The precision of the embedding, as for `load_encoder`.

    Returns:
        The total number of images in the index.
    """
    index_path = Path(out).expanduser()
    if index_path.suffix not in INDEX_SUFFIXES or index_path.is_dir():
        raise ScoreError(f"out={index_path} cannot be an index. Use a file name that ends in {INDEX_SUFFIXES[0]}.")
    images, labels = resolve_identities(gallery, identities)
    names = resolve_names(images, labels, names)
    embedder = load_encoder(encoder, device, precision, method)
    lineage = get_lineage(embedder)

    with edit_index(index_path) as database:
        check_descent(lineage, database.get_model_ids(), index_path)
        num_skipped = len(images) - IndexWriter(database, embedder, lineage).add_images(images, names, labels)
        num_images = database.get_image_count()
    if num_skipped:
        log_message(f"{num_skipped:,} images were already in the index, and were not embedded again.")
    return num_images


def find_identity_images(database: IndexDatabase, identity: str) -> list[ImageRecord]:
    """Return the images of an identity, and any copies of them that were indexed without a label."""
    records = database.find_images("identity", identity)
    for pixel_hash in {record.pixel_hash for record in records}:
        records += [record for record in database.find_images("pixels", pixel_hash) if not record.identity]
    return records


def remove_from_index(file: Source, identities: Any = None, names: Any = None) -> int:
    """Erase images from an index, with every model's features of them. It needs no model.

    Args:
        file: The index, which is replaced by a file that never contained them.
        identities: One identity or several, all of whose images are erased, with any unlabeled copies of them.
        names: One name or several, as `search` returns them. A file's path may also be relative.

    Returns:
        The number of images that were erased.

    Raises:
        ScoreError: If the index lacks one of `identities` or `names`. Nothing is erased then.
    """
    labels = [] if identities is None else to_label_list(identities, "identities")
    names = [] if names is None else to_label_list(names, "names")
    if not labels and not names:
        raise ScoreError("There is nothing to remove: pass `identities` or `names`, or --identities or --names.")
    index_path = Path(file).expanduser()
    check_exists(index_path)

    with edit_index(index_path, rewrite=True) as database:
        records_by_argument: dict[str, list[ImageRecord]] = {}
        for label in labels:
            records_by_argument[f"identity {label!r}"] = find_identity_images(database, label)
        for name in names:
            records = database.find_images("name", name) or database.find_images("name", to_absolute_path(name))
            records_by_argument[f"name {name!r}"] = records
        image_ids: set[int] = set()
        for argument, records in records_by_argument.items():
            if not records:
                raise ScoreError(
                    f"The index {index_path} has no image with the {argument}, so nothing was removed. "
                    "Correct it or leave it out. `score.open_index` lists the `identities` and `names`."
                )
            image_ids.update(record.id for record in records)
        database.remove_images(image_ids)
    return len(image_ids)
