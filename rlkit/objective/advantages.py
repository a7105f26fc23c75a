"""Advantages, per row from a group's rewards or per token from rewards over time. Pass float64."""

from collections.abc import Callable

import torch
from torch import Tensor

from rlkit.objective.moments import centre, count, variance

STD_FLOOR = 1e-4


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


def on_last_token(rewards: Tensor, live: Tensor) -> Tensor:
    """Per-token rewards that hold each row's reward on its last live token, and 0 elsewhere."""
    last = live & (live.cumsum(dim=1) == live.sum(dim=1, keepdim=True))
    return torch.where(last, rewards.nan_to_num(0.0)[:, None], 0.0)


def gae(rewards: Tensor, values: Tensor, live: Tensor, gamma: float, lam: float) -> Tensor:
    """Generalised advantage estimates, before whitening. Tokens that are not live take no time and get 0."""
    advantages = torch.zeros_like(rewards)
    following_value = running = rewards.new_zeros(len(rewards))
    for t in reversed(range(rewards.shape[1])):
        delta = rewards[:, t] + gamma * following_value - values[:, t]
        running = torch.where(live[:, t], delta + gamma * lam * running, running)
        following_value = torch.where(live[:, t], values[:, t], following_value)
        advantages[:, t] = running
    return advantages * live


def rewards_to_go(rewards: Tensor, live: Tensor, gamma: float) -> Tensor:
    """Each token's discounted sum of its own and later rewards."""
    return gae(rewards, torch.zeros_like(rewards), live, gamma, lam=1.0)
