"""Intervals against scipy's own tests, and their error rates in seeded simulations."""

from itertools import combinations
from statistics import mean

import numpy as np
import pytest
from scipy import stats

from rlkit.compare.statistics import compare, estimate, pass_at_k, share

A, B = [0.61, 0.55, 0.7, 0.58, 0.66], [0.5, 0.52, 0.58, 0.51, 0.6]


def test_a_paired_interval_is_scipys_at_the_corrected_level():
    expected = stats.ttest_rel(A, B).confidence_interval(1 - 0.05 / 3)
    result = compare(np.subtract(A, B).tolist(), comparisons=3)
    assert (result.difference.low, result.difference.high) == pytest.approx(expected)
    assert result.verdict == "better" and compare(np.subtract(B, A).tolist(), 3).verdict == "worse"


@pytest.mark.parametrize("differences", [[], [0.5], [0.0] * 5, [1e-12] * 5])
def test_one_seed_and_identical_results_are_unclear(differences):
    result = compare(differences, 1)
    assert (result.verdict, result.seeds_needed) == ("unclear", None)


def test_two_seeds_that_agree_by_one_prompt_settle_nothing():
    assert compare([0.01, 0.01], 1, resolution=0.01).verdict == "unclear"
    assert compare([0.2] * 5, 1, resolution=0.01).verdict == "better"


def test_without_an_effect_few_sweeps_name_a_winner_and_intervals_cover():
    rng, sweeps = np.random.default_rng(0), 2000
    scores = 0.5 + rng.normal(0, 0.05, (sweeps, 1, 5)) + rng.normal(0, 0.03, (sweeps, 4, 5))  # seeds' luck is shared
    named = [any(compare((arm - s[0]).tolist(), 3).verdict != "unclear" for arm in s[1:]) for s in scores]
    covered = [(found := estimate(s[0].tolist())).low < 0.5 < found.high for s in scores]
    assert 0.025 < mean(named) < 0.06
    assert 0.935 < mean(covered) < 0.965


def test_the_seeds_said_to_be_needed_find_the_effect_about_four_times_in_five():
    differences = [0.05, -0.02, 0.04, -0.01, 0.04]
    needed = compare(differences, 2).seeds_needed
    repeats = np.random.default_rng(0).normal(mean(differences), np.std(differences, ddof=1), (2000, needed))
    assert 0.76 < np.mean(stats.ttest_1samp(repeats, 0, axis=1).pvalue < 0.025) < 0.86


@pytest.mark.parametrize("right", [0, 7, 20])
def test_a_share_has_wilsons_interval(right):
    found = share([1.0] * right + [0.0] * (20 - right))
    assert (found.low, found.high) == pytest.approx(stats.binomtest(right, 20).proportion_ci(method="wilson"))


@pytest.mark.parametrize(("correct", "k"), [(0, 2), (2, 1), (2, 3), (5, 3)])
def test_pass_at_k_is_the_mean_over_all_subsets(correct, k):
    samples = [True] * correct + [False] * (6 - correct)
    assert pass_at_k(6, correct, k) == pytest.approx(mean(map(any, combinations(samples, k))))
