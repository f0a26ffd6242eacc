"""Train and evaluate one stage with the conventional pipeline. `benchmarks.time_to_accuracy` times this command.

The network, the method, the sampler and the schedule are the package's, so both pipelines do the same arithmetic.
"""

import argparse
from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from benchmarks.conventional import ImageFileDataset, build_baseline_runtimes, create_loader, evaluate_with_argsort
from score.config import load_profile, resolve_settings
from score.data.dataset import encode_labels
from score.data.loading import open_dataset
from score.data.readers.layout import ReaderOptions
from score.data.sampler import select_evenly
from score.lifelong import build_initial_encoder
from score.methods.base import Method, Stage
from score.methods.loader import load_method
from score.model import Encoder
from score.runtime import Runtime
from score.trainer import Trainer, seed_rng


@torch.no_grad()
def embed_files(encoder: Encoder, paths: Sequence[str], device: torch.device) -> Tensor:
    """Return the L2-normalized embeddings [n, d] of n image files, through a DataLoader."""
    batch_size = 256 if device.type == "cuda" else 32
    indices = list(range(len(paths)))
    batches = [indices[start : start + batch_size] for start in range(0, len(indices), batch_size)]
    loader = create_loader(ImageFileDataset(paths, encoder.size, ["test"]), batches, device)
    encoder.eval()
    return torch.cat([encoder(images.to(device, non_blocking=True)).unit for _, images in loader])


@dataclass
class FileStage(Stage):
    """A stage that reads its images from files on every access.

    Attributes:
        paths: The training images' files.
    """

    paths: Sequence[str] = ()

    def subsample(self, images_per_identity: int) -> "FileStage":
        """Select the files that `Stage.subsample` selects."""
        indices = select_evenly(self.labels.cpu().numpy(), images_per_identity or len(self.paths))
        return replace(self, labels=self.labels[indices], paths=[self.paths[index] for index in indices])

    def embed(self, pooled: bool = False) -> Tensor:
        """Embed the training set through a DataLoader, [n, d]."""
        return embed_files(self.encoder, self.paths, self.runtime.device)


def train_from_files(method: Method, stage: FileStage) -> None:
    """Train a first stage in eager mode, on batches that a DataLoader decodes and augments."""
    device = stage.runtime.device
    method.begin(stage)
    trainer = Trainer(method.to(device), stage)
    batches = stage.sampler.sample_batches(stage.epochs * stage.epoch_steps, seed_rng(stage.settings.seed))
    dataset = ImageFileDataset(stage.paths, stage.encoder.size, ["cropped"])
    stage.encoder.train()
    for step_index, batch in enumerate(create_loader(dataset, [indices.tolist() for indices in batches], device)):
        indices, images = (tensor.to(device, non_blocking=True) for tensor in batch)
        trainer.update_lr(step_index / stage.epoch_steps)
        trainer.step(stage.labels[indices], indices, stage.camera_labels[indices], images)
    method.end(stage)


def main(argv: list[str] | None = None) -> None:
    """Train on one dataset, and print the mAP on its test set.

    Args:
        argv: Command-line arguments, or None for `sys.argv[1:]`.
    """
    parser = argparse.ArgumentParser("python -m benchmarks.conventional_run", description=__doc__)
    parser.add_argument("--profile", required=True)
    parser.add_argument("--data", required=True)
    parser.add_argument("--set", nargs="*", default=[], metavar="KEY=VALUE")
    args = parser.parse_args(argv)

    profile = load_profile(args.profile)
    method_class = load_method(profile.method).method_class
    settings, options = resolve_settings(profile, dict(pair.split("=", 1) for pair in args.set), method_class)
    runtime = build_baseline_runtimes(Runtime.from_settings(settings.device, settings.precision))["conventional"]
    dataset = open_dataset(args.data, ReaderOptions()).apply_settings(settings)
    train, query, gallery = (dataset.select_splits(split) for split in ("train", "query", "gallery"))

    method = method_class(**options)
    encoder = build_initial_encoder(lambda: method, None, settings, runtime)
    labels = torch.from_numpy(encode_labels(train.person)).to(runtime.device)
    cameras = encode_labels(train.camera)
    # score-plus reads `stage.images` only to prepare the next stage's fusion, which this benchmark omits.
    images = torch.zeros(1, 3, *settings.size, dtype=torch.uint8)
    stage = FileStage(1, images, labels, encoder, {}, settings, runtime, cameras, paths=train.path.tolist())
    train_from_files(method, stage)

    features = encoder.project(embed_files(encoder, [*query.path, *gallery.path], runtime.device))
    distances = 1 - features[: len(query)] @ features[len(query) :].T
    print(evaluate_with_argsort(distances.cpu().numpy(), query, gallery)[0])


if __name__ == "__main__":
    main()
