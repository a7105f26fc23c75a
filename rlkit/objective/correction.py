"""The importance weight that corrects for a sampler whose distribution is not the trainer's."""

from math import inf
from typing import NamedTuple

from torch import Tensor

MODES = ("token_truncate", "token_mask", "sequence_truncate", "sequence_mask")


class Correction(NamedTuple):
    weights: Tensor
    out_of_bounds: Tensor


def sampler_correction(
    old: Tensor, sampled: Tensor, live: Tensor, mode: str, floor: float | None, cap: float | None
) -> Correction:
    """Per-token weights `exp(old - sampled)`, truncated or zeroed outside the bounds. NaN in `sampled` is no gap."""
    gap = (old.detach() - sampled).nan_to_num(0.0) * live
    if mode.startswith("sequence"):
        gap = gap.sum(dim=1, keepdim=True).expand_as(gap)
    raw = gap.exp()
    bounded = raw.clamp(floor or 0.0, inf if cap is None else cap)
    outside = bounded != raw
    return Correction(bounded if mode.endswith("truncate") else raw.masked_fill(outside, 0.0), outside)
