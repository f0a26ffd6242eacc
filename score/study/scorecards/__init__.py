"""Scorecards: a run's scores without its weights, small enough for git. See docs/studies.md."""
