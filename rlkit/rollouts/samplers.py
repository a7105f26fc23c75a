"""What turns requests into samples, and the sampler that uses the trainer's own weights."""

import math
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import dataclass
from typing import Protocol

import torch
from accelerate import Accelerator
from torch import nn
from trl.models import unwrap_model_for_generation

from rlkit.common.world import all_gather
from rlkit.config.grpo import GRPOConfig
from rlkit.policy.adapters import base_of
from rlkit.policy.batch import distinct
from rlkit.policy.decoder import Decoder
from rlkit.policy.generation import generate, waves
from rlkit.policy.merged_layers import merged_linears
from rlkit.policy.modes import evaluating
from rlkit.policy.shards import gathered, is_sharded
from rlkit.policy.token_choice import Draft, Request, Sample, SamplingParams

# Merging takes as long as it saves in about this many decoded positions, or in this many tokens of prompts.
MERGE_FROM_LENGTH = 12
MERGE_FROM_PROMPT_TOKENS = 600
SAMPLING_KEYS = ("temperature", "top_k", "top_p", "min_p", "repetition_penalty")


class Sampler(Protocol):
    """Every process must make each call, with any number of requests, or with none."""

    def sample(self, requests: Sequence[Request]) -> list[Sample]: ...

    def session(self, episodes: Sequence[Request]) -> AbstractContextManager[None]:
        """Stay ready between the turns of some episodes. Each is given as its prompt, with the budget of all turns."""


def context_length(model: nn.Module) -> float:
    """The most tokens that the model takes."""
    return getattr(base_of(model).config.get_text_config(), "max_position_embeddings", None) or math.inf


@dataclass
class PolicySampler:
    """`model` is the policy inside its DDP or DeepSpeed wrapper. Without a `decoder`, `generate` runs it."""

    model: nn.Module
    accelerator: Accelerator
    args: GRPOConfig
    stop_ids: Sequence[int]
    decoder: Decoder | None

    def __post_init__(self) -> None:
        args, self._policy = self.args, self.accelerator.unwrap_model(self.model)
        self._options = {} if args.use_vllm else dict(args.generation_kwargs or {})
        if args.cache_implementation:
            self._options["cache_implementation"] = args.cache_implementation
        # Before training starts no engine fetches sharded weights, so they are gathered whatever the config says.
        has_engine = self.model is not self._policy
        self._stays_sharded = is_sharded(self._policy) and has_engine and not args.ds3_gather_for_generation
        self.decoder = None if self._options or self._stays_sharded else self.decoder
        self._exact: bool | None = None  # None outside a session

    @contextmanager
    def session(self, episodes: Sequence[Request]) -> Iterator[None]:
        model = base_of(self._policy)
        with ExitStack() as stack:
            stack.enter_context(evaluating(self._policy))
            if is_sharded(model) and self.model is self._policy:
                stack.enter_context(gathered(model))
            elif is_sharded(model) and not self._stays_sharded:
                kept = {"gradient_checkpointing_kwargs": self.args.activation_checkpointing_kwargs}
                stack.enter_context(unwrap_model_for_generation(self.model, self.accelerator, **kept))
            stack.enter_context(self.accelerator.autocast())
            if dtype := episodes and self._merge_dtype(model, episodes):
                stack.enter_context(merged_linears(model, dtype, len(episodes)))
            if episodes and self.decoder:
                stack.callback(self.decoder.release)
                self.decoder.reserve(len(episodes), max(len(request.ids) + request.budget for request in episodes))
            self._exact = dtype not in (torch.bfloat16, torch.float16)
            stack.callback(setattr, self, "_exact", None)
            yield

    def sample(self, requests: Sequence[Request]) -> list[Sample]:
        if self._exact is None:
            with self.session(requests):
                return self.sample(requests)
        args, drafts = self.args, [Draft(request) for request in requests]
        params = SamplingParams(tuple(self.stop_ids), **{key: getattr(args, key) for key in SAMPLING_KEYS})
        if self.decoder is None:
            batches = waves(drafts, args.sampling_token_budget, context_length(self._policy))
            if self._stays_sharded:  # a process with nothing to sample must still help the others to fetch weights
                batches += [[Draft(Request([0], 1, None))] for _ in range(max(all_gather(len(batches))) - len(batches))]
            for batch in batches:
                generate(base_of(self._policy), batch, params, self._options, synced=self._stays_sharded)
        elif drafts:
            self.decoder.decode(drafts, params)
        return [draft.sample(self._exact) for draft in drafts]

    def _merge_dtype(self, model: nn.Module, requests: Sequence[Request]) -> torch.dtype | None:
        """In 16 bits a merge rounds small updates away, so it is done there only when `rollout_dtype` asks."""
        if self.args.rollout_dtype and all(request.key for request in requests):
            return getattr(torch, self.args.rollout_dtype)
        exact = model.dtype == torch.float32 and self.accelerator.mixed_precision == "no"
        if not (self.decoder and not self.decoder.compiled and exact and model.device == torch.device("cpu")):
            return None
        is_long = max(request.budget for request in requests) >= MERGE_FROM_LENGTH
        prompts = distinct([request.ids for request in requests])[0]
        return torch.float32 if is_long or sum(map(len, prompts)) >= MERGE_FROM_PROMPT_TOKENS else None
