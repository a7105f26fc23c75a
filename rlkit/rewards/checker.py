"""Asks math-verify about LaTeX, in a process that can be lost without harm. Safe to call from any thread."""

import re
from functools import lru_cache

from rlkit.rewards.child import Child
from rlkit.rewards.numerals import rounding_error

MAX_LENGTH = 2000
_E_NOTATION = re.compile(r"(?<![\d.])(\d++\.?\d*+|\.\d++)[eE](?:\+|(-))?0*(\d++)")
_BARE_EXPONENT = re.compile(r"\^(-\d++)")
_TIMES = re.compile("[\u00d7·⋅]")


_ask = lru_cache(maxsize=16384)(Child("worker.py", "math_verify", cpu_seconds=3).ask)


def parses(latex: str) -> bool:
    """Whether math-verify can read the expression."""
    return len(latex) <= MAX_LENGTH and bool(_ask(_as_latex(latex), None, 0))


def equivalent(gold: str, answer: str) -> bool:
    """Whether math-verify finds the two expressions equal. False when it cannot tell in time."""
    if max(len(gold), len(answer)) > MAX_LENGTH:
        return False
    return bool(_ask(_as_latex(gold), _as_latex(answer), float(rounding_error(f"{gold} {answer}"))))


def _as_latex(text: str) -> str:
    """Respell what math-verify misreads. To it, the `e` of `1.5e3` is Euler's number."""
    text = _TIMES.sub(r"\\times ", _BARE_EXPONENT.sub(r"^{\1}", text.replace("°", "")))
    return _E_NOTATION.sub(r"(\1 \\times 10^{\2\3})", text)
