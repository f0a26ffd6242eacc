"""The synthetic datasets, rendered into the cache on first use."""

from pathlib import Path

from score.cache.store import Store
from score.cache.versions import get_version
from score.data.synthetic.domains import write_domain
from score.io.files import atomic_write
from score.io.hashing import hash_values


def build_synthetic_dataset(name: str, num_train_identities: int, store: Store) -> Path:
    """Render a synthetic dataset, unless it is already cached.

    Args:
        name: A key of `DOMAINS`.
        num_train_identities: The number of training identities.
        store: The cache.

    Returns:
        The dataset's directory, which has a manifest.
    """
    key = hash_values(num_train_identities, get_version("synthetic"))
    directory = store.synthetic / key / name
    with store.lock(f"{key}-{name}"):
        if not directory.exists():
            with atomic_write(directory) as temporary_directory:
                write_domain(name, num_train_identities, temporary_directory)
    return directory
