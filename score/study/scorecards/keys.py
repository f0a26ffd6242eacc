"""A scorecard's key, which can be computed without the datasets from the hashes that are recorded for them."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from score.cache.keys import get_code_version, get_key_settings
from score.cache.reads import hash_user_modules
from score.cache.versions import get_version
from score.data_manager.dataset_split import SplitHashes
from score.data_manager.manager import DataManager
from score.data_manager.sources import as_source_list, is_present
from score.io.hashing import hash_values
from score.methods.registry import get_builtin_name
from score.runs.plan import resolve_request
from score.similarity.postprocessing import Postprocessing
from score.study.scorecards.dataset_hashes import (
    DatasetHashes,
    get_dataset_id,
    read_dataset_hashes,
)


@dataclass(frozen=True)
class ScorecardRequest:
    """All that a run's scores depend on, except the inputs that a user's code reads, which are checked afterward.

    Attributes:
        method_names: The names under which a run of the method can be recorded.
        stage_settings: For each stage, the settings in its cache key.
        stage_data: For each stage, the keys of its training sets.
        datasets: The stream and then the unseen sets, by their IDs in `HASHES_FILE`.
        key: The hash of all this and of the code's versions.
        absent_datasets: The names of the datasets that are not on this machine.
        module_files: The files of the user's modules that the method has loaded.
        code_version: The version of the code that trains the method.
        postprocessing: The evaluation options.
    """

    method_names: set[str]
    stage_settings: list[dict[str, Any]]
    stage_data: list[list[str]]
    datasets: dict[str, DatasetHashes]
    key: str
    absent_datasets: list[str]
    module_files: list[str]
    code_version: str
    postprocessing: Postprocessing


def describe_request(request: Mapping[str, Any], data_manager: DataManager) -> ScorecardRequest:
    """Determine which scorecard answers a request. No image is decoded.

    Args:
        request: The keyword arguments of `score.train`.
        data_manager: Opens the datasets that are present. For the others, the recorded hashes are used.

    Returns:
        What the scorecard must contain, and its key.

    Raises:
        ScoreError: If a dataset is neither present nor recorded.
    """
    overrides = dict(request)
    data = overrides.pop("data", None)
    unseen = as_source_list(overrides.pop("unseen", ()))
    requested_method = overrides.pop("method", None)
    profile_name = overrides.pop("profile")
    method, profile, settings, options = resolve_request(requested_method, profile_name, overrides)
    stream = as_source_list(profile.streams[settings.order] if data is None else data)

    sources = {get_dataset_id(source, profile, settings): source for source in (*stream, *unseen)}
    known_hashes = read_dataset_hashes()
    absent_ids = [
        dataset_id for dataset_id in sources if dataset_id in known_hashes and not is_present(sources[dataset_id])
    ]
    present_ids = [dataset_id for dataset_id in sources if dataset_id not in absent_ids]
    present_sources = [sources[dataset_id] for dataset_id in present_ids]
    present_datasets = data_manager.open_datasets(present_sources, profile, settings)
    for dataset_id, dataset in zip(present_ids, present_datasets, strict=True):
        train_hashes = data_manager.get_split(dataset, True, settings.size).hashes
        test_hashes = data_manager.get_split(dataset, False, settings.size).hashes
        known_hashes[dataset_id] = DatasetHashes(dataset.name, train_hashes, test_hashes)
    datasets = {dataset_id: known_hashes[dataset_id] for dataset_id in sources}

    num_training_sets = len(stream) if settings.epochs else 0
    training_sets = [hashes.train for hashes in datasets.values()][:num_training_sets]
    if method.method_class.joint or not training_sets:
        stages = [sorted(training_sets, key=SplitHashes.get_content_hash)]
    else:
        stages = [[training_set] for training_set in training_sets]
    decoding = settings.size, get_version("decoding")
    stage_data = []
    stage_settings = []
    for stage_number, stage in enumerate(stages, 1):
        stage_data.append([training_set.get_key(*decoding) for training_set in stage])
        stage_settings.append(get_key_settings(method.method_class, settings, options, stage_number))
    code_version = get_code_version(method, settings).version
    postprocessing = Postprocessing(settings.rerank, settings.camera_centering)
    key = hash_values(
        list(zip(stage_settings, stage_data, strict=True)),
        code_version,
        [(hashes.name, hashes.test.get_key(*decoding)) for hashes in datasets.values()],
        get_version("cross-model-evaluation"),
        *postprocessing.list_enabled_options(),
    )
    absent_datasets = [datasets[dataset_id].name for dataset_id in absent_ids]
    method_names = {method.name, method.method_class.__name__, get_builtin_name(method.method_class) or method.name}
    with method.import_scope.activate():
        module_files = [] if get_builtin_name(method.method_class) else list(hash_user_modules())
    return ScorecardRequest(
        method_names,
        stage_settings,
        stage_data,
        datasets,
        key,
        absent_datasets,
        module_files,
        code_version,
        postprocessing,
    )
