"""The formulas against outputs of verl 0.9.1, an independent implementation."""

import json
from pathlib import Path

import pytest
import torch

from rlkit.objective.advantages import gae, group_advantages, on_last_token, rewards_to_go
from rlkit.objective.aggregation import token_weights as row_weights
from rlkit.objective.kl import ESTIMATORS
from rlkit.objective.moments import Moments
from rlkit.objective.moments import whiten as whiten_by
from rlkit.objective.surrogates import RATIOS, cispo, clip
from rlkit.objective.value import value_loss
from tests.kit.models import table

VALUES = json.loads(Path(__file__).with_name("reference_values.json").read_text())
INPUTS, ADVANTAGES = VALUES["inputs"], VALUES["advantages"]
OLD, NEW, REF, V, NEW_V = (table(INPUTS[name], 0.0) for name in ("old", "new", "ref", "values", "new_values"))
LIVE = OLD != 0
REWARDS = torch.tensor(INPUTS["rewards"], dtype=torch.float64)
TOKEN_REWARDS = on_last_token(REWARDS, LIVE) - 0.1 * (OLD - REF)


def token_weights(live, *settings):
    return row_weights(live.sum(dim=1), *settings, torch.arange(len(live)) // 2)[:, None] * live


def whiten(values, live):
    return whiten_by(
        values, live, Moments.pooled(Moments.of(row[mask]) for row, mask in zip(values, live, strict=True))
    )


def assert_close(actual, expected):
    expected = table(expected, 0.0) if isinstance(expected[0], list) else torch.tensor(expected, dtype=torch.float64)
    torch.testing.assert_close(actual, expected, atol=2e-6, rtol=0)


@pytest.mark.parametrize("name", ["k1", "k2", "k3"])
def test_kl_estimators(name):
    assert_close(ESTIMATORS[name](NEW - REF), VALUES["kl of new against ref"][name])


@pytest.mark.parametrize(
    ("case", "beta", "baseline", "scale"),
    [
        ("group", 0, "group", "group"),
        ("group, unscaled", 0, "group", "none"),
        ("leave_one_out, unscaled", 0, "leave_one_out", "none"),
        ("group, k1 in the reward, beta 0.1", 0.1, "group", "group"),
    ],
)
def test_group_advantages(case, beta, baseline, scale):
    rewards = REWARDS - beta * (OLD - REF).sum(dim=1)
    assert_close(group_advantages(rewards.view(2, 3), baseline, scale).flatten(), ADVANTAGES[case])


def test_batch_advantages():
    advantages = whiten(rewards_to_go(TOKEN_REWARDS, LIVE, 0.99), LIVE)
    assert_close(advantages, ADVANTAGES["batch, k1 in the reward, beta 0.1, gamma 0.99"])


def test_gae_its_returns_and_the_value_loss():
    advantages = gae(TOKEN_REWARDS, V, LIVE, 0.99, 0.9)
    assert_close(whiten(advantages, LIVE), ADVANTAGES["gae, k1 in the reward, beta 0.1, gamma 0.99, lam 0.9"])
    assert_close(advantages + V, ADVANTAGES["returns of that gae"])
    loss = (value_loss(NEW_V, V, advantages + V, 0.2)[0] * token_weights(LIVE, "token", 8)).sum()
    expected = VALUES["value loss of new_values against those returns, clip 0.2, vf_coef 1, token"]
    assert loss == pytest.approx(expected, abs=2e-6)


@pytest.mark.parametrize(
    ("case", "level", "surrogate", "low", "high"),
    [
        ("clip 0.2/0.28, sequence", "token", "clip", 0.2, 0.28),
        ("clip 0.2/0.28, token", "token", "clip", 0.2, 0.28),
        ("clip 0.2/0.28, constant", "token", "clip", 0.2, 0.28),
        ("sequence ratio, clip 0.05/0.08, sequence", "sequence", "clip", 0.05, 0.08),
        ("cispo, cap 1.2, token", "token", "cispo", 0.2, 1.2),
    ],
)
def test_policy_losses_and_their_gradients(case, level, surrogate, low, high):
    new = NEW.clone().requires_grad_()
    advantages = group_advantages(REWARDS.view(2, 3), "group", "group").view(6, 1)
    ratio = RATIOS[level](new, OLD, LIVE)
    losses = (
        clip(ratio, advantages, low, high, None) if surrogate == "clip" else cispo(new, ratio, advantages, high)
    ).loss
    loss = (losses * token_weights(LIVE, case.split(", ")[-1], 8)).sum()
    loss.backward()
    expected = VALUES["policy loss with the group advantage"][case]
    assert loss.item() == pytest.approx(expected["loss"], abs=2e-6)
    assert_close(new.grad, expected["gradient by new"])
