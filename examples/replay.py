"""Exemplar replay: store two images per identity, which SCORE's benchmark forbids, and add them to later batches.

python -m score train --method examples/replay.py:Replay --out runs/replay
"""

import torch

import score
from score.methods.growing import Growing


class Replay(Growing):
    people: int = score.setting(4, "This many old identities are added to each batch.", low=1, later=True)
    teacher = False

    def begin(self, stage):
        super().begin(stage)  # creates a classifier for all identities so far
        self.memory = stage.previous.get("exemplars")  # [old identities, 2, 3, h, w]

    def extra_images(self, rng):
        if self.memory is None:
            return None
        identity_ids = torch.from_numpy(rng.permutation(self.known)[: self.people])
        labels = identity_ids.repeat_interleave(2) - self.known  # negative, since this stage's labels start at 0
        return self.memory[identity_ids].flatten(0, 1), labels

    def end(self, stage):
        super().end(stage)
        first_and_last = [(stage.labels == label).nonzero()[[0, -1], 0] for label in range(stage.people)]
        images = stage.images[torch.stack(first_and_last).cpu()].to(stage.labels.device)
        self.register_buffer("exemplars", images if self.memory is None else torch.cat([self.memory, images]))
