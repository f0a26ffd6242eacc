"""Execute notebooks with papermill, and publish their outputs into notebooks/."""

import logging
import os
import sys
from pathlib import Path
from typing import Any

from score.config.profiles import read_builtin_profiles
from score.errors import ScoreError
from score.io.files import write_text
from score.io.notebook_images import EMBED_KEY, link_images
from score.io.paths import find_project_root
from score.io.progress import log_message
from score.study import dependency_log

PAPER_ONLY_NOTEBOOKS = ("02_method", "03_first_table", "11_score_plus")
"""Notebooks on SCORE itself, which a user's own study skips."""
IMAGE_NOTEBOOKS = ("01_data", "07_features", "12_your_data", "14_explorer")
"""Notebooks that show images of the profile's datasets, and of no other unless a further parameter is set."""
EVIDENCE_NOTEBOOK, EVIDENCE_PROFILE = "16_evidence", "photo-vit"
"""This notebook is published with real results. It needs only the scorecards, and shows no image."""


def get_build_directory(profile: str) -> Path:
    """Return the directory of a profile's executed notebooks, dependency logs and .done files."""
    return find_project_root() / "build" / profile


def run_notebook(profile: str, name: str, only: str = "") -> None:
    """Execute a notebook into the build directory. Its .done file, which DVC requires, is written only on success.

    Args:
        profile: The profile's name.
        name: The notebook's file name, without its suffix.
        only: A value for the notebook's parameter `only`, which restricts it to one method.
    """
    stem = f"{name}_only" if only else name
    done_path = get_build_directory(profile) / f"{stem}.done"
    log_path = dependency_log.get_log_path(profile, stem)
    done_path.unlink(missing_ok=True)
    dependency_log.create_log(log_path)

    if name in PAPER_ONLY_NOTEBOOKS and profile not in read_builtin_profiles() and not only:
        log_message(f"Skipped {name}: it is about SCORE itself.")
    else:
        parameters = {"profile": profile}
        if only:
            parameters["only"] = only
        source_path = find_project_root() / "notebooks" / f"{name}.ipynb"
        execute_notebook(source_path, done_path.with_suffix(".ipynb"), parameters, log_path)
    write_text(done_path, f"{name}\n")


def execute_notebook(source_path: Path, output_path: Path, parameters: dict[str, str], log_path: Path) -> None:
    """Execute a notebook with papermill.

    Args:
        source_path: The notebook.
        output_path: Where to write the executed copy.
        parameters: The values that override its parameters cell.
        log_path: Its dependency log.

    Raises:
        ScoreError: Unless every cell runs without an error.
    """
    import papermill
    from traitlets.config import Config

    if not source_path.is_file():
        raise ScoreError(f"There is no notebook {source_path}. Check its name under notebooks in params.yaml.")
    output_path.parent.mkdir(parents=True, exist_ok=True)
    logging.getLogger("papermill").addHandler(logging.NullHandler())  # or it prints every line a second time

    # The kernel must import the `score` that DVC has hashed, whatever else is installed.
    import_paths = [str(find_project_root())]
    if os.environ.get("PYTHONPATH"):
        import_paths.append(os.environ["PYTHONPATH"])
    os.environ["PYTHONPATH"] = os.pathsep.join(import_paths)
    os.environ[dependency_log.LOG_PATH_VARIABLE] = str(log_path)

    options: dict[str, Any] = {"progress_bar": False, "stderr_file": sys.stderr, "request_save_on_cell_execute": False}
    # Outputs can show real people, and any user of this machine could listen to the kernel's port.
    options["config"] = Config(KernelManager={"transport_encryption": "auto"})
    name = source_path.stem
    try:
        notebook = papermill.execute_notebook(source_path, output_path, parameters, cwd=source_path.parent, **options)
    except papermill.PapermillExecutionError as error:
        location = f"{name} failed in cell [{error.exec_count}]; see {output_path.relative_to(find_project_root())}"
        raise ScoreError(f"{location}\n{error.ename}: {error.evalue or error.source}") from error
    except RuntimeError as error:  # the kernel died
        raise ScoreError(f"{name} did not finish. Run the same command to resume. The cause: {error}") from error
    for cell in notebook.cells:
        has_error = any(output.output_type == "error" for output in cell.get("outputs", []))
        if has_error or cell.metadata.papermill.status != "completed":
            raise ScoreError(f"See {output_path}: {name} stopped before its last cell.")


def publish_notebooks(profile: str, pattern: str = "*") -> None:
    """Execute notebooks and copy their outputs into notebooks/.

    Args:
        profile: A synthetic profile: demo or smoke. Under demo, `EVIDENCE_NOTEBOOK` uses `EVIDENCE_PROFILE`.
        pattern: A glob pattern for the notebooks' names, without their suffix.
    """
    if profile not in ("demo", "smoke"):
        raise ScoreError(
            f"profile={profile} cannot be published, because its outputs can show real people. Use demo or smoke."
        )
    for path in sorted((find_project_root() / "notebooks").glob(f"{pattern}.ipynb")):
        notebook_profile = EVIDENCE_PROFILE if (profile, path.stem) == ("demo", EVIDENCE_NOTEBOOK) else profile
        run_notebook(notebook_profile, path.stem)
        copy_outputs(get_build_directory(notebook_profile) / path.name, path)


def shows_only_drawings(path: Path) -> bool:
    """Return whether a notebook's images are known to be synthetic when its profile is."""
    import papermill

    if path.stem not in IMAGE_NOTEBOOKS:
        return False
    parameters = papermill.inspect_notebook(path)
    return all(name == "profile" or parameter["default"] in ('""', "''") for name, parameter in parameters.items())


def copy_outputs(executed_path: Path, path: Path) -> None:
    """Copy an executed notebook's outputs to its source, with links in place of images that can show real people."""
    import nbformat

    notebook = nbformat.read(path, 4)
    executed_cells = {cell.id: cell for cell in nbformat.read(executed_path, 4).cells}
    is_synthetic = shows_only_drawings(path)
    code_cells = [cell for cell in notebook.cells if cell.cell_type == "code"]
    for execution_count, cell in enumerate(code_cells, 1):
        cell.execution_count = execution_count
        cell.outputs = [output for output in executed_cells[cell.id].outputs if is_persistent_output(output)]
        for output in cell.outputs:
            if "execution_count" in output:
                output.execution_count = execution_count
            if "data" in output:
                if is_synthetic and "image/png" in output.data:
                    output.metadata[EMBED_KEY] = True
                output["data"] = link_images(output.data, output.metadata, path.parent)
    write_text(path, nbformat.writes(notebook) + "\n")


def is_persistent_output(output: Any) -> bool:
    """Return whether a cell's output is worth committing, which stderr and widgets are not."""
    is_widget = any("widget-view" in mime_type for mime_type in output.get("data", ()))
    return output.get("name") != "stderr" and not is_widget
