"""Compute the cache keys of a plan's stages, and train and store those that are missing."""

import platform
import time
from collections.abc import Iterator
from datetime import UTC, datetime
from importlib.metadata import version
from pathlib import Path
from typing import Any, NamedTuple, cast

import torch
from tqdm import tqdm

from score import __version__
from score.cache.keys import get_code_version, get_key_settings
from score.cache.reads import Reads, find_changed_inputs, name_path
from score.cache.recorder import Recorder, record_reads
from score.io.filenames import ENCODER_FILE, MAPS_FILE, STAGE_FILE, STATE_FILE, UNFUSED_FILE
from score.io.files import atomic_write
from score.io.hashing import hash_values
from score.io.paths import find_project_root
from score.io.records import read_record, write_record
from score.io.tensors import write_tensors
from score.lifelong import StageResult
from score.retrieval.encoder_file import Provenance, check_round_trip, read_encoder, read_provenance, write_encoder
from score.retrieval.lineage import Lineage
from score.runs.callbacks import CallbackList
from score.runs.plan import Plan, StageData
from score.runs.records import StageRecord
from score.runs.stage_training import train_planned_stage


class CacheEntry(NamedTuple):
    """A stage's location in the cache, whether or not it has been trained.

    Attributes:
        stage_data: The stage's number and training data.
        directory: Its directory, whose name is its cache key.
        parent: The directory of the previous stage, or None in stage 1.
        outdated_keys: The keys under which it was trained while the user's input files had other contents.
    """

    stage_data: StageData
    directory: Path
    parent: Path | None
    outdated_keys: list[str]

    def read_record(self) -> StageRecord:
        """Read the stage.json of a trained stage."""
        return cast(StageRecord, read_record(self.directory / STAGE_FILE))


