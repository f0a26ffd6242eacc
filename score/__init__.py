"""SCORE: cloth-hybrid lifelong person re-identification. docs/api.md lists the public names."""

from typing import TYPE_CHECKING

from score import source_snapshot  # before any module whose code it records
from score.io.display_hooks import install_display_hooks
from score.lazy_imports import PUBLIC_NAMES as __all__
from score.lazy_imports import import_public_name as __getattr__
from score.lazy_imports import list_public_names as __dir__

if TYPE_CHECKING:
    from score.config import setting
    from score.data.loading import load_dataset
    from score.errors import ScoreError
    from score.methods.base import Method
    from score.metrics import evaluate
    from score.retrieval.gallery import open_index
    from score.retrieval.identification import identify
    from score.retrieval.indexing import index, remove_from_index
    from score.retrieval.loading import load_encoder
    from score.retrieval.searching import search
    from score.runs.comparison import compare
    from score.runs.encoder_evaluation import evaluate_encoder
    from score.runs.results import load_run
    from score.runs.runner import train

__version__ = "0.11.0"

install_display_hooks()
