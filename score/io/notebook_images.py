"""Keep images, which can show real people, out of notebook files: replace them with links into an ignored directory.

As a script, this file is the git clean filter that `make` configures. So it imports only the standard library, and it
runs on any system's Python 3.
"""

from __future__ import annotations

import base64
import hashlib
import json
import re
import subprocess
import sys
from pathlib import Path
from typing import Any

IMAGE_DIRECTORY = "notebook_images"
"""The directory of the linked files, beside the notebook. A Jupyter server does not serve hidden directories."""
EMBED_KEY = "score_embed"
"""An output whose metadata has this key keeps its images."""
DATA_URI = re.compile(r"data:((?:image|video)/[\w.+-]+);base64,\s*([\w+/=]+(?:\\?\n[\w+/=]+)*)")
CONFLICT_MARKER = re.compile(rb"^(<{7}|={7}|>{7})", re.MULTILINE)

Bundle = dict[str, Any]
"""An output's representations by MIME type."""


def write_image(contents: bytes, mime_type: str, notebook_directory: Path) -> str:
    """Write an image to `IMAGE_DIRECTORY` under the hash of its contents, and return its URL from the notebook."""
    directory = notebook_directory / IMAGE_DIRECTORY
    directory.mkdir(exist_ok=True)
    (directory / ".gitignore").write_text("*\n")
    suffix = mime_type.partition("/")[2].partition("+")[0]
    filename = f"{hashlib.sha256(contents).hexdigest()[:20]}.{suffix}"
    (directory / filename).write_bytes(contents)
    return f"{IMAGE_DIRECTORY}/{filename}"


def link_images(bundle: Bundle, metadata: dict[str, Any] | None, notebook_directory: Path) -> Bundle:
    """Move the images of one output to files.

    Args:
        bundle: The output's data, as a kernel or a notebook file has it.
        metadata: The output's metadata.
        notebook_directory: The directory of the notebook.

    Returns:
        The data with a link in place of each image and data URI. With `EMBED_KEY` in `metadata`, `bundle` itself.
    """
    if (metadata or {}).get(EMBED_KEY):
        return bundle

    def link_data_uri(match: re.Match[str]) -> str:
        return write_image(base64.b64decode(match[2] + "=="), match[1], notebook_directory)

    linked_bundle = {}
    image_urls = []
    for mime_type, original_value in bundle.items():
        is_multiline = isinstance(original_value, list) and not mime_type.endswith("json")
        value = "".join(original_value) if is_multiline else original_value
        if mime_type.startswith(("image/", "video/", "application/pdf")):
            if isinstance(value, str):
                value = value.encode() if mime_type == "image/svg+xml" else base64.b64decode(value)
            image_urls.append(write_image(value, mime_type, notebook_directory))
        elif isinstance(value, str):
            linked_bundle[mime_type] = DATA_URI.sub(link_data_uri, value) if DATA_URI.search(value) else original_value
        elif DATA_URI.search(json_text := json.dumps(value, default=str)):
            linked_bundle[mime_type] = json.loads(DATA_URI.sub(link_data_uri, json_text))
        else:
            linked_bundle[mime_type] = value
    if image_urls:  # they are formats of one image
        url = next((url for url in image_urls if url.endswith(".png")), image_urls[0])
        linked_bundle.setdefault("text/html", f'<img src="{url}" alt="This image is stored outside git: {url}">')
    return linked_bundle


def list_rich_outputs(notebook: dict[str, Any]) -> list[dict[str, Any]]:
    """Return a notebook's outputs that have a MIME bundle."""
    return [output for cell in notebook.get("cells", []) for output in cell.get("outputs", []) if "data" in output]


def parse_notebook(contents: bytes) -> dict[str, Any] | None:
    """Return the notebook in `contents`, or None if that is not JSON with the list `cells` of nbformat 4."""
    try:
        notebook = json.loads(contents)
    except ValueError:
        return None
    return notebook if isinstance(notebook, dict) and isinstance(notebook.get("cells"), list) else None


def clean_notebook(contents: bytes, path: Path) -> bytes:
    """Return the version of a notebook file that git may store.

    Args:
        contents: The file's contents.
        path: Its path from the repository's root, which is the working directory.

    Returns:
        The notebook with links in place of its images, and without saved widget state, which can hold images too.
        What git's index already has is kept. If nothing needs to change, the result is `contents`.

    Raises:
        SystemExit: If `contents` is not a notebook, so that its images cannot be found. Git then stages nothing.
    """
    staged_contents = subprocess.run(["git", "show", f":0:{path}"], capture_output=True).stdout
    if contents == staged_contents or not contents.strip():
        return contents
    notebook = parse_notebook(contents)
    if notebook is None and CONFLICT_MARKER.search(contents):
        sys.exit(
            f"error: {path} has conflict markers, so its images, which can show people, cannot be filtered. Resolve "
            "the conflict in an editor or with `git checkout --ours` or `--theirs`, or run `git merge --abort`."
        )
    if notebook is None:
        sys.exit(
            f"error: {path} is not a JSON notebook of nbformat 4, so its images, which can show people, cannot be "
            "filtered. Repair the file, or save it again in Jupyter."
        )

    staged_notebook = parse_notebook(staged_contents) or {}
    staged_bundles = [output["data"] for output in list_rich_outputs(staged_notebook)]
    for output in list_rich_outputs(notebook):
        if output["data"] not in staged_bundles:
            output["data"] = link_images(output["data"], output.get("metadata"), path.parent)
    if notebook.get("metadata", {}).get("widgets") != staged_notebook.get("metadata", {}).get("widgets"):
        notebook.get("metadata", {}).pop("widgets", None)
    if notebook == json.loads(contents):
        return contents
    print(f"{path}: git gets links in place of its new images; see docs/studies.md.", file=sys.stderr)
    return (json.dumps(notebook, indent=1, ensure_ascii=False) + "\n").encode()


if __name__ == "__main__":
    sys.stdout.buffer.write(clean_notebook(sys.stdin.buffer.read(), Path(sys.argv[1])))
