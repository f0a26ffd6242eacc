"""TensorBoard events and checkpoints after an interruption, and errors that cross a process boundary."""

import pickle
from contextlib import contextmanager

import pytest
from helpers import interrupt_after_each_epoch
from tensorboard.backend.event_processing.event_file_loader import LegacyEventFileLoader

from score.cache import checkpoints
from score.data.decoding import ImageDecodeError
from score.io.tensors import write_tensors
from score.methods.base import Method
from score.runs import context


@pytest.fixture(scope="module")
def settings(make_dataset, tmp_path_factory):
    root = tmp_path_factory.mktemp("watched")
    data = [make_dataset(root / name, seed, 20, 16) for seed, name in enumerate("ab")]
    return {"data": data, "validation": 0.3, "epochs": 4, "later_epochs": 2}


def read_points(store):
    """Return the (step, value) pairs in the files of the store's only run by tag, without TensorBoard's purging."""
    (directory,) = store.glob("tensorboard/*")
    points = {}
    for path in sorted(directory.glob("*tfevents*")):
        for event in LegacyEventFileLoader(str(path)).Load():
            for value in event.summary.value:
                points.setdefault(value.tag, []).append((event.step, value.simple_value))
    return points


@contextmanager
def interrupt_after_epoch_3():
    """Write a checkpoint only after epoch 2, and interrupt after epoch 3."""
    save_if_due = checkpoints.Checkpointer.save_if_due

    def save_or_interrupt(checkpointer, step, history):
        if len(history) == 3:
            raise KeyboardInterrupt
        checkpointer.interval = 0
        save_if_due(checkpointer, step, history)

    with pytest.MonkeyPatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(checkpoints.Checkpointer, "save_if_due", save_or_interrupt)
        yield


def test_resumed_run_has_the_events_of_an_uninterrupted_one(train, settings, tmp_path, monkeypatch):
    train("sft", store=tmp_path / "reference", watch=1, **settings)
    expected = read_points(tmp_path / "reference")
    assert [step for step, _ in expected["mAP/a general"]] == [1, 2, 3, 4, 5, 6]

    with interrupt_after_epoch_3():
        train("sft", store=tmp_path / "resumed", watch=1, **settings)

    def interrupt(*arguments):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):  # once stage 1 is in the cache
        patch.setattr(context, "log_finished_stage", interrupt)
        train("sft", store=tmp_path / "resumed", watch=1, **settings)
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        interrupt_after_each_epoch(patch)
        train("sft", store=tmp_path / "resumed", watch=1, **settings)
    for _ in range(2):
        train("sft", store=tmp_path / "resumed", watch=1, compile="never", **settings)
        assert read_points(tmp_path / "resumed") == expected


def test_epochs_before_the_run_was_watched_are_logged(train, settings, tmp_path):
    with interrupt_after_epoch_3():
        train("sft", store=tmp_path, **settings)
    run = train("sft", store=tmp_path, watch=1, **settings)
    steps, values = zip(*read_points(tmp_path)["loss/base"], strict=True)
    assert steps == (1, 2, 3, 4, 5, 6)
    assert values == pytest.approx(run.losses.query("term == 'base'").value.tolist())


def test_events_are_those_of_the_last_requested_version_of_a_method(train, stream, tmp_path):
    for value in (1.0, 2.0, 1.0):

        class UserMethod(Method):
            constant = value

            def losses(self, batch):
                base_loss = self.base_loss(batch)
                return {"base": base_loss, "constant": self.constant + 0 * base_loss}

        train(UserMethod, stream[:2], store=tmp_path, watch=1, epochs=2, later_epochs=1)
        assert read_points(tmp_path)["loss/constant"] == [(1, value), (2, value), (3, value)]


def test_checkpoint_without_reads_is_restored(train, stream, tmp_path, monkeypatch, capsys):
    class UserMethod(Method):
        pass

    def write_without_reads(path, tensors, reads, **metadata):
        write_tensors(path, tensors, **metadata)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(checkpoints, "write_tensors", write_without_reads)
        interrupt_after_each_epoch(patch)
        train(UserMethod, stream[:1], store=tmp_path)
    train(UserMethod, stream[:1], store=tmp_path)
    assert "Resuming after epoch 1." in capsys.readouterr().err


def test_image_decode_error_can_be_pickled():
    error = ImageDecodeError({"a.jpg": "no such file"}, is_complete=False)
    restored = pickle.loads(pickle.dumps(error))
    assert (str(restored), restored.reasons, restored.is_complete) == (str(error), error.reasons, False)
