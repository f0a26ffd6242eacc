"""The commands behind dvc.yaml and the Makefile: `python -m score.study.pipeline STEP PROFILE [NOTEBOOK]`."""

import sys
from typing import Any

from score.cache.reads import find_changed_inputs
from score.config import load_profile, resolve_settings
from score.config.profiles import read_builtin_profiles
from score.errors import ScoreError
from score.io.files import write_text
from score.io.hashing import hash_file, hash_values
from score.io.paths import find_project_root, resolve_user_path
from score.io.progress import log_message
from score.io.records import write_record
from score.report.index import write_index
from score.report.latex import escape_latex
from score.study import dependency_log, dvc_file
from score.study.notebooks import get_build_directory, publish_notebooks, run_notebook
from score.study.params import Params, load_params, parse_rows


def configure_pipeline(profile: str) -> None:
    """Write a profile's dvc.yaml for the notebooks in params.yaml. A new notebook has no outputs until it has run."""
    declared_outputs = dvc_file.read_declared_outputs(profile)
    dvc_file.write_pipeline(profile, {name: declared_outputs.get(name, []) for name in load_params(profile).notebooks})


def hash_inputs(profile: str) -> None:
    """Expose to DVC the dependencies that dvc.yaml cannot declare.

    The hashes of the datasets and of the user's methods and weights are written to datasets.json. A notebook whose
    logged inputs have changed loses its .done file, so that DVC executes it again.

    Args:
        profile: The profile's name.
    """
    params = load_params(profile)
    build_directory = get_build_directory(profile)
    hashes = {"datasets": hash_datasets(profile, params), "files": hash_user_files(profile, params)}
    write_record(build_directory / "datasets.json", hashes)
    for name, declared_paths in dvc_file.read_declared_outputs(profile).items():
        if not (find_project_root() / "notebooks" / f"{name}.ipynb").is_file():  # DVC would fail on this dependency
            if name in params.notebooks:
                raise ScoreError(f"There is no notebook {name}. Check its name under notebooks in params.yaml.")
            configure_pipeline(profile)
            raise ScoreError(f"The deleted notebook {name} is now removed from dvc.yaml. Run the same command again.")
        log = dependency_log.read_log(dependency_log.get_log_path(profile, name))
        # An output is undeclared if the pipeline stopped before its `index` stage. DVC checks all others.
        undeclared_outputs = {path: state for path, state in log["wrote"].items() if path not in declared_paths}
        if find_changed_inputs(log["read"] | undeclared_outputs):
            (build_directory / f"{name}.done").unlink(missing_ok=True)


def hash_datasets(profile_name: str, params: Params) -> dict[str, Any]:
    """Return a hash of the images and labels of each of a profile's datasets, by dataset name.

    If the hashes of all absent datasets are recorded, scorecards may replace them, so those hashes are returned.
    """
    from score.cache.image_cache import hash_image_files
    from score.cache.store import Store
    from score.data.loading import PHOTO_TEST_SET_OPTIONS
    from score.data_manager.manager import DataManager
    from score.data_manager.sources import filter_available, is_present
    from score.study.scorecards.dataset_hashes import get_dataset_id, read_dataset_hashes

    profile = load_profile(profile_name)
    data_manager = DataManager(Store())
    settings, _ = resolve_settings(profile, params.settings)
    sources = [source for stream in profile.streams.values() for source in stream]
    # The photo test sets are also optional in a user's profile, which may inherit them from its base.
    sources += [name for name in profile.unseen if name not in PHOTO_TEST_SET_OPTIONS or filter_available([name])]
    if profile_name in read_builtin_profiles():  # only Order-1 is required; the other tables use what is available
        sources = profile.streams["order1"] + filter_available(sources)
    sources = list(dict.fromkeys(sources))

    hashes: dict[str, Any] = {}
    recorded_hashes = read_dataset_hashes()
    absent_ids = {source: get_dataset_id(source, profile, settings) for source in sources if not is_present(source)}
    if recorded_hashes.keys() >= set(absent_ids.values()):
        sources = [source for source in sources if source not in absent_ids]
        for dataset_id in absent_ids.values():
            hashes[recorded_hashes[dataset_id].name] = {"recorded": hash_values(recorded_hashes[dataset_id])}
    datasets = dict(zip(sources, data_manager.open_datasets(sources, profile, settings), strict=True))
    for order, stream in profile.streams.items():
        if stream and all(source in datasets and datasets[source].is_training_only for source in stream):
            raise ScoreError(
                f"streams.{order}={stream} of the profile {profile_name} is all training data, so its tables would be "
                "empty. Add a dataset with test identities to it, or use train with --unseen, and compare."
            )
    for dataset in datasets.values():
        escape_latex(dataset.name)  # raises now rather than after training
        labels = dataset.table.drop(columns="path").to_numpy().tolist()
        image_hashes = hash_image_files(dataset.table.path.tolist(), data_manager.store)
        hashes[dataset.name] = hash_values(image_hashes, labels)
    return hashes


