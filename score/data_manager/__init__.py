"""Datasets as a run uses them: located, validated, and decoded through the cache."""
