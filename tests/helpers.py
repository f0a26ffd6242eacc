"""Constants and functions that several test files use. Shared fixtures are in conftest.py."""

import torch
from safetensors.torch import load_file

from score.cache.checkpoints import Checkpointer
from score.cli import main

VIT_SETTINGS = {"backbone": "test_vit", "weights": "none", "height": 32, "width": 16}
"""The settings for timm's smallest ViT, with random weights."""


def run_cli(*arguments):
    """Run `python -m score` in this process, and return its exit code."""
    return main([str(argument) for argument in arguments])


def load_weights(directory, name="encoder"):
    """Load the state dict `name` ("encoder", "unfused" or "state") from a run's or a stage's directory."""
    return load_file(directory / f"{name}.safetensors")


def read_encoder_bytes(directory):
    return (directory / "encoder.safetensors").read_bytes()


def assert_bitwise_equal(actual, expected):
    """Assert that two tensors, or two state dicts, are exactly equal."""
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


def get_stage_keys(run):
    """Return the cache key of each stage."""
    return [directory.name for directory in run.stages]


def replace_text(text, old_text, new_text):
    """Like `str.replace`, but fail if `old_text` is absent, so that an outdated edit cannot pass unnoticed."""
    assert old_text in text, f"old_text={old_text!r} does not occur in the text to edit. Update the test."
    return text.replace(old_text, new_text)


def edit_file(path, old_text, new_text):
    """Apply `replace_text` to a file in place."""
    path.write_text(replace_text(path.read_text(encoding="utf-8"), old_text, new_text), encoding="utf-8")


def interrupt_after_each_epoch(monkeypatch):
    """Patch training to write a checkpoint and raise KeyboardInterrupt at the end of an epoch."""
    save_if_due = Checkpointer.save_if_due

    def save_and_interrupt(checkpointer, step, history):
        checkpointer.interval = 0
        save_if_due(checkpointer, step, history)
        raise KeyboardInterrupt

    monkeypatch.setattr(Checkpointer, "save_if_due", save_and_interrupt)
