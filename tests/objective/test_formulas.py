"""Worked cases, among them faults reported against other trainers, and properties."""

import math
import statistics

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from rlkit.objective.advantages import discounted_sums, gae, group_advantages, on_last_token
from rlkit.objective.aggregation import token_weights as row_weights
from rlkit.objective.kl import adapted_beta, kl_loss
from rlkit.objective.moments import Moments, whiten
from rlkit.objective.reward_terms import ENSEMBLES, flat_groups, overlong_penalty, repeated_share, weighted_sum
from rlkit.objective.value import explained_variance
from tests.kit.models import table

NAN = math.nan
numbers = st.floats(-100, 100)
lengths = st.lists(st.integers(0, 9), min_size=1, max_size=8)


def f64(values):
    return torch.tensor(values, dtype=torch.float64)


def mask(counts):
    return table([[True] * count for count in counts], False, torch.bool)


def token_weights(live, *settings):
    return row_weights(live.sum(dim=1), *settings, torch.arange(len(live)) // 2)[:, None] * live


def test_the_token_average_of_one_loss_in_four_tokens_is_a_quarter_in_any_split():
    shares = token_weights(mask([1, 3]), "token", 8) * f64([[1, 0, 0], [0, 0, 0]])
    assert shares[:1].sum() + shares[1:].sum() == 0.25


@pytest.mark.parametrize(("aggregation", "weight"), [("sequence", 1 / 4), ("token", 1 / 4), ("constant", 1 / 16)])
def test_masked_rows_are_outside_the_denominator(aggregation, weight):
    assert token_weights(mask([2, 0, 2, 0]), aggregation, 8)[0].tolist() == [weight, weight]


def test_a_token_of_a_long_completion_weighs_less_only_under_sequence_averaging():
    live = mask([2, 8])
    assert token_weights(live, "sequence", 8)[:, 0].tolist() == [1 / 4, 1 / 16]
    assert token_weights(live, "token", 8)[:, 0].tolist() == [1 / 10, 1 / 10]


@given(lengths, st.sampled_from(["sequence", "token"]))
def test_weights_add_up_to_one_unless_nothing_is_live(counts, aggregation):
    assert token_weights(mask(counts), aggregation, 9).sum() == pytest.approx(1 if any(counts) else 0)


@pytest.mark.parametrize(
    ("rewards", "flat"),
    [([0.5] * 4, True), ([1, 0, 0, 0], False), ([1, NAN, NAN], True), ([NAN, NAN], True), ([0, 2e-6], False)],
)
def test_flat_groups(rewards, flat):
    assert flat_groups(f64([rewards]), 1e-6).item() is flat


@given(numbers | st.just(torch.tensor(0.35).item()), st.integers(2, 9), st.sampled_from(["group", "leave_one_out"]))
def test_equal_rewards_are_flat_with_advantages_of_exactly_zero(reward, size, baseline):
    rewards = f64([[reward] * size])
    assert flat_groups(rewards, 0).item()
    assert group_advantages(rewards, baseline, "group").count_nonzero() == 0


def test_an_unscored_row_is_outside_its_group():
    assert group_advantages(f64([[-1, -2, NAN]]), "group", "none").tolist() == [[0.5, -0.5, 0]]


@given(st.lists(numbers, min_size=2, max_size=8), numbers, st.sampled_from(["group", "batch", "none"]))
def test_advantages_sum_to_zero_and_ignore_a_shift(rewards, shift, scale):
    advantages = group_advantages(f64([rewards]), "group", scale)
    assert advantages.sum() == pytest.approx(0, abs=1e-6)
    torch.testing.assert_close(group_advantages(f64([rewards]) + shift, "group", scale), advantages, atol=1e-6, rtol=0)


@pytest.mark.parametrize(("count", "expected"), [(0, [0, 0]), (1, [0, 0]), (2, [-(0.5**0.5), 0.5**0.5])])
def test_whitening_very_few_tokens(count, expected):
    values, counted = f64([3, 5]), torch.arange(2) < count
    assert whiten(values, counted, Moments.of(values[counted])).tolist() == pytest.approx(expected)


@given(st.lists(st.tuples(numbers, numbers, st.booleans()), min_size=1, max_size=8), st.floats(0, 1), st.floats(0, 1))
def test_gae_passes_over_tokens_that_are_not_live(tokens, gamma, lam):
    kept = [(reward, value) for reward, value, live in tokens if live]
    values = [value for _, value in kept] + [0]
    deltas = [reward + gamma * values[t + 1] - value for t, (reward, value) in enumerate(kept)]
    expected = [sum((gamma * lam) ** k * delta for k, delta in enumerate(deltas[t:])) for t in range(len(kept))]
    rewards, values, live = (f64([column]) for column in zip(*tokens, strict=True))
    assert gae(rewards, values, live.bool(), gamma, lam)[live.bool()].tolist() == pytest.approx(expected, abs=1e-9)


def test_the_score_lands_on_the_last_live_token_of_full_single_and_masked_rows():
    live = torch.tensor([[1, 1, 1], [1, 0, 0], [0, 1, 0], [0, 0, 0]]).bool()
    assert on_last_token(f64([1, 2, 3, 4]), live).tolist() == [[0, 0, 1], [2, 0, 0], [0, 3, 0], [0, 0, 0]]


def test_k3_stays_finite_far_from_the_reference():
    new = torch.tensor([-100.0], requires_grad=True)
    loss = kl_loss(new, new.detach(), torch.zeros(1), "k3", bias_correction=True)
    loss.backward()
    assert loss.item() == pytest.approx(math.exp(20) - 21)
    assert new.grad.isfinite().all()


@pytest.mark.parametrize(
    ("estimator", "corrected", "reverse"), [("k3", True, True), ("k2", True, True), ("k3", False, False)]
)
def test_each_kl_loss_has_the_gradient_of_the_divergence_it_claims(estimator, corrected, reverse):
    logits, ref = f64([0.3, -1.0, 0.8]).requires_grad_(), f64([1.0, 0.0, -0.5]).log_softmax(0)
    new = logits.log_softmax(0)
    expected_loss = (new.detach().exp() * kl_loss(new, new.detach(), ref, estimator, corrected)).sum()
    divergence = (new.exp() * (new - ref)).sum() if reverse else (ref.exp() * (ref - new)).sum()
    gradients = [torch.autograd.grad(loss, logits, retain_graph=True)[0] for loss in (expected_loss, divergence)]
    torch.testing.assert_close(*gradients)


@pytest.mark.parametrize(("kl", "beta"), [(10, 1.02), (1.1, 1.01), (0, 0.98)])
def test_beta_follows_the_kl_within_bounds(kl, beta):
    assert adapted_beta(1.0, kl, target=1.0, completions=10, horizon=100) == pytest.approx(beta)


def test_a_function_that_sits_out_adds_nothing():
    total = weighted_sum(f64([[1, NAN], [1, 3], [NAN, NAN]]), f64([2, 0.5])).tolist()
    assert total[:2] == [2, 3.5] and math.isnan(total[2])


def test_shaping_terms():
    assert overlong_penalty(f64([5, 6, 7, 10]), limit=10, buffer=4).tolist() == [0, 0, 0.25, 1]
    assert repeated_share([torch.tensor([1, 2, 1, 2, 1])], 2) == 0.5
    assert repeated_share([torch.tensor([1])], 2) == 0


def test_ensembles():
    scores = f64([[1, 2, 3]])
    assert [ENSEMBLES[name](scores, 0.5).item() for name in ("mean", "min", "mean_minus_std")] == [2, 1, 1.5]


def test_explained_variance():
    returns = f64([0, 1, 2, 3])
    errors = [Moments.of(returns - values) for values in (returns, returns * 0, returns / 2)]
    assert [explained_variance(Moments.of(returns), error) for error in errors] == [1, 0, 0.75]
    assert math.isnan(explained_variance(Moments.of(f64([2, 2])), errors[1]))


@given(st.lists(st.lists(numbers | st.just(NAN), max_size=5), max_size=5))
def test_pooled_moments_are_those_of_all_the_numbers(parts):
    pooled = Moments.pooled(Moments.of(f64(part)) for part in parts)
    known = [value for part in parts for value in part if not math.isnan(value)]
    assert pooled.size == len(known)
    assert pooled.variance == pytest.approx(statistics.variance(known) if len(known) > 1 else 0, abs=1e-9)
    if known:
        assert (pooled.mean, pooled.lowest, pooled.highest) == pytest.approx(
            (statistics.mean(known), min(known), max(known)), abs=1e-9
        )


@given(numbers, st.lists(st.integers(1, 7), min_size=1, max_size=5))
def test_equal_numbers_pool_to_their_own_value_exactly(value, sizes):
    assert Moments.pooled(Moments.of(f64([value] * size)) for size in sizes)[1:3] == (value, 0)


@pytest.mark.parametrize("factor", [0.0, 0.5, 0.999, 1.0])
@pytest.mark.parametrize("length", [1, 32, 33, 1024, 1100])
def test_discounted_sums_across_blocks_are_those_of_a_loop(length, factor):
    values = torch.randn(2, length, dtype=torch.float64, generator=torch.Generator().manual_seed(length))
    expected = values.clone()
    for t in reversed(range(length - 1)):
        expected[:, t] += factor * expected[:, t + 1]
    torch.testing.assert_close(discounted_sums(values, factor), expected, atol=1e-11, rtol=0)


@given(st.lists(st.lists(st.sampled_from([0, 1, 2, 250_000]), max_size=12), max_size=4), st.integers(1, 4))
def test_the_repeated_share_is_that_of_a_set_of_tuples(rows, size):
    grams = [tuple(row[at : at + size]) for row in rows for at in range(len(row) - size + 1)]
    expected = 1 - len(set(grams)) / len(grams) if grams else 0
    assert repeated_share([torch.tensor(row, dtype=torch.int32) for row in rows], size) == expected
