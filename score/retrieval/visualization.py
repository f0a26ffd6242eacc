"""Contact sheets: rows of captioned images."""

import textwrap
from collections.abc import Collection, Iterable, Mapping, Sequence
from pathlib import Path

import pandas as pd
from PIL import Image, ImageDraw

from score.data.decoding import MEMBER_SEPARATOR
from score.embedder import ImageInput, to_pil_image

# Sizes in pixels.
WIDTH = 64
HEIGHT = 128
GAP = 8
CAPTION_HEIGHT = 16

FRAME_COLORS = {True: "#0072B2", False: "#D55E00"}
"""Blue for a correct match, and orange for an incorrect one."""
MAX_ROWS = 50
MAX_COLUMNS = 20

Tile = tuple[ImageInput, str, bool | None]
"""An image, its caption, and whether it is a correct match. With None, it gets no frame."""


def create_placeholder(name: str) -> Image.Image:
    """Draw a gray tile with the name of an image that cannot be shown."""
    placeholder = Image.new("RGB", (WIDTH, HEIGHT), "#dddddd")
    ImageDraw.Draw(placeholder).text((3, 3), textwrap.fill(Path(name).name, 10), "black", font_size=10)
    return placeholder


def create_thumbnail(image: ImageInput) -> Image.Image:
    """Resize an image to one tile. A file that does not exist becomes a placeholder."""
    if isinstance(image, str) and not Path(image.partition(MEMBER_SEPARATOR)[0]).is_file():
        return create_placeholder(image)
    return to_pil_image(image).resize((WIDTH, HEIGHT), Image.Resampling.BICUBIC)


def draw_contact_sheet(rows: Iterable[Sequence[Tile]], titles: Sequence[str] = ()) -> Image.Image:
    """Draw a grid of captioned thumbnails.

    Args:
        rows: The tiles of each row.
        titles: An optional title to the left of each row.

    Returns:
        An RGB image.
    """
    rows = list(rows)
    cell_width = WIDTH + GAP
    cell_height = HEIGHT + CAPTION_HEIGHT + GAP
    left_margin = GAP + 9 * max(map(len, titles), default=0)
    num_columns = max(map(len, rows))
    sheet = Image.new("RGB", (left_margin + cell_width * num_columns, cell_height * len(rows) + GAP), "white")
    draw = ImageDraw.Draw(sheet)

    for row_index, title in enumerate(titles):
        center_y = GAP + cell_height * row_index + HEIGHT / 2
        draw.text((left_margin - GAP, center_y), title, "black", anchor="rm", font_size=12)
    for row_index, row in enumerate(rows):
        for column_index, (image, caption, is_correct) in enumerate(row):
            x = left_margin + cell_width * column_index
            y = GAP + cell_height * row_index
            if is_correct is not None:
                draw.rectangle((x - 3, y - 3, x + WIDTH + 2, y + HEIGHT + 2), FRAME_COLORS[is_correct])
            sheet.paste(create_thumbnail(image), (x, y))
            draw.text((x + WIDTH / 2, y + HEIGHT + 4), caption, "black", anchor="ma", font_size=11)
    return sheet


def draw_match_sheet(
    matches: pd.DataFrame,
    images_by_name: Mapping[str, ImageInput] | None = None,
    unavailable_names: Collection[str] = (),
) -> Image.Image:
    """Draw each query with its matches and their similarities, up to `MAX_ROWS` queries and `MAX_COLUMNS` matches.

    Args:
        matches: The result of `score.search`.
        images_by_name: The in-memory images. Any other name is read as a path.
        unavailable_names: The matches to draw as placeholders, such as paths that now hold another image.

    Returns:
        An RGB image with one row per query.
    """
    images_by_name = images_by_name or {}
    rows = []
    for query_name in matches["query"].unique()[:MAX_ROWS]:
        query_matches = matches[matches["query"] == query_name][:MAX_COLUMNS]
        tiles: list[Tile] = [(images_by_name.get(query_name, query_name), "query", None)]
        for match_name, similarity in zip(query_matches.match, query_matches.similarity, strict=True):
            is_available = match_name not in unavailable_names
            image = images_by_name.get(match_name, match_name) if is_available else create_placeholder(match_name)
            tiles.append((image, f"{similarity:.2f}", None))
        rows.append(tiles)
    return draw_contact_sheet(rows)
