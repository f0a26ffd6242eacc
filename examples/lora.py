"""LoRA (Hu et al., 2022) on a transformer: freeze the backbone, and train a low-rank update of each qkv projection.

python -m score train --profile photo-vit --method examples/lora.py:LoRA --set lr=0.001 --out runs/lora
"""

import torch
from torch import nn

import score


class LowRank(nn.Module):
    def __init__(self, base, rank):
        super().__init__()
        self.base = base
        self.down = nn.Parameter(torch.randn(rank, base.in_features) / base.in_features**0.5)
        self.up = nn.Parameter(torch.zeros(base.out_features, rank))

    def forward(self, x):
        return self.base(x) + x @ self.down.T @ self.up.T


class LoRA(score.Method):
    rank: int = score.setting(8, "Each low-rank update has this rank.", low=1)
    fusion = 0.5
    teacher = False

    def adapt(self, encoder):
        encoder.requires_grad_(False)
        layers = [layer for layer in encoder.modules() if isinstance(getattr(layer, "qkv", None), nn.Linear)]
        if not layers:
            raise score.ScoreError(f"backbone={encoder.name} has no linear qkv layer for LoRA. Choose a ViT or a Swin.")
        for layer in layers:
            layer.qkv = LowRank(layer.qkv, self.rank)
