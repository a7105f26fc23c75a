"""Intervals and verdicts, as pure functions of scores."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean, stdev

import numpy as np
from scipy import stats

ALPHA = 0.05
POWER = 0.8
MOST_SEEDS = 1000


@dataclass(frozen=True)
class Estimate:
    """A mean with its interval. There is no mean without values, and no interval without two."""

    n: int
    mean: float | None = None
    low: float | None = None
    high: float | None = None


@dataclass(frozen=True)
class Comparison:
    difference: Estimate
    verdict: str
    seeds_needed: int | None = None


def estimate(values: Sequence[float], alpha: float = ALPHA, least_deviation: float = 0.0) -> Estimate:
    """Student's t interval."""
    n = len(values)
    if n < 2:
        return Estimate(n, *values)
    mean = fmean(values)
    half = float(stats.t.ppf(1 - alpha / 2, n - 1)) * max(stdev(values), least_deviation) / math.sqrt(n)
    return Estimate(n, mean, mean - half, mean + half)


def compare(differences: Sequence[float], comparisons: int, resolution: float = 0.0) -> Comparison:
    """The verdict on paired differences, with Bonferroni's correction for the number of `comparisons` made.

    Scores that move in steps of `resolution` can agree by chance, so the deviation is at least that of their rounding.
    """
    alpha, rounding = ALPHA / comparisons, resolution / math.sqrt(6)
    result = estimate(differences, alpha, rounding)
    if result.mean is None or result.low is None or result.high is None:
        return Comparison(result, "unclear")
    if result.low > 1e-9 or result.high < -1e-9:
        return Comparison(result, "better" if result.mean > 0 else "worse")
    needed = seeds_needed(result.mean, max(stdev(differences), rounding), alpha, result.n + 1)
    return Comparison(result, "unclear", needed)


def seeds_needed(effect: float, deviation: float, alpha: float, least: int) -> int | None:
    """The seeds that would find an effect of this size four times in five; None if that takes over a thousand."""
    n = np.arange(least, MOST_SEEDS + 1)
    detectable = (stats.t.ppf(1 - alpha / 2, n - 1) + stats.t.ppf(POWER, n - 1)) * deviation / np.sqrt(n)
    enough = n[detectable < abs(effect) - 1e-9]
    return int(enough[0]) if len(enough) else None


def share(values: Sequence[float]) -> Estimate:
    """The mean of scores between 0 and 1, one for each prompt.

    Wilson's interval: exact in form for scores of 0 or 1, on the safe side for those between, and never of width 0.
    """
    if not values:
        return Estimate(0)
    n, mean, z = len(values), fmean(values), float(stats.norm.ppf(1 - ALPHA / 2))
    centre = (mean + z * z / (2 * n)) / (1 + z * z / n)
    half = z * math.sqrt(mean * (1 - mean) / n + z * z / (4 * n * n)) / (1 + z * z / n)
    return Estimate(n, mean, max(0.0, centre - half), min(1.0, centre + half))


def pass_at_k(samples: int, correct: int, k: int) -> float:
    """The chance that k of the samples, drawn without replacement, hold a correct one. Unbiased for pass@k."""
    return 1 - math.comb(samples - correct, k) / math.comb(samples, k)
