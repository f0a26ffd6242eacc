"""Report the cache's disk usage, and delete the entries that no run refers to."""

import re
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from score.cache.store import Store
from score.errors import ScoreError
from score.io.files import TEMPORARY_NAME, list_abandoned_writes, list_files, remove_path
from score.io.records import read_record

KEY_PATTERN = "[0-9a-f]{20}"
ENTRY_PATTERNS = {
    "stages": ("", rf"(encoder|unfused|state|maps)\.safetensors|stage\.json|scores/{KEY_PATTERN}\.json"),
    "resume": (r"\.safetensors", ""),
    "images": (r"(\.hashes)?\.npy", ""),
    "synthetic": ("", r"synthetic-\w+/(manifest\.csv|images/\d{5}\.bmp)"),
    "runs": (r"(\.pending)?\.json", ""),
}
"""For each subdirectory of the cache: the pattern that follows the key in an entry's name, and that of its files."""


def format_size(paths: Sequence[Path]) -> str:
    """Return the total size of files and directories in megabytes, right-aligned."""
    num_bytes = 0
    for path in paths:
        num_bytes += sum(file.stat().st_size for file in list_files(path) if file.is_file())
    return f"{num_bytes / 1e6:>10,.1f} MB"


def get_entry_key(entry: Path) -> str:
    return entry.name.partition(".")[0]


def is_cache_entry(entry: Path) -> bool:
    """Return whether the cache provably created `entry`: its name and all files in it match `ENTRY_PATTERNS`."""
    suffix_pattern, content_pattern = ENTRY_PATTERNS[entry.parent.name]
    if entry.is_symlink() or not re.fullmatch(KEY_PATTERN + suffix_pattern, entry.name):
        return False
    for file in list_files(entry):
        relative_path = file.relative_to(entry)
        is_temporary = any(TEMPORARY_NAME.fullmatch(part) for part in relative_path.parts)
        is_ignored = is_temporary or relative_path.name in ("", ".DS_Store")  # the entry itself, or macOS metadata
        if file.is_file() and not is_ignored and not re.fullmatch(content_pattern, str(relative_path)):
            return False
    return True


def is_unlocked(entry: Path, store: Store) -> bool:
    """Return whether no process holds the lock of `entry`."""
    try:
        with FileLock(store.locks / get_entry_key(entry), timeout=0):
            return True
    except Timeout:
        return False


def list_entries(*directories: Path) -> list[Path]:
    """Return the cache entries in those of `directories` that exist."""
    entries = []
    for directory in directories:
        if directory.is_dir():
            entries += [entry for entry in sorted(directory.iterdir()) if is_cache_entry(entry)]
    return entries


def read_references(store: Store) -> dict[Path, dict[str, Any]]:
    """Return each run's record of its `method`, its `profile` and the keys that it `needs`, by the record's path."""
    return {path: read_record(path) for path in list_entries(store.runs)}


def find_unreferenced(entries: list[Path], store: Store, forgotten_runs: list[Path]) -> list[Path]:
    """Return the unlocked `entries` that no run currently refers to, ignoring the records `forgotten_runs`."""
    referenced_keys = set()
    for path, record in read_references(store).items():
        if path not in forgotten_runs:
            referenced_keys.update(record["needs"])
    return [entry for entry in entries if get_entry_key(entry) not in referenced_keys and is_unlocked(entry, store)]


def print_usage(
    store: Store, references: dict[Path, dict[str, Any]], directories: Sequence[Path], entries: list[Path]
) -> None:
    """Print the size of `entries` by profile and method, then by directory."""
    print(f"{store.root}\n\nRuns, with the stages and images that they need (some are shared):")
    records_by_group = defaultdict(list)
    for record in references.values():
        records_by_group[record["profile"], record["method"]].append(record)
    for profile, method in sorted(records_by_group):
        records = records_by_group[profile, method]
        referenced_keys = set()
        for record in records:
            referenced_keys.update(record["needs"])
        group_entries = [entry for entry in entries if get_entry_key(entry) in referenced_keys]
        print(f"{format_size(group_entries)}  {len(records):>3} x {profile} {method}")

    print("\nDirectories:")
    for directory in directories:
        directory_entries = [entry for entry in entries if entry.parent == directory]
        num_foreign_paths = len(list(directory.glob("[!.]*"))) - len(directory_entries)
        line = f"{format_size(directory_entries)}  {len(directory_entries):>3} in {directory.name}"
        if num_foreign_paths:
            line += f", and {num_foreign_paths} that the cache did not create and never deletes"
        print(line)


def ask_confirmation() -> bool:
    """Ask whether to delete. The end of input counts as no."""
    try:
        return input("Delete these? [y/N] ").strip().lower() in ("y", "yes")
    except EOFError:
        return False


def inspect_store(
    root: Path | None, prune: bool = False, skip_confirmation: bool = False, forget: Sequence[str] = ()
) -> None:
    """Print the cache's disk usage, and optionally delete the entries that no run refers to.

    Args:
        root: The cache directory, or None for data/store.
        prune: Whether to list those entries and delete them after confirmation.
        skip_confirmation: Whether to delete without asking.
        forget: Names of methods or profiles. Their runs' references are ignored, and deleted with `prune`.
    """
    store = Store(root)
    if not store.locks.is_dir():
        raise ScoreError(f"There is no cache at {store.root}. Set --store to a directory that a run has used.")
    directories = (store.stages, store.checkpoints, store.images, store.synthetic)
    references = read_references(store)
    entries = list_entries(*directories)
    print_usage(store, references, directories, entries)

    known_names: set[str] = set()
    forgotten_runs = []
    for path, record in references.items():
        known_names.update((record["method"], record["profile"]))
        if record["method"] in forget or record["profile"] in forget:
            forgotten_runs.append(path)
    for name in forget:
        if name not in known_names:
            raise ScoreError(f"--forget {name}: no run has that method or profile. Use a name from the list above.")

    unreferenced_entries = find_unreferenced(entries, store, forgotten_runs)
    print(f"{format_size(unreferenced_entries)}  {len(unreferenced_entries):>3} that no run refers to")
    abandoned_writes = []
    for directory in (*directories, store.runs, store.digests, *store.stages.glob("[!.]*/scores")):
        abandoned_writes += list_abandoned_writes(directory)
    if abandoned_writes:
        print(f"{format_size(abandoned_writes)}  {len(abandoned_writes):>3} left by killed processes")
    if not prune or not (unreferenced_entries or forgotten_runs or abandoned_writes):
        return
    print("\nTo delete:")
    for entry in forgotten_runs + unreferenced_entries + abandoned_writes:
        print(f"{format_size([entry])}  {entry.relative_to(store.root)}")
    if not (skip_confirmation or ask_confirmation()):
        print("Nothing was deleted.")
        return

    for path in abandoned_writes:
        remove_path(path)
    # Check the references again, since a run may have started during the prompt.
    for entry in forgotten_runs + find_unreferenced(unreferenced_entries, store, forgotten_runs):
        # Rename first, so that an interruption never leaves a partly deleted stage under its key.
        remove_path(entry.rename(entry.with_name(f".partial-pruned-{entry.name}")))
    print("Deleted.")
