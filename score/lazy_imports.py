"""Import each public name of `score` on first use, so that commands that need no torch start quickly."""

from importlib import import_module
from typing import Any

MODULE_BY_NAME = {
    "Method": "score.methods.base",
    "ScoreError": "score.errors",
    "compare": "score.runs.comparison",
    "evaluate": "score.metrics",
    "evaluate_encoder": "score.runs.encoder_evaluation",
    "identify": "score.retrieval.identification",
    "index": "score.retrieval.indexing",
    "load_dataset": "score.data.loading",
    "load_encoder": "score.retrieval.loading",
    "load_run": "score.runs.results",
    "open_index": "score.retrieval.gallery",
    "remove_from_index": "score.retrieval.indexing",
    "search": "score.retrieval.searching",
    "setting": "score.config",
    "train": "score.runs.runner",
}
PUBLIC_NAMES = list(MODULE_BY_NAME)


def import_public_name(name: str) -> Any:
    """Return the public function or class `name`, as the package's `__getattr__`."""
    if name not in MODULE_BY_NAME:
        raise AttributeError(f"module 'score' has no attribute {name!r}")
    return getattr(import_module(MODULE_BY_NAME[name]), name)


def list_public_names() -> list[str]:
    """Return the public names, as the package's `__dir__`."""
    return PUBLIC_NAMES
