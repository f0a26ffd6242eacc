"""Initialize a backbone from a checkpoint, which must have all of the backbone's tensors and no further layers."""

import re
import sys
from pathlib import Path

from torch import Tensor, nn

from score.backbones.checkpoint_file import Checkpoint, summarize_error
from score.backbones.position_embeddings import resize_position_embeddings
from score.backbones.timm_models import TimmBackbone
from score.backbones.tiny import TinyBackbone
from score.errors import ScoreError

HEAD_PATTERN = re.compile(
    r"head|classif|logit|neck|pool|proj|decoder|pixel_(mean|std)|mask_token|optim|sched|scaler|loss|criterion|center"
    r"|^(fc|gem|gap|aux|feat(ure)?_|last_linear|reduction|text)",
    re.IGNORECASE,
)
"""Matches the names of modules that do not affect a backbone's feature maps: heads, necks and training state."""
CAMERA_EMBEDDING_PATTERN = re.compile(r"(^|\.)(sie|cv|cam|camera|view)_embed")
"""Matches an embedding that TransReID or CLIP-ReID adds to the tokens. It may be stored outside the backbone."""
CLIP_KEY_PATTERN = re.compile(r"(^|\.)(class_embedding|attnpool\.positional_embedding)$")
"""Matches a key that only the image encoders of OpenAI's CLIP code have: its ViT, and its ResNet."""


def find_clip_prefix(tensors: dict[str, Tensor]) -> str | None:
    """Return the prefix of the only image encoder with CLIP's original keys, such as `image_encoder.`, or None."""
    prefixes = [name[: match.start(2)] for name in tensors if (match := CLIP_KEY_PATTERN.search(name))]
    return prefixes[0] if len(prefixes) == 1 else None


def find_best_prefix(tensors: dict[str, Tensor], required_keys: list[str], path: Path) -> str:
    """Find the prefix, such as `module.`, under which a checkpoint stores a network's state dict.

    Args:
        tensors: The checkpoint's tensors.
        required_keys: The keys of the network's state dict.
        path: The checkpoint's file, for the error message.

    Returns:
        The prefix that has the most `required_keys`.
    """
    prefixes = {""}
    for name in tensors:
        for key in required_keys[:8]:
            if name == key or name.endswith(f".{key}"):
                prefixes.add(name.removesuffix(key))

    match_counts = {}
    for prefix in sorted(prefixes):
        match_counts[prefix] = sum(prefix + key in tensors for key in required_keys)
    max_count = max(match_counts.values())
    best_prefixes = [prefix for prefix, count in match_counts.items() if count == max_count]
    if len(best_prefixes) > 1:
        raise ScoreError(
            f"weights={path} contains more than one matching network, under the prefixes "
            f"{' and '.join(map(repr, best_prefixes))}. Save one of them to a separate file."
        )
    return best_prefixes[0]


def extract_network_tensors(checkpoint: Checkpoint, required_keys: list[str], path: Path) -> dict[str, Tensor]:
    """Return the checkpoint's tensors that belong to the network, without the prefix of their keys."""
    tensors = checkpoint.tensors
    if checkpoint.record:  # a method may have registered a parameter anywhere on the encoder
        tensors = {name: tensor for name, tensor in tensors.items() if name != "projection"}
        return {re.sub(r"^backbone\.(net\.)?", "", name): tensor for name, tensor in tensors.items()}
    prefix, new_prefix = find_best_prefix(tensors, required_keys, path), ""
    clip_prefix = find_clip_prefix(tensors)
    if clip_prefix and prefix + required_keys[0] not in tensors:
        prefix, new_prefix = clip_prefix, "visual."  # timm translates CLIP's keys only under this prefix
    return {
        new_prefix + name.removeprefix(prefix): tensor for name, tensor in tensors.items() if name.startswith(prefix)
    }


