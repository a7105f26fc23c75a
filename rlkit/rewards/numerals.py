"""Plain numbers as people write them, read and compared exactly and without sympy."""

import re
from fractions import Fraction
from typing import NamedTuple

# A comma separates thousands only before exactly three digits: `17,18` is two numbers.
DECIMAL = r"(?:(?:\d{1,3}(?:,\d{3}(?!\d))++|\d++)(?:\.\d++)?|\.\d++)"
CURRENCY = "[$€£¥₹]"

_NUMBER = re.compile(
    rf"(?P<sign>[-+]?){CURRENCY}? ?(?P<late_sign>-?)(?:(?P<whole>\d+) (?=\d+/))?"
    rf"(?P<top>{DECIMAL}(?:[eE][-+]?\d{{1,3}})?)(?: ?/ ?(?P<bottom>{DECIMAL}))? ?(?P<percent>%?)"
)
_LATEX_FRACTION = re.compile(r"^(-?)\\[dt]?frac\{(-?\d+)\}\{(\d+)\}$")
_MAX_LENGTH = 1000


class Number(NamedTuple):
    value: Fraction
    percent: bool


def read_number(text: str) -> Number | None:
    """Read `18`, `-$1,800.50`, `1 3/4`, `\\frac{3}{4}`, `1e-3` or `25%`; None for anything else."""
    match = _NUMBER.fullmatch(_LATEX_FRACTION.sub(r"\1\2/\3", text)) if len(text) <= _MAX_LENGTH else None
    if match is None:
        return None
    top, bottom = (Fraction(part.replace(",", "")) for part in (match["top"], match["bottom"] or "1"))
    if bottom == 0:
        return None
    negative = (match["sign"] == "-") != (match["late_sign"] == "-")
    size = int(match["whole"] or 0) + top / bottom
    return Number(-size if negative else size, bool(match["percent"]))


def same_number(first: Number, second: Number) -> bool:
    """Equal to six decimals, with `50%` matching both 50 and 0.5, as in math-verify."""
    if _close(first.value, second.value):
        return True
    percent, plain = (first, second) if first.percent else (second, first)
    return first.percent != second.percent and _close(percent.value / 100, plain.value)


def _close(first: Fraction, second: Fraction) -> bool:
    # The relative bound keeps apart tiny numbers, which all round to zero.
    return round(first, 6) == round(second, 6) and abs(first - second) * 1000 <= abs(first)
