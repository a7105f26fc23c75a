"""Sampling with vLLM, colocated or as a server, through TRL's `VLLMGeneration`."""

import math
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from itertools import chain, groupby
from typing import Any

import numpy as np

from rlkit.policy.token_choice import Request, Sample
from rlkit.rollouts.randomness import own_randomness
from rlkit.rollouts.samplers import SAMPLING_KEYS, PolicySampler
from rlkit.rollouts.types import digest


@dataclass
class VLLMWeights:
    """vLLM's copy of the policy, which is sent again when it is first needed after a change."""

    generation: Any
    stale: bool = True

    def sync(self) -> None:
        if self.stale:
            self.generation.sync_weights()
            self.stale = False

    @contextmanager
    def awake(self) -> Iterator[None]:
        """In sleep mode, TRL drops the weights after every call. This keeps them over turns, refills and batches."""
        generation = self.generation
        if generation.mode != "colocate" or not generation.enable_sleep_mode:
            yield
            return
        self.stale = True
        self.sync()
        generation.llm.wake_up(tags=["kv_cache"])
        generation.enable_sleep_mode = False
        try:
            yield
        finally:
            generation.llm.sleep(level=2)
            generation.enable_sleep_mode = generation._llm_weights_sleeping = True


@dataclass(frozen=True)
class VLLMSampler:
    """vLLM draws its own random numbers, and keeps its own cache of prefixes. Greedy rows go to `own`."""

    weights: VLLMWeights
    own: PolicySampler

    def session(self, episodes: Sequence[Request]) -> AbstractContextManager[None]:
        return nullcontext()

    def sample(self, requests: Sequence[Request]) -> list[Sample]:
        # The processes make one call together, so they must agree on its settings.
        world, spec = self.own.policy.world, self.own.spec
        mine = [(digest(np.asarray(request.ids, np.int32)), request.budget, request.key) for request in requests]
        everyones = list(chain.from_iterable(world.all_gather(mine)))
        if not everyones:
            return []
        prompts, budgets, keys = zip(*everyones, strict=True)
        if None in keys:
            return self.own.sample(requests)

        self.weights.sync()
        generation = self.weights.generation
        for key in SAMPLING_KEYS:
            setattr(generation, key, getattr(spec, key))
        generation.max_completion_length = max(budgets)
        generation.generation_kwargs["stop_token_ids"] = list(self.own.stop_ids)
        # A server reads only every n-th prompt, and samples it n times.
        copies = math.gcd(*(len(list(run)) for _, run in groupby(prompts)))
        ids = [np.asarray(request.ids).tolist() for request in requests]
        # A colocated engine draws from the global generators. A `seed` in TRL's one set of sampling parameters would
        # give all of a group the same completion. Processes that run one engine together must draw alike.
        engine = world.index // spec.vllm_tensor_parallel_size
        with own_randomness(int(keys[0].generator().integers(2**31)) + engine):
            _, completions, logps, *_ = generation.generate(prompts=ids, images=None, num_generations=copies)
        return [
            Sample(np.array(tokens[: r.budget], np.int32), np.array([best[0] for best in logp[: r.budget]], np.float32))
            for r, tokens, logp in zip(requests, completions, logps or [], strict=True)
        ]