def find_extra_layers(tensors: dict[str, Tensor], network: nn.Module) -> list[str]:
    """Return the keys in `tensors` that `network` lacks, except those of heads, necks and training state."""
    network_keys = network.state_dict().keys()
    buffer_names = {name.rpartition(".")[2] for name, _ in network.named_buffers()} - {"running_mean", "running_var"}
    child_names = dict(network.named_children()).keys()
    extra_keys = []
    for key, tensor in tensors.items():
        module_name, _, inner_key = key.partition(".")
        if key in network_keys or not tensor.is_floating_point() or tensor.ndim == 0:
            continue
        # Older code saved buffers that are computed from the input size, such as attention masks.
        is_computed = key.rpartition(".")[2] in {*buffer_names, "attn_mask"}
        # A single linear layer or batch norm beside the backbone acts on the pooled features, whatever its name.
        is_single_layer = module_name not in child_names and inner_key and "." not in inner_key and tensor.ndim <= 2
        if not (is_computed or is_single_layer or HEAD_PATTERN.search(module_name)):
            extra_keys.append(key)
    return extra_keys


def load_weights(backbone: TinyBackbone | TimmBackbone, name: str, checkpoint: Checkpoint, path: Path) -> None:
    """Load a checkpoint into a backbone.

    Args:
        backbone: The backbone, which is modified in place.
        name: The backbone's name, for error messages.
        checkpoint: The checkpoint. Prefixes of its keys, heads, necks and training state are ignored.
        path: The checkpoint's file, for error messages.

    Raises:
        ScoreError: If any of the backbone's tensors is missing or has another shape, or the file has further layers.
    """
    network = backbone.net if isinstance(backbone, TimmBackbone) else backbone
    state_dict = network.state_dict()
    required_keys = [key for key in state_dict if not key.endswith("num_batches_tracked")]

    def find_mismatched_keys(tensors: dict[str, Tensor]) -> list[str]:
        return [key for key in required_keys if key not in tensors or tensors[key].shape != state_dict[key].shape]

    tensors = extract_network_tensors(checkpoint, required_keys, path)
    mismatched_keys = find_mismatched_keys(tensors)
    # timm's filter function translates the original authors' key names, and resizes the tensors that remain.
    filter_checkpoint = getattr(sys.modules.get(type(network).__module__), "checkpoint_filter_fn", None)
    try:
        if isinstance(backbone, TimmBackbone):
            resize_position_embeddings(tensors, backbone, checkpoint, f"weights={path}")
        if filter_checkpoint and find_mismatched_keys(tensors):
            tensors = filter_checkpoint(tensors, network)
    except ScoreError:
        raise
    except Exception as error:
        cause = f"{mismatched_keys[0]} is missing or has another shape" if mismatched_keys else summarize_error(error)
        raise ScoreError(
            f"weights={path} does not fit backbone={name} at this input size: {cause}. "
            "Set backbone, height and width to those of the checkpoint."
        ) from error
    if mismatched_keys := find_mismatched_keys(tensors):
        raise ScoreError(
            f"weights={path} does not fit backbone={name}: {len(mismatched_keys)} of the backbone's "
            f"{len(required_keys)} tensors are missing or have another shape, such as {mismatched_keys[0]}. The file's "
            f"first tensor is {next(iter(checkpoint.tensors))}. Set backbone to the checkpoint's architecture."
        )
    extra_keys = find_extra_layers(tensors, network)
    if not any(CAMERA_EMBEDDING_PATTERN.search(key) for key in required_keys):
        extra_keys = extra_keys or [key for key in checkpoint.tensors if CAMERA_EMBEDDING_PATTERN.search(key)]
    if extra_keys:
        raise ScoreError(
            f"weights={path} has {len(extra_keys)} tensors that backbone={name} lacks, such as {extra_keys[0]}, so the "
            "backbone would compute other features than the checkpoint's network. Set backbone to the checkpoint's "
            "architecture, or save a copy of the file without those tensors."
        )
    network.load_state_dict(state_dict | {key: tensors[key] for key in required_keys})
