"""Time a stage-2 training step of SCORE. All variants use the same model, losses and `TrainStep`."""

from collections.abc import Iterator
from itertools import count
from pathlib import Path

import numpy as np
import torch
from attrs import evolve
from torch import Tensor
from torch.nn.functional import normalize

from benchmarks.conventional import ImageFileDataset, build_baseline_runtimes, create_loader
from benchmarks.timing import Workload, time_calls, time_variants
from benchmarks.workload import write_dataset
from score.cache.store import Store
from score.config import Settings
from score.data.loading import open_dataset
from score.data.readers.layout import ReaderOptions
from score.data_manager.dataset_split import DatasetSplit, merge_splits
from score.methods.base import Method, Stage
from score.methods.score import Score
from score.model import Encoder
from score.runtime import Runtime
from score.trainer import Trainer

NUM_IDENTITIES = 500
NUM_IMAGES = 9173
MIN_MEASUREMENT_SECONDS = 2.0
"""A DataLoader prefetches two batches per worker, and keeps filling that queue after its variant's measurement."""


def create_encoder(settings: Settings, runtime: Runtime) -> Encoder:
    """Create an encoder with a fixed seed.

    Args:
        settings: The backbone, input size, weights and pooling.
        runtime: The device, precision and memory layout.

    Returns:
        The encoder, on the device.
    """
    torch.manual_seed(0)
    encoder = Encoder(settings.backbone, *settings.size, settings.weights, settings.pooling)
    return encoder.apply_runtime(runtime)


def create_training_split(directory: Path, settings: Settings) -> DatasetSplit:
    """Write a synthetic dataset with `NUM_IDENTITIES` and `NUM_IMAGES`, the size of Order-1's first stage.

    Args:
        directory: The output directory for the images and their cache.
        settings: Determines the input size.

    Returns:
        The training split, not yet decoded.
    """
    dataset = open_dataset(write_dataset(directory, "training", NUM_IDENTITIES, NUM_IMAGES), ReaderOptions())
    return DatasetSplit.from_dataset(dataset, True, settings.size, Store(directory / "store"))


def create_stage(split: DatasetSplit, settings: Settings, runtime: Runtime) -> Stage:
    """Create a second stage whose epochs have only full batches.

    Args:
        split: The training images.
        settings: The resolved settings.
        runtime: The device and precision.

    Returns:
        The stage, with a new encoder.
    """
    images, identity_ids, cameras, _ = merge_splits([split])
    labels = torch.from_numpy(identity_ids).to(runtime.device)
    stage_settings = evolve(settings, epoch_steps=NUM_IDENTITIES // settings.people_per_batch)
    encoder = create_encoder(settings, runtime)
    compile = runtime.compile == "always"
    return Stage(2, runtime.preload_images(images), labels, encoder, {}, stage_settings, runtime, cameras, compile)


def begin_second_stage(method: Method, stage: Stage, prototypes_per_identity: int = 5) -> None:
    """Call `method.begin` with random initial features and old subprototypes, which cost the same as real ones.

    Args:
        method: The method, which is moved to the stage's device.
        stage: The stage, whose `first_features` and `previous` are set.
        prototypes_per_identity: The previous stage's `k`.
    """

    def sample_features(num_features: int) -> Tensor:
        return normalize(torch.rand(num_features, stage.encoder.dim, device=stage.runtime.device))

    stage.first_features = sample_features(len(stage.labels))
    centers = sample_features(prototypes_per_identity * stage.people)
    neck = torch.nn.BatchNorm1d(stage.encoder.dim)
    neck_state = {f"head.neck.{name}": value for name, value in neck.state_dict().items()}
    stage.previous = neck_state | {"centres": centers, "variances": torch.full_like(centers, 1e-4)}
    method.begin(stage)
    method.to(stage.runtime.device)


def build_step_workload(split: DatasetSplit, settings: Settings, runtime: Runtime, use_cudnn: bool = True) -> Workload:
    """Build a training step that includes loading and augmenting its batch.

    Args:
        split: The training images.
        settings: The resolved settings.
        runtime: With `use_fast_path`, batches come from the image cache; otherwise from a conventional DataLoader.
        use_cudnn: Whether a conventional step uses cuDNN.

    Returns:
        A function that trains on the next batch.
    """
    method = Score()
    stage = create_stage(split, settings, runtime)
    begin_second_stage(method, stage)
    trainer = Trainer(method, stage)
    trainer.step.set_lr(lambda group: 0.01)
    rng = np.random.default_rng(0)
    batch_indices: Iterator[np.ndarray] = (
        indices for _ in count() for indices in stage.sampler.sample_batches(stage.epoch_steps, rng)
    )
    if runtime.use_fast_path:
        return lambda: trainer.train_step(next(batch_indices), rng)

    dataset = ImageFileDataset(split.images.paths, stage.encoder.size, ["first", "second"])
    batches = iter(create_loader(dataset, (indices.tolist() for indices in batch_indices), runtime.device))

    def run_conventional_step() -> None:
        indices, *views = (tensor.to(runtime.device, non_blocking=True) for tensor in next(batches))
        torch.backends.cudnn.enabled = use_cudnn
        trainer.step(stage.labels[indices], indices, stage.camera_labels[indices], torch.cat(views))
        torch.backends.cudnn.enabled = True

    return run_conventional_step


def benchmark_training(directory: Path, settings: Settings, runtime: Runtime, num_rounds: int) -> None:
    """Print the time of decoding, of the first steps and of a step of each variant, and the GPU memory.

    Args:
        directory: An empty temporary directory.
        settings: The resolved settings.
        runtime: The device and precision.
        num_rounds: The number of measurements per variant.
    """
    on_gpu = runtime.device.type == "cuda"
    split = create_training_split(directory, settings)
    print(f"\nDecoding {len(split.table):,} JPEGs into the cache, once: {time_calls(split.images.load_array):.1f} s")

    run_step = build_step_workload(split, settings, runtime)
    num_initial_steps = 4 if on_gpu else 1
    initial_seconds = time_calls(run_step, num_initial_steps) * num_initial_steps
    print(f"Initial steps, including any compilation: {initial_seconds:.1f} s")
    if on_gpu:
        torch.cuda.reset_peak_memory_stats()
        time_calls(run_step, 4)
        print(f"Peak reserved GPU memory, including the training set: {torch.cuda.max_memory_reserved() / 1e9:.1f} GB")

    variants = {"ours": run_step}
    for label, baseline_runtime in build_baseline_runtimes(runtime).items():
        variants[label] = build_step_workload(split, settings, baseline_runtime, use_cudnn=label != "as released")
    batch_size = settings.people_per_batch * settings.images_per_person
    title = f"Training step, stage 2, {batch_size} images x 2 views"
    time_variants(title, variants, num_rounds, warmup_calls=3 if on_gpu else 1, min_seconds=MIN_MEASUREMENT_SECONDS)
