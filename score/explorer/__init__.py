"""Inspect what trained models retrieve, and which images their subprototypes represent."""

from score.explorer.retrieval import Explorer

__all__ = ["Explorer"]
