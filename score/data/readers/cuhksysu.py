"""CUHK-SYSU as a re-identification dataset, from annotated scene images or from crops that were cut from them."""

from collections import Counter
from pathlib import Path
from typing import Any

import numpy as np

from score.data.decoding import MEMBER_SEPARATOR
from score.data.readers.layout import Benchmark, ReaderOptions, Row, has_matching_images, parse_filenames

CROP_PATTERN = r"(\d{5})_s\d+_\d{7}_"
CAMERA_BY_SPLIT = {"train": "0", "gallery": "1", "query": "2"}
"""The dataset has no camera labels. With one camera per split, evaluation discards no true match."""
MIN_TRAIN_IMAGES = 4

Sample = tuple[str, str, str]
"""The path, identity and split of one image."""


def find_crop_directory(root: Path) -> Path | None:
    """Return the directory that has a subdirectory of crops for each split, or None if there is none."""
    for directory in (root, root / "cuhksysu4reid"):
        if has_matching_images(directory / "train", CROP_PATTERN):
            return directory
    return None


def get_struct_fields(struct: Any) -> list[Any]:
    """Return the values of a MATLAB struct in field order."""
    return [getattr(struct, name) for name in struct._fieldnames]


def read_crops(crop_directory: Path) -> list[Sample]:
    """List the crops of each split."""
    samples = []
    for split in CAMERA_BY_SPLIT:
        for path, identity in parse_filenames(crop_directory / split, CROP_PATTERN):
            samples.append((path, identity, split))
    return samples


def read_boxes(root: Path) -> list[Sample]:
    """List the annotated boxes of the scene images, each with a path like `scene.jpg::x,y,w,h`."""
    from scipy.io import loadmat

    def load_structs(name: str) -> np.ndarray:
        path = root / f"annotation/test/train_test/{name}.mat"
        return np.atleast_1d(loadmat(path, squeeze_me=True, struct_as_record=False)[name])

    def build_sample(scene_name: str, box: np.ndarray, identity_name: str, split: str) -> Sample:
        region = ",".join(str(int(value)) for value in box)
        path = f"{root / 'Image/SSM' / scene_name}{MEMBER_SEPARATOR}{region}"
        return path, f"{int(identity_name[1:]):05d}", split

    samples = []
    for identity_struct in load_structs("Train"):
        identity_name, _, scenes = get_struct_fields(identity_struct)
        for scene in np.atleast_1d(scenes):
            scene_name, box, _ = get_struct_fields(scene)
            samples.append(build_sample(scene_name, box, identity_name, "train"))
    for test_case in load_structs("TestG50"):
        query = test_case.Query
        samples.append(build_sample(query.imname, query.idlocate, query.idname, "query"))
        for scene in np.atleast_1d(test_case.Gallery):
            if len(scene.idlocate):  # empty if the identity is not in this scene
                samples.append(build_sample(scene.imname, scene.idlocate, query.idname, "gallery"))
    return samples


def read_cuhksysu(root: Path, options: ReaderOptions) -> list[Row]:
    """Read the lifelong benchmark's subset, which omits training identities with fewer than `MIN_TRAIN_IMAGES`."""
    crop_directory = find_crop_directory(root)
    samples = read_crops(crop_directory) if crop_directory else read_boxes(root)
    train_image_counts = Counter(identity for _, identity, split in samples if split == "train")
    return [
        (path, identity, CAMERA_BY_SPLIT[split], "", split)
        for path, identity, split in samples
        if split != "train" or train_image_counts[identity] >= MIN_TRAIN_IMAGES
    ]


CUHK_SYSU = Benchmark(
    name="cuhksysu",
    title="CUHK-SYSU",
    matches_layout=lambda root: (root / "Image/SSM").is_dir() or find_crop_directory(root) is not None,
    read=read_cuhksysu,
    download_source="https://github.com/ShuangLI59/person_search, on request",
    expected_layout="CUHK-SYSU/{Image/SSM,annotation/test/train_test/{Train,TestG50}.mat}",
    sizes=((4374, 2900, 5447),),
    identity_sort_key=int,
)
