"""The `arithmetic_steps` process reward: whether the equations written in each step hold."""

import re
from collections.abc import Iterator, Sequence
from fractions import Fraction
from itertools import pairwise
from typing import Any

from rlkit.rewards.calculator import Calculation, as_arithmetic, calculate

_ANNOTATION = re.compile(r"<<([^<>]*+)>>")
_ARITHMETIC = re.compile(r"(?:[\d \t()+*/^%=≈-]|\.(?=\d)|(?<=\d),(?=\d{3}(?!\d)))++")


def arithmetic_steps(steps: Sequence[Sequence[str]], **kwargs: Any) -> list[list[float | None]]:
    """For each step of each completion: 0 if an equation in it is wrong, 1 if it works out something new, else None."""
    return [list(_score_steps(completion)) for completion in steps]


def _score_steps(steps: Sequence[str]) -> Iterator[float | None]:
    seen: set[tuple[Fraction, ...]] = set()
    for step in steps:
        equations = list(_equations(step))
        if not all(_holds(*equation) for equation in equations):
            yield 0.0
            continue
        # Named by its numbers, so that reordering, respacing or padding with `+ 0` does not make an equation new.
        worked = {
            (*side.operands, side.value)
            for left, right, _ in equations
            for side in (left, right)
            if side.operands and side.value is not None and left.operands != right.operands
        }
        yield 1.0 if worked - seen else None
        seen |= worked


def _equations(step: str) -> Iterator[tuple[Calculation, Calculation, bool]]:
    """Each two neighbouring sides that are pure arithmetic, and whether `≈` joins them."""
    text = as_arithmetic(";".join([_ANNOTATION.sub("", step), *_ANNOTATION.findall(step)]))
    for run in _ARITHMETIC.finditer(text):
        parts = re.split("([=≈])", run[0])
        if len(parts) == 1:
            continue
        sides = [calculate(side) for side in parts[::2]]
        before, after = text[max(0, run.start() - 40) : run.start()], text[run.end() : run.end() + 40]
        if _is_end_of_more(before, parts[0], sides[0]):
            sides[0] = None
        if _is_start_of_more(parts[-1], after):
            sides[-1] = None
        for (left, right), sign in zip(pairwise(sides), parts[1::2], strict=True):
            if left is not None and right is not None:
                yield left, right, sign == "≈"


def _is_end_of_more(before: str, text: str, side: Calculation | None) -> bool:
    """Whether a left side is only the end of one: `3 eggs - 1 = 2`, `half of 8 = 4`, `x2 + 1 = 5`, `1:30 + 2 = ...`."""
    if re.search(r"[\w}!√]$|\d[:,]$", before) and not text[:1].isspace():
        return True
    if not re.search(r"[^\W_]$|\}$", before):
        return False
    if re.search(r"\d and$", before) and re.match(r" \d/\d", text):
        return True
    is_bare = side is not None and side.decimals is not None
    return (
        is_bare
        or text.lstrip().startswith("-")
        or bool(re.search(r"(?:\\[a-z]+|half of|twice|times|plus|\bx)$", before))
    )


def _is_start_of_more(text: str, after: str) -> bool:
    """Whether a right side goes on: `= 2x`, `= 3 eggs + 4 eggs`, `= 3 remainder 1`, `= 1.5 million`."""
    if re.match(r"[A-Za-z]\b|[\\{√π]|:\d", after) and not text[-1:].isspace():
        return True
    return bool(
        re.match(
            r"(?:[A-Za-z/]++ ?){1,3}+[-+*] ?\d|(?:remainder|R ?\d|and \d/|cents|thousand|[mb]illion|\\sqrt|\\pi)", after
        )
    )


def _holds(left: Calculation, right: Calculation, approximate: bool) -> bool:
    return _stands_for(right, left, approximate) or (
        left.decimals is not None and _stands_for(left, right, approximate)
    )


def _stands_for(written: Calculation, exact: Calculation, approximate: bool) -> bool:
    if written.value is None or exact.value is None:
        return False
    # `1/4 = 25%` and `1/4 * 100 = 25%` are both meant as true.
    readings = [(written.value, exact.value)]
    if written.percent:
        readings = [(written.value * 100, exact.value * 100), (written.value * 100, exact.value)]
    if written.decimals is None or not (written.decimals or approximate):
        return any(shown == value for shown, value in readings)
    # Half a unit of the last place, or the error of a calculator that works in floats.
    half_unit = Fraction(1, 2 * 10**written.decimals)
    return any(abs(shown - value) <= max(half_unit, abs(value) / 10**15) for shown, value in readings)
