"""The policy's loss at each token."""

from typing import NamedTuple

import torch
from torch import Tensor


class Surrogate(NamedTuple):
    loss: Tensor
    clipped_low: Tensor
    clipped_high: Tensor


def token_ratio(new: Tensor, old: Tensor, live: Tensor) -> Tensor:
    return ((new - old) * live).exp()


def sequence_ratio(new: Tensor, old: Tensor, live: Tensor) -> Tensor:
    """GSPO's ratio: every token has its row's value, and its own gradient."""
    mean = ((new - old) * live).sum(dim=1, keepdim=True) / live.sum(dim=1, keepdim=True).clamp(min=1)
    return mean.detach().exp() * (new - new.detach()).exp()


RATIOS = {"token": token_ratio, "sequence": sequence_ratio}


def clip(new: Tensor, ratio: Tensor, advantages: Tensor, low: float, high: float, delta: float | None) -> Surrogate:
    """PPO's objective. The minimum removes the gain of leaving the band, but never the cost."""
    unclipped = ratio if delta is None else ratio.clamp(max=delta)
    loss = -torch.minimum(unclipped * advantages, ratio.clamp(1 - low, 1 + high) * advantages)
    return Surrogate(loss, (ratio < 1 - low) & (advantages < 0), (ratio > 1 + high) & (advantages > 0))


def cispo(new: Tensor, ratio: Tensor, advantages: Tensor, low: float, high: float, delta: float | None) -> Surrogate:
    """Cap the ratio at `high` and use it as a plain weight, so that no token loses its gradient."""
    loss = -ratio.detach().clamp(max=high) * advantages * new
    return Surrogate(loss, torch.zeros_like(ratio, dtype=torch.bool), (ratio > high) & (advantages > 0))


SURROGATES = {"clip": clip, "cispo": cispo}
