"""Seeded splits: by identity between training and testing, and by image between query and gallery.

Each identity and each image is assigned by a hash of its name and the seed. Reordering the rows or adding identities
therefore does not change the existing assignments.
"""

import hashlib
from collections.abc import Iterable

import numpy as np
import pandas as pd

TEST_FRACTION = 0.3


def hash_to_uniform(names: Iterable[str], salt: str, seed: int) -> np.ndarray:
    """Map each of n names to a pseudorandom number in [0, 1), [n]. Different salts give independent numbers."""
    digests = [hashlib.blake2b(f"{salt}/{seed}/{name}".encode(), digest_size=8).digest() for name in names]
    return np.frombuffer(b"".join(digests), "<u8") / 2.0**64


def has_tracker_ids(table: pd.DataFrame) -> bool:
    """Return whether every image has a camera label and no identity has two, as in the output of a tracker.

    No split of such rows has a match across cameras, and matches within one track measure nothing.
    """
    return bool((table.camera != "").all() and (table.groupby("person").camera.nunique() == 1).all())


def assign_query_or_gallery(table: pd.DataFrame, seed: int) -> pd.Series:
    """Select the queries of a test set.

    Each pair of identity and camera with two or more images gets one query. An identity without such a pair gets one
    query if it has two or more images in total.

    Args:
        table: The test rows, with the columns path, person and camera.
        seed: The setting `split_seed`.

    Returns:
        "query" or "gallery" for each row, with the index of `table`.
    """
    filenames = table.path.str.replace(r".*[/\\]", "", regex=True)
    sort_keys = hash_to_uniform(table.person + "/" + filenames, "query", seed)
    shuffled = table.assign(sort_key=sort_keys).sort_values(["sort_key", "path"])

    by_camera = shuffled.groupby(["person", "camera"], sort=False)
    is_query = (by_camera.cumcount() == 0) & (by_camera["path"].transform("size") > 1)

    by_identity = shuffled.assign(is_query=is_query).groupby("person", sort=False)
    needs_query = ~by_identity["is_query"].transform("any") & (by_identity["path"].transform("size") > 1)
    is_query |= needs_query & (by_identity.cumcount() == 0)
    return is_query.map({True: "query", False: "gallery"}).reindex(table.index)


def split_by_identity(table: pd.DataFrame, test_fraction: float, seed: int, salt: str = "test") -> pd.DataFrame:
    """Split a table into training and test identities.

    Args:
        table: The rows, with the columns path, person and camera.
        test_fraction: The expected fraction of test identities. At least two are selected.
        seed: The setting `split_seed`.
        salt: Makes the validation split independent of the test split.

    Returns:
        A copy of `table` whose split column is "train", "query" or "gallery".
    """
    identities = table.person.unique()
    draws = hash_to_uniform(identities, salt, seed)
    second_smallest_draw = np.sort(draws)[:2].max()
    test_identities = identities[(draws < test_fraction) | (draws <= second_smallest_draw)]
    is_test = table.person.isin(test_identities)
    table = table.assign(split="train")
    table.loc[is_test, "split"] = assign_query_or_gallery(table[is_test], seed)
    return table
