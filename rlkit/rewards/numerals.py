"""Plain numbers as people write them, read and compared exactly and without sympy."""

import re
from fractions import Fraction
from typing import NamedTuple

# A comma separates thousands only before exactly three digits: `17,18` is two numbers, and so is `0,125`.
DECIMAL = r"(?:(?:[1-9]\d{0,2}(?:,\d{3}(?!\d))++|\d++)(?:\.\d++)?|\.\d++)"
CURRENCY = "[$€£¥₹]"
TIMES_TEN = r" *+(?:\\times|\\cdot|[x*\u00d7·⋅]) *+10 *+(?:\^|\*\*) *+(?:[{(] *+[-+]?\d++ *+[})]|[-+]?\d++)"

_NUMBER = re.compile(
    rf"(?P<sign>[-+]?){CURRENCY}? ?(?P<late_sign>-?)(?:(?P<whole>\d+) (?=\d+/))?"
    rf"(?P<top>{DECIMAL}(?:[eE][-+]?\d{{1,3}})?)(?: ?/ ?(?P<bottom>{DECIMAL}))? ?(?P<percent>%?)"
)
_LATEX_FRACTION = re.compile(r"^(-?(?:\d+ ?)?)\\[dt]?frac\{(-?\d+)\}\{(\d+)\}(?= ?%?$)")
_SCIENTIFIC = re.compile(rf"([-+]?{DECIMAL})(?={TIMES_TEN}$)[^^]*?10 *(?:\^|\*\*)[ {{(]*([-+]?\d+)[ }})]*")
_WITH_FRACTION = re.compile(r"(?<!\d)(\d*+)\.(?=0*+[1-9])(\d++)")
_MAX_LENGTH = 1000
_MIN_ROUNDED_DIGITS = 6


class Number(NamedTuple):
    value: Fraction
    percent: bool
    tolerance: Fraction = Fraction(0)


def read_number(text: str) -> Number | None:
    """Read `18`, `-$1,800.50`, `1 3/4`, `\\frac{3}{4}`, `1e-3`, `2 \\times 10^{3}` or `25%`; None for anything else."""
    if len(text) > _MAX_LENGTH:
        return None
    if scientific := _SCIENTIFIC.fullmatch(text):
        text = scientific.expand(r"\1e\2")
    match = _NUMBER.fullmatch(_LATEX_FRACTION.sub(r"\1 \2/\3", text).replace("  ", " "))
    if match is None:
        return None
    top, bottom = (Fraction(part.replace(",", "")) for part in (match["top"], match["bottom"] or "1"))
    if bottom == 0:
        return None
    negative = (match["sign"] == "-") != (match["late_sign"] == "-")
    size = int(match["whole"] or 0) + top / bottom
    return Number(-size if negative else size, bool(match["percent"]), rounding_error(match["top"].replace(",", "")))


def rounding_error(text: str) -> Fraction:
    """The largest relative error that rounding can have left in the text's decimals. Short ones are taken as exact."""
    errors = [Fraction(0)]
    for whole, fraction in _WITH_FRACTION.findall(text):
        digits = (whole + fraction).lstrip("0")
        if len(digits) >= _MIN_ROUNDED_DIGITS:
            # A printed float, such as 0.30000000000000004, has 16 or 17 digits, of which 15 hold.
            errors.append(Fraction(1, 2 * int(digits[:15] if len(digits) <= 17 else digits)))
    return max(errors)


def same_number(first: Number, second: Number) -> bool:
    """Equal, or one is the other rounded to six digits or more. `50%` matches both 50 and 0.5, as in math-verify."""
    if _close(first, second):
        return True
    percent, plain = (first, second) if first.percent else (second, first)
    return first.percent != second.percent and _close(percent._replace(value=percent.value / 100), plain)


def _close(first: Number, second: Number) -> bool:
    if first.value.denominator == second.value.denominator == 1:
        return first.value == second.value
    return any(abs(first.value - second.value) <= abs(one.value) * one.tolerance for one in (first, second))
