"""Check that runs differ only in what a comparison measures: the method and its settings, or on one side the seed."""

from collections.abc import Iterator, Mapping
from itertools import combinations
from typing import Any

from score.cache.reads import describe_input
from score.errors import ScoreError
from score.methods.registry import METHODS
from score.runs.records import DatasetRecord
from score.runs.results import Run

SELECTION_SETTINGS = ("max_people", "cuhk03_boxes", "validation", "split_seed")
"""The settings that select a dataset's rows."""


def get_datasets(run: Run) -> dict[str, DatasetRecord]:
    return {dataset["name"]: dataset for dataset in run.record["datasets"]}


def list_trained_datasets(run: Run) -> list[str]:
    return [dataset["name"] for dataset in run.record["datasets"] if dataset["learned_at"]]


def list_code_versions(run: Run) -> list[str]:
    return [stage["code"] for stage in run.record["stages"]]


def describe_pair(first: Run, second: Run) -> str:
    """Name two runs for a message. The directory of an unsaved run is only a cache key, so the method is added."""
    return " and ".join(f"{run.name} with seed {run.settings['seed']} ({run.directory})" for run in (first, second))


def list_changed_keys(first: Mapping[str, Any], second: Mapping[str, Any]) -> list[str]:
    """Return the keys that both mappings have, with different values."""
    return [key for key in first if key in second and first[key] != second[key]]


def iter_seed_differences(first: Run, second: Run) -> Iterator[str]:
    """Yield a phrase for each difference in how two runs were trained, other than the seed and the data's contents."""
    if first.name != second.name:
        yield f"method: {first.name!r} and {second.name!r}"
    if first.postprocessing != second.postprocessing:
        yield f"their evaluation options: {first.postprocessing} and {second.postprocessing}"
    if list_trained_datasets(first) != list_trained_datasets(second):
        yield f"their training datasets: {list_trained_datasets(first)} and {list_trained_datasets(second)}"
    if len(first.record["stages"]) != len(second.record["stages"]):
        yield f"the number of stages: {len(first.record['stages'])} and {len(second.record['stages'])}"
    if list_code_versions(first) != list_code_versions(second):
        yield f"the version of the code that trained {first.name}"
    # A stage records the settings that it used, with a weights file's hash, even if a continuation changed them.
    for first_stage, second_stage in zip(first.record["stages"], second.record["stages"], strict=False):
        for name in first_stage["settings"] | second_stage["settings"]:
            values = [stage["settings"].get(name, "its neutral value") for stage in (first_stage, second_stage)]
            if name != "seed" and values[0] != values[1]:
                yield f"{name}: {values[0]!r} and {values[1]!r}"
        for name in list_changed_keys(first_stage.get("reads", {}), second_stage.get("reads", {})):
            yield f"{describe_input(name)}, which is an input of the method's code"


def check_seed_runs(runs: list[Run], parameter: str) -> None:
    """Raise unless `runs`, which were given as `parameter` of `compare`, were trained alike with distinct seeds."""
    for first, second in combinations(runs, 2):
        if difference := next(iter_seed_differences(first, second), None):
            raise ScoreError(
                f"The runs given as `{parameter}` differ in {difference}. They are {describe_pair(first, second)}. "
                "Give runs that differ only in their seeds."
            )
    seeds = [run.settings["seed"] for run in runs]
    if len(set(seeds)) < len(seeds):
        raise ScoreError(
            f"The runs given as `{parameter}` have the same seed twice (seeds {seeds}), which would underestimate "
            "the variance. Give one run per seed."
        )


def find_label_difference(first: Run, second: Run, name: str) -> str | None:
    """Return a phrase for how the recorded test rows of the dataset `name` differ, if both runs have them."""
    if first.splits is None or second.splits is None:
        return None
    tables = [splits[splits.dataset == name].sort_values("path") for splits in (first.splits, second.splits)]
    if tables[0].empty or tables[1].empty:
        return None
    for split, plural in [("query", "queries"), ("gallery", "galleries")]:
        paths = [table.path[table.split == split].tolist() for table in tables]
        if paths[0] != paths[1]:
            return f"different {plural} ({len(paths[0]):,} and {len(paths[1]):,} images)"
    for column in ("person", "camera", "outfit"):
        if tables[0][column].tolist() != tables[1][column].tolist():
            return f"different {column} labels"
    return None


def find_test_difference(first: Run, second: Run, name: str) -> str | None:
    """Return a phrase for how two runs' test sets of the dataset `name` differ, or None if they do not."""
    hashes = [get_datasets(run)[name]["test"] for run in (first, second)]
    if hashes[0] and hashes[0] == hashes[1]:
        return None
    if difference := find_label_difference(first, second, name):
        return difference
    cameras = [set(run.scores("last").query("dataset == @name").cameras.dropna()) for run in (first, second)]
    if all(cameras) and cameras[0] != cameras[1]:
        return f"camera labels for {cameras[0].pop()} and for {cameras[1].pop()} of the images"
    if not all(hashes):  # a dataset that was added in format 1 has none
        return None
    return "different contents or labels of the query or gallery images"


