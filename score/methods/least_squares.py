"""Least-squares fusion, after RegMean (Jin et al., ICLR 2023), from the second moments of each layer's inputs.

Eq. (13) shrinks a weight update equally in every direction. Here a linear layer keeps its old weights in the input
directions of the previous stages, and takes the new weights in those of the new stage. Convolutions gained nothing
from this.
"""

from collections import Counter
from functools import partial

import torch
from torch import Tensor, nn

from score.io.tensors import StateDict
from score.model import Encoder, normalize_images
from score.runtime import to_device

BATCH_SIZE = 32
RIDGE = 0.01
"""The ridge penalty, relative to the inputs' mean square. It determines the directions that no stage has used."""


@torch.no_grad()
def compute_input_moments(encoder: Encoder, images: Tensor) -> StateDict:
    """Compute the second moment of each linear layer's inputs.

    Args:
        encoder: The encoder, which is not modified.
        images: uint8 images, [n, 3, h, w].

    Returns:
        By the name of each linear layer's weight [out, in], the mean of x xᵀ over its inputs x, [in, in].
    """
    encoder_copy, device = encoder.copy_for_inference(fold=False), next(encoder.parameters()).device
    sums: StateDict = {}
    counts: Counter[str] = Counter()

    def accumulate_moment(name: str, _: nn.Module, inputs: tuple[Tensor, ...]) -> None:
        vectors = inputs[0].flatten(0, -2).float()
        with torch.autocast(device.type, enabled=False):  # rounding would give the moments negative eigenvalues
            sums[name] = vectors.T @ vectors + sums.get(name, 0)
        counts[name] += len(vectors)

    layers = {name: layer for name, layer in encoder_copy.named_modules() if type(layer) is nn.Linear}
    for name, layer in layers.items():
        layer.register_forward_pre_hook(partial(accumulate_moment, f"{name}.weight"))
    for batch in images.split(BATCH_SIZE) if layers else ():
        encoder_copy(normalize_images(to_device(batch, device)))
    return {name: total / counts[name] for name, total in sums.items()}


def fuse_layer(
    new_weight: Tensor, old_weight: Tensor, new_moment: Tensor, old_moment: Tensor, coefficient: float
) -> Tensor:
    """Fuse two weights of a linear layer by least squares. If the two moments are equal, this is Eq. (13).

    Args:
        new_weight: The trained weight, [out, in].
        old_weight: The previous stage's weight, [out, in].
        new_moment: The second moment of this stage's inputs, [in, in].
        old_moment: The second moment of the previous stages' inputs, [in, in].
        coefficient: The fusion coefficient of `old_weight`.

    Returns:
        The W [out, in] that minimizes `coefficient` * |(W - old_weight) x|² over the previous stages' inputs x, plus
        (1 - `coefficient`) * |(W - new_weight) x|² over this stage's.
    """
    mean_square = new_moment.diagonal().mean().clamp(min=1e-12)
    ridge = RIDGE * mean_square * torch.eye(len(new_moment), device=new_moment.device)
    new_gram = (1 - coefficient) * (new_moment + ridge)
    old_gram = coefficient * (old_moment + ridge)
    update = torch.linalg.solve(new_gram + old_gram, new_gram @ (new_weight - old_weight).T).T
    return old_weight + update
