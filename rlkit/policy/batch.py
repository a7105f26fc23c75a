"""Token ids of a few rows, padded for a forward pass."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

Ids = Sequence[int]


def padded(
    rows: Sequence[Ids], side: Literal["left", "right"], device: torch.device, multiple: int | None = None
) -> tuple[Tensor, Tensor]:
    """Ids and attention mask, (rows, tokens). The pad id is arbitrary: only the mask tells padding."""

    def pad(tensors: list[Tensor]) -> Tensor:
        table = pad_sequence(tensors, batch_first=True, padding_side=side)
        extra = -table.shape[1] % (multiple or 1)
        return torch.nn.functional.pad(table, (extra, 0) if side == "left" else (0, extra)).to(device)

    ids = [torch.tensor(row, dtype=torch.long) for row in rows]
    return pad(ids), pad([torch.ones_like(row) for row in ids])


def positions(mask: Tensor) -> Tensor:
    """Positions that count from each row's first real token."""
    return (mask.cumsum(dim=1) - 1).clamp(min=0)


def distinct(prompts: Sequence[Ids]) -> tuple[list[Ids], list[int]]:
    """The different prompts, and for each row the index of its own among them."""
    index: dict[Ids, int] = {}
    owners = [index.setdefault(tuple(prompt), len(index)) for prompt in prompts]
    return list(index), owners


@dataclass(frozen=True)
class Batch:
    """Rows to score. `live` is (rows, longest completion) and on the model's device."""

    prompts: Sequence[Ids]
    completions: Sequence[Ids]
    live: Tensor
    share_prompts: bool = False
    pad_multiple: int | None = None

    def targets(self) -> Tensor:
        """The ids of the live tokens, row after row."""
        return padded(self.completions, "right", self.live.device)[0][self.live]

    def spread(self, values: Tensor) -> Tensor:
        """Put one value per live token back in its place, with 0 elsewhere."""
        return values.new_zeros(self.live.shape).masked_scatter(self.live, values)
