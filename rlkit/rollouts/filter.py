"""Draw a rollout's groups, and leave out or replace the flat ones."""

import itertools
import math
import warnings
from collections.abc import Callable
from dataclasses import dataclass

import torch

from rlkit.config.specs import FilterSpec
from rlkit.objective.moments import Moments
from rlkit.objective.reward_terms import flat_groups
from rlkit.rollouts.types import Group, outcomes_of

# `draw(n)` starts the next n prompts, which may be none. It returns one or more scored groups, by their numbers from 0.
Draw = Callable[[int], dict[int, Group]]
MOST_AHEAD = 4  # rollouts' worth of prompts at a time, which bounds the memory


@dataclass(frozen=True)
class Collected:
    groups: list[Group]  # those to train on
    used: int  # the prompts up to the last that was needed. The next rollout begins after those
    discarded_tokens: int  # what was sampled for later ones


def is_flat(group: Group, spec: FilterSpec) -> bool:
    """Whether the group's rewards before shaping, and its step rewards, are all equal."""
    named = spec.zero_variance_reward
    rewards = [outcome.scores[named] if named else outcome.reward for outcome in group.outcomes]
    steps = Moments.pooled(outcome.steps for outcome in group.outcomes)
    return all(
        flat_groups(torch.tensor([values], dtype=torch.float64), spec.zero_variance_tolerance)
        for values in (rewards, [steps.lowest, steps.highest])
    )


def in_rounds(draw_all: Callable[[int], list[Group]]) -> Draw:
    """For a sampler that finishes all the prompts that it is given."""
    numbers = itertools.count()
    return lambda count: {next(numbers): group for group in draw_all(count)}


def missing_prompts(wanted: int, live: int, flat: int, running: int) -> int:
    """How many to start where each row costs: enough for the groups that are surely missing, at this rollout's rate."""
    hopeful = live + running
    return min(wanted, math.ceil(max(0, wanted - hopeful) * (hopeful + flat) / hopeful)) if hopeful else wanted


def likely_prompts(wanted: int, live: int, flat: int, running: int, recent_share: float) -> int:
    """How many to start where rows are cheap and rounds are not: enough to fill the rollout about 39 times in 40."""
    share, gap = (recent_share * wanted + live) / (wanted + live + flat), max(0, wanted - live)
    mean, deviation = gap / share, math.sqrt(gap * (1 - share)) / share  # of the negative binomial
    if running >= mean + deviation:  # a margin that has only begun to shrink is left alone
        return 0
    return max(0, min(math.ceil(mean + 2 * deviation), MOST_AHEAD * wanted) - running)


def next_live_share(recent: float, live: int, used: int) -> float:
    """It never reaches 0 or 1."""
    return (recent + (live + 0.5) / (used + 1)) / 2


def collect(
    draw: Draw,
    spec: FilterSpec,
    prompts_left: float = math.inf,
    log: Callable[[list[Group]], object] = lambda groups: None,
    live_share: float | None = None,
    multiple: int = 1,
) -> Collected:
    """Refill takes the first live groups in the stream's order, whichever finish first. `log` sees those used up.

    It draws ahead if it is given the recent `live_share`. It starts a `multiple` of prompts at a time if that many are
    left, and no more than `prompts_left` in all.
    """
    wanted, refills = spec.prompts_per_rollout, spec.zero_variance == "refill"
    most = wanted * (1 + spec.max_refill_rounds) if refills else wanted
    limit = max(wanted, min(most, prompts_left))
    kept, early = list[Group](), dict[int, tuple[Group, bool]]()  # `early` ones wait for a group before them
    started = used = live = flat = 0
    while len(kept) < wanted and used < limit:
        counts = wanted, live, flat, started - live - flat
        count = missing_prompts(*counts) if live_share is None else likely_prompts(*counts, live_share)
        count = int(min(count + -count % multiple, limit - started))
        started += count
        new = {n: (g, spec.zero_variance == "keep" or not is_flat(g, spec)) for n, g in draw(count).items()}
        found = sum(is_live for _, is_live in new.values())
        early, live, flat = early | new, live + found, flat + len(new) - found
        del new  # so that a flat group's tokens are freed before the next draw
        while used in early and len(kept) < wanted:
            log([early[used][0]])
            kept += [group for group, is_live in [early.pop(used)] if is_live]
            used += 1
    if refills and len(kept) < wanted and used == most:
        warnings.warn(
            f"Refill did not find {wanted} groups whose rewards differ among {most} prompts, and trains on those it "
            "has. The prompts may be too easy or too hard for this model. See `max_refill_rounds`.",
            stacklevel=2,
        )
    return Collected(kept, used, sum(outcome.length for outcome in outcomes_of(g for g, _ in early.values())))
