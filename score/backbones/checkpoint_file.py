"""Read the tensors and the metadata of a checkpoint file, without executing any pickled code."""

import json
import pickle
import zipfile
from collections import OrderedDict
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import torch
from safetensors import safe_open
from torch import Tensor

from score.errors import ScoreError

NUMPY_GLOBALS = (
    "numpy.dtype",
    "numpy.ndarray",
    *(f"numpy.{core}.multiarray.{name}" for core in ("core", "_core") for name in ("scalar", "_reconstruct")),
)
DATA_GLOBALS = (
    "argparse.Namespace",
    "collections.defaultdict",
    "pathlib.PosixPath",
    "pathlib.WindowsPath",
    "types.SimpleNamespace",
    *(f"builtins.{name}" for name in ("dict", "float", "frozenset", "int", "list", "range", "slice", "str", "tuple")),
    *(f"datetime.{name}" for name in ("date", "datetime", "time", "timedelta", "timezone")),
)
"""Types of metadata. In a file of PyTorch 1.6 or later, every other class with a capitalized name is accepted too."""


class Checkpoint(NamedTuple):
    """The contents of a checkpoint file.

    Attributes:
        tensors: The tensors by dotted name.
        record: The encoder's metadata if this package wrote the file, else empty.
        size: The network's input size (height, width) if the file records it, else None.
    """

    tensors: dict[str, Tensor]
    record: dict[str, Any]
    size: tuple[int, int] | None


class ObjectStub:
    """Is unpickled instead of a class that the file names, which is never imported. It keeps items and attributes."""

    def __new__(cls, *args: Any) -> Any:
        return OrderedDict()  # the restricted unpickler sets items only on built-in mappings


class NumPyStub:
    """Is unpickled instead of a NumPy array, scalar or dtype, and discards its value."""

    def __init__(self, *args: Any) -> None: ...

    def __setstate__(self, state: Any) -> None: ...


def unpickle_checkpoint(path: Path) -> Any:
    """Load a file from `torch.save` with PyTorch's restricted unpickler, and replace metadata objects with stubs."""
    global_names = torch.serialization.get_unsafe_globals_in_checkpoint(path) if zipfile.is_zipfile(path) else []
    class_names = [name for name in global_names if name.rpartition(".")[2][:1].isupper()]
    stubs: list[Any] = [(ObjectStub, name) for name in (*DATA_GLOBALS, *class_names)]
    stubs += [(NumPyStub, name) for name in NUMPY_GLOBALS]
    try:
        with torch.serialization.safe_globals(stubs):
            return torch.load(path, "cpu", weights_only=True)
    except pickle.UnpicklingError as error:
        # PyTorch's outer message only advises to disable the restriction. The inner one names the object.
        raise pickle.UnpicklingError(str(error.__context__ or error).partition(" Please use")[0]) from error


def flatten_checkpoint(contents: Any, prefix: str = "") -> dict[str, Tensor]:
    """Collect every tensor in nested mappings, under dotted names."""
    if isinstance(contents, Tensor):
        return {prefix.removesuffix("."): contents}
    tensors: dict[str, Tensor] = {}
    if isinstance(contents, Mapping):
        for key, value in contents.items():
            tensors.update(flatten_checkpoint(value, f"{prefix}{key}."))
    return tensors


def get_training_size(contents: Any) -> tuple[int, int] | None:
    """Return the `img_size` that timm's training script passed to the model, from the `args` that it saves."""
    arguments = contents.get("args") if isinstance(contents, Mapping) else None
    match getattr(arguments, "model_kwargs", None):
        case {"img_size": int(side)}:
            return side, side
        case {"img_size": [int(height), int(width)]}:
            return height, width
    return None


def read_checkpoint(path: Path) -> Checkpoint:
    """Read a `.safetensors` file, or a file written by `torch.save`.

    Raises:
        ScoreError: If the file is unreadable, calls a pickled function, or has no state dict.
    """
    remedy = "Give a .safetensors file, or a state dict written by torch.save(model.state_dict(), path)."
    try:
        if path.suffix == ".safetensors":
            with safe_open(path, "pt") as file:
                record = json.loads((file.metadata() or {}).get("score", "{}"))
                tensors = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
            checkpoint = Checkpoint(
                tensors, record, (record["height"], record["width"]) if "height" in record else None
            )
        else:
            contents = unpickle_checkpoint(path)
            checkpoint = Checkpoint(flatten_checkpoint(contents), {}, get_training_size(contents))
    except Exception as error:  # each format raises its own exception types
        raise ScoreError(f"Could not read weights={path}: {summarize_error(error)}\n{remedy}") from error
    if not checkpoint.tensors:
        raise ScoreError(f"weights={path} has no state dict. A pickled model is never loaded. {remedy}")
    return checkpoint


def summarize_error(error: Exception) -> str:
    """Return the first line of an exception's message, or the name of its type if the message is empty."""
    return (str(error).strip() or type(error).__name__).splitlines()[0]
