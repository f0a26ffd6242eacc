"""Resize a checkpoint's position embeddings, which are stored as flat sequences that do not record their grid."""

import math
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import interpolate

from score.backbones.checkpoint_file import Checkpoint
from score.backbones.timm_models import TimmBackbone, create_network, has_fixed_size
from score.errors import ScoreError

Grid = tuple[int, int]
"""The number of (rows, columns) of patches."""
POSITION_KEYS = ("pos_embed", "positional_embedding", "visual.positional_embedding", "visual.trunk.pos_embed")
"""The key of a ViT's absolute position embedding in timm, and in the layouts of CLIP that timm translates."""
MAX_ROW_DISTANCE_RATIO = 0.75
"""See `measure_grid`. The ratio is about 1 for random embeddings, and 0.4 to 0.5 for those of DINOv2, ViT and DeiT."""


def measure_grid(embeddings: Tensor) -> Grid | None:
    """Find the grid of trained position embeddings: each is nearer to the one below it than to that one's neighbors.

    Args:
        embeddings: The patches' position embeddings in row-major order, [num_patches, d].

    Returns:
        The grid, or None if the embeddings are too few or show no rows.
    """
    num_patches = len(embeddings)
    if num_patches < 16:
        return None

    def compute_distance(offset: int) -> float:
        return float((embeddings[offset:] - embeddings[:-offset]).float().square().mean())

    for num_columns in range(2, num_patches // 4 + 1):
        if num_patches % num_columns == 0:
            diagonal_distance = min(compute_distance(num_columns - 1), compute_distance(num_columns + 1))
            if compute_distance(num_columns) < MAX_ROW_DISTANCE_RATIO * diagonal_distance:
                return num_patches // num_columns, num_columns
    return None


def build_meta_network(name: str, size: tuple[int, int] | None) -> Any:
    """Build a timm model that has shapes but no values, at `size` or else at its pretraining size."""
    with torch.device("meta"), torch.random.fork_rng([]):
        return create_network(name, False, size)


def infer_grid(embeddings: Tensor, backbone: TimmBackbone, description: str) -> Grid:
    """Determine the grid of a file that does not record its input size.

    Args:
        embeddings: The patches' position embeddings, [num_patches, d].
        backbone: The backbone that they are loaded into.
        description: The setting that names the file, for the error message.

    Returns:
        The backbone's grid or its pretraining grid, if just one of them fits, or a square grid that the values confirm.
    """
    num_patches = len(embeddings)
    patch_embed = backbone.net.patch_embed
    known_grids = {tuple(patch_embed.grid_size), tuple(build_meta_network(backbone.name, None).patch_embed.grid_size)}
    grids = [grid for grid in known_grids if math.prod(grid) == num_patches]
    measured_grid = measure_grid(embeddings)
    if measured_grid is None and len(grids) == 1:
        return grids[0]
    if measured_grid and (measured_grid in grids or measured_grid[0] == measured_grid[1]):
        return measured_grid
    hint = f" Its values suggest {measured_grid[0]} rows of {measured_grid[1]} patches." if measured_grid else ""
    raise ScoreError(
        f"{description} has a position embedding of {num_patches} patches and does not record its grid, so it cannot "
        f"be loaded at height={backbone.size[0]} width={backbone.size[1]}.{hint} Set height and width to those of the "
        "checkpoint. To change the size, save that run with epochs=0, and set weights to its encoder.safetensors."
    )


def resize_grid(embeddings: Tensor, source_grid: Grid, target_grid: Grid) -> Tensor:
    """Resample embeddings as timm does: [prod(source_grid), d] -> [prod(target_grid), d]."""
    if source_grid == target_grid:
        return embeddings
    maps = embeddings.float().reshape(1, *source_grid, -1).permute(0, 3, 1, 2)
    maps = interpolate(maps, target_grid, mode="bicubic", antialias=True)
    return maps.flatten(2)[0].T.to(embeddings.dtype)


def resize_absolute_embedding(
    tensors: dict[str, Tensor], backbone: TimmBackbone, source_network: Any, description: str
) -> None:
    """Resize a ViT's position embedding in `tensors`, from the grid of `source_network` or else the inferred one."""
    target_grid = tuple(backbone.net.patch_embed.grid_size)
    num_prefix_tokens = backbone.net.pos_embed.shape[1] - math.prod(target_grid)
    if "register_tokens" in tensors:  # DINOv2's own files embed the class token's position, and timm's do not
        num_prefix_tokens = 1
    for key in tensors.keys() & POSITION_KEYS:
        sequence = tensors[key].flatten(0, -2)  # [num_tokens, d]
        prefix, embeddings = sequence[:num_prefix_tokens], sequence[num_prefix_tokens:]
        source_grid = tuple(source_network.patch_embed.grid_size) if source_network else ()
        if not source_grid or math.prod(source_grid) != len(embeddings):
            source_grid = infer_grid(embeddings, backbone, description)
        sequence = torch.cat([prefix, resize_grid(embeddings, source_grid, target_grid)])
        tensors[key] = sequence[None] if tensors[key].ndim == 3 else sequence


def resize_relative_tables(tensors: dict[str, Tensor], backbone: TimmBackbone, source_network: Any) -> list[str]:
    """Resize the relative position tables of BEiT and Swin in `tensors`, and return their keys."""
    keys = [key for key in backbone.net.state_dict() if key.endswith("relative_position_bias_table") and key in tensors]
    for key in keys:
        layers = [network.get_submodule(key.rpartition(".")[0]) for network in (source_network, backbone.net)]
        source_grid, target_grid = [(2 * layer.window_size[0] - 1, 2 * layer.window_size[1] - 1) for layer in layers]
        num_offsets = math.prod(source_grid)  # BEiT's entries for the class token follow them
        table = resize_grid(tensors[key][:num_offsets], source_grid, target_grid)
        tensors[key] = torch.cat([table, tensors[key][num_offsets:]])
    return keys


def check_no_transposed_tensor(
    tensors: dict[str, Tensor], backbone: TimmBackbone, source_size: tuple[int, int], description: str
) -> None:
    """Raise if one of `tensors` depends on the input size, but has the same shape at `source_size` as in `backbone`."""
    (source_height, source_width), (height, width) = source_size, backbone.size
    if (height - source_height) * (width - source_width) >= 0:  # only opposite changes can cancel out
        return
    larger_size = max(height, source_height), max(width, source_width)
    larger_state = build_meta_network(backbone.name, larger_size).state_dict()
    for key, tensor in backbone.net.state_dict().items():
        if key in tensors and tensors[key].shape == tensor.shape != larger_state[key].shape:
            raise ScoreError(
                f"{description} was saved at height={source_height} width={source_width}, and its tensor {key} cannot "
                f"be resized to height={height} width={width}. Set height and width to those of the checkpoint."
            )


def resize_position_embeddings(
    tensors: dict[str, Tensor], backbone: TimmBackbone, checkpoint: Checkpoint, description: str
) -> None:
    """Adapt a checkpoint's position embeddings to the backbone's input size.

    Args:
        tensors: The network's tensors from the checkpoint. The resized ones are replaced.
        backbone: The backbone that they are loaded into.
        checkpoint: The checkpoint, which may record its input size.
        description: The setting that names the file, for error messages.

    Raises:
        ScoreError: If the checkpoint's grid is unknown, or a tensor cannot be resized from it.
    """
    import timm

    network, source_network = backbone.net, None
    if not has_fixed_size(backbone.name):
        return
    resized_keys = []
    if checkpoint.size:
        source_name = checkpoint.record.get("backbone", "")  # it may have another patch size
        source_network = build_meta_network(
            source_name if timm.is_model(source_name) else backbone.name, checkpoint.size
        )
        resized_keys = resize_relative_tables(tensors, backbone, source_network)
        network.pretrained_model_args = {"img_size": checkpoint.size}  # timm's filter functions resize from this size
    has_patch_grid = hasattr(getattr(network, "patch_embed", None), "grid_size")
    if has_patch_grid and getattr(getattr(network, "pos_embed", None), "ndim", 0) == 3:
        resize_absolute_embedding(tensors, backbone, source_network, description)
        resized_keys += POSITION_KEYS
        network.pretrained_model_args = {"img_size": backbone.size}
    if checkpoint.size:
        other_tensors = {key: tensor for key, tensor in tensors.items() if key not in resized_keys}
        check_no_transposed_tensor(other_tensors, backbone, checkpoint.size, description)
