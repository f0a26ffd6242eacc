"""The joint-training reference for score-plus."""

from typing import Any

from score.errors import ScoreError
from score.methods.score_plus import ScorePlus

MULTI_STAGE_SETTINGS = ("fusion", "memory", "retention", "small")


class JointPlus(ScorePlus):
    """Trains score-plus on one stage that merges all datasets. It is not a lifelong method: it keeps every image."""

    joint = True
    static = True

    def __init__(self, **overrides: Any) -> None:
        super().__init__(**overrides)
        for name in MULTI_STAGE_SETTINGS:
            value = getattr(self, name)
            if value != getattr(ScorePlus, name):
                raise ScoreError(
                    f"The setting {name} does nothing in joint training, which has one stage. "
                    f"Remove {name}={value}, or use the method score-plus."
                )
