"""Intervals against scipy's own tests, and their error rates in seeded simulations."""

from itertools import combinations
from statistics import mean

import numpy as np
import pytest
from scipy import stats

from rlkit.common.statistics import Design, compare, estimate, level_per_look, over_seeds_and_prompts, pass_at_k, share

A, B = [0.61, 0.55, 0.7, 0.58, 0.66], [0.5, 0.52, 0.58, 0.51, 0.6]


def test_a_paired_interval_is_scipys_at_the_corrected_level():
    expected = stats.ttest_rel(A, B).confidence_interval(1 - 0.05 / 3)
    result = compare(np.subtract(A, B).tolist(), Design(3))
    assert (result.difference.low, result.difference.high) == pytest.approx(expected)
    assert result.verdict == "better" and compare(np.subtract(B, A).tolist(), Design(3)).verdict == "worse"


@pytest.mark.parametrize("differences", [[], [0.5], [0.0] * 5, [1e-12] * 5])
def test_one_seed_and_identical_results_are_unclear(differences):
    result = compare(differences, Design())
    assert (result.verdict, result.seeds_needed) == ("unclear", None)


def test_two_seeds_that_agree_by_one_prompt_settle_nothing():
    assert compare([0.01, 0.01], Design(), resolution=0.01).verdict == "unclear"
    assert compare([0.2] * 5, Design(), resolution=0.01).verdict == "better"


def test_without_an_effect_few_sweeps_name_a_winner_and_intervals_cover():
    rng, sweeps = np.random.default_rng(0), 2000
    scores = 0.5 + rng.normal(0, 0.05, (sweeps, 1, 5)) + rng.normal(0, 0.03, (sweeps, 4, 5))  # seeds' luck is shared
    named = [any(compare((arm - s[0]).tolist(), Design(3)).verdict != "unclear" for arm in s[1:]) for s in scores]
    covered = [(found := estimate(s[0].tolist())).low < 0.5 < found.high for s in scores]
    assert 0.025 < mean(named) < 0.06
    assert 0.935 < mean(covered) < 0.965


def test_the_seeds_said_to_be_needed_find_the_effect_about_four_times_in_five():
    differences = [0.05, -0.02, 0.04, -0.01, 0.04]
    needed = compare(differences, Design(2)).seeds_needed
    repeats = np.random.default_rng(0).normal(mean(differences), np.std(differences, ddof=1), (2000, needed))
    assert 0.76 < np.mean(stats.ttest_1samp(repeats, 0, axis=1).pvalue < 0.025) < 0.86


def test_the_level_of_each_look_is_pococks():
    # Pocock's table for five looks at normal data, which t tests on many seeds approach.
    assert level_per_look(0.05, (200, 400, 600, 800, 1000)) == pytest.approx(0.0158, abs=6e-4)
    assert level_per_look(0.05, (5,)) == 0.05


def test_within_the_margin_is_the_same_and_lower_can_be_better():
    assert compare([0.0] * 2, Design(margin=0.02)).verdict == "same"
    assert compare([0.010, 0.011, 0.009], Design(margin=0.02)).verdict == "same"
    assert compare([0.010, 0.011, 0.009], Design(margin=0.005, lower_is_better=True)).verdict == "worse"


def whole_sweep(rng, effects, design):
    """Tune each arm on noisy scores, then add seeds until its verdict is in. Returns each one with its true value.

    An arm's three settings are equally good, and the arms' noise is unequal.
    """
    noise = np.array([0.01, 0.02, 0.06, 0.01])[: len(effects) + 1, None]
    settings = rng.normal(0, 1e-9, (len(noise), 3)) + np.array([0, *effects])[:, None]
    chosen = (settings + rng.normal(0, noise / 2**0.5, settings.shape)).argmax(axis=1)
    truth = settings[np.arange(len(noise)), chosen]
    scores = (
        truth[:, None] + rng.normal(0, 0.05, design.looks[-1]) + rng.normal(0, noise, (len(noise), design.looks[-1]))
    )
    for arm in range(1, len(noise)):
        found = (compare((scores[arm] - scores[0])[:n].tolist(), design) for n in design.looks)
        yield (
            next(c for c in found if c.verdict != "unclear" or c.difference.n == design.looks[-1]),
            truth[arm] - truth[0],
        )


@pytest.mark.parametrize(("arms", "looks"), [(1, (3, 6, 9, 12, 15, 18, 20)), (3, (5, 10, 15, 20))])
def test_adding_seeds_until_a_verdict_keeps_the_error_rates(arms, looks):
    rng, sweeps, error = np.random.default_rng(0), 3000, 0.008  # two standard errors of the simulation
    alike = [[*whole_sweep(rng, [0] * arms, Design(arms, looks))] for _ in range(sweeps)]
    assert 0.03 < mean(any(c.verdict != "unclear" for c, _ in sweep) for sweep in alike) < 0.05 + error

    design = Design(arms, looks, margin=0.03)
    at_the_margin = [[*whole_sweep(rng, [0.03] * arms, design)] for _ in range(sweeps)]
    assert 0.005 < mean(any(c.verdict == "same" for c, _ in sweep) for sweep in at_the_margin) < 0.05
    assert (
        mean(all(c.difference.low < true < c.difference.high for c, true in sweep) for sweep in at_the_margin)
        > 0.95 - error
    )
    assert mean(next(whole_sweep(rng, [0] * arms, design))[0].verdict == "same" for _ in range(200)) > 0.9


@pytest.mark.parametrize(("of_seeds", "of_prompts"), [(0.0, 0.0), (0.05, 0.0), (0.0, 0.3), (0.03, 0.3)])
def test_the_interval_over_prompts_covers_new_seeds_and_new_prompts(of_seeds, of_prompts):
    rng, covered, by_seeds_alone = np.random.default_rng(0), [], []
    for _ in range(1500):
        table = rng.normal(0, of_seeds, (5, 1)) + rng.normal(0, of_prompts, (1, 60)) + rng.normal(0, 0.3, (5, 60))
        found, narrow = over_seeds_and_prompts(table, 0.05), estimate(table.mean(axis=1).tolist())
        assert found.high - found.low >= narrow.high - narrow.low - 1e-12
        covered.append(found.low < 0 < found.high), by_seeds_alone.append(narrow.low < 0 < narrow.high)
    assert 0.935 < mean(covered) < 0.99 and (mean(by_seeds_alone) < 0.8) == bool(of_prompts)


def test_seeds_that_tie_give_no_narrower_interval_over_prompts():
    table = np.zeros((3, 20))
    table[:, 0] = 1
    for differences in (table, 0 * table):
        found = over_seeds_and_prompts(differences, 0.05, resolution=1 / 20)
        # Two roundings to steps of 1/20 have a variance of 2 / 12 steps squared.
        assert found.high - found.mean >= stats.t.ppf(0.975, 2) * (2 / 12 / 20**2 / 3) ** 0.5 - 1e-12


@pytest.mark.parametrize("right", [0, 7, 20])
def test_a_share_has_wilsons_interval(right):
    found = share([1.0] * right + [0.0] * (20 - right))
    assert (found.low, found.high) == pytest.approx(stats.binomtest(right, 20).proportion_ci(method="wilson"))


@pytest.mark.parametrize(("correct", "k"), [(0, 2), (2, 1), (2, 3), (5, 3)])
def test_pass_at_k_is_the_mean_over_all_subsets(correct, k):
    samples = [True] * correct + [False] * (6 - correct)
    assert pass_at_k(6, correct, k) == pytest.approx(mean(map(any, combinations(samples, k))))
