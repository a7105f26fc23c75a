"""Choose how to decode for a model and a config, and do it."""

from collections.abc import Sequence
from contextlib import ExitStack

import torch
from accelerate import Accelerator
from torch import nn
from trl.models import unwrap_model_for_generation

from rlkit.policy.adapters import base_of
from rlkit.policy.choosing import Chooser, Key, Sample, Sampling
from rlkit.policy.merging import merged_linears
from rlkit.policy.modes import evaluating
from rlkit.policy.sampling import decode_plain, decode_shared
from rlkit.policy.sharding import gathered, is_sharded
from rlkit.trainers.config import GRPOConfig

# Merging takes as long as it saves in about this many decoded positions.
MERGE_FROM_LENGTH = 12


class Sampler:
    def __init__(self, args: GRPOConfig, accelerator: Accelerator, stop_ids: Sequence[int], fast: bool) -> None:
        self.args, self.accelerator, self.stop_ids = args, accelerator, tuple(stop_ids)
        self.options = {} if args.use_vllm else dict(args.generation_kwargs or {})
        if args.cache_implementation:
            self.options["cache_implementation"] = args.cache_implementation
        self.fast = fast and not self.options

    def sample(self, wrapped: nn.Module, prompts: Sequence[Sequence[int]], keys: Sequence[Key]) -> list[Sample]:
        """Complete each prompt with the random numbers of its key. Under ZeRO-3 every process must call this."""
        args = self.args
        cuts = {name: getattr(args, name) for name in ("temperature", "top_k", "top_p", "min_p", "repetition_penalty")}
        chooser = Chooser(prompts, keys, Sampling(args.max_completion_length, self.stop_ids, **cuts))
        policy = self.accelerator.unwrap_model(wrapped)
        model = base_of(policy)
        # Before training starts no engine fetches sharded weights, so they are gathered whatever the config says.
        stays_sharded = is_sharded(model) and wrapped is not policy and not args.ds3_gather_for_generation

        with ExitStack() as stack:
            stack.enter_context(evaluating(policy))
            if is_sharded(model) and not stays_sharded:
                whole = gathered(model) if wrapped is policy else unwrap_model_for_generation(wrapped, self.accelerator)
                stack.enter_context(whole)
            stack.enter_context(self.accelerator.autocast())
            fast = self.fast and not stays_sharded
            if dtype := self._merge_dtype(model, fast, greedy=None in keys):
                stack.enter_context(merged_linears(model, dtype, len(prompts)))
            if fast:
                decode_shared(model, chooser)
            else:
                decode_plain(model, chooser, self.options, synced=stays_sharded)
        return chooser.samples

    def _merge_dtype(self, model: nn.Module, fast: bool, greedy: bool) -> torch.dtype | None:
        """In 16 bits a merge rounds small updates away, so it is done there only when `rollout_dtype` asks."""
        if self.args.rollout_dtype and not greedy:
            return getattr(torch, self.args.rollout_dtype)
        exact = model.dtype == torch.float32 and self.accelerator.mixed_precision == "no"
        worth_it = self.args.use_cpu and self.args.max_completion_length >= MERGE_FROM_LENGTH
        return torch.float32 if fast and exact and worth_it else None