class StageCache:
    """The stages of one plan in the cache.

    Attributes:
        plan: The run.
        code: The version of the code that trains it, which is part of every key.
    """

    def __init__(self, plan: Plan) -> None:
        self.plan = plan
        self.code = get_code_version(plan.method, plan.settings)

    def get_key_settings(self, stage_number: int) -> dict[str, Any]:
        """Return the settings that determine a stage, and so enter its key."""
        return get_key_settings(self.plan.method.method_class, self.plan.settings, self.plan.options, stage_number)

    def iter_entries(self) -> Iterator[CacheEntry]:
        """Yield each stage's entry. The key of one that follows a missing stage is final only once that is trained.

        The files that a user's code reads are known only after training. So if those of a cached stage have changed
        since, its key is hashed with their current contents to give the next key to try.
        """
        plan = self.plan
        parent = None
        ancestry: Any = None  # the previous stage's key and inputs
        if plan.previous_run:
            parent = plan.previous_run.directory
            previous_record = plan.previous_run.record["stages"][-1]
            ancestry = [previous_record["key"], previous_record.get("reads", {})]

        for stage_data in plan.stages:
            data_keys = [split.key for split in stage_data.splits]
            key = hash_values(ancestry, self.get_key_settings(stage_data.number), data_keys, self.code.version)
            outdated_keys = []
            while changed_inputs := find_changed_inputs(read_stage_inputs(plan.store.stages / key)):
                outdated_keys.append(key)
                key = hash_values(key, changed_inputs)
            directory = plan.store.stages / key
            yield CacheEntry(stage_data, directory, parent, outdated_keys)
            parent = directory
            ancestry = [key, read_stage_inputs(directory)]

    def get_missing_entries(self) -> list[CacheEntry]:
        """Return the entries of the stages that are not cached."""
        return [entry for entry in self.iter_entries() if not entry.directory.exists()]

    def train_if_missing(self, entry: CacheEntry, progress: tqdm) -> None:
        """Train a stage unless it is cached. If another process is training it, wait for that one.

        Args:
            entry: The stage, whose parent is in the cache.
            progress: The progress bar, which counts epochs.
        """
        key = entry.directory.name
        checkpoint_path = self.plan.store.checkpoints / f"{key}.safetensors"
        with self.plan.store.lock(key):
            if not entry.directory.exists():
                self.train_entry(entry, checkpoint_path, progress)
            checkpoint_path.unlink(missing_ok=True)

    def train_entry(self, entry: CacheEntry, checkpoint_path: Path, progress: tqdm) -> None:
        """Train a stage, from its checkpoint if there is one, and write it to the cache. The caller holds its lock."""
        plan = self.plan
        start_time = time.perf_counter()
        recorder = self.create_recorder(entry)
        with (
            plan.method.import_scope.activate(),
            plan.runtime.activate(plan.settings.deterministic, plan.settings.threads),
        ):
            callbacks = CallbackList(plan, entry.stage_data, checkpoint_path, recorder, progress)
            with record_reads(recorder):
                result = train_planned_stage(plan, entry.stage_data, entry.parent, callbacks)
            reads = recorder.get_reads() if recorder else {}
            if entry.stage_data.number == 1:  # the key covers these files, without the defaults that it does not use
                for path in self.code.masked_files:
                    reads.pop(name_path(path), None)
            record = self.build_record(entry, result, reads, time.perf_counter() - start_time)
            self.write(entry, result, record)

    def create_recorder(self, entry: CacheEntry) -> Recorder | None:
        """Return a recorder of the inputs that a user's code reads. Built-in code reads only what is in the key."""
        if not self.code.user_hashes:
            return None
        plan, store = self.plan, self.plan.store
        for function in self.code.memoized_functions:  # a memoized loader would hide its reads
            function.cache_clear()

        ignored_paths = [store.checkpoints, store.images, store.locks, store.tensorboard]
        if entry.parent:
            ignored_paths += [entry.parent / ENCODER_FILE, entry.parent / STATE_FILE]
        recorder = Recorder(ignored_paths)

        candidate_names = self.code.strings | {value for value in plan.options.values() if isinstance(value, str)}
        search_directories = {Path.cwd(), find_project_root(), plan.method.import_scope.directory or Path.cwd()}
        recorder.add_named_files(candidate_names, search_directories)
        return recorder

    def write(self, entry: CacheEntry, result: StageResult, record: StageRecord) -> None:
        """Write a trained stage atomically, after checking that the reloaded encoder gives the same features.

        Args:
            entry: Where to write it.
            result: Its weights and state.
            record: Its stage.json.
        """
        plan, encoder = self.plan, result.encoder
        splits = entry.stage_data.splits
        fused_state = encoder.state_dict()
        if entry.parent:
            previous_provenance = read_provenance(entry.parent / ENCODER_FILE)
        else:
            previous_provenance = Provenance.create_empty(plan.settings.split_seed)
        provenance = previous_provenance.add_images([split.images.load_pixel_hashes() for split in splits])
        adapter = None
        if encoder.adapter:
            adapter = {"method": plan.method.name, "options": plan.options, "stages": entry.stage_data.number}

        with atomic_write(entry.directory) as temporary_directory:
            encoder_path = temporary_directory / ENCODER_FILE
            write_encoder(encoder_path, encoder, fused_state, provenance, adapter)
            if not all(torch.equal(fused_state[name], tensor) for name, tensor in result.unfused_state.items()):
                write_encoder(temporary_directory / UNFUSED_FILE, encoder, result.unfused_state, provenance, adapter)
            write_tensors(temporary_directory / STATE_FILE, result.method_state)
            if entry.parent and result.alignment_matrix is not None:
                lineage = Lineage.from_encoder_file(entry.parent / ENCODER_FILE)
                lineage = lineage.append_model(encoder_path, result.alignment_matrix)
                lineage.write(temporary_directory / MAPS_FILE)
            write_record(temporary_directory / STAGE_FILE, dict(record))
            if splits:
                reloaded_encoder = read_encoder(encoder_path, plan.runtime, plan.method.method_class)
                check_round_trip(encoder, reloaded_encoder, splits[0].images.load_array())

    def build_record(self, entry: CacheEntry, result: StageResult, reads: Reads, seconds: float) -> StageRecord:
        """Return the stage.json of a stage that has just been trained."""
        library_versions = {name: version(name) for name in ("torch", "timm", "numpy", "pillow")}
        return {
            "key": entry.directory.name,
            "stage": entry.stage_data.number,
            "settings": self.get_key_settings(entry.stage_data.number),
            "data": [split.key for split in entry.stage_data.splits],
            "code": self.code.version,
            "modules": self.code.user_hashes,
            "sources": dict(sorted(self.code.source_hashes.items())),
            "reads": reads,
            "versions": {"python": platform.python_version(), "score": __version__, **library_versions},
            "hardware": self.plan.runtime.describe(result.encoder.precision),
            "compiled": result.is_compiled,
            "finished": datetime.now(UTC).isoformat(timespec="seconds"),
            "seconds": round(seconds, 2),
            "steps": result.num_steps,
            "losses": result.losses,
        }


def read_stage_inputs(directory: Path) -> Reads:
    """Return the inputs that the user's code read in a stage, which are none if the stage is not cached."""
    return read_record(directory / STAGE_FILE).get("reads", {}) if directory.exists() else {}
