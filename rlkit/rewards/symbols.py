"""One spelling for what can be written in several ways: Unicode maths as LaTeX, and LaTeX's text as plain text."""

import re
import unicodedata
from typing import Literal

TEXT_COMMAND = r"\\(?:text(?:bf|rm|it|tt|sf)?|math(?:rm|bf|it)|mbox) *+\{([^{}]*+)\}"
# The letters whose capital is no Latin one.
GREEK = {"\u03b3": "gamma", "δ": "delta", "θ": "theta", "λ": "lambda", "ξ": "xi", "π": "pi", "\u03c3": "sigma"}
GREEK |= {"φ": "phi", "ψ": "psi", "ω": "omega"}
_COMMANDS = {
    **GREEK,
    **{letter.upper(): name.capitalize() for letter, name in GREEK.items()},
    **{"∞": "infty", "≤": "le", "≥": "ge", "≠": "neq", "÷": "div", "∈": "in", "∅": "emptyset"},
    **{"\u222a": "cup", "∩": "cap", "⟨": "langle", "⟩": "rangle"},
    **{"⌊": "lfloor", "⌋": "rfloor", "⌈": "lceil", "⌉": "rceil"},
}
_SPELLINGS = str.maketrans(
    {symbol: f"\\{name} " for symbol, name in _COMMANDS.items()}
    | {"\u2212": "-", "\u2044": "/", "\u2215": "/", "\u2217": "*", "⩽": "\\le ", "⩾": "\\ge "}
)
_NUMBER_SET = re.compile("[\u2115\u2124\u211a\u211d\u2102]")
_RAISED = re.compile("[⁺⁻⁰¹²³⁴⁵⁶⁷⁸⁹ⁿˣ]++")
_LOWERED = re.compile("[₊₋₀-₉ₙᵢₖ]++")
_FRACTION = re.compile("[¼-¾⅐-⅞]")
_THIN_THOUSANDS = re.compile(r"(?<=\d)[\u00a0\u2009\u202f](?=\d{3}(?!\d))")
_DASH = re.compile(r"[\u2010-\u2013](?=\d)")
_BRACKETED = r"\(((?:[^()]|\([^()]{0,200}+\)){1,200}+)\)"
_ROOT = re.compile(rf"([√∛∜]) ?(?:{_BRACKETED}|\{{([^{{}}]{{1,200}}+)\}}|(\d++(?:\.\d++)?|[^\W\d_]))")
_NOT_ASCII = re.compile(r".?[^\x00-\x7f]{1,1000}+")
_INDEX = {"√": "", "∛": "[3]", "∜": "[4]"}


def as_latex(text: str) -> str:
    """Turn `5√2`, `x²`, `1½` and `101₂` into LaTeX, and wide or styled letters and digits into plain ones."""
    if text.isascii():
        return text
    text = _RAISED.sub(lambda power: f"^{{{power[0]}}}", _THIN_THOUSANDS.sub("", text))
    text = _LOWERED.sub(lambda index: f"_{{{index[0]}}}", text)
    text = _NUMBER_SET.sub(lambda letter: f"\\mathbb{{{letter[0]}}}", text)
    text = _FRACTION.sub(lambda part: "\\frac{" + standard_form(part[0]).replace("\u2044", "}{") + "}", text)
    text = _DASH.sub("-", standard_form(text.replace("º", "°")))
    for _ in range(3):  # A root can stand inside another.
        text = _ROOT.sub(lambda root: f"\\sqrt{_INDEX[root[1]]}{{{root[root.lastindex or 0]}}}", text)
    return text.translate(_SPELLINGS)


def standard_form(text: str, form: Literal["NFC", "NFKC"] = "NFKC") -> str:
    """Unicode's normal form. It is made piece by piece, since Python sorts a run of accents in quadratic time."""
    return _NOT_ASCII.sub(lambda piece: unicodedata.normalize(form, piece[0]), text)
