"""Make a Jupyter kernel send links in place of images, so that no editor can save an image of a person for git."""

import os
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

from score.io.notebook_images import EMBED_KEY, Bundle, link_images

EMBED_VARIABLE = "SCORE_EMBED_IMAGES"
"""The environment variable with which a user declares that the kernel's images may be committed."""
MAX_HEAT_MAP_SIZE = 30
"""A color mesh with more rows and more columns than this counts as an image."""


def mark_plot(figure: Any) -> tuple[Bundle, dict[str, bool]]:
    """Return the MIME bundle and metadata that IPython adds to a matplotlib figure: `EMBED_KEY` if it has no raster."""
    from matplotlib.collections import PolyQuadMesh, QuadMesh
    from matplotlib.image import AxesImage, BboxImage, FigureImage

    def is_raster(artist: Any) -> bool:
        if isinstance(artist, QuadMesh | PolyQuadMesh):  # a heat map or a color bar, unless it is large
            coordinates: Any = artist.get_coordinates()  # [rows + 1, columns + 1, 2]
            return min(coordinates.shape[:2]) > MAX_HEAT_MAP_SIZE + 1
        return isinstance(artist, AxesImage | BboxImage | FigureImage)

    return {}, {} if figure.findobj(is_raster) else {EMBED_KEY: True}


def wrap_publisher(publish: Callable[..., Any], notebook_directory: Path) -> Callable[..., Any]:
    """Return a function that calls `publish(data, metadata, ...)` with links in place of the images in `data`."""

    def publish_with_links(data: Bundle, metadata: dict[str, Any] | None = None, *args: Any, **kwargs: Any) -> Any:
        if os.environ.get(EMBED_VARIABLE) == "1":
            metadata = (metadata or {}) | {EMBED_KEY: True}
        return publish(link_images(data, metadata, notebook_directory), metadata, *args, **kwargs)

    return publish_with_links


def install_display_hooks() -> None:
    """Hook the outputs of this process, if it is a Jupyter kernel that was started in a git repository or a project."""
    shell: Any = sys.modules["IPython"].get_ipython() if "IPython" in sys.modules else None
    if not hasattr(shell, "kernel"):
        return
    notebook_directory = Path(shell.starting_dir)
    directories = [notebook_directory, *notebook_directory.parents]
    if not any((directory / name).exists() for directory in directories for name in (".git", "dvc.yaml")):
        return
    shell.display_formatter.mimebundle_formatter.for_type_by_name("matplotlib.figure", "Figure", mark_plot)
    if "SCORE_PIPELINE" not in os.environ:  # the pipeline's executed notebooks are in build/, which git ignores
        shell.display_pub.publish = wrap_publisher(shell.display_pub.publish, notebook_directory)
        shell.displayhook.write_format_data = wrap_publisher(shell.displayhook.write_format_data, notebook_directory)
