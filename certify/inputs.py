"""The small datasets and files of weights on which both versions of the code are run."""

import json
from pathlib import Path

import numpy as np
import pandas as pd
import timm
import torch
from PIL import Image
from safetensors.torch import save_file

IMAGE_FORMATS = [("RGB", "jpg"), ("RGB", "png"), ("RGBA", "png"), ("P", "png"), ("L", "bmp"), ("I;16", "png")]
EXIF_ORIENTATION = 0x0112


def write_dataset(directory: Path, seed: int, train_identity_count: int, outfit_count: int, camera_count: int) -> None:
    """Write a manifest dataset with six test identities, images of several formats, and identities of all sizes."""
    rng = np.random.default_rng(seed)
    rows: list[tuple[object, ...]] = []
    directory.mkdir(parents=True)
    for identity in range(train_identity_count + 6):
        is_train = identity < train_identity_count
        outfits = rng.uniform(0, 255, (outfit_count, 5, 2, 3)).repeat(9, axis=1).repeat(9, axis=2)
        for index in range(1 + identity if is_train else 8):
            outfit = index // 2 % outfit_count
            pixels = (outfits[outfit] + rng.normal(0, 60, outfits[outfit].shape)).clip(0, 255).astype(np.uint8)
            mode, suffix = IMAGE_FORMATS[len(rows) % len(IMAGE_FORMATS)]
            image = Image.fromarray(pixels[..., 0] * np.uint16(257) if mode == "I;16" else pixels).convert(mode)
            exif = Image.Exif()
            exif[EXIF_ORIENTATION] = 1 + len(rows) % 8
            image.save(directory / f"{len(rows)}.{suffix}", exif=exif)
            split = "train" if is_train else "query" if index < 2 else "gallery"
            camera = index % camera_count if camera_count else ""
            rows.append((f"{len(rows)}.{suffix}", identity, camera, outfit if outfit_count > 1 else "", split))
    table = pd.DataFrame(rows, columns=["path", "person", "camera", "outfit", "split"])
    table.to_csv(directory / "manifest.csv", index=False)


def write_inputs(directory: Path) -> None:
    """Write all inputs of certify/probe.py into `directory`."""
    write_dataset(directory / "consistent", seed=0, train_identity_count=11, outfit_count=1, camera_count=3)
    write_dataset(directory / "changing", seed=1, train_identity_count=10, outfit_count=2, camera_count=2)
    write_dataset(directory / "no-cameras", seed=2, train_identity_count=6, outfit_count=1, camera_count=0)
    torch.manual_seed(0)
    save_file(timm.create_model("test_vit").state_dict(), directory / "test_vit.safetensors")
    # An encoder file of this package records its size. This one has a square number of patches, in a single column.
    state = timm.create_model("test_vit", img_size=(64, 16), num_classes=0).state_dict()
    state = {f"backbone.net.{name}": tensor for name, tensor in state.items()}
    record = {"format": 2, "backbone": "test_vit", "height": 64, "width": 16}
    save_file(state, directory / "test_vit_64x16.safetensors", {"score": json.dumps(record)})
