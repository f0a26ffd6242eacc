"""One residual adapter per stage. Stage 1 also trains the backbone, and each later stage trains only its own adapter.

python -m score train --method examples/stage_adapters.py:StageAdapters --out runs/adapters
"""

from torch import nn

import score


class Adapter(nn.Module):
    def __init__(self, dim, rank):
        super().__init__()
        self.down = nn.Linear(dim, rank)
        self.up = nn.Linear(rank, dim, bias=False)
        nn.init.zeros_(self.up.weight)  # a new adapter starts as the identity

    def forward(self, features):
        return features + self.up(self.down(features).relu())


class StageAdapters(score.Method):
    rank: int = score.setting(16, "Each adapter's bottleneck has this many channels.", low=1)
    teacher = False

    def adapt(self, encoder):
        encoder.pool = nn.Sequential(encoder.pool)

    def adapt_stage(self, encoder, stage_number):
        encoder.requires_grad_(stage_number == 1)
        encoder.pool.append(Adapter(encoder.dim, self.rank))
