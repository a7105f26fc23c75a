"""Evaluates written arithmetic in exact fractions, within bounds on its length and on the size of its numbers."""

import operator
import re
from fractions import Fraction
from typing import NamedTuple

from rlkit.rewards.numerals import CURRENCY, DECIMAL

_MAX_LENGTH = 200
_MAX_BITS = 4096
_SPELLINGS = [
    (re.compile(pattern), replacement)
    for pattern, replacement in [
        (rf"\\?{CURRENCY}|\\[!,]|\\(?:left|right)|\\(?=%)|\*\*(?!\d)|(?<![\d)])\*\*", ""),
        (r"\\[()\[\]]", ";"),
        (r"\{,\}", ","),
        (r"\\boxed\{([^{}]*+)\}", r"\1"),
        (r"\\[dt]?frac\{([^{}]*+)\}\{([^{}]*+)\}", r"((\1)/(\2))"),
        (r"\^\{([^{}]*+)\}", r"^(\1)"),
        (r"\*\*", "^"),
        (r"[\u00d7\u2217·⋅]|\\times|\\cdot|(?<=[\d)%])(?: ?[xX] ?| of )(?=\.?\d|\()", "*"),
        (r"÷|\\div", "/"),
        (r"[\u2212\u2013]", "-"),
        (r"\\approx", "≈"),
        (r"(?m)^ *+(?:[-*]|\d++[.)]) (?=\S)", ""),  # A bullet is not a minus sign.
    ]
]
_TOKEN = re.compile(rf"\d++ \d++/\d++|{DECIMAL}|\S")
_BARE_NUMBER = re.compile(rf"-?({DECIMAL}) ?(%?)")
_OPERATIONS = {"+": operator.add, "-": operator.sub, "*": operator.mul, "/": operator.truediv, "^": operator.pow}


class Calculation(NamedTuple):
    value: Fraction | None  # None after a division by zero.
    operands: tuple[Fraction, ...]  # Sorted; those of idle operations, such as `+ 0` and `* 1`, are left out.
    decimals: int | None  # The decimal places of a bare number; None for anything longer.
    percent: bool  # Whether it is a bare percentage.


def as_arithmetic(text: str) -> str:
    """Respell the LaTeX, Unicode and Markdown of a calculation as `calculate` reads it."""
    for pattern, replacement in _SPELLINGS:
        text = pattern.sub(replacement, text)
    return text


def calculate(text: str) -> Calculation | None:
    """Evaluate numbers joined by `+ - * / ^ %` and brackets; None if the text is anything else, or too large."""
    if len(text) > _MAX_LENGTH:
        return None
    # An equation can stand inside brackets, which leaves one of them on each side.
    text = text.strip().rstrip("( ")
    if text.count("(") != text.count(")"):
        text = text.removeprefix("(") if text.count("(") > text.count(")") else text.removesuffix(")")
    parser = _Parser(text)
    value: Fraction | None
    try:
        value = parser.sum()
    except ZeroDivisionError:
        return Calculation(None, (), None, False)
    except (ValueError, IndexError):
        return None
    if parser.tokens:
        return None
    bare = _BARE_NUMBER.fullmatch(text)
    decimals = len(bare[1].partition(".")[2]) if bare else None
    return Calculation(value, tuple(sorted(parser.operands)), decimals, bool(bare and bare[2]))


class _Parser:
    """Recursive descent, one method for each level of precedence."""

    def __init__(self, text: str) -> None:
        self.tokens: list[str] = _TOKEN.findall(text)[::-1]
        self.operands: list[Fraction] = []
        if self.tokens.count("(") > 30:
            self.tokens = []

    def sum(self) -> Fraction:
        value = self._product()
        while sign := self._take("+", "-"):
            value = self._apply(sign, value, self._product())
        return value

    def _product(self) -> Fraction:
        value = self._power()
        while sign := self._take("*", "/") or ("*" if self.tokens[-1:] == ["("] else None):
            value = self._apply(sign, value, self._power())
        return value

    def _power(self) -> Fraction:
        if self._take("-"):
            return -self._power()
        base = self._atom()
        if not self._take("^"):
            return base
        exponent = self._power()
        bits = max(base.numerator.bit_length(), base.denominator.bit_length())
        if exponent.denominator != 1 or bits * abs(exponent) > _MAX_BITS:
            raise ValueError("The power is irrational or too large.")
        return self._apply("^", base, exponent)

    def _atom(self) -> Fraction:
        if self._take("("):
            value = self.sum()
            if not self._take(")"):
                raise ValueError("A bracket is left open.")
        else:
            value = sum((Fraction(part) for part in self.tokens.pop().replace(",", "").split()), Fraction(0))
        return value / 100 if self._take("%") else value

    def _take(self, *wanted: str) -> str | None:
        return self.tokens.pop() if self.tokens and self.tokens[-1] in wanted else None

    def _apply(self, sign: str, left: Fraction, right: Fraction) -> Fraction:
        idle = 0 in (left, right) or (sign in "*^" and 1 in (left, right)) or (sign == "/" and right == 1)
        if not idle:
            self.operands += [left, right]
        return _OPERATIONS[sign](left, right)
