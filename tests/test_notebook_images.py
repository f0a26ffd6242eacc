"""No image of a person reaches git through a notebook's outputs: neither from a kernel, nor from `make notebooks`."""

import base64
import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import nbformat
import pytest
from helpers import edit_file
from nbclient import NotebookClient
from nbformat.v4 import new_code_cell, new_notebook, new_output

from score.io.notebook_images import EMBED_KEY, IMAGE_DIRECTORY, link_images
from score.study.notebooks import copy_outputs

ROOT = Path(__file__).parents[1]
IMAGE = base64.b64encode(b"the pixels of a person").decode()
METADATA = {"kernelspec": {"name": "python3", "display_name": "Python 3", "language": "python"}}
SETUP_SOURCE = """
import base64, io, os, threading
import matplotlib.pyplot as plt, numpy as np
from IPython.display import HTML, Image as FileImage, display
from PIL import Image
import score

pixels = np.random.default_rng(0).integers(0, 256, (128, 64, 3), dtype=np.uint8)
Image.fromarray(pixels).save(buffer := io.BytesIO(), "png")
encoded = base64.b64encode(buffer.getvalue()).decode()
"""
LINKED_SOURCES = [
    "Image.fromarray(pixels)",
    "display(FileImage(buffer.getvalue()))",
    "display({'image/png': encoded}, raw=True)",
    "HTML(f'<img src=\"data:image/png;base64,{encoded}\">')",
    "thread = threading.Thread(target=display, args=[Image.fromarray(pixels)]); thread.start(); thread.join()",
    "plt.imshow(pixels);",
    "plt.figure().figimage(pixels); plt.plot([1, 2]);",
    "plt.pcolormesh(pixels[..., 0]);",
]
EMBEDDED_SOURCES = [
    "plt.plot([1, 2]);",
    "plt.colorbar(plt.pcolormesh(np.eye(5)));",
    "os.environ['SCORE_EMBED_IMAGES'] = '1'; Image.fromarray(pixels)",
]


def run_git(directory, *arguments):
    return subprocess.run(["git", *arguments], cwd=directory, check=True, capture_output=True, text=True).stdout


def create_image_cell(image=IMAGE, metadata=None):
    return new_code_cell("image", outputs=[new_output("display_data", {"image/png": image}, metadata=metadata or {})])


def test_kernel_links_images_and_embeds_plots_without_any_git_configuration(tmp_path, monkeypatch):
    run_git(tmp_path, "init")
    monkeypatch.setenv("PYTHONPATH", str(ROOT))
    for variable in ("SCORE_PIPELINE", "MPLBACKEND"):
        monkeypatch.delenv(variable, raising=False)
    notebook = new_notebook(cells=[*map(new_code_cell, [SETUP_SOURCE, *LINKED_SOURCES, *EMBEDDED_SOURCES])])
    NotebookClient(notebook, kernel_name="python3", resources={"metadata": {"path": tmp_path}}).execute()

    for cell in notebook.cells[1:]:
        (output,) = cell.outputs
        if cell.source in EMBEDDED_SOURCES:
            assert "image/png" in output.data and output.metadata[EMBED_KEY], cell.source
        else:
            assert len(json.dumps(output)) < 500, cell.source
            assert (tmp_path / output.data["text/html"].split('"')[1]).read_bytes().startswith(b"\x89PNG")
    assert run_git(tmp_path, "status", "--porcelain") == ""


@pytest.mark.parametrize(
    "bundle",
    [
        {"image/jpeg": [IMAGE[:8] + "\n", IMAGE[8:]], "text/plain": ["a\n", "b"]},
        {"image/svg+xml": "the pixels of a person"},
        {"text/markdown": ["A person:\n", f"![](data:image/jpeg;base64,{IMAGE})"]},
        {"application/vnd.plotly.v1+json": {"data": [{"source": f"data:image/png;base64,{IMAGE}"}]}},
    ],
)
def test_link_images_moves_each_encoding_to_a_file(bundle, tmp_path):
    linked_bundle = link_images(bundle, None, tmp_path)
    (path,) = (tmp_path / IMAGE_DIRECTORY).glob("[!.]*")
    assert path.read_bytes() == b"the pixels of a person"
    assert f"{IMAGE_DIRECTORY}/{path.name}" in str(linked_bundle)
    assert IMAGE[8:] not in str(linked_bundle) and "pixels" not in str(linked_bundle)
    assert link_images(linked_bundle, None, tmp_path) == linked_bundle


