"""Train small runs with whichever `score` is importable, and write a hash of every result.

It also runs under the last certified commit, so it uses only names that the docs show.

    python certify/probe.py INPUT_DIRECTORY OUTPUT_FILE DEVICE METHOD...
"""

import hashlib
import json
import shutil
import sys
import tempfile
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors.torch import load_file

import score
from score.methods.growing import Growing

SETTINGS: dict[str, Any] = {
    "height": 32,
    "width": 16,
    "epochs": 3,
    "later_epochs": 2,
    "epoch_steps": 3,
    "precision": "float32",
}
SHORT = {"epochs": 1, "later_epochs": 1, "epoch_steps": 2}
RESNET = {"backbone": "resnet18.tv_in1k", **SHORT}
VIT = {"backbone": "test_vit", "images_per_person": 2, **SHORT}
DINOV2 = {"backbone": "vit_small_patch14_dinov2.lvd142m", "height": 28, "width": 14, "images_per_person": 2, **SHORT}
STEP_SCHEDULE = {"warmup_epochs": 1, "decay_epoch": 1, "second_decay_epoch": 2}
LONG_STREAM = {"schedule": "stream", "epochs": 74, "later_epochs": 12, "epoch_steps": 1}
TRAINER_VARIANTS: list[dict[str, Any]] = [
    RESNET,
    RESNET | {"winograd": "always", "height": 128, "width": 64},
    DINOV2,
    {"backbone": "test_vit", "pooling": "token", "trained_blocks": 2},
    {"pooling": "mean", "trained_blocks": 1, "later_rate": 0.5, "layer_decay": 0.5, "head_gain": 2},
    {"epoch_steps": 0, "short_batch": 0, "warmup_epochs": 1, "images_per_person": 2, "seed": 1},
    {"precision": "bfloat16"},
    {"precision": "float16"},
    {"compile": "always", "deterministic": True, "watch": 1, "validation": 0.3},
    {"epochs": 0, "later_epochs": 1},
    {"optimizer": "sgd", "schedule": "step", **STEP_SCHEDULE},
    {"optimizer": "adam", "schedule": "stream", **STEP_SCHEDULE},
]
CUSTOM_BACKBONE_VARIANTS: list[dict[str, Any]] = [
    {"backbone": "test_convnext", "height": 64, "width": 32, "trained_blocks": 1},
    {"backbone": "mobilenetv3_small_050", "height": 64, "width": 32, "trained_blocks": 1},
    {"backbone": "eva02_tiny_patch14_224", "height": 28, "width": 14},
    {"backbone": "test_vit", "weights": "test_vit.safetensors"},
    {"backbone": "test_vit", "weights": "test_vit_64x16.safetensors", "width": 32},
    {"backbone": "test_vit3", "trained_blocks": 1},
]
METHOD_VARIANTS: dict[str, list[dict[str, Any]]] = {
    "score": [{"s": 2, "k": 2}, {"asd": False, "isk": False}],
    "score-released": [{"purifying": False, "crowding": 0.5}],
    "score-plus": [
        {"backbone": "test_vit", "dropping": 0.5, "retention": 1, "small": 2},
        {"memory": 0, "shrinkage": 0},
    ],
    "lstkc": [{"fusion": 0.3}],
    "dask": [{"unit_triplet": True, "predictor_backbone": "mobilenetv3_small_050", "predictor_steps": 2}],
    "lwf": [{"unit_triplet": True}],
    "aka": [LONG_STREAM],
    "patchkd": [LONG_STREAM],
}
"""Settings that reach the branches which a method's defaults do not."""


class Fused(score.Method):
    """Uses what all methods share: both views, the teacher and fusion."""

    second_view = True
    fusion = 0.5
    static = True

    def losses(self, batch: Any) -> dict[str, torch.Tensor]:
        terms = {"base": self.base_loss(batch)}
        if batch.old:
            terms["distillation"] = (batch.new[0].unit - batch.old[0].unit).square().sum(1).mean()
        return terms


class Interrupted(Fused):
    """Stops once, in its second epoch, so that the next call resumes from a checkpoint."""

    def after_epoch(self, stage: Any, epoch: int) -> None:
        if epoch == 1 and not hasattr(sys, "was_interrupted"):
            sys.was_interrupted = True  # type: ignore[attr-defined]
            raise KeyboardInterrupt


class Hooked(Growing):
    """Uses the hooks that no built-in method does."""

    fusion = 0.5

    def adapt(self, encoder: Any) -> None:
        encoder.pool = torch.nn.Sequential(encoder.pool, torch.nn.Linear(encoder.dim, 8))

    def begin(self, stage: Any) -> None:
        super().begin(stage)
        self.extra = stage.images[:2], stage.labels[:2]

    def extra_images(self, rng: np.random.Generator) -> Any:
        return self.extra

    def end(self, stage: Any) -> None:
        super().end(stage)
        self.register_buffer("loss", torch.stack([self.base_loss(batch) for batch in self.batches(stage, 2)]).detach())


