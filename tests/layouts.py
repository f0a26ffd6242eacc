"""Write miniature directory trees in the layouts of the real benchmarks, with fake labels and random pixels."""

import json

import h5py
import numpy as np
from PIL import Image
from scipy.io import savemat

TRAIN_IDENTITIES = range(1, 7)
TEST_IDENTITIES = range(7, 11)
BOX_DIRECTORIES = {"train": "bounding_box_train", "query": "query", "gallery": "bounding_box_test"}


def generate_pixels(seed):
    return np.random.default_rng(seed).integers(256, size=(16, 8, 3), dtype=np.uint8)


def write_image(path):
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(generate_pixels(list("/".join(path.parts[-3:]).encode()))).save(path)


def iter_samples():
    """Yield (split, identity, camera, index).

    There are 6 training identities with 8 images each, and 4 test identities with 2 queries and 6 gallery images each.
    """
    for identity in (*TRAIN_IDENTITIES, *TEST_IDENTITIES):
        for index in range(8):
            test_split = "query" if index < 2 else "gallery"
            yield "train" if identity in TRAIN_IDENTITIES else test_split, identity, 1 + index % 2, index


def write_box_directories(root, filename_template):
    for split, identity, camera, index in iter_samples():
        write_image(root / BOX_DIRECTORIES[split] / filename_template.format(identity, camera, index))
    return root


def write_market1501(root):
    write_box_directories(root, "{:04d}_c{}s1_{:06d}_00.jpg")
    write_image(root / "bounding_box_test/-1_c1s1_000401_03.jpg")
    (root / "query/Thumbs.db").touch()
    return root


def write_duke(root):
    return write_box_directories(root, "{:04d}_c{}_f{:07d}.jpg")


def write_cuhk03_np(root):
    return write_box_directories(root / "labeled", "{:04d}_c{}_{}.png").parent


def write_msmt17(root, version=2):
    lines_by_split = {"train": [], "query": [], "gallery": []}
    for split, identity, camera, index in iter_samples():
        subset, identity = ("train", identity - 1) if split == "train" else ("test", identity - 7)
        name = f"{identity:04d}/{identity:04d}_{index:03d}_{camera + 10}_0303morning_0008_0.jpg"
        write_image(root / (f"mask_{subset}_v2" if version == 2 else subset) / name)
        lines_by_split[split].append(f"{name} {identity}\n")
    for split, lines in lines_by_split.items():
        (root / f"list_{split}.txt").write_text("".join(lines))
    return root


def write_ltcc(root):
    for split, identity, camera, index in iter_samples():
        name = f"{identity - 1:03d}_{1 + index // 4}_c{camera + 9}_{index:06d}.png"
        write_image(root / split.replace("gallery", "test") / name)
    return root


def write_prcc(root):
    for split, identity, _, index in iter_samples():
        camera = "AAAAAABC"[index]
        name = f"cropped_rgb{index:03d}.jpg"
        path = f"train/{identity:03d}/{camera}_{name}" if split == "train" else f"test/{camera}/{identity:03d}/{name}"
        write_image(root / "rgb" / path)
    return root


def list_cuhk03_samples():
    """Return (split, filename) for each image."""
    return [
        (split, f"1_{identity:03d}_{camera}_{5 * (camera - 1) + index // 2 + 1:02d}.png")
        for split, identity, camera, index in iter_samples()
    ]


def write_cuhk03_extracted(root):
    entries_by_split = {split: [] for split in BOX_DIRECTORIES}
    for split, name in list_cuhk03_samples():
        write_image(root / "images_labeled" / name)
        entries_by_split[split].append([f".\\cuhk03\\images_labeled\\{name}", 0, 0])
    (root / "splits_new_labeled.json").write_text(json.dumps([entries_by_split]))
    return root


def write_cuhk03_raw(root):
    """Write the archive in MATLAB 7.3's format: cell arrays of references, with all axes reversed."""
    (root / "cuhk03_release").mkdir(parents=True)
    with h5py.File(root / "cuhk03_release/cuhk-03.mat", "w") as file:
        references = file.create_dataset("pair", (10, 10), h5py.ref_dtype)
        for index, identity in np.ndindex(10, 10):
            image = generate_pixels([identity + 1, index + 1])
            references[index, identity] = file.create_dataset(f"{index}-{identity}", data=image.T).ref
        file.create_dataset("labeled", (1, 5), h5py.ref_dtype)[0, 0] = references.ref
    splits, names = zip(*list_cuhk03_samples(), strict=True)
    indices = {f"{split}_idx": 1 + np.flatnonzero(np.array(splits) == split) for split in BOX_DIRECTORIES}
    savemat(root / "cuhk03_new_protocol_config_labeled.mat", {"filelist": np.array(names, dtype=object), **indices})
    return root


def write_cuhksysu_cropped(root):
    for split, identity, _, index in iter_samples():
        write_image(root / "cuhksysu4reid" / split / f"{identity:05d}_s1_{index:07d}_0.jpg")
    write_image(root / "cuhksysu4reid/train/00099_s1_0000000_0.jpg")  # dropped by the reader: too few images
    return root


def write_cuhksysu_raw(root):
    def write_scene(index, box=(1, 2, 5, 12)):
        """Write a scene image, and return its record with the values of `fields`."""
        write_image(root / f"Image/SSM/s{index}.jpg")
        return f"s{index}.jpg", np.array(box, dtype=float), 0

    fields = [("imname", object), ("idlocate", object), ("ishard", object)]
    train_records = []
    for identity in TRAIN_IDENTITIES:
        scenes = [write_scene(8 * identity + offset) for offset in range(8)]
        train_records.append({"idname": f"p{identity}", "nAppear": 8, "scene": np.array(scenes, fields)})

    test_records = []
    for identity in TEST_IDENTITIES:
        for query_index in range(2):
            query_values = (*write_scene(8 * identity + query_index), f"p{identity}")
            query = dict(zip(("imname", "idlocate", "ishard", "idname"), query_values, strict=True))
            scenes = [write_scene(8 * identity + 2 + 3 * query_index + offset) for offset in range(3)]
            scenes.append(write_scene(0, box=()))
            test_records.append((query, np.array(scenes, fields)))

    directory = root / "annotation/test/train_test"
    directory.mkdir(parents=True)
    savemat(directory / "Train.mat", {"Train": np.array(train_records, dtype=object)})
    savemat(directory / "TestG50.mat", {"TestG50": np.array(test_records, [("Query", object), ("Gallery", object)])})
    return root


def write_viper(root):
    for identity in range(8):
        write_image(root / f"cam_a/{identity:03d}_45.bmp")
        write_image(root / f"cam_b/{identity:03d}_90.bmp")
    return root
