"""Save a run to a directory, without overwriting a user's file or the only copy of a model."""

import shutil
from contextlib import ExitStack
from pathlib import Path

import yaml

from score.errors import ScoreError
from score.io.csv_io import format_csv
from score.io.filenames import ENCODER_FILE, MAPS_FILE, QUERIES_FILE, RUN_FILE, SPLITS_FILE, STATE_FILE
from score.io.files import atomic_write
from score.io.hashing import hash_file, hash_values
from score.io.records import write_record
from score.runs.records import read_run_record
from score.runs.results import Run

RUN_FILES = (
    RUN_FILE,
    "results.csv",
    "losses.csv",
    "settings.yaml",
    SPLITS_FILE,
    QUERIES_FILE,
    ENCODER_FILE,
    STATE_FILE,
    MAPS_FILE,
)
BACKUP_DIRECTORY = "replaced"


def verify_checksums(run: Run) -> dict[str, str]:
    """Return the hashes of a run's weights files by name, and raise if its record lists other ones."""
    checksums = {name: hash_file(run.directory / name) for name in (ENCODER_FILE, STATE_FILE)}
    if checksums != run.record.get("checksums", checksums):
        raise ScoreError(
            f"The weights in {run.directory} do not belong to its {RUN_FILE}: their checksums differ. "
            "Save that run again."
        )
    return checksums


def check_run_directory(output_directory: Path) -> None:
    """Raise if saving a run to `output_directory` would fail, or would overwrite a file that is not a run's."""
    ancestors = (output_directory, *output_directory.absolute().parents)
    existing_path = next(path for path in ancestors if path.exists())
    if existing_path.is_file():
        raise ScoreError(
            f"out={output_directory} cannot be created, because {existing_path} is a file. Choose another directory."
        )
    existing_names = [name for name in RUN_FILES if (output_directory / name).exists()]
    if existing_names:
        try:
            read_run_record(output_directory / RUN_FILE)
        except (ScoreError, OSError) as error:
            raise ScoreError(
                f"out={output_directory} is not a run directory and already has {existing_names[0]}. "
                "Choose another directory."
            ) from error


def back_up_existing_run(output_directory: Path, new_paths: dict[str, Path]) -> None:
    """Copy the run in `output_directory` to a subdirectory, if saving would change or remove any of its files.

    Args:
        output_directory: The directory that is being saved to.
        new_paths: The temporary path of each new file, by its final name.
    """
    old_hashes = {name: hash_file(output_directory / name) for name in RUN_FILES if (output_directory / name).exists()}
    if all(name in new_paths and hash_file(new_paths[name]) == old_hash for name, old_hash in old_hashes.items()):
        return
    backup_directory = output_directory / BACKUP_DIRECTORY / hash_values(old_hashes)[:8]
    if not backup_directory.exists():
        with atomic_write(backup_directory) as temporary_directory:
            temporary_directory.mkdir()
            for name in old_hashes:
                shutil.copy2(output_directory / name, temporary_directory / name)


def save_run(run: Run, output_directory: Path) -> None:
    """Write a run's tables, weights, settings and record to `output_directory`."""
    check_run_directory(output_directory)
    tables = {"results.csv": run.results.astype({"queries": "Int64", "unmatched": "Int64"}), "losses.csv": run.losses}
    if run.splits is not None:
        tables[SPLITS_FILE] = run.splits
    if run.evaluator or (run.directory / QUERIES_FILE).exists():
        tables[QUERIES_FILE] = run.queries
    weights_names = [name for name in (ENCODER_FILE, STATE_FILE, MAPS_FILE) if (run.directory / name).exists()]

    # All files are written before any is renamed into place. They are renamed in reverse order, so run.json is first.
    with ExitStack() as exit_stack:
        new_paths = {}
        for name in (*tables, *weights_names, "settings.yaml", RUN_FILE):
            new_paths[name] = exit_stack.enter_context(atomic_write(output_directory / name))
        for name, table in tables.items():
            new_paths[name].write_text(format_csv(table), encoding="utf-8")
        for name in weights_names:
            shutil.copyfile(run.directory / name, new_paths[name])
        new_paths["settings.yaml"].write_text(yaml.safe_dump(run.settings, sort_keys=False), encoding="utf-8")
        write_record(new_paths[RUN_FILE], {**run.record, "checksums": verify_checksums(run)})
        back_up_existing_run(output_directory, new_paths)
    for name in set(RUN_FILES) - set(new_paths):  # files of the replaced run, which have just been backed up
        (output_directory / name).unlink(missing_ok=True)