def iter_data_differences(first: Run, second: Run) -> Iterator[str]:
    """Yield a phrase for each difference in two runs' data. The order and the lists of unseen sets may differ."""
    trained_names = [sorted(list_trained_datasets(run)) for run in (first, second)]
    if trained_names[0] != trained_names[1]:
        yield f"were trained on different datasets: {trained_names[0]} and {trained_names[1]}"
    first_datasets, second_datasets = get_datasets(first), get_datasets(second)
    for name in filter(second_datasets.__contains__, first_datasets):
        if difference := find_test_difference(first, second, name):
            yield f"were tested on different versions of {name}, with {difference}"
        if "train" in list_changed_keys(first_datasets[name], second_datasets[name]):
            yield f"were trained on different images or labels of {name}"

    # Without the datasets' own hashes, the stages' keys show a difference. A run with epochs=0 has none.
    keys = [sorted(key for stage in run.record["stages"] for key in stage["data"]) for run in (first, second)]
    needs_keys = not has_training_hashes(first) or not has_training_hashes(second)
    if needs_keys and has_comparable_keys([first, second]) and all(keys) and keys[0] != keys[1]:
        yield "were trained on different images or labels, or on images that were decoded by different code"


def has_format_1_dataset(run: Run) -> bool:
    """Return whether a run continues one of format 1, whose hashes and keys can no longer be computed."""
    return any(dataset["protocols"] and not dataset["test"] for dataset in run.record["datasets"])


def has_comparable_keys(runs: list[Run]) -> bool:
    """Return whether equal training sets have equal keys in these runs. The keys depend on the input size."""
    input_sizes = {(run.settings["height"], run.settings["width"]) for run in runs}
    return len(input_sizes) == 1 and not any(map(has_format_1_dataset, runs))


def has_training_hashes(run: Run) -> bool:
    """Return whether a run records the hash of every training set that it used."""
    datasets = get_datasets(run)
    return not run.settings["epochs"] or all("train" in datasets[name] for name in list_trained_datasets(run))


def check_same_data(runs: list[Run]) -> None:
    """Raise unless all runs were trained on the same data, and the test sets that they share are the same."""
    for first, second in combinations(runs, 2):
        if difference := next(iter_data_differences(first, second), None):
            changed_settings = "".join(
                f" They have {name}={first.settings[name]} and {name}={second.settings[name]}."
                for name in list_changed_keys(first.settings, second.settings)
                if name in SELECTION_SETTINGS
            )
            raise ScoreError(
                f"The runs {describe_pair(first, second)} {difference}.{changed_settings} "
                "Train both on the same datasets and splits."
            )


def check_same_evaluation(runs: list[Run]) -> None:
    """Raise if the runs record different versions of the code that computed their scores."""
    for first, second in combinations(runs, 2):
        versions = [run.record.get("evaluation_code", {}) for run in (first, second)]
        if components := list_changed_keys(*versions):
            raise ScoreError(
                f"The runs {describe_pair(first, second)} were scored by different versions of the {components[0]} "
                "code. Repeat the command that trained the earlier one; unchanged stages are read from the cache."
            )


def is_edited_method(first: Run, second: Run) -> bool:
    """Return whether two runs have one method and different code. A backbone's code is part of the version."""
    has_same_backbone = all(first.settings[name] == second.settings[name] for name in ("backbone", "weights"))
    has_same_code = set(list_code_versions(first)) == set(list_code_versions(second))
    return first.name == second.name and has_same_backbone and not has_same_code


def check_same_builtin_code(first: Run, second: Run) -> None:
    """Raise if two runs of a built-in method, without any code of the user's, were trained by different versions."""
    has_user_code = any(stage.get("modules") for run in (first, second) for stage in run.record["stages"])
    if is_edited_method(first, second) and first.name in METHODS and not has_user_code:
        raise ScoreError(
            f"The runs {describe_pair(first, second)} were trained by different versions of the package's code for "
            f"{first.name}. Train the earlier one again. To measure an edit, make it in a subclass."
        )


def build_code_notes(method_runs: list[Run], baseline_runs: list[Run]) -> list[str]:
    """Return a sentence for a method that is compared with its earlier self, and for what could not be checked."""
    runs = method_runs + baseline_runs
    notes = []
    if is_edited_method(method_runs[0], baseline_runs[0]):
        notes.append(f"The two sides were trained by different versions of the code of {runs[0].name}.")
    unchecked = []
    if not all("evaluation_code" in run.record for run in runs):
        unchecked.append("the version of the evaluation code")
    if any(map(has_format_1_dataset, runs)):
        unchecked.append("the contents of the test images")
    if not all(map(has_training_hashes, runs)) and not has_comparable_keys(runs):
        unchecked.append("the contents of the training images")
    if unchecked:
        notes.append(f"Not checked, because a run of an earlier release does not record it: {', '.join(unchecked)}.")
    return notes
