"""Online EWC (Kirkpatrick et al., 2017): penalize each weight's change by its Fisher information in earlier stages.

python -m score train --method examples/ewc.py:EWC --out runs/ewc
"""

import torch

import score


class EWC(score.Method):
    weight: float = score.setting(10.0, "The penalty is multiplied by this weight. 0 gives SFT.", later=True)
    teacher = False

    def begin(self, stage):
        super().begin(stage)
        self.encoder = stage.encoder
        self.old_parameters = self.flatten_tensors(self.encoder.parameters()).detach()
        self.register_buffer("fisher", stage.previous.get("fisher", torch.zeros_like(self.old_parameters)))

    def losses(self, batch):
        drift = self.flatten_tensors(self.encoder.parameters()) - self.old_parameters
        return {"base": self.base_loss(batch), "ewc": self.weight * (self.fisher * drift.square()).sum()}

    def end(self, stage):
        parameters = list(self.encoder.parameters())
        for batch in self.batches(stage, 20):
            gradients = torch.autograd.grad(self.base_loss(batch), parameters)
            self.fisher += self.flatten_tensors(gradients).square() / 20

    @staticmethod
    def flatten_tensors(tensors):
        return torch.cat([tensor.flatten() for tensor in tensors])
