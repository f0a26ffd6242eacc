"""The matplotlib style of all figures, and each method's color."""

from collections.abc import Iterable
from itertools import cycle
from typing import Any

from score.runs.display_names import get_method_label

OKABE_ITO = ["#0072B2", "#E69F00", "#009E73", "#D55E00", "#CC79A7", "#56B4E9", "#000000", "#999999"]
BLUE, ORANGE, GREEN, VERMILION, PINK, SKY, BLACK, GRAY = OKABE_ITO
MARKERS = "os^DvPX*"

METHOD_COLORS = {"joint": BLACK, "sft": GRAY, "score": VERMILION, "score-released": ORANGE, "score-plus": BLUE}
"""The fixed colors of the reference methods and of SCORE's variants, which most figures emphasize."""
OTHER_COLORS = [GREEN, PINK, SKY, "#332288", "#999933", "#882255", "#44AA99"]
"""The rest of Okabe and Ito's palette, then Paul Tol's."""


def get_line_styles(labels: Iterable[str]) -> dict[str, dict[str, Any]]:
    """Assign a color and a marker to each line of one figure.

    Args:
        labels: The labels of the lines. They may repeat.

    Returns:
        The keyword arguments `color` and `marker` of `Axes.plot`, by label.
    """
    fixed_colors = {get_method_label(method): color for method, color in METHOD_COLORS.items()}
    other_colors = cycle(OTHER_COLORS)
    other_markers = cycle(MARKERS[1:6])
    styles = {}
    for label in dict.fromkeys(labels):
        if label in fixed_colors:
            styles[label] = {"color": fixed_colors[label], "marker": "o"}
        else:
            styles[label] = {"color": next(other_colors), "marker": next(other_markers)}
    return styles


def use_style() -> None:
    """Set matplotlib's global `rcParams`."""
    import matplotlib
    from cycler import cycler

    matplotlib.rcParams.update(
        {
            "font.family": "DejaVu Sans",
            "font.size": 9,
            "figure.dpi": 100,
            "savefig.dpi": 150,
            "figure.constrained_layout.use": True,
            "axes.prop_cycle": cycler(color=OKABE_ITO),
            "axes.titlesize": "medium",
            "axes.spines.top": False,
            "axes.spines.right": False,
            "legend.frameon": False,
            "pdf.fonttype": 42,
            "text.parse_math": False,  # a dataset's name is plain text, even if it contains $
        }
    )
