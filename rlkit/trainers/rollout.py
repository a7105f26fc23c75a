"""The values that a rollout moves through. Every process holds all of them."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor


@dataclass
class Row:
    """One completion, sampled and scored. A score is NaN where its function sat out."""

    position: int
    prompt: Any
    completion: Any
    prompt_ids: list[int]
    completion_ids: list[int]
    live: list[bool]
    stopped: bool
    sampled: list[float] | None = None  # log-probs from a sampler that is not the trainer's own forward pass
    own_logp: list[float] | None = None  # these two come from rlkit's sampler
    entropy: list[float] | None = None
    fields: dict[str, Any] = field(default_factory=dict)  # what else a `rollout_func` returned
    scores: dict[str, float] = field(default_factory=dict)
    reward: float = float("nan")
    step_rewards: list[float] = field(default_factory=list)
    step_ends: list[int] = field(default_factory=list)
    extra: dict[str, Any] = field(default_factory=dict)
    advantage: float | None = None  # the mean over its live tokens; None for a row that the filter removed


@dataclass
class Rollout:
    """The rows that are trained on, in the order drawn. Tensors are (rows, tokens) and on the CPU."""

    prompts: list[list[int]]
    completions: list[list[int]]
    live: Tensor
    beta: float
    advantages: Tensor
    needed: Tensor  # (rows,): those that add to the gradient
    old: Tensor | None = None
    ref: Tensor | None = None
    sampled: Tensor | None = None
    values: Tensor | None = None
    returns: Tensor | None = None  # NaN in a row that no function scored

    @property
    def completion_count(self) -> int:
        """The rows with a live token."""
        return int(self.live.any(dim=1).sum())

    @classmethod
    def of(cls, rows: Sequence[Row], beta: float) -> "Rollout":
        live = table([row.live for row in rows], False, torch.bool)
        rollout = cls(
            prompts=[row.prompt_ids for row in rows],
            completions=[row.completion_ids for row in rows],
            live=live,
            beta=beta,
            advantages=torch.zeros(live.shape, dtype=torch.float64),
            needed=live.any(dim=1),
        )
        if any(row.sampled for row in rows):
            rollout.sampled = table([row.sampled or [torch.nan] * len(row.live) for row in rows], 0.0)
        return rollout


def table(rows: Sequence[Sequence[Any]], fill: float, dtype: torch.dtype = torch.float64) -> Tensor:
    """Ragged rows as a right-padded tensor with at least one column."""
    width = max([1, *map(len, rows)])
    return torch.tensor([[*row, *[fill] * (width - len(row))] for row in rows], dtype=dtype).view(len(rows), width)


def ending(ids: Sequence[int], by_policy: Sequence[int], stop_ids: Sequence[int]) -> int | None:
    """The length up to and including the stop token that ends a completion, or None if it was cut off.

    A stop token that the environment answers, with more from the policy after that, ends only a turn.
    """
    last_own = max((at for at, own in enumerate(by_policy) if own), default=-1)
    for at, token in enumerate(ids):
        if token in stop_ids and by_policy[at] and (at == last_own or by_policy[at + 1]):
            return len(ids) if at == last_own else at + 1
    return None
