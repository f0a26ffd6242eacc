"""Load a trained encoder for inference."""

import hashlib
from contextlib import nullcontext
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
import torch
from torch import Tensor

from score.backbones.quantization import quantize_linear_layers
from score.embedder import Embedder
from score.errors import ScoreError, check_choice
from score.io.filenames import ENCODER_FILE
from score.model import Encoder
from score.retrieval.encoder_file import read_encoder, read_provenance
from score.retrieval.lineage import Lineage
from score.runtime import Runtime, disable_malloc_trim

if TYPE_CHECKING:
    from score.methods.base import Method

PRECISIONS = ("auto", "float32", "bfloat16", "float16", "int8")


def get_file_signature(path: Path) -> tuple[int, int, int] | None:
    """Return values that change when a file is replaced or modified, or None if it does not exist."""
    if not path.exists():
        return None
    stat = path.stat()
    return stat.st_ino, stat.st_size, stat.st_mtime_ns


def hash_weights(encoder: Encoder) -> bytes:
    """Hash the tensors that an encoder has in memory."""
    hasher = hashlib.sha256()
    for tensor in encoder.state_dict().values():
        hasher.update(tensor.cpu().reshape(-1).view(torch.uint8).numpy().data)
    return hasher.digest()


class LoadedEmbedder(Embedder):
    """An embedder that keeps the records that were read with its weights, since its file may be replaced later.

    Attributes:
        lineage: Its model ID and those of its ancestors, with the maps between them.
        provenance: The record of its training data.
        file_signature: The `get_file_signature` of `path` when it was loaded.
        precision: The name of the precision that it was loaded with, with "auto" resolved.
        weights_hash: The `hash_weights` of `encoder` when it was loaded.
    """

    path: Path

    def __init__(self, path: Path, runtime: Runtime, method_class: "type[Method]", use_int8: bool = False) -> None:
        self.file_signature = get_file_signature(path)
        super().__init__(read_encoder(path, runtime, method_class, for_inference=True), runtime, path=path.absolute())
        self.precision = "int8" if use_int8 else str(runtime.dtype).removeprefix("torch.")
        if use_int8:
            quantize_linear_layers(self.encoder.backbone, self.encoder.name)
        self.lineage = Lineage.from_encoder_file(path)
        self.provenance = read_provenance(path)
        self.weights_hash = hash_weights(self.encoder)
        if not self.is_file_unchanged():
            raise ScoreError(f"{path} was replaced while it was being loaded. Load it again.")

    def embed_pooled(self, images: np.ndarray | Tensor) -> Tensor:
        """As `Embedder.embed_pooled`, but several batches reuse their memory, as they do in a training run."""
        with disable_malloc_trim() if len(images) > self.batch_size else nullcontext():
            return super().embed_pooled(images)

    def is_file_unchanged(self) -> bool:
        """Return whether `path` is still the file that was loaded."""
        return get_file_signature(self.path) == self.file_signature


def get_lineage(embedder: Embedder) -> Lineage:
    """Return the lineage of the weights that `embedder` has in memory."""
    if not isinstance(embedder, LoadedEmbedder) or hash_weights(embedder.encoder) != embedder.weights_hash:
        raise ScoreError(
            "An index needs a saved model, but `encoder` was not loaded by `score.load_encoder`, or its weights were "
            "modified since. Pass a run, its directory or an encoder file."
        )
    return embedder.lineage


def load_encoder(
    source: "str | PathLike[str] | Embedder",
    device: str = "auto",
    precision: str = "auto",
    method: "str | type[Method] | None" = None,
) -> Embedder:
    """Load a trained encoder. It needs no dataset, cache or network access.

    Args:
        source: A run, the directory of a run or a stage, or an encoder file. An `Embedder` is returned unchanged.
        device: "auto", "cpu", "cuda" or "cuda:N".
        precision: As the trainer's setting `precision`, or "int8" for a transformer, which then runs on the CPU.
        method: The method's class or "file.py:Class", if it modified the network or registers the backbone.

    Returns:
        The encoder, ready for inference.
    """
    from score.methods.loader import load_method

    check_choice("precision", precision, PRECISIONS)
    use_int8 = precision == "int8"
    if use_int8 and device not in ("auto", "cpu"):
        raise ScoreError(f"precision=int8 runs only on the CPU, not on device={device}. Omit one of them.")
    if isinstance(source, LoadedEmbedder) and precision not in ("auto", source.precision):
        raise ScoreError(
            f"precision={precision} does not match the encoder, which was loaded with precision={source.precision}. "
            "Pass the precision to `score.load_encoder` instead."
        )
    if isinstance(source, Embedder):
        return source
    path = Path(source).expanduser()
    if path.is_dir():
        path = path / ENCODER_FILE
    if not path.exists():
        raise ScoreError(f"There is no encoder at {path}. Pass a finished run's directory, or an encoder file.")
    evaluator = getattr(source, "evaluator", None)  # a run that `train` has just returned has its method
    method_spec = evaluator.plan.method if evaluator and not method else load_method(method or "sft")
    runtime = Runtime.from_settings("cpu", "float32") if use_int8 else Runtime.from_settings(device, precision)
    runtime = runtime.select_convolutions("auto", precision)
    with method_spec.import_scope.activate():
        return LoadedEmbedder(path, runtime, method_spec.method_class, use_int8)
