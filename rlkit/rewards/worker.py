"""Runs math-verify, in a process of `server.py`."""

from collections import defaultdict
from contextlib import suppress
from dataclasses import replace
from typing import Any

import sympy
from math_verify import LatexExtractionConfig, grader, parse, verify

DIGITS = 200
same_solutions = grader.sympy_solve_and_compare


def read(latex: str) -> list[Any]:
    config = LatexExtractionConfig()
    # math-verify would drop the t of `2t` and the ab of `2ab` as units.
    config = replace(config, normalization_config=replace(config.normalization_config, units=False))
    parsed = parse(f"$\\boxed{{{latex}}}$", [config], "no_fallback", "first_match", None)
    try:
        return [exact(expression) for expression in parsed]
    except Exception:  # sympy refuses to build some of what the parser lets through.
        return []


def exact(expression: Any) -> Any:
    """Turn each decimal into the fraction that it spells, so that no digit is lost in floating point."""
    if isinstance(expression, sympy.MatrixBase):
        return expression.applyfunc(exact)
    if isinstance(expression, sympy.Float):
        return sympy.Rational(str(expression))
    if not (isinstance(expression, sympy.Basic) and expression.has(sympy.Float)):
        return expression
    if (percent := grader.get_pct_val(expression)) is not None:
        return exact(percent) / 100
    # The parser's sets and chains of relations remember the order that they were written in.
    parts = map(exact, getattr(expression, "_unsorted_args", expression.args))
    if isinstance(expression, sympy.Rel | sympy.Union):
        return expression.func(*parts, evaluate=False)
    return expression.func(*parts)


def equivalent(gold: list[Any], answer: list[Any], tolerance: Any) -> bool:
    # math-verify takes sets, tuples, intervals and relations apart, and gives each pair of values to this function.
    # Its own rounds to six decimals or drops small differences, so that all tiny values are equal.
    grader.sympy_numeric_eq = lambda first, second, *_: same_value(first, second, tolerance)
    grader.sympy_solve_and_compare = solved_alike
    return verify(gold, answer, timeout_seconds=None)


def solved_alike(gold: Any, answer: Any, *settings: Any) -> bool:
    """To math-verify, any two equations without a real solution are the same. Here, one must be a multiple."""
    if not same_solutions(gold, answer, *settings):
        return False
    if sympy.solve(gold, gold.free_symbols) != []:
        return True
    factor = sympy.cancel((gold.lhs - gold.rhs) / (answer.lhs - answer.rhs))
    return bool(gold.is_Equality and answer.is_Equality and factor.is_number and factor.is_nonzero)


def same_value(first: Any, second: Any, tolerance: Any) -> bool:
    """Whether two formulas have the same coefficients. After a False, math-verify tries to simplify the difference."""
    if grader.get_pct_val(first, first) == grader.get_pct_val(second, second):
        return True
    with suppress(Exception):
        first, second = first.doit(), second.doit()
        if isinstance(first, sympy.MatrixBase):
            pairs = zip(first.flat(), second.flat(), strict=True)
            return first.shape == second.shape and all(same_value(*pair, tolerance) for pair in pairs)
        if first == second or (first.is_number and second.is_number and same_constant(first, second, 0)):
            return True
        ours, theirs = coefficients(first), coefficients(second)
        return all(same_constant(ours[term], theirs[term], tolerance) for term in {*ours, *theirs})
    return False


def coefficients(formula: Any) -> dict[Any, Any]:
    """The constant before each term, so that a large term cannot hide an error in a small one."""
    constants: dict[Any, Any] = defaultdict(lambda: sympy.S.Zero)
    for term in sympy.Add.make_args(formula.expand()):
        constant, rest = term.as_independent(sympy.I, *formula.free_symbols, as_Add=False)
        constants[rest] += constant
    return constants


def same_constant(first: Any, second: Any, tolerance: Any) -> bool:
    if first == second or (first.is_Integer and second.is_Integer) or not (first.is_finite and second.is_finite):
        return first == second
    terms = [term.evalf(DIGITS) for term in sympy.Add.make_args(first - second)]
    noise = max(map(abs, terms)) / 10 ** (DIGITS - 10)
    return bool(abs(sum(terms)) <= noise + tolerance * max(abs(first.evalf()), abs(second.evalf())))


def reply(gold: str, answer: str | None, tolerance: float) -> bool:
    """Whether the two are equal or, without an answer, whether the gold can be read."""
    parsed = read(gold)
    return bool(parsed) and (answer is None or bool(equivalent(parsed, read(answer), tolerance)))
