"""Intervals and verdicts, as pure functions of scores."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from itertools import pairwise
from statistics import fmean, pstdev, stdev

import numpy as np
from scipy import stats

ALPHA = 0.05
POWER = 0.8
MOST_SEEDS = 1000
SIMULATED_SWEEPS = 200_000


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
    half = _quantile(1 - alpha / 2, n - 1) * max(stdev(values), least_deviation) / math.sqrt(n)
    return Estimate(n, mean, mean - half, mean + half)


@dataclass(frozen=True)
class Design:
    """What a verdict depends on beside the scores. It is fixed before any of them is seen."""

    comparisons: int = 1
    looks: tuple[int, ...] = ()  # the numbers of seeds at which the sweep may stop, if there are several
    margin: float | None = None
    lower_is_better: bool = False

    @property
    def alpha(self) -> float:
        """With Bonferroni's correction for the comparisons, and Pocock's for the looks."""
        return level_per_look(ALPHA / max(1, self.comparisons), self.looks)


@cache
def level_per_look(alpha: float, looks: tuple[int, ...]) -> float:
    """The level of a t test at each look at which the chance of any false rejection is `alpha`.

    It has no closed form, so it comes from seeded simulations. Intervals at this level hold at all looks together.
    """
    looks = tuple(n for n in looks if n > 1)
    if len(looks) < 2:
        return alpha
    rng, least = np.random.default_rng(0), np.ones(SIMULATED_SWEEPS)
    total, squares = np.zeros((2, SIMULATED_SWEEPS))
    for before, n in pairwise((0, *looks)):
        batch = rng.normal(0, math.sqrt(n - before), SIMULATED_SWEEPS)
        within = rng.chisquare(n - before - 1, SIMULATED_SWEEPS) if n - before > 1 else 0.0
        total, squares = total + batch, squares + batch**2 / (n - before) + within
        t = total / np.sqrt(n * (squares - total**2 / n) / (n - 1))
        least = np.minimum(least, 2 * stats.t.sf(np.abs(t), n - 1))
    return max(float(np.quantile(least, alpha)), alpha / len(looks))


def compare(differences: Sequence[float], design: Design, resolution: float = 0.0) -> Comparison:
    """The verdict on paired differences of scores that move in steps of `resolution`."""
    alpha, rounding = design.alpha, _rounding(resolution)
    result = estimate(differences, alpha, rounding)
    if result.mean is None or result.low is None or result.high is None:
        return Comparison(result, "unclear")
    if design.margin and -design.margin < result.low and result.high < design.margin:
        return Comparison(result, "same")
    if result.low > 1e-9 or result.high < -1e-9:
        return Comparison(result, "better" if (result.mean > 0) != design.lower_is_better else "worse")
    # The nearer of the two ends: the interval leaves 0, or it shrinks into the margin.
    room = max(abs(result.mean), (design.margin or 0) - abs(result.mean))
    return Comparison(result, "unclear", seeds_needed(room, max(stdev(differences), rounding), alpha, result.n + 1))


def _rounding(resolution: float) -> float:
    """The least deviation of a difference. Scores that move in steps can agree by chance, so it is their rounding's."""
    return resolution / math.sqrt(6)


def over_seeds_and_prompts(differences: np.ndarray, alpha: float, resolution: float = 0.0) -> Estimate:
    """For paired differences of (seeds, prompts), an interval that covers the choice of both.

    The variance is that of a crossed random-effects model, and the degrees of freedom are Satterthwaite's.
    """
    seeds, prompts = differences.shape
    if min(seeds, prompts) < 2:
        return Estimate(seeds)
    mean, by_seed, by_prompt = float(differences.mean()), differences.mean(axis=1), differences.mean(axis=0)
    residual = np.square(differences - by_seed[:, None] - by_prompt + mean).sum() / ((seeds - 1) * (prompts - 1))
    # The seeds' means hold the residual noise already, so it is taken out of the prompts'.
    of_seeds = max(by_seed.var(ddof=1), _rounding(resolution) ** 2) / seeds
    of_prompts = max(0.0, by_prompt.var(ddof=1) - residual / seeds) / prompts
    if not (variance := of_seeds + of_prompts):
        return Estimate(seeds, mean, mean, mean)
    # A small deviation over few seeds may be luck, so their degrees of freedom weigh at least as the residual implies.
    floor = max(of_seeds, residual / (seeds * prompts))
    freedom = (floor + of_prompts) ** 2 / (floor**2 / (seeds - 1) + of_prompts**2 / (prompts - 1))
    half = float(stats.t.ppf(1 - alpha / 2, freedom)) * math.sqrt(variance)
    half = max(half, _quantile(1 - alpha / 2, seeds - 1) * math.sqrt(of_seeds))  # never less than for the seeds alone
    return Estimate(seeds, mean, mean - half, mean + half)


def seeds_needed(effect: float, deviation: float, alpha: float, least: int) -> int | None:
    """The seeds that would find an effect of this size four times in five; None if that takes over a thousand."""
    n = np.arange(least, MOST_SEEDS + 1)
    detectable = _detectable(alpha)[least - 2 :] * deviation
    enough = n[detectable < abs(effect) - 1e-9]
    return int(enough[0]) if len(enough) else None


@cache
def _quantile(share: float, freedom: int) -> float:
    return float(stats.t.ppf(share, freedom))


@cache
def _detectable(alpha: float) -> np.ndarray:
    """The least effect that 2, 3, 4... seeds find, in deviations."""
    n = np.arange(2, MOST_SEEDS + 1)
    return (stats.t.ppf(1 - alpha / 2, n - 1) + stats.t.ppf(POWER, n - 1)) / np.sqrt(n)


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


def difference_of_shares(differences: Sequence[float]) -> Estimate:
    """The mean of paired differences between scores from 0 to 1, one for each prompt.

    Bonett and Price's interval: it adds a prompt that each side wins, so two sides that always agree still get a width.
    """
    if not differences:
        return Estimate(0)
    widened = [*differences, 1.0, -1.0]
    centre = fmean(widened)
    half = float(stats.norm.ppf(1 - ALPHA / 2)) * pstdev(widened) / math.sqrt(len(widened))
    return Estimate(len(differences), fmean(differences), max(-1.0, centre - half), min(1.0, centre + half))


def pass_at_k(samples: int, correct: int, k: int) -> float:
    """The chance that k of the samples, drawn without replacement, hold a correct one. Unbiased for pass@k."""
    return 1 - math.comb(samples - correct, k) / math.comb(samples, k)
