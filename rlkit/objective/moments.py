"""Means and deviations that pass over what is missing, and stay finite when everything is."""

import torch
from torch import Tensor


def centre(values: Tensor) -> Tensor:
    """Subtract the mean of the last dimension. NaN entries are outside the mean, and stay NaN."""
    # Shifting by a member first makes equal values centre to exactly 0, which `sum / n` alone does not.
    shifted = values - values.nan_to_num(-torch.inf).amax(dim=-1, keepdim=True)
    return shifted - shifted.nanmean(dim=-1, keepdim=True)


def count(values: Tensor) -> Tensor:
    """How many entries of the last dimension are not NaN; keeps that dimension."""
    return (~values.isnan()).sum(dim=-1, keepdim=True)


def variance(values: Tensor) -> Tensor:
    """The variance of the last dimension with divisor n - 1, and 0 for fewer than two entries."""
    return centre(values).square().nansum(dim=-1, keepdim=True) / (count(values) - 1).clamp(min=1)


def whiten(values: Tensor, mask: Tensor) -> Tensor:
    """Standardise over all masked-in entries together. The others become 0."""
    result = torch.zeros_like(values)
    if mask.any():
        chosen = values[mask]
        result[mask] = centre(chosen) / (variance(chosen) + 1e-8).sqrt()
    return result
