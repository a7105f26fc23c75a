"""The forward passes before an update."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch
from accelerate import Accelerator
from torch import Tensor, nn

from rlkit.config.grpo import GRPOConfig
from rlkit.policy.batch import PackedBatch
from rlkit.policy.reference import StartingAdapter, using
from rlkit.policy.scorer import Scorer
from rlkit.update.micro_batches import micro_batches, parts_of
from rlkit.update.rollout import NOBODY, Rollout


@dataclass(frozen=True)
class Models:
    """The models of a run, and how to score with them."""

    accelerator: Accelerator
    scorer: Scorer
    policy: nn.Module
    reference: nn.Module | StartingAdapter | None = None
    critic: nn.Module | None = None

    @torch.no_grad()
    def run(self, rollout: Rollout, passes: Sequence[str], args: GRPOConfig) -> Rollout:
        """The rollout with `old`, `ref` or `values`. All are batched alike, so equal models give equal numbers."""
        arrays = {}
        if "old" in passes:
            arrays["old"] = self.log_probs(self.policy, rollout, args)
        if "ref" in passes:
            with using(self.reference) as reference:
                arrays["ref"] = self.log_probs(reference, rollout, args)
        if "values" in passes:
            assert self.critic is not None
            arrays["values"] = self._per_token(partial(self.scorer.values, self.critic), rollout, args)
        return rollout.with_arrays(**arrays)

    def log_probs(self, model: nn.Module, rollout: Rollout, args: GRPOConfig) -> dict[int, np.ndarray]:
        return self._per_token(lambda batch: self.scorer.log_probs(model, batch).logp, rollout, args)

    def _per_token(
        self, score: Callable[[PackedBatch], Tensor], rollout: Rollout, args: GRPOConfig
    ) -> dict[int, np.ndarray]:
        """For this process's rows, and 0 where a token is not live."""
        arrays: dict[int, np.ndarray] = {}
        for part, rows in enumerate(parts_of(rollout, args)):
            for batch in (
                micro_batches(rollout, part, args, self.scorer.packs) if (rollout.holders[rows] != NOBODY).any() else ()
            ):
                with self.accelerator.autocast():
                    table = score(batch.packed).detach().float().cpu().numpy()
                arrays |= {
                    row: line[: rollout.lengths[row]].copy() for row, line in zip(batch.rows, table, strict=False)
                }
        return arrays