def iter_cases(method_names: list[str]) -> Iterator[tuple[str, Any, dict[str, Any]]]:
    """Yield the scope, the method and the settings of each run. The scope names the versions that depend on it."""
    for settings in TRAINER_VARIANTS:
        yield "all", Fused, settings
    yield "all", Interrupted, {"optimizer": "adamw"}
    yield "trainer", Hooked, {}
    for settings in CUSTOM_BACKBONE_VARIANTS:
        yield "custom-backbones", "score-plus", SHORT | settings
    for name in method_names:
        shared_variants = [{}, VIT | {"second_view": True, "precision": "bfloat16"}]
        for settings in shared_variants + METHOD_VARIANTS.get(name, []):
            yield name, name, settings


def hash_values(*values: Any) -> str:
    hasher = hashlib.sha256()
    for value in values:
        if isinstance(value, torch.Tensor):
            hasher.update(f"{value.dtype}{value.shape}".encode())
            value = value.flatten().view(torch.uint8).numpy()
        hasher.update(value.tobytes() if isinstance(value, np.ndarray) else repr(value).encode())
    return hasher.hexdigest()


def hash_training(run: Any) -> str:
    """Hash every tensor that the run's stages stored, and its losses."""
    values = [run.losses.to_numpy().tolist()]
    for stage_directory in run.stages:
        for path in sorted(stage_directory.glob("*.safetensors")):
            for name, tensor in sorted(load_file(path).items()):
                values += [path.name, name, tensor]
    return hash_values(*values)


def hash_evaluation(run: Any, image_paths: list[Path], device: str) -> dict[str, str]:
    """Hash each column of the run's scores, and its features. A column that is added later changes no other."""
    tables = {"scores": run.scores("learned").drop(columns="source"), "queries": run.queries}
    hashes = {
        f"{name}.{column}": hash_values(table[column].tolist()) for name, table in tables.items() for column in table
    }
    embedder = score.load_encoder(run, device, run.settings["precision"])
    return hashes | {"features": hash_values(embedder.embed(image_paths))}


def run_case(method: Any, settings: dict[str, Any], input_directory: Path, store: Path, device: str) -> dict[str, Any]:
    """Train one run of two stages, and return the hashes of its results by component."""
    settings = {**SETTINGS, "weights": "none", "device": device, "deterministic": device != "cpu", **settings}
    if settings["weights"] != "none":
        settings["weights"] = str(input_directory / settings["weights"])
    data, unseen = [input_directory / "consistent", input_directory / "changing"], [input_directory / "no-cameras"]
    if method is Interrupted:
        with suppress(KeyboardInterrupt):
            score.train(method, "smoke", data, unseen=unseen, store=store, **settings)
    run = score.train(method, "smoke", data, unseen=unseen, store=store, **settings)
    hashes = {
        "output": hash_training(run),
        "evaluation": hash_evaluation(run, sorted(data[0].glob("*.jpg")), device),
        "cross-model-evaluation": {"scores": hash_values(run.embedded_once()[["mAP", "rank1"]].to_numpy())},
    }
    shutil.rmtree(store / "stages")  # only the decoded images are shared between cases
    return hashes


def hash_data(input_directory: Path, store: Path) -> dict[str, dict[str, str]]:
    """Hash the decoded images and the files of the synthetic datasets, as cases of their own."""
    settings: dict[str, Any] = {"store": store, "device": "cpu", "epochs": 0}
    for height, width in [(32, 16), (64, 32)]:  # the inputs are shrunk, and then enlarged
        score.train("sft", "smoke", input_directory / "consistent", height=height, width=width, **settings)
    decoded = hash_values(sorted(hash_values(np.load(path)) for path in store.glob("images/*.npy")))
    unseen = [f"synthetic-{name}" for name in ("mall", "quad", "park", "subway")]
    score.train("sft", "smoke", unseen=unseen, **settings)
    drawn = hash_values(*(path.read_bytes() for path in sorted(store.glob("synthetic/**/*")) if path.is_file()))
    return {scope: {"scope": scope, "output": value} for scope, value in [("decoding", decoded), ("synthetic", drawn)]}


def main(input_directory: str, output_path: str, device: str, *method_names: str) -> None:
    with tempfile.TemporaryDirectory() as store:
        results: dict[str, Any] = hash_data(Path(input_directory), Path(store))
        for scope, method, settings in iter_cases(list(method_names)):
            name = f"{getattr(method, '__name__', method)} {settings} on {device}"
            try:
                results[name] = {"scope": scope} | run_case(
                    method, settings, Path(input_directory), Path(store), device
                )
            except score.ScoreError as error:  # the reference may lack a method or a setting
                results[name] = {"scope": scope, "error": str(error)}
    Path(output_path).write_text(json.dumps(results))


if __name__ == "__main__":
    main(*sys.argv[1:])
