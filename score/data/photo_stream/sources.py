"""List each source dataset's images with the photo stream's identity, camera, outfit and split labels."""

from collections.abc import Iterator
from pathlib import Path

from score.data.loading import load_dataset
from score.data.readers.layout import Row, list_subdirectories, parse_filenames

# fmt: off
PKU_IDENTITIES = frozenset({
    1, 3, 4, 7, 8, 9, 10, 11, 12, 13, 14, 15, 16, 17, 18, 19, 20, 21, 22, 23, 24, 27, 28, 29, 30,
    32, 33, 34, 36, 37, 38, 41, 42, 44, 45, 46, 47, 49, 50, 51, 52, 53, 54, 55, 58, 59, 60, 61, 62, 63,
    65, 66, 67, 70, 71, 73, 77, 79, 82, 84, 85, 86, 87, 88, 89, 95, 96, 97, 98, 99, 102, 106, 109, 114,
})
"""The 74 of PKU-Reid's 114 identities that make up `pku-part`."""
# fmt: on


def list_market_rows(directory: Path) -> Iterator[Row]:
    """List the training identities after the benchmark's first 500, and the first 250 test identities.

    Args:
        directory: Market-1501's root directory.

    Returns:
        One row per image. The outfit is the camera number modulo 3.
    """
    table = load_dataset(directory).query("person != '0000'")
    for split, selection in [("train", slice(500, None)), ("query", slice(250)), ("gallery", slice(250))]:
        subset = table[table.split == split]
        subset = subset[subset.person.isin(sorted(subset.person.unique())[selection])]
        for path, identity, camera in zip(subset.path, subset.person, subset.camera, strict=True):
            yield path, str(int(identity)), camera, str(int(camera) % 3), split


def list_ward_rows(directory: Path) -> Iterator[Row]:
    """List WARD in PRCC's pattern: camera 1 is the gallery, and camera 3 has a second outfit.

    Args:
        directory: The directory of the PPPPCCCCNNNN.png files.

    Returns:
        One row per image. Identities 1 to 35 are the training split.
    """
    for path, *fields in parse_filenames(directory, r"(\d{4})(\d{4})"):
        identity, camera = map(int, fields)
        test_split = "gallery" if camera == 1 else "query"
        yield path, str(identity), str(camera), "1" if camera == 3 else "0", test_split if identity > 35 else "train"


def list_cuhk03_rows(directory: Path) -> Iterator[Row]:
    """List CUHK03's first camera pair. The first image of a test identity in each camera is a query.

    Args:
        directory: The directory of the PERSON_SLOT.jpg files. Both numbers start at 0, and a camera has 5 slots.

    Returns:
        One row per image, without an outfit. Identities below 500 are the training split.
    """
    for path, *fields in parse_filenames(directory, r"(\d+)_(\d+)\."):
        identity, slot = map(int, fields)
        camera_index, image_index = divmod(slot, 5)
        test_split = "gallery" if image_index else "query"
        yield path, str(identity), str(camera_index + 1), "", "train" if identity < 500 else test_split


def list_caviar_rows(directory: Path) -> list[Row]:
    """List CAVIAR4REID. An identity's images 1 to 10 are from camera 1, and 11 to 20 from camera 2.

    Args:
        directory: The archive's CAVIARa directory of PPPPNNN.jpg files, or its parent.

    Returns:
        One row per image, split by `split_by_camera`.
    """
    if (directory / "CAVIARa").is_dir():
        directory /= "CAVIARa"
    images = parse_filenames(directory, r"(\d{4})(\d{3})\.")
    return split_by_camera([(path, int(identity), 1 if int(number) <= 10 else 2) for path, identity, number in images])


def list_pku_rows(directory: Path) -> list[Row]:
    """List the images of `PKU_IDENTITIES`, in an order that does not depend on the layout.

    Args:
        directory: The official PKUv1a_128x48 directory of PERSON_CAMERA_VIEW.png files, or its parent. Alternatively,
            a directory whose train and val/all_imgs subdirectories contain PERSON/CAMERA_VIEW.png.

    Returns:
        One row per image, split by `split_by_camera`.
    """
    if (directory / "PKUv1a_128x48").is_dir():
        directory /= "PKUv1a_128x48"
    if (directory / "val/all_imgs").is_dir():
        images = [
            (path, identity_directory.name, *fields)
            for identity_directory in (
                *list_subdirectories(directory / "train"),
                *list_subdirectories(directory / "val/all_imgs"),
            )
            if identity_directory.name.isdecimal()
            for path, *fields in parse_filenames(identity_directory, r"(0[12])_(\d)\.")
        ]
    else:
        images = parse_filenames(directory, r"(\d{3})_(0[12])_(\d)\.")
    labeled = sorted((int(identity), int(camera), int(view), path) for path, identity, camera, view in images)
    return split_by_camera(
        [(path, identity, camera) for identity, camera, _, path in labeled if identity in PKU_IDENTITIES]
    )


def split_by_camera(images: list[tuple[str, int, int]]) -> list[Row]:
    """Split a two-camera test set: camera 2 is the query set, and camera 1 the gallery.

    An identity that appears in only one camera has no cross-camera match, so its images are gallery distractors.

    Args:
        images: The path, identity and camera of each image.

    Returns:
        One row per image, in the same order and without an outfit.
    """
    gallery_identities = {identity for _, identity, camera in images if camera == 1}
    return [
        (path, str(identity), str(camera), "", "query" if camera == 2 and identity in gallery_identities else "gallery")
        for path, identity, camera in images
    ]
