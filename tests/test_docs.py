"""The docs' links resolve, and their tables match their data files."""

import re
from pathlib import Path

import nbformat
import pytest

from benchmarks.docs import update_tables

ROOT = Path(__file__).parents[1]
DOCS = sorted(ROOT.glob("docs/*.md"))
FIGURE_INDEXES = [
    ROOT / "figures" / profile / "README.md" for profile in ("demo", "photo", "photo-swapped", "photo-vit")
]
PAGES = [*DOCS, *sorted(ROOT.glob("*.md")), ROOT / "data/README.md", *FIGURE_INDEXES]
NOTEBOOKS = sorted(ROOT.glob("notebooks/*.ipynb"))


def read_prose(path):
    if path.suffix == ".md":
        return re.sub(r"```.*?```", "", path.read_text(), flags=re.DOTALL)
    return "\n".join(cell.source for cell in nbformat.read(path, 4).cells if cell.cell_type == "markdown")


def list_anchors(path):
    headings = re.findall(r"^#+ (.*)", read_prose(path), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def test_links_resolve_to_files_and_headings_under_the_jupyter_root():
    assert "--ServerApp.root_dir=. " in (ROOT / "Makefile").read_text()
    broken_links, link_count = [], 0
    for page in PAGES + NOTEBOOKS:
        for path, anchor in re.findall(r"\]\((?!https?:)([^)#\s]*)#?([^)\s]*)\)", read_prose(page)):
            link_count += 1
            target = (page.parent / path).resolve() if path else page
            is_served = target.exists() and target.is_relative_to(ROOT)
            if not is_served or (anchor and anchor not in list_anchors(target)):
                broken_links.append(f"{page.name}: {path}#{anchor}")
    assert link_count > 100
    assert not broken_links


def test_pages_referenced_in_the_code_exist():
    pages = {name for path in ROOT.glob("score/**/*.py") for name in re.findall(r"docs/\w+\.md", path.read_text())}
    assert pages
    assert [name for name in pages if not (ROOT / name).exists()] == []


@pytest.mark.parametrize("page", [ROOT / "README.md", *DOCS], ids=lambda page: page.name)
def test_generated_tables_are_up_to_date(page):
    assert update_tables(page.read_text()) == page.read_text(), "Run make docs."


@pytest.mark.parametrize("notebook", NOTEBOOKS, ids=lambda notebook: notebook.stem)
def test_notebook_ends_with_markdown_and_has_no_absolute_path(notebook):
    last_cell = nbformat.read(notebook, 4).cells[-1]
    assert last_cell.cell_type == "markdown" or "text/markdown" in last_cell.outputs[-1].data
    assert not re.search(r"[\s\"'](/home|/work|/tmp|/root|/Users)/", notebook.read_text())
