"""Escape a user's text for pdflatex, using no LaTeX package."""

import unicodedata

from pylatexenc.latexencode import UnicodeToLatexEncoder

from score.errors import ScoreError

SUPPORTED_CHARACTERS = frozenset("ΑΒΓΔΕΖΗΘΙΚΛΜΝΞΟΠΡΣΤΥΦΧΨΩαβγδεζηθικλμνξοπρςστυφχψωßøØæÆœŒłŁı×≤≥−–—‘’“”°·")
"""The non-ASCII characters that are passed to pylatexenc. It knows many more, but its macros for those often need a
package or another font encoding than OT1, as for Cyrillic, and it does not report which."""
DOT_BELOW = "\u0323"
"""A combining accent that pylatexenc has no rule for."""
SUPPORTED_ACCENTS = frozenset("\u0300\u0301\u0302\u0303\u0304\u0306\u0307\u0308\u030a\u030b\u030c\u0327") | {DOT_BELOW}
"""The combining accents that OT1 has."""
OVERRIDES = {
    "|": r"\textbar{}",  # OT1 prints a bare | as a dash
    "[": "{[}",  # at the start of a table row, [ and * would be arguments of the preceding \\
    "]": "{]}",
    "*": "{*}",
    "\n": " ",  # a blank line is an error in a caption
    "\t": " ",
    "±": r"$\pm$",  # the built-in tables use these three, and math fonts are scalable in every TeX installation
    "→": r"$\rightarrow$",
    "†": r"$\dagger$",
}

TEXT_ENCODER = UnicodeToLatexEncoder(replacement_latex_protection="braces-after-macro")
ACCENT_ENCODER = UnicodeToLatexEncoder(conversion_rules=["unicode-xml"], replacement_latex_protection="none")
"""Only this rule set has the combining accents."""


def escape_latex(text: str) -> str:
    """Convert plain text to LaTeX that is valid in a table cell and in a caption.

    Args:
        text: The text. No character in it is interpreted as markup.

    Returns:
        ASCII LaTeX source.

    Raises:
        ScoreError: If pdflatex cannot typeset one of the characters without a package.
    """
    pieces: list[str] = []
    # Decomposing covers letters that pylatexenc has no rule for, such as ǎ and ễ.
    for character in unicodedata.normalize("NFKD", text):
        if character in SUPPORTED_ACCENTS and pieces:
            accent_macro = r"\d" if character == DOT_BELOW else ACCENT_ENCODER.unicode_to_latex(character)
            pieces[-1] = f"{accent_macro}{{{pieces[-1]}}}"
        elif character in OVERRIDES:
            pieces.append(OVERRIDES[character])
        elif " " <= character <= "~" or character in SUPPORTED_CHARACTERS:
            pieces.append(TEXT_ENCODER.unicode_to_latex(character))
        else:
            raise ScoreError(f"LaTeX cannot typeset {character!r} in {text!r}. Use a name in Latin or Greek letters.")
    return "".join(pieces)
