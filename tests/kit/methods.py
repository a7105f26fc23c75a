"""An advantage and a loss as a user would write them, and the same in the float64 loop's terms."""

from statistics import median_low

import torch

from tests.kit.oracle import Spec


def above_the_median(rewards, lengths, per_token, **_):
    return rewards - rewards.nanmedian(dim=1, keepdim=True).values - per_token * lengths * (lengths > 6)


def centred(rewards, **_):
    return rewards - rewards.nanmean(dim=1, keepdim=True)


def anchored(new, old, ref, entropy, advantages, width, **_):
    """Its last two terms act at advantage 0 too."""
    return -advantages * width * torch.tanh((new - old) / width) + 0.1 * (new - ref - 1).square() - 0.05 * entropy


def _anchored(row, new, entropy, advantage):
    pull = 0.1 * (new - row["ref"] - 1) ** 2
    return pull - 0.05 * entropy - advantage * 0.2 * ((new - row["old"]) / 0.2).tanh()


SETTINGS = {
    "advantage": "tests.kit.methods.above_the_median",
    "advantage_kwargs": {"per_token": 0.1},
    "surrogate": "tests.kit.methods.anchored",
    "surrogate_kwargs": {"width": 0.2},
    "loss_aggregation": "prompt",
    "num_iterations": 2,
}
SPEC = Spec(
    "prompt",
    passes=2,
    own_advantage=lambda total, totals, length: total - median_low(totals) - 0.1 * length * (length > 6),
    own_loss=_anchored,
)
