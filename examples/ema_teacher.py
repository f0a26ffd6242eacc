"""Self-distillation from a teacher that is an exponential moving average (EMA) of the encoder, as in PAD (2026).

python -m score train --method examples/ema_teacher.py:EMATeacher --out runs/ema
"""

import score


class EMATeacher(score.Method):
    weight: float = score.setting(1.0, "The distillation loss is multiplied by this weight.")
    decay: float = score.setting(0.997, "The teacher keeps this fraction of its weights in each step.", high=1)
    teacher = False  # the trainer's frozen teacher is not needed
    static = True

    def begin(self, stage):
        super().begin(stage)
        self.student = stage.encoder
        self.ema = stage.copy_encoder()  # a submodule, so checkpoints include it

    def losses(self, batch):
        target = self.ema(batch.images[0]).unit
        distillation = (batch.new[0].unit - target).square().sum(1).mean()
        return {"base": self.base_loss(batch), "distillation": self.weight * distillation}

    def after_step(self, batch):
        for average, current in zip(self.ema.state_dict().values(), self.student.state_dict().values(), strict=True):
            if average.is_floating_point():
                average.lerp_(current, 1 - self.decay)
