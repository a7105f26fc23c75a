"""Refill on rlkit's decoder: groups are scored as they finish, and further prompts join the rows that still run."""

import math
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass, replace

from rlkit.common.errors import InputError
from rlkit.config.specs import FilterSpec
from rlkit.policy.token_choice import LOOK_EVERY, Draft
from rlkit.rollouts.episodes import SingleTurn
from rlkit.rollouts.filter import Collected, Draw
from rlkit.rollouts.samplers import PolicySampler
from rlkit.rollouts.source import GroupSource
from rlkit.rollouts.types import Group, Prompt

LOOKS = 16  # at which groups have finished, during a completion of the greatest length
REWARD_CALLS = 4  # about this many for a rollout's worth of prompts, since the decoder stands still during each


@dataclass(frozen=True)
class _Started:
    number: int  # among the prompts of this rollout
    drafts: list[Draft]


def can_run(source: GroupSource, spec: FilterSpec) -> bool:
    """Each process takes whole groups, and reward functions expect equally many rows on each."""
    sampler = source.episodes.sampler if isinstance(source.episodes, SingleTurn) else None
    is_own = isinstance(sampler, PolicySampler) and sampler.stepper is not None
    return is_own and spec.prompts_per_rollout % source.world.size == 0


class RunningBatch:
    """Every process must make each call."""

    def __init__(self, source: GroupSource, take: Callable[[int], list[Prompt]], spec: FilterSpec) -> None:
        assert isinstance(source.episodes, SingleTurn) and isinstance(source.episodes.sampler, PolicySampler)
        self.source, self.episodes, self.sampler = source, source.episodes, source.episodes.sampler
        self.take, self.spec, self.world = take, spec, source.world
        self._session = ExitStack()
        self._prompts: list[Prompt] = []
        self._unscored: list[_Started] = []
        self._scored: set[int] = set()

    def serve(self, collect: Callable[[Draw], Collected]) -> Collected:
        """Rows that still run at the end are dropped, and their tokens count as discarded."""
        with self._session:
            try:
                collected = collect(self._draw)
            except InputError as error:
                failure = error
            else:
                dropped = sum(draft.drawn for group in self._unscored for draft in group.drafts)
                return replace(
                    collected, discarded_tokens=collected.discarded_tokens + sum(self.world.all_gather(dropped))
                )
        raise failure  # only now, since TRL's gathering of sharded weights does not survive an error

    def _draw(self, count: int) -> dict[int, Group]:
        groups: dict[int, Group] = {}
        with self.source.timer.phase("sample"):
            self._start(count)
        while not groups:
            with self.source.timer.phase("sample"):
                batches = self._advance()
            with self.source.timer.phase("reward"), self.sampler.paused():
                for numbers in batches:
                    groups |= self._score(numbers)
        return groups

    def _start(self, count: int) -> None:
        """The prompts are dealt out in turn, and the last is repeated to make the shares equal."""
        first, size, world = len(self._prompts), self.spec.num_generations, self.world
        self._prompts += self.take(count)
        dealt = [min(first + place, first + count - 1) for place in range(count + -count % world.size)]
        own = dealt[world.index :: world.size]
        rows = [(self._prompts[number], member) for number in own for member in range(size)]
        requests = self.episodes.requests([prompt for prompt, _ in rows], self.source.keys(rows))
        if not first:
            self._session.enter_context(self.sampler.session(requests))
        assert self.sampler.decoder
        self.sampler.decoder.slots.add(drafts := [Draft(request) for request in requests])
        self._unscored += [_Started(n, drafts[at * size : (at + 1) * size]) for at, n in enumerate(own)]

    def _advance(self) -> list[list[list[int]]]:
        """Decode for a while. Returns the batches to score, each with equally many groups of every process.

        The first rollout's worth of prompts is scored apart from the rest, since the metrics describe those alone.
        """
        decoder, wanted = self.sampler.decoder, self.spec.prompts_per_rollout
        assert decoder
        decoder.advance(self.sampler.params, max(LOOK_EVERY, self.episodes.budget // LOOKS))
        own = [group.number for group in self._unscored if all(draft.finished for draft in group.drafts)]
        finished, idle = zip(*self.world.all_gather((own, decoder.is_idle)), strict=True)
        batches = []
        for is_first in (True, False):
            shares = [[number for number in numbers if (number < wanted) == is_first] for numbers in finished]
            if size := min(map(len, shares)):
                batches.append([share[:size] for share in shares])
        ready = sum(len(share) for batch in batches for share in batch)
        return batches if any(idle) or ready >= math.ceil(wanted / REWARD_CALLS) else []

    def _score(self, numbers: list[list[int]]) -> dict[int, Group]:
        """`numbers` has each process's groups."""
        own = []
        for number in numbers[self.world.index]:
            own.append(next(g for g in self._unscored if g.number == number and all(d.finished for d in g.drafts)))
            self._unscored.remove(own[-1])
        prompts = [self._prompts[group.number] for group in own for _ in group.drafts]
        drafts = [draft for group in own for draft in group.drafts]
        samples = [draft.sample(bool(self.sampler.exact)) for draft in drafts]
        trajectories = self.episodes.trajectories(prompts, [draft.request for draft in drafts], samples)
        every = [number for share in numbers for number in share]
        members, is_measured = range(self.spec.num_generations), every[0] < self.spec.prompts_per_rollout
        groups = self.source.grouped([self._prompts[n] for n in every], members, prompts, trajectories, is_measured)
        new = {number: group for number, group in zip(every, groups, strict=True) if number not in self._scored}
        self._scored |= new.keys()
        return new
