"""Stable hashes of values and of files."""

import hashlib
import json
from pathlib import Path
from typing import Any


def hash_values(*values: Any) -> str:
    """Return a stable hash of JSON-serializable values: the first 20 hexadecimal digits of a SHA-256."""
    return hashlib.sha256(json.dumps(values, sort_keys=True).encode()).hexdigest()[:20]


def hash_file(path: str | Path) -> str:
    """Return the hexadecimal SHA-256 of a file's contents."""
    digest = hashlib.sha256()
    with Path(path).open("rb", buffering=0) as file:
        while block := file.read(1 << 16):  # hashlib.file_digest allocates a buffer far larger than a small image
            digest.update(block)
    return digest.hexdigest()
