"""The two reference methods: sequential fine-tuning without any anti-forgetting term, and joint training."""

from typing import Any

from score.errors import ScoreError
from score.methods.base import Method


class SFT(Method):
    """Fine-tunes sequentially with Eq. (2). `fusion` and `second_view` give the ablation's control rows."""

    teacher = False
    static = True


class Joint(SFT):
    """Trains SFT on one stage that merges all datasets. It is not a lifelong method: it keeps every image."""

    joint = True
    static = True

    def __init__(self, **overrides: Any) -> None:
        super().__init__(**overrides)
        if self.fusion:
            raise ScoreError(
                "The setting fusion does nothing in joint training, which has one stage. "
                f"Remove fusion={self.fusion}, or use the method sft."
            )
