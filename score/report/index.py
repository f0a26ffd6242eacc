"""Write an index page of a directory's tables and figures, and a LaTeX document of its tables."""

from pathlib import Path

from score.io.files import write_text

LATEX_PREAMBLE = r"""\documentclass{article}
\usepackage[margin=15mm]{geometry}
\usepackage{booktabs,graphicx}
\begin{document}"""


def write_index(directory: Path) -> None:
    """Write README.md and tables.tex for the files named table_* and figure_* in `directory`."""
    paragraphs = [
        f"# Tables and figures: {directory.name}",
        "Numbered as in SCORE's paper. Best in bold, second underlined. `make reproduce` writes this page.",
    ]
    for path in sorted(directory.glob("table_*.md")):
        links = f"[CSV]({path.stem}.csv), [LaTeX]({path.stem}.tex)"
        paragraphs += [f"## {path.stem}", path.read_text(encoding="utf-8").strip(), links]
    for path in sorted(directory.glob("figure_*.png")):
        paragraphs += [f"## {path.stem}", f"![{path.stem}]({path.name})", f"[PDF]({path.stem}.pdf)"]
    write_text(directory / "README.md", "\n\n".join(paragraphs) + "\n")

    input_commands = [rf"\input{{{path.name}}}\clearpage" for path in sorted(directory.glob("table_*.tex"))]
    write_text(directory / "tables.tex", "\n".join([LATEX_PREAMBLE, *input_commands, r"\end{document}", ""]))
