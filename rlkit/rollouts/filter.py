"""Draw a rollout's groups, and leave out or replace the flat ones."""

import math
import warnings
from collections.abc import Callable
from dataclasses import dataclass

import torch

from rlkit.config.specs import FilterSpec
from rlkit.objective.moments import Moments
from rlkit.objective.reward_terms import flat_groups
from rlkit.rollouts.types import Group, Prompt, outcomes_of


@dataclass(frozen=True)
class Collected:
    groups: list[Group]  # those to train on
    refill_rounds: int
    surplus: list[Prompt]  # drawn after the last prompt that refill needed; the next rollout begins with them
    discarded_tokens: int  # what was sampled for those


def is_flat(group: Group, spec: FilterSpec) -> bool:
    """Whether the group's rewards before shaping, and its step rewards, are all equal."""
    named = spec.zero_variance_reward
    rewards = [outcome.scores[named] if named else outcome.reward for outcome in group.outcomes]
    steps = Moments.pooled(outcome.steps for outcome in group.outcomes)
    return all(
        flat_groups(torch.tensor([values], dtype=torch.float64), spec.zero_variance_tolerance)
        for values in (rewards, [steps.lowest, steps.highest])
    )


def collect(
    draw: Callable[[int], list[Group]],
    spec: FilterSpec,
    prompts_left: float = math.inf,
    log: Callable[[list[Group]], object] = lambda groups: None,
) -> Collected:
    """`draw(n)` samples and scores the next n prompts, and `log` is shown the groups that the rollout uses up.

    Refill takes the first live groups in the stream's order, and draws no more than `prompts_left` in all.
    """
    wanted, live, surplus = spec.prompts_per_rollout, list[Group](), list[Group]()

    def take(count: int) -> None:
        """Nothing else refers to the flat groups, so their tokens are freed before the next draw."""
        for group in draw(count):
            if len(live) == wanted:
                surplus.append(group)
                continue
            log([group])
            if spec.zero_variance == "keep" or not is_flat(group, spec):
                live.append(group)

    take(wanted)
    drawn, rounds = wanted, 0
    most = wanted * (1 + spec.max_refill_rounds) if spec.zero_variance == "refill" else wanted
    while len(live) < wanted and drawn < min(most, prompts_left):
        # Enough to fill the gap at this rollout's own live rate; one rollout's worth at most, to bound memory.
        likely = math.ceil((wanted - len(live)) * drawn / len(live)) if live else wanted
        count = int(min(likely, wanted, min(most, prompts_left) - drawn))
        take(count)
        drawn, rounds = drawn + count, rounds + 1
    if spec.zero_variance == "refill" and len(live) < wanted and drawn == most:
        warnings.warn(
            f"Refill did not find {wanted} groups whose rewards differ among {most} prompts, and trains on those it "
            "has. The prompts may be too easy or too hard for this model. See `max_refill_rounds`.",
            stacklevel=2,
        )
    discarded = sum(outcome.length for outcome in outcomes_of(surplus))
    return Collected(live, rounds, [group.prompt for group in surplus], discarded)
