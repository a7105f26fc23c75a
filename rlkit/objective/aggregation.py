"""Averaging as a weight per token, so that a step's loss is a plain sum however its rows are split."""

import torch
from torch import Tensor


def _by_prompt(lengths: Tensor, limit: int, groups: Tensor) -> Tensor:
    tokens = lengths.new_zeros(int(groups.max()) + 1).index_add(0, groups, lengths)
    return tokens[groups] * tokens.count_nonzero()


# Each gives what a row's tokens are divided by, from the rows' live lengths, the length limit and the rows' groups.
DENOMINATORS = {
    "sequence": lambda lengths, limit, groups: lengths * lengths.count_nonzero(),
    "token": lambda lengths, limit, groups: lengths.sum().expand_as(lengths),
    "constant": lambda lengths, limit, groups: (lengths.count_nonzero() * limit).expand_as(lengths),
    "prompt": _by_prompt,
    "sequence_sum": lambda lengths, limit, groups: lengths.count_nonzero().expand_as(lengths),
}


def token_weights(lengths: Tensor, aggregation: str, max_completion_length: int, groups: Tensor) -> Tensor:
    """What a live token of each row weighs. `lengths` counts the live tokens of every row of one optimizer step."""
    denominators = DENOMINATORS[aggregation](lengths, max_completion_length, groups) if len(lengths) else lengths
    return (lengths > 0).to(torch.float64) / denominators.clamp(min=1)
