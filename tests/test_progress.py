"""The progress bar ends at its total, whatever the rounding of its updates."""

import warnings

import pytest

from score.io.progress import create_progress_bar


@pytest.mark.parametrize("steps_per_epoch", [3, 16, 20, 71])
@pytest.mark.parametrize("num_epochs", [1, 8, 20])
def test_fractional_updates_end_at_the_total_without_a_warning(num_epochs, steps_per_epoch, monkeypatch):
    monkeypatch.delenv("TQDM_DISABLE", raising=False)
    with create_progress_bar("stage 1", num_epochs) as progress, warnings.catch_warnings(action="error"):
        for _ in range(num_epochs * steps_per_epoch):
            progress.update(1 / steps_per_epoch)
        assert progress.n == pytest.approx(num_epochs)
        assert "100%" in str(progress)
