"""The tables of an index: its images, and their features under each model that has embedded them."""

import sqlite3
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from score.errors import ScoreError
from score.io.tensors import read_tensors

INDEX_FORMAT = 3
"""The index's own format version. An index of format 2 is a safetensors file with one model's features."""
APPLICATION_ID = int.from_bytes(b"SCOR")
SCHEMA = f"""
PRAGMA page_size = 65536;  -- with the default, half of each page would stay empty at d = 512
PRAGMA application_id = {APPLICATION_ID};
PRAGMA user_version = {INDEX_FORMAT};
CREATE TABLE models (id TEXT PRIMARY KEY);
CREATE TABLE images (id INTEGER PRIMARY KEY, name BLOB UNIQUE, identity BLOB, pixels INTEGER);
CREATE INDEX images_by_pixels ON images (pixels);
CREATE INDEX images_by_identity ON images (identity);
CREATE TABLE features (image INTEGER, model TEXT, is_converted INTEGER, vector BLOB, PRIMARY KEY (image, model));
CREATE TABLE totals (num_images INTEGER NOT NULL);
INSERT INTO totals VALUES (0);
"""


class ImageRecord(NamedTuple):
    """One row of the table `images`.

    Attributes:
        id: Its primary key.
        name: The image's unique name.
        identity: Its identity label, or "" if it has none.
        pixel_hash: A hash of its pixels at the encoder's input size.
    """

    id: int
    name: str
    identity: str
    pixel_hash: int


def encode_string(string: str) -> bytes:
    """Encode a name or a label as UTF-8 without null bytes. A file name may have bytes that are not UTF-8."""
    return string.replace("\0", " ").encode(errors="surrogateescape")


def decode_string(encoded: bytes) -> str:
    return encoded.decode(errors="surrogateescape")


class IndexDatabase:
    """The queries on an open index. Only `remove_images` and `iter_*` scan a whole table."""

    def __init__(self, connection: sqlite3.Connection) -> None:
        self.connection = connection

    def get_model_ids(self) -> list[str]:
        """Return the models that have stored features, starting with the one that created the index."""
        return [model_id for (model_id,) in self.connection.execute("SELECT id FROM models ORDER BY rowid")]

    def get_image_count(self) -> int:
        return self.connection.execute("SELECT num_images FROM totals").fetchone()[0]

    def find_images(self, column: str, value: str | int) -> list[ImageRecord]:
        """Return the images whose `column` ("name", "pixels" or "identity") equals `value`."""
        parameter = encode_string(value) if isinstance(value, str) else value
        rows = self.connection.execute(f"SELECT * FROM images WHERE {column} = ?", [parameter])
        return [ImageRecord(row[0], decode_string(row[1]), decode_string(row[2]), row[3]) for row in rows]

    def has_feature(self, image_id: int, model_id: str, allow_converted: bool) -> bool:
        """Return whether a model has a feature of an image, which with `allow_converted` may come from format 2."""
        query = "SELECT 1 FROM features WHERE image = ? AND model = ? AND is_converted <= ?"
        return self.connection.execute(query, [image_id, model_id, allow_converted]).fetchone() is not None

    def add_image(self, name: str, identity: str, pixel_hash: int) -> int:
        """Insert an image, and return its ID."""
        self.connection.execute("UPDATE totals SET num_images = num_images + 1")
        values = [encode_string(name), encode_string(identity), pixel_hash]
        return self.connection.execute("INSERT INTO images VALUES (NULL, ?, ?, ?) RETURNING id", values).fetchone()[0]

    def set_identity(self, image_id: int, identity: str) -> None:
        self.connection.execute("UPDATE images SET identity = ? WHERE id = ?", [encode_string(identity), image_id])

    def add_features(
        self, model_id: str, image_ids: Sequence[int], features: np.ndarray, is_converted: bool = False
    ) -> None:
        """Store a model's features [n, d] of images, beside those of other models."""
        self.connection.execute("INSERT OR IGNORE INTO models VALUES (?)", [model_id])
        rows = (
            (image_id, model_id, is_converted, feature.astype("<f4").tobytes())
            for image_id, feature in zip(image_ids, features, strict=True)
        )
        self.connection.executemany("INSERT OR REPLACE INTO features VALUES (?, ?, ?, ?)", rows)

    def remove_images(self, image_ids: Iterable[int]) -> None:
        """Delete images, with every model's features of them."""
        parameters = [(image_id,) for image_id in image_ids]
        self.connection.executemany("DELETE FROM features WHERE image = ?", parameters)
        self.connection.executemany("DELETE FROM images WHERE id = ?", parameters)
        self.connection.execute("UPDATE totals SET num_images = (SELECT count(*) FROM images)")

    def iter_images(self) -> Iterator[tuple[int, bytes, bytes, int]]:
        """Yield the undecoded rows of `images`, in the order in which they were added."""
        return self.connection.execute("SELECT * FROM images ORDER BY id")

    def iter_features(self, model_id: str, chunk_size: int) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """Yield a model's image IDs [n] and features [n, d] in chunks."""
        cursor = self.connection.execute("SELECT image, vector FROM features WHERE model = ?", [model_id])
        while rows := cursor.fetchmany(chunk_size):
            image_ids, vectors = zip(*rows, strict=True)
            yield np.array(image_ids), np.frombuffer(bytearray().join(vectors), "<f4").reshape(len(rows), -1)


class Format2Index:
    """A safetensors index, with the methods of `IndexDatabase` that read a whole index."""

    def __init__(self, path: Path) -> None:
        self.tensors, self.metadata = read_tensors(path, copy=False)
        if "model" not in self.metadata:
            raise ScoreError(f"{path} is not an index file. Use a file that `score.index` wrote.")

    def get_model_ids(self) -> list[str]:
        return [self.metadata["model"]]

    def get_image_count(self) -> int:
        return len(self.tensors["features"])

    def iter_images(self) -> Iterator[tuple[int, bytes, bytes, int]]:
        names = self.tensors["names"].numpy().tobytes().split(b"\0")[:-1]
        for image_id, (name, pixel_hash) in enumerate(zip(names, self.tensors["pixels"].tolist(), strict=True)):
            yield image_id, name, b"", pixel_hash

    def iter_features(self, model_id: str, chunk_size: int) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        for start in range(0, self.get_image_count(), chunk_size):
            features = self.tensors["features"][start : start + chunk_size].clone().numpy()
            yield np.arange(start, start + len(features)), features

    def copy_to(self, database: IndexDatabase) -> None:
        """Add every image and its feature to an empty database."""
        image_ids = [
            database.add_image(decode_string(name), "", pixel_hash) for _, name, _, pixel_hash in self.iter_images()
        ]
        database.add_features(self.metadata["model"], image_ids, self.tensors["features"].numpy(), is_converted=True)
        database.connection.commit()