def hash_user_files(profile: str, params: Params) -> dict[str, str]:
    """Return a hash of each of the user's methods, with all the code that it uses, and of each weights file."""
    methods = parse_rows(params.methods)
    ablations = parse_rows(params.ablations, methods)
    hashes = {}
    for row in (*methods.values(), *ablations.values(), {"method": params.rival}):
        if ".py:" in row["method"]:
            from score.cache.fingerprint import Fingerprint
            from score.methods.loader import load_method

            method_spec = load_method(row["method"])
            with method_spec.import_scope.activate():
                hashes[row["method"]] = Fingerprint([method_spec.method_class]).digest
        overrides = load_profile(profile).changes | params.settings | row
        for name, value in overrides.items():
            if name.endswith("weights") and resolve_user_path(value).is_file():
                hashes[value] = hash_file(resolve_user_path(value))
    return hashes


def run_notebook_stage(profile: str, name: str, only: str = "") -> None:
    """Run a notebook's stage. dvc.yaml may be older than params.yaml, and the `index` stage then updates it.

    Args:
        profile: The profile's name.
        name: The notebook's file name, without its suffix.
        only: A value for the notebook's parameter `only`, which restricts it to one method.
    """
    params = load_params(profile)
    declared_outputs = dvc_file.read_declared_outputs(profile)
    if only:  # `make score-row` is not a stage
        run_notebook(profile, name, only)
        write_index(find_project_root() / "figures" / profile)
        return
    if name in declared_outputs and name not in params.notebooks:
        log_message(f"Skipped {name}: params.yaml no longer lists it.")
        dependency_log.create_log(dependency_log.get_log_path(profile, name))
        write_text(get_build_directory(profile) / f"{name}.done", "skipped\n")
    else:
        run_notebook(profile, name)
    for path in declared_outputs.get(name, []):
        if not (find_project_root() / path).exists():  # DVC requires it now, and the `index` stage deletes it
            write_text(find_project_root() / path, "")


def collect_outputs(profile: str, notebooks: list[str]) -> dvc_file.Outputs:
    """Return the files that each notebook wrote when it last ran. Raise if two notebooks wrote the same file."""
    outputs = {}
    writers: dict[str, str] = {}
    for name in notebooks:
        outputs[name] = list(dependency_log.read_log(dependency_log.get_log_path(profile, name))["wrote"])
        for path in outputs[name]:
            if writers.setdefault(path, name) != name:
                (get_build_directory(profile) / f"{writers[path]}.done").unlink()  # its file was overwritten
                raise ScoreError(f"The notebooks {writers[path]} and {name} both write {path}. Rename it in one.")
    return outputs


def finish_pipeline(profile: str) -> None:
    """Make dvc.yaml and the output directory agree with what the notebooks wrote, and write the index page.

    DVC reads dvc.yaml before it runs any stage, so a notebook that is new in params.yaml is executed here.

    Args:
        profile: The profile's name.
    """
    notebooks = load_params(profile).notebooks
    declared_outputs = dvc_file.read_declared_outputs(profile)
    executed_names = []
    for name in notebooks:
        done_path = get_build_directory(profile) / f"{name}.done"
        if name not in declared_outputs or not done_path.exists() or done_path.read_text() == "skipped\n":
            log_message(f"Running {name}, which is new in params.yaml.")
            run_notebook(profile, name)
            executed_names.append(name)

    outputs = collect_outputs(profile, notebooks)
    written_paths = {path for paths in outputs.values() for path in paths}
    for name, declared_paths in declared_outputs.items():
        for path in (find_project_root() / path for path in declared_paths if path not in written_paths):
            # The files of a notebook that is no longer listed are kept, except for empty placeholders.
            if path.exists() and (name in notebooks or not path.stat().st_size):
                path.unlink()
    write_index(find_project_root() / "figures" / profile)
    dvc_file.complete_lock_file(profile, dvc_file.write_pipeline(profile, outputs), executed_names)
    if profile == dvc_file.DEFAULT_PROFILE:
        from score.study.agreement import describe_agreement

        log_message(describe_agreement())


if __name__ == "__main__":
    steps = {
        "datasets": hash_inputs,
        "notebook": run_notebook_stage,
        "index": finish_pipeline,
        "configure": configure_pipeline,
        "publish": publish_notebooks,
    }
    try:
        steps[sys.argv[1]](*sys.argv[2:])  # type: ignore[operator]
    except ScoreError as error:
        sys.exit(f"error: {error}")
    except KeyboardInterrupt:
        sys.exit("Interrupted. The same command continues from what is saved.")
