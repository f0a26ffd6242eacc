"""Record which cache entries a request needs, so that pruning keeps them, and explain why a stage is retrained."""

from typing import Any

import attrs

from score.cache.keys import drop_neutral_settings
from score.cache.reads import describe_input, find_changed_inputs
from score.cache.versions import find_uncertified_modules
from score.config.settings import EXECUTION_SETTINGS
from score.data.dataset import SYNTHETIC_DATA
from score.io.filenames import STAGE_FILE
from score.io.hashing import hash_values
from score.io.ownership import is_package_module
from score.io.records import read_record, write_record
from score.runs.stage_cache import CacheEntry, StageCache


class RunReferences:
    """The cache's record of one request: a method with its settings and datasets.

    Attributes:
        stage_cache: The run's stages.
        plan: The run.
        path: The record's file. Its name does not depend on the code or on the contents of the data, so it lists the
            stages that the same request used last time.
    """

    def __init__(self, stage_cache: StageCache) -> None:
        plan = stage_cache.plan
        method_class = plan.method.method_class
        settings = {
            name: value for name, value in attrs.asdict(plan.settings).items() if name not in EXECUTION_SETTINGS
        }
        key = hash_values(
            plan.method.origin,
            drop_neutral_settings(settings, method_class),
            drop_neutral_settings(plan.options, method_class),
            [dataset["origin"] for dataset in plan.datasets],
        )
        self.stage_cache = stage_cache
        self.plan = plan
        self.path = plan.store.runs / f"{key}.json"

    def build_record(self) -> dict[str, Any]:
        """Return the key of each stage, and the keys of all stages, images and synthetic datasets that are needed."""
        plan = self.plan
        entries = list(self.stage_cache.iter_entries())
        stage_keys = {str(entry.stage_data.number): entry.directory.name for entry in entries}
        splits = list(plan.tests.values())
        for stage_data in plan.stages:
            splits += stage_data.splits

        required_keys = list(stage_keys.values())
        for entry in entries:
            required_keys += entry.outdated_keys
        if plan.previous_run:
            required_keys += [stage["key"] for stage in plan.previous_run.record["stages"]]
        required_keys += [split.images.key for split in splits]
        required_keys += [
            split.dataset.origin.parts[-3] for split in splits if split.dataset.source_type == SYNTHETIC_DATA
        ]
        return {"method": plan.method.name, "profile": plan.profile.name, "stages": stage_keys, "needs": required_keys}

    def write(self, is_finished: bool) -> None:
        """Write the record.

        Args:
            is_finished: Whether all stages are trained. Until then the record goes to a separate file, so that the
                entries that the request needed last time stay referenced too.
        """
        record = self.build_record()
        pending_path = self.path.with_suffix(".pending.json")
        if not is_finished:
            write_record(pending_path, record)
            return
        if not self.path.exists() or read_record(self.path) != record:
            write_record(self.path, record)
        pending_path.unlink(missing_ok=True)

    def describe_pending_stages(self, missing_entries: list[CacheEntry]) -> str:
        """Return a log line: how many stages will be trained, on which hardware, and why if they are retrained."""
        plan = self.plan
        hardware = plan.runtime.describe(threads=plan.settings.threads)
        summary = f"{plan.method.name}: training {len(missing_entries)} of {len(plan.stages)} stages on {hardware}."
        return f"{summary} {self.explain_retraining(missing_entries[0])}".strip()

    def explain_retraining(self, entry: CacheEntry) -> str:
        """Return a sentence on why a stage is trained again, or "" if this request has not trained it before."""
        previous_key = self.find_previous_key(entry)
        if not previous_key:
            return ""
        directory = self.plan.store.stages / previous_key
        if directory.exists():
            changes = self.list_changes(entry, read_record(directory / STAGE_FILE))
            reason = f"{', '.join(changes[:5]) or 'the stage before it'} changed"
        else:
            reason = "it is no longer in the cache"
        return f"Stage {entry.stage_data.number} is trained again: {reason}."

    def find_previous_key(self, entry: CacheEntry) -> str | None:
        """Return the key under which a stage was last trained, if it was."""
        stage_keys = read_record(self.path).get("stages", {}) if self.path.exists() else {}
        if key := stage_keys.get(str(entry.stage_data.number)):
            return key
        return entry.outdated_keys[-1] if entry.outdated_keys else None

    def list_changes(self, entry: CacheEntry, previous_record: dict[str, Any]) -> list[str]:
        """Return a phrase for each module, input, setting or dataset that differs from a stage's previous record."""
        module_labels = {"__main__": "your notebook or script", "score_user_method": self.plan.method.origin}
        changes = [f"the code in {module_labels.get(name, name)}" for name in self.list_edited_modules(previous_record)]
        changes += [describe_input(name) for name in find_changed_inputs(previous_record["reads"])]
        for name, value in self.stage_cache.get_key_settings(entry.stage_data.number).items():
            if value != previous_record["settings"].get(name):
                changes.append(f"the setting {name}")
        if previous_record["data"] != [split.key for split in entry.stage_data.splits]:
            changes.append("its training data")
        return changes

    def list_edited_modules(self, previous_record: dict[str, Any]) -> list[str]:
        """Return the modules that were edited since a stage's previous record, or the package if they are unknown."""
        code = self.stage_cache.code
        if previous_record["code"] == code.version:
            return []
        if "sources" not in previous_record:
            return ["score"]
        current_hashes = code.source_hashes | code.user_hashes
        previous_hashes = previous_record["sources"] | previous_record["modules"]
        module_names = current_hashes | previous_hashes
        edited = [name for name in module_names if current_hashes.get(name) != previous_hashes.get(name)]
        # An edit that has been certified is the cause only if there is no other.
        uncertified = find_uncertified_modules(code.source_hashes)
        likely_causes = [name for name in edited if name in uncertified or not is_package_module(name)]
        return likely_causes or edited or ["score"]
