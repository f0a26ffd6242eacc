"""Count the memory that a forward pass saves for its backward pass."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor


def count_saved_bytes(forward: Callable[[], Any], resident_tensors: Mapping[Tensor, int] | None = None) -> int:
    """Count the bytes of the tensors that autograd saves during a call. Each storage is counted once.

    Args:
        forward: Runs the forward pass.
        resident_tensors: Further tensors to count, each with its number of copies, such as 3 for a parameter with its
            gradient and momentum.

    Returns:
        The total in bytes.
    """
    bytes_by_address: dict[int, int] = {}
    counted_tensors = []  # kept alive, or a later tensor could reuse a counted one's address

    def count_tensor(tensor: Tensor, num_copies: int = 1) -> Tensor:
        storage = tensor.untyped_storage()
        bytes_by_address.setdefault(storage.data_ptr(), num_copies * storage.nbytes())
        counted_tensors.append(tensor.detach())
        return counted_tensors[-1]

    for tensor, num_copies in (resident_tensors or {}).items():
        count_tensor(tensor, num_copies)
    with torch.autograd.graph.saved_tensors_hooks(count_tensor, lambda tensor: tensor):
        forward()
    return sum(bytes_by_address.values())
