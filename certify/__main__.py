"""Run the probe under the last certified commit and under the working tree, and write score/numerics.lock."""

import argparse
import io
import json
import os
import subprocess
import sys
import tarfile
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch

from certify.gpu_code import find_gpu_edits
from certify.inputs import write_inputs
from certify.verdicts import Results, find_changed_components
from score.cache.syntax import find_import_closure
from score.cache.versions import LOCK_PATH, ROOT_MODULES, TRAINING_ROOT, hash_component, read_lock, write_lock
from score.methods.registry import METHODS
from score.source_snapshot import PACKAGE_DIRECTORY, read_sources

PROJECT_ROOT = PACKAGE_DIRECTORY.parent
PRINT_COMPONENTS = """
import json
from score.cache.versions import ROOT_MODULES, SOURCES_AT_IMPORT as sources, get_certified_version, hash_component
entries = {name: [hash_component(name, sources), get_certified_version(name, sources)] for name in ROOT_MODULES}
print(json.dumps(entries))
"""


def run_python(checkout: Path, *arguments: str | Path, can_compile: bool = False) -> str:
    """Run Python with the `score` of `checkout`, on one thread, and return its standard output."""
    variables = {"OMP_NUM_THREADS": "1", "TORCHDYNAMO_DISABLE": str(int(not can_compile)), "SCORE_RESUME_SECONDS": "0"}
    environment = os.environ | variables | {"PYTHONPATH": str(checkout)}
    process = subprocess.run(
        [sys.executable, *arguments], cwd=checkout, env=environment, capture_output=True, text=True
    )
    if process.returncode:
        sys.exit(f"{process.stderr[-3000:]}\nerror: the probe failed under {checkout}. The lock file is unchanged.")
    return process.stdout


def export_certified_commit(directory: Path) -> None:
    """Write the package as of the last commit that changed the lock file into `directory`."""
    log_command = ["git", "log", "-1", "--format=%h", "--", LOCK_PATH]
    commit = subprocess.check_output(log_command, cwd=PROJECT_ROOT, text=True).strip()  # type: ignore[arg-type]
    print(f"Comparing the working tree with commit {commit}.")
    archive = subprocess.check_output(["git", "archive", commit, "score"], cwd=PROJECT_ROOT)
    with tarfile.open(fileobj=io.BytesIO(archive)) as tar:
        tar.extractall(directory, filter="data")


def run_probes(checkouts: list[Path], devices: list[str], work_directory: Path) -> list[Results]:
    """Run certify/probe.py under each checkout on each device, all in parallel, and return each checkout's results."""
    write_inputs(work_directory / "inputs")

    def run_probe(index: int, device: str) -> Results:
        output_path = work_directory / f"{index}-{device}.json"
        probe_path = Path(__file__).with_name("probe.py")
        arguments: list[str | Path] = [probe_path, work_directory / "inputs", output_path, device, *METHODS]
        run_python(checkouts[index], *arguments, can_compile=device == "cuda")  # on a CPU it would double the time
        return json.loads(output_path.read_bytes())

    with ThreadPoolExecutor(len(checkouts) * len(devices)) as pool:
        futures = [[pool.submit(run_probe, index, device) for device in devices] for index in range(len(checkouts))]
    return [{case: result for future in row for case, result in future.result().items()} for row in futures]


def find_unchecked_components(reference: dict[str, bytes], current: dict[str, bytes]) -> dict[str, str]:
    """Return, with the reason, each component that can import GPU code which was edited."""
    reasons = {}
    for location, module in find_gpu_edits(reference, current).items():
        for component, root_modules in ROOT_MODULES.items():
            is_imported = any(module in find_import_closure(root_modules, side) for side in (reference, current))
            if is_imported and (TRAINING_ROOT in root_modules or component.endswith("evaluation")):
                reasons[component] = f"{location} acts on a GPU and there is none here to check it on"
    return reasons


def certify(reference_checkout: Path, work_directory: Path) -> None:
    """Compare the working tree with `reference_checkout`, and write the lock file."""
    sources = read_sources(PACKAGE_DIRECTORY)
    previous_components = json.loads(run_python(reference_checkout, "-c", PRINT_COMPONENTS))
    devices = ["cpu", "cuda"] if torch.cuda.is_available() else ["cpu"]
    reference, current = run_probes([reference_checkout, PROJECT_ROOT], devices, work_directory)
    if errors := [f"{case}: {result['error']}" for case, result in current.items() if "error" in result]:
        sys.exit("\n".join([*errors, "error: these runs failed under the working tree. The lock file is unchanged."]))

    reasons = find_changed_components(reference, current)
    if "cuda" not in devices:
        reasons = find_unchecked_components(read_sources(reference_checkout / "score"), sources) | reasons
    versions, changed_count = {}, 0
    for component in ROOT_MODULES:
        source_hash = hash_component(component, sources)
        previous_hash, versions[component] = previous_components.get(component, (None, None))
        reason = reasons.get(component) if previous_hash else "it is new"
        if reason and source_hash != previous_hash:
            print(f"{component} gets a new version: {reason}.")
            versions[component] = source_hash
            changed_count += 1
    write_lock(versions, sources)
    print(f"{len(versions) - changed_count} of {len(versions)} components are bitwise equal over {len(current)} cases.")
    print(f"Commit {LOCK_PATH.relative_to(PROJECT_ROOT)} together with the code.")


def main() -> None:
    parser = argparse.ArgumentParser("python -m certify", description=__doc__)
    parser.add_argument("--reference", type=Path, metavar="DIR", help="a certified checkout, for a machine without git")
    reference_checkout = parser.parse_args().reference
    sources, lock = read_sources(PACKAGE_DIRECTORY), read_lock()
    is_certified = all(lock.get(name, {}).get("hash") == hash_component(name, sources) for name in ROOT_MODULES)
    if is_certified and not torch.cuda.is_available():
        print("The lock file lists the working tree already.")
        return
    with tempfile.TemporaryDirectory() as temporary_directory:
        if not reference_checkout:
            reference_checkout = Path(temporary_directory, "reference")
            export_certified_commit(reference_checkout)
        certify(reference_checkout.absolute(), Path(temporary_directory))


if __name__ == "__main__":
    main()
