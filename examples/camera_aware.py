"""A camera-aware loss: pull together the images of one identity that different cameras took.

python -m score train --method examples/camera_aware.py:CameraAware --out runs/camera-aware
"""

import score


class CameraAware(score.Method):
    weight: float = score.setting(1.0, "The cross-camera loss is multiplied by this weight.")
    fusion = 0.5
    teacher = False
    static = True

    def begin(self, stage):
        if stage.cameras.max() == 0:
            raise score.ScoreError(f"CameraAware needs two or more cameras, and stage {stage.number} has one or none.")
        super().begin(stage)

    def losses(self, batch):
        features = batch.new[0].unit
        same_identity = batch.labels[:, None] == batch.labels
        other_camera = batch.cameras[:, None] != batch.cameras
        mask = same_identity & other_camera  # a mask instead of indices keeps the shapes fixed
        cross_camera = ((1 - features @ features.T) * mask).sum() / mask.sum().clamp(min=1)
        return {"base": self.base_loss(batch), "cross_camera": self.weight * cross_camera}