@pytest.fixture
def notebook_path(tmp_path):
    """A committed notebook with one image, in a repository in which `make` has since configured the filter."""
    for name in ("Makefile", ".python-version", ".gitattributes", "score/io/notebook_images.py"):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(ROOT / name, tmp_path / name)
    path = tmp_path / "a user's notebook.ipynb"
    nbformat.write(new_notebook(cells=[create_image_cell("Y29tbWl0dGVk")]), path)
    for arguments in ("init", "config user.name user", "config user.email user@example.org", "add .", "commit -m 1"):
        run_git(tmp_path, *arguments.split())
    command = ["make", "install", f"BIN={Path(sys.executable).parent}", "INSTALLED="]
    subprocess.run(command, cwd=tmp_path, env=os.environ | {"MAKEFLAGS": ""}, check=True)
    return path


def assert_staging_fails(path, expected_message):
    contents = path.read_bytes()
    process = subprocess.run(["git", "add", "."], cwd=path.parent, capture_output=True, text=True)
    assert process.returncode != 0
    assert f"{path.name} {expected_message}" in process.stderr
    assert IMAGE not in run_git(path.parent, "diff", "--cached")
    assert path.read_bytes() == contents


@pytest.mark.parametrize("remedy", ["merge --abort", "checkout --ours ."])
def test_filter_refuses_a_notebook_with_conflict_markers(remedy, notebook_path, tmp_path):
    notebook = nbformat.read(notebook_path, 4)
    for branch in ("theirs", "ours"):
        run_git(tmp_path, "checkout", "-b", branch, "HEAD~" if branch == "ours" else "HEAD")
        notebook.cells[0].source = branch
        nbformat.write(notebook, notebook_path)
        run_git(tmp_path, "commit", "-am", branch)
    assert subprocess.run(["git", "merge", "theirs"], cwd=tmp_path, capture_output=True).returncode == 1
    edit_file(notebook_path, "Y29tbWl0dGVk", IMAGE)

    assert_staging_fails(notebook_path, "has conflict markers")
    assert run_git(tmp_path, "status", "--porcelain").startswith("UU")
    run_git(tmp_path, *remedy.split())
    run_git(tmp_path, "add", ".")
    assert json.loads(run_git(tmp_path, "show", f":{notebook_path.name}"))["cells"][0]["source"] == ["ours"]


@pytest.mark.parametrize("template", ['{"cells": [%s', '{"worksheets": [{"cells": [%s]}], "nbformat": 3}', "[%s]"])
def test_filter_refuses_a_file_that_is_not_a_notebook(template, notebook_path):
    notebook_path.write_text(template % json.dumps(create_image_cell()))
    assert_staging_fails(notebook_path, "is not a JSON notebook")


def test_make_configures_a_filter_that_stages_only_committed_and_marked_images(notebook_path, tmp_path):
    path, notebook = notebook_path, nbformat.read(notebook_path, 4)
    notebook.cells += [create_image_cell("cGxvdA==", {EMBED_KEY: True}), create_image_cell()]
    notebook.metadata["widgets"] = {"state": IMAGE}
    nbformat.write(notebook, path)
    run_git(tmp_path, "add", ".")
    staged_text = run_git(tmp_path, "show", f":{path.name}")
    assert [image in staged_text for image in ("Y29tbWl0dGVk", "cGxvdA==", IMAGE)] == [True, True, False]
    assert IMAGE_DIRECTORY not in run_git(tmp_path, "ls-files").replace("notebook_images.py", "")
    assert nbformat.read(path, 4) == notebook
    path.touch()
    assert run_git(tmp_path, "diff") == ""


@pytest.mark.parametrize(
    ("name", "data", "is_embedded"),
    [("12_your_data", '""', True), ("12_your_data", '"data/raw/site"', False), ("17_mine", '""', False)],
)
def test_publishing_embeds_only_images_that_are_known_to_be_synthetic(name, data, is_embedded, tmp_path):
    parameters_cell = new_code_cell(f'profile = "demo"\ndata = {data}', metadata={"tags": ["parameters"]})
    path = tmp_path / f"{name}.ipynb"
    nbformat.write(new_notebook(cells=[parameters_cell, create_image_cell()], metadata=METADATA), path)
    copy_outputs(path, path)
    assert (IMAGE in path.read_text()) == is_embedded
