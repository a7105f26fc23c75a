"""Advantages, per row from a group's rewards or per token from rewards over time. Pass float64."""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn.functional import pad

from rlkit.objective.moments import centre, count, variance
from rlkit.objective.reward_terms import weighted_sum

STD_FLOOR = 1e-4
BLOCK = 32  # tokens that `discounted_sums` takes in one matrix product


def leave_one_out(rewards: Tensor) -> Tensor:
    """Each reward less the mean of the others in its group."""
    scored = count(rewards).to(rewards.dtype)
    return centre(rewards) * scored / (scored - 1).clamp(min=1)


GROUP_BASELINES = {"group": centre, "leave_one_out": leave_one_out}

SCALES: dict[str, Callable[[Tensor], Tensor | float]] = {
    "group": lambda rewards: variance(rewards).sqrt() + STD_FLOOR,
    "batch": lambda rewards: variance(rewards.flatten()).sqrt() + STD_FLOOR,
    "none": lambda rewards: 1.0,
}


def group_advantages(rewards: Tensor, baseline: str, scale: str) -> Tensor:
    """`rewards` and the result are (groups, members). An unscored row gets 0."""
    return (GROUP_BASELINES[baseline](rewards) / SCALES[scale](rewards)).nan_to_num(0.0)


def relative_penalties(penalties: Tensor, rewards: Tensor, baseline: str) -> Tensor:
    """Each row's KL penalty less its baseline, over the scored rows. All three are (groups, members).

    It is never divided by a deviation: in a flat group that would be the penalty's own, and would cancel `beta`.
    """
    return group_advantages(penalties.masked_fill(rewards.isnan(), torch.nan), baseline, "none")


def normalised_sum(scores: Tensor, weights: Tensor) -> Tensor:
    """GDPO's reward: each function's scores, standardised in their group, and then summed.

    `scores` is (functions, groups, members), and the result is (groups, members).
    """
    return weighted_sum((centre(scores) / SCALES["group"](scores)).permute(1, 2, 0), weights)


def standardised_over_rollout(rewards: Tensor) -> Tensor:
    return group_advantages(rewards.view(1, -1), "group", "group").view_as(rewards)


def on_last_token(rewards: Tensor, live: Tensor) -> Tensor:
    """Per-token rewards that hold each row's reward on its last live token, and 0 elsewhere."""
    last = live & (live.cumsum(dim=1) == live.sum(dim=1, keepdim=True))
    return torch.where(last, rewards.nan_to_num(0.0)[:, None], 0.0)


def discounted_sums(values: Tensor, factor: float) -> Tensor:
    """`result[t] = sum over k of factor**k * values[t + k]`, in linear time and with no loop over the tokens."""
    length = values.shape[1]
    steps = torch.arange(min(length, BLOCK), dtype=values.dtype)
    if length <= BLOCK:
        return values @ (factor ** (steps[:, None] - steps).clamp(min=0)).tril()
    # Sum inside each block, and then add what the later blocks pass back to it.
    blocks = pad(values, (0, -length % BLOCK)).view(len(values), -1, BLOCK)
    inside = discounted_sums(blocks.flatten(0, 1), factor).view_as(blocks)
    later = pad(discounted_sums(inside[:, :, 0], factor**BLOCK)[:, 1:], (0, 1))
    return (inside + later[:, :, None] * factor ** (BLOCK - steps)).flatten(1)[:, :length]


def gae(rewards: Tensor, values: Tensor, live: Tensor, gamma: float, lam: float) -> Tensor:
    """Generalised advantage estimates, before whitening. Tokens that are not live take no time and get 0."""
    in_front = torch.arange(live.shape[1]) < live.sum(dim=1, keepdim=True)

    def moved(tensor: Tensor, source: Tensor, target: Tensor) -> Tensor:
        return torch.zeros_like(tensor).masked_scatter(target, tensor[source])

    rewards, values = moved(rewards, live, in_front), moved(values, live, in_front)
    deltas = rewards + gamma * pad(values[:, 1:], (0, 1)) - values
    return moved(discounted_sums(deltas, gamma * lam), in_front, live)


def rewards_to_go(rewards: Tensor, live: Tensor, gamma: float) -> Tensor:
    """Each token's discounted sum of its own and later rewards."""
    return gae(rewards, torch.zeros_like(rewards), live, gamma, lam=1.0)
