"""Decode and resize each image once, into a memory-mapped uint8 array keyed by the files' contents."""

import errno
import hashlib
import os
from collections.abc import Sequence
from pathlib import Path
from stat import S_ISREG

import numpy as np

from score.cache.store import Store
from score.cache.versions import get_version
from score.data.decoding import MEMBER_SEPARATOR, ImageDecodeError, decode_images
from score.io.files import atomic_write, write_text
from score.io.hashing import hash_file, hash_values

READ_ERRORS = (FileNotFoundError, ValueError, EOFError)


def hash_image_files(paths: Sequence[str], store: Store) -> str:
    """Hash the contents of image files in order, independently of their location.

    The hash is cached, and the files are read again only if a path, a size or a timestamp has changed.

    Args:
        paths: Absolute paths, as `open_image` takes them.
        store: The cache.

    Returns:
        The content hash.

    Raises:
        ImageDecodeError: If a path is missing or is not a regular file.
    """
    partitioned_paths = [path.partition(MEMBER_SEPARATOR) for path in paths]
    unique_file_paths = dict.fromkeys(file_path for file_path, _, _ in partitioned_paths)
    stat_signatures = {}
    failure_reasons = {}
    for file_path in unique_file_paths:
        try:
            stat = os.stat(file_path)  # noqa: PTH116 (a Path for each of 100,000 files would triple the time)
            stat_signatures[file_path] = f"{stat.st_size} {stat.st_mtime_ns} {stat.st_ctime_ns}"
        except (OSError, ValueError):
            failure_reasons[file_path] = "no such file"
        else:
            if not S_ISREG(stat.st_mode):
                failure_reasons[file_path] = "not a regular file"
    if failure_reasons:
        raise ImageDecodeError(failure_reasons, is_complete=False)

    digest_path = store.digests / hash_values(list(paths), list(stat_signatures.values()))
    if digest_path.exists():
        cached_hash = digest_path.read_text()
        if len(cached_hash) == len(digest_path.name):  # all hashes have one length, so this one is not truncated
            return cached_hash
    file_hashes = {file_path: hash_file(file_path) for file_path in stat_signatures}
    content_hash = hash_values([file_hashes[file_path] + member for file_path, _, member in partitioned_paths])
    write_text(digest_path, content_hash)
    return content_hash


def compute_image_key(content_hash: str, size: tuple[int, int], decoding_version: str) -> str:
    """Return the cache key of files with this `content_hash`, decoded at `size`."""
    return hash_values(content_hash, size, decoding_version)


class ImageCache:
    """The decoded images of a list of files.

    Attributes:
        paths: Absolute paths, as `open_image` takes them.
        size: The image height and width.
        store: The cache that holds the array.
        decoding_version: The numerics version of the decoding code.
        content_hash: The hash of the files' contents.
        key: The cache key, which combines the content hash, the size and the decoding version.
    """

    def __init__(self, paths: Sequence[str], size: tuple[int, int], store: Store) -> None:
        self.paths = paths
        self.size = size
        self.store = store
        self.decoding_version = get_version("decoding")
        self.content_hash = hash_image_files(paths, store)
        self.key = compute_image_key(self.content_hash, size, self.decoding_version)

    def load_array(self) -> np.ndarray:
        """Load the images, decoding them first if the cache file is missing or truncated.

        Returns:
            Memory-mapped uint8 images, [n, 3, h, w].
        """
        array_path = self.store.images / f"{self.key}.npy"
        with self.store.lock(self.key):
            try:
                return load_memory_mapped(array_path)
            except READ_ERRORS:
                pass
            self.store.ignore_images_in_git()
            header = {"descr": "|u1", "fortran_order": False, "shape": (len(self.paths), 3, *self.size)}
            # Sequential writes raise an error on a full disk, where writes through a memory map would crash.
            with atomic_write(array_path) as temporary_path, temporary_path.open("wb") as file:
                np.lib.format.write_array_header_1_0(file, header)
                for block in decode_images(self.paths, self.size):
                    file.write(block.data)
        return load_memory_mapped(array_path)

    def load_pixel_hashes(self) -> np.ndarray:
        """Load a hash of each image's decoded pixels, which does not depend on its file name or format.

        Returns:
            uint64 hashes, [n]. They are computed and cached on first use.
        """
        hashes_path = self.store.images / f"{self.key}.hashes.npy"
        try:
            return np.load(hashes_path)
        except READ_ERRORS:
            digests = [hashlib.sha256(pixels.data).digest()[:8] for pixels in self.load_array()]
        hashes = np.frombuffer(b"".join(digests), "<u8")
        with atomic_write(hashes_path) as temporary_path:
            np.save(temporary_path, hashes)
        return hashes


def load_memory_mapped(path: Path) -> np.ndarray:
    """Map a .npy file copy-on-write, or read-only if it is too large for that."""
    try:
        return np.load(path, mmap_mode="c")
    except OSError as error:
        if error.errno != errno.ENOMEM:  # Linux rejects a private mapping that is larger than memory
            raise
        return np.load(path, mmap_mode="r")
