"""Read and write an encoder's self-contained file, and check that it reproduces the trained encoder."""

import base64
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from score.backbones.inference_networks import load_inference_network
from score.backbones.timm_models import get_user_builders
from score.errors import ScoreError
from score.io.filenames import ENCODER_FILE
from score.io.tensors import StateDict, get_sub_state_dict, read_tensors, write_tensors
from score.model import Encoder, normalize_images
from score.runtime import Runtime, to_device

if TYPE_CHECKING:
    from score.methods.base import Method

REMEDY = "Modify the network only in the hook `adapt`, and register new parameters on it; see docs/extending.md."


class Provenance(NamedTuple):
    """The record of an encoder's training data, which prevents evaluation on that data.

    Attributes:
        split_seed: The seed of its generated splits. None if some of its training was not recorded, as in format 1.
        trained_on: The sorted pixel hashes of its training images, uint64 [n].
    """

    split_seed: int | None
    trained_on: np.ndarray

    @classmethod
    def create_empty(cls, split_seed: int | None) -> "Provenance":
        """Return a record without training images."""
        return cls(split_seed, np.empty(0, "<u8"))

    def add_images(self, hashes: Sequence[np.ndarray]) -> "Provenance":
        """Return a copy that also has the pixel hashes in each array of `hashes`."""
        return Provenance(self.split_seed, np.unique(np.concatenate([self.trained_on, *hashes])))


def read_provenance(path: Path) -> Provenance:
    """Read the provenance from the metadata of an encoder file."""
    _, metadata = read_tensors(path, copy=False)
    hash_bytes = base64.b64decode(metadata.get("trained_on", ""))
    return Provenance(metadata.get("split_seed"), np.frombuffer(hash_bytes, "<u8"))


def write_encoder(path: Path, encoder: Encoder, state: StateDict, provenance: Provenance, adapter: Any = None) -> None:
    """Write weights with the metadata that is needed to rebuild the encoder.

    Args:
        path: The safetensors file to write.
        encoder: The encoder whose configuration is written.
        state: The state dict to write.
        provenance: The record of its training data.
        adapter: If a method modified the network, a dict of its name (`method`), settings (`options`) and
            number of stages (`stages`).
    """
    trained_on = base64.b64encode(provenance.trained_on.astype("<u8").tobytes()).decode()
    metadata = {"adapter": adapter, "split_seed": provenance.split_seed, "trained_on": trained_on}
    write_tensors(path, state, **encoder.get_config(), **metadata)


def get_num_adapted_stages(metadata: dict[str, Any]) -> int:
    """Return for how many stages `Method.adapt_stage` was applied to the encoder with this file's `metadata`."""
    return (metadata.get("adapter") or {}).get("stages", 0)


def read_encoder(
    path: Path, runtime: Runtime, method_class: "type[Method] | None" = None, for_inference: bool = False
) -> Encoder:
    """Rebuild an encoder from its file.

    Args:
        path: A file from `write_encoder`.
        runtime: The device and the precision.
        method_class: The method that modified the network, if one did. It must be passed, because code that a file
            merely names is never executed.
        for_inference: Whether an unmodified backbone may come from `load_inference_network`, which is faster than timm.

    Returns:
        The encoder, on the device.
    """
    state, metadata = read_tensors(path)
    if "backbone" not in metadata:
        raise ScoreError(f"{path} is not an encoder file. Pass a run's directory, or the {ENCODER_FILE} in it.")
    adapter = metadata.get("adapter")
    if adapter and not (method_class and method_class.has_adapter()):
        raise ScoreError(
            f"The method {adapter['method']} changed the network of {path}, so loading it needs that code. "
            f"Pass method={adapter['method']}, or --method FILE.py:{adapter['method']}."
        )
    name, network = metadata["backbone"], None
    if for_inference and not (adapter or metadata.get("backbone_options") or get_user_builders(name)):
        size = metadata["height"], metadata["width"]
        network = load_inference_network(name, size, get_sub_state_dict(state, "backbone.net"))
    with torch.random.fork_rng([]):  # initializing the layers must not advance the caller's random state
        encoder = Encoder.from_config(metadata, network)
        if adapter and method_class:
            num_stages = get_num_adapted_stages(metadata)
            options = method_class.migrate_settings(adapter["options"])
            encoder.adapt(lambda copy: method_class(**options).apply_adapters(copy, num_stages))
    try:
        encoder.load_weights(state)
    except RuntimeError as error:
        raise ScoreError(
            f"{path} does not fit the network that this code builds: {error}\n"
            "Load it with the method and backbone code that trained it."
        ) from error
    return encoder.apply_runtime(runtime)


def check_serializable(encoder: Encoder, images: Tensor) -> None:
    """Check that loading the encoder's file would rebuild the same network.

    Args:
        encoder: The encoder, after a method may have modified it.
        images: uint8 images, [n, 3, h, w].

    Raises:
        ScoreError: If a rebuilt encoder has other tensor names or shapes, or computes other features.
    """
    rebuilt_encoder = encoder.rebuild()
    rebuilt_encoder.projection = encoder.projection
    state = encoder.state_dict()
    shapes = {name: tensor.shape for name, tensor in state.items()}
    rebuilt_shapes = {name: tensor.shape for name, tensor in rebuilt_encoder.state_dict().items()}
    for name in sorted(shapes.keys() | rebuilt_shapes.keys()):
        if shapes.get(name) != rebuilt_shapes.get(name):
            raise ScoreError(f"The method changed the encoder's tensor {name} in a way that cannot be saved. {REMEDY}")
    check_round_trip(encoder, rebuilt_encoder.load_weights(state), images)


@torch.no_grad()
def check_round_trip(trained_encoder: Encoder, reloaded_encoder: Encoder, images: np.ndarray | Tensor) -> None:
    """Check that a reloaded encoder computes the same features as the trained one.

    Args:
        trained_encoder: The trained encoder. Its modules' training modes are preserved.
        reloaded_encoder: The encoder that was rebuilt from its weights. It is left in evaluation mode.
        images: uint8 images, [n, 3, h, w], of which the first four are used.

    Raises:
        ScoreError: If the features differ by more than 1e-5 in float32, or 1e-3 in a lower precision.
    """
    device = next(trained_encoder.parameters()).device
    inputs = normalize_images(to_device(images[:4], device))
    training_modes = {module: module.training for module in trained_encoder.modules()}
    expected = trained_encoder.project(trained_encoder.eval()(inputs).unit)
    actual = reloaded_encoder.project(reloaded_encoder.eval()(inputs).unit)
    for module, is_training in training_modes.items():
        module.training = is_training

    if expected.shape != actual.shape:
        raise ScoreError(
            f"The reloaded encoder's features have shape {list(actual.shape)}, and the trained encoder's have "
            f"{list(expected.shape)}. {REMEDY}"
        )
    tolerance = 1e-5 if trained_encoder.precision == torch.float32 else 1e-3
    if not torch.allclose(expected, actual, rtol=0, atol=tolerance, equal_nan=True):
        raise ScoreError(
            "The reloaded encoder's features differ from the trained encoder's by "
            f"{(actual - expected).abs().max().item():.1e} (tolerance {tolerance:.0e}). {REMEDY}"
        )
