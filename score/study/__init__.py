"""Studies: params.yaml, the DVC pipeline, scorecards, and the `Study` that every notebook starts from."""

from score.study.study import Study

__all__ = ["Study"]
