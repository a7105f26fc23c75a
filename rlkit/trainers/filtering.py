"""Draw a rollout's groups, and leave out or replace the flat ones."""

import math
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch

from rlkit.objective.rewards import flat_groups
from rlkit.trainers.config import GRPOConfig
from rlkit.trainers.rollout import Row, table


@dataclass
class Collected:
    sampled: list[Row]
    kept: list[Row]
    flat: list[bool]  # for each sampled group; empty when groups have one member
    refill_rounds: int = 0


def groups_of(rows: Sequence[Row], size: int) -> list[Sequence[Row]]:
    return [rows[start : start + size] for start in range(0, len(rows), size)]


def find_flat(rows: Sequence[Row], args: GRPOConfig) -> list[bool]:
    """For each group, whether its rewards before shaping, and its step rewards, are all equal."""
    groups, named = groups_of(rows, args.num_generations), args.zero_variance_reward
    outcomes = table([[row.scores[named] if named else row.reward for row in group] for group in groups], torch.nan)
    steps = table([[reward for row in group for reward in row.step_rewards] for group in groups], torch.nan)
    tolerance = args.zero_variance_tolerance
    return (flat_groups(outcomes, tolerance) & flat_groups(steps, tolerance)).tolist()


def collect(draw: Callable[[int], list[Row]], args: GRPOConfig, prompts_left: float = math.inf) -> Collected:
    """`draw(n)` samples and scores the next n prompts. Refill draws no more than `prompts_left` in all."""
    wanted = args.prompts_per_rollout
    sampled = draw(wanted)
    flat = find_flat(sampled, args) if args.num_generations > 1 else []
    if args.zero_variance == "keep":
        return Collected(sampled, sampled, flat)

    rounds, most_rounds = 0, args.max_refill_rounds if args.zero_variance == "refill" else 0
    while (live := flat.count(False)) < wanted and rounds < most_rounds and len(flat) < prompts_left:
        # Enough to fill the gap at this rollout's own live rate; one rollout's worth at most, to bound memory.
        likely = math.ceil((wanted - live) * len(flat) / live) if live else wanted
        rows = draw(int(min(likely, wanted, prompts_left - len(flat))))
        sampled, flat, rounds = sampled + rows, flat + find_flat(rows, args), rounds + 1
    if args.zero_variance == "refill" and live < wanted and rounds == most_rounds:
        warnings.warn(
            f"Refill did not find {wanted} groups whose rewards differ in `max_refill_rounds` ({rounds}) rounds, and "
            "trains on those it has. The prompts may be too easy or too hard for this model.",
            stacklevel=2,
        )
    groups = [group for group, skip in zip(groups_of(sampled, args.num_generations), flat, strict=True) if not skip]
    return Collected(sampled, [row for group in groups[:wanted] for row in group], flat, rounds)
