"""Named tensors on disk: safetensors with one versioned JSON record, never a pickle."""

import json
import os
from collections import Counter
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from score.errors import ScoreError
from score.io.files import atomic_write
from score.io.records import FORMAT_VERSION, parse_record

StateDict = dict[str, Tensor]


def write_tensors(path: Path, tensors: StateDict, **record: Any) -> None:
    """Write a safetensors file atomically.

    Args:
        path: The file to write.
        tensors: Tensors by name, on any device.
        **record: JSON-serializable metadata, which is stored with `FORMAT_VERSION`.
    """
    cpu_tensors = {name: tensor.detach().cpu().contiguous() for name, tensor in tensors.items()}
    storage_counts = Counter(tensor.untyped_storage().data_ptr() for tensor in cpu_tensors.values())
    for name, tensor in cpu_tensors.items():
        if storage_counts[tensor.untyped_storage().data_ptr()] > 1:  # safetensors rejects tensors that share storage
            cpu_tensors[name] = tensor.clone()
    with atomic_write(path) as temporary_path:
        metadata = {"score": json.dumps({"format": FORMAT_VERSION, **record})}
        temporary_path.touch()
        default_mode = temporary_path.stat().st_mode
        try:
            save_file(cpu_tensors, temporary_path, metadata)
        except SafetensorError as error:
            raise OSError(str(error)) from error
        if temporary_path.stat().st_mode != default_mode:  # safetensors 0.8 ignores the umask
            temporary_path.chmod(default_mode)


def read_tensors(path: Path, device: str = "cpu", copy: bool = True) -> tuple[StateDict, dict[str, Any]]:
    """Read a file that `write_tensors` wrote.

    Args:
        path: The file to read.
        device: The device to load the tensors to.
        copy: Whether to copy the tensors. Otherwise CPU tensors stay memory-mapped, and writing to them does not
            change the file.

    Returns:
        The tensors by name, and the metadata record.
    """
    try:
        with safe_open(path, "pt") as file:
            metadata = file.metadata() or {}
            record, _ = parse_record(metadata.get("score", ""), path)
            tensors = {name: file.get_tensor(name).to(device, copy=copy) for name in file.keys()}  # noqa: SIM118
    except (SafetensorError, OSError) as error:
        if os.access(path, os.F_OK) and not os.access(path, os.R_OK):
            raise ScoreError(f"There is no permission to read {path}. Ask its owner to run chmod on it.") from error
        raise ScoreError(
            f"{path} is missing or damaged ({error}). Check the path, or restore the file from a copy."
        ) from error
    return tensors, record


def get_sub_state_dict(tensors: StateDict, prefix: str) -> StateDict:
    """Return the tensors whose names start with `prefix` and a dot, with that part of each name removed."""
    dotted_prefix = f"{prefix}."
    return {
        name.removeprefix(dotted_prefix): tensor for name, tensor in tensors.items() if name.startswith(dotted_prefix)
    }
