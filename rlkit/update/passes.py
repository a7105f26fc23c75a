"""The forward passes before an update."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch
from torch import Tensor, nn

from rlkit.policy.batch import PackedBatch
from rlkit.policy.policy import Policy
from rlkit.update.micro_batches import Batcher
from rlkit.update.rollout import NOBODY, Rollout


@dataclass(frozen=True)
class Passes:
    """All are batched alike, so that equal models give equal numbers."""

    policy: Policy
    batcher: Batcher
    critic: nn.Module | None = None

    @torch.no_grad()
    def run(self, rollout: Rollout, passes: Sequence[str]) -> Rollout:
        """The rollout, dealt out to the processes, with `old`, `ref` or `values`. Every process must call this."""
        rollout, arrays = self.batcher.distribute(rollout), {}
        if "old" in passes:
            arrays["old"] = self.log_probs(self.policy.model, rollout)
        if "ref" in passes:
            with self.policy.using_reference() as reference:
                arrays["ref"] = self.log_probs(reference, rollout)
        if "values" in passes:
            assert self.critic is not None
            arrays["values"] = self._per_token(partial(self.policy.scorer.values, self.critic), rollout)
        return rollout.with_arrays(**arrays)

    def log_probs(self, model: nn.Module, rollout: Rollout) -> dict[int, np.ndarray]:
        return self._per_token(lambda batch: self.policy.scorer.log_probs(model, batch).logp, rollout)

    def _per_token(self, score: Callable[[PackedBatch], Tensor], rollout: Rollout) -> dict[int, np.ndarray]:
        """For this process's rows, and 0 where a token is not live."""
        arrays: dict[int, np.ndarray] = {}
        for part, rows in enumerate(self.batcher.parts_of(rollout)):
            if (rollout.holders[rows] == NOBODY).all():
                continue
            for batch in self.batcher.micro_batches(rollout, part):
                with self.policy.accelerator.autocast():
                    table = score(batch.packed).detach().float().cpu().numpy()
                for row, line in zip(batch.rows, table, strict=False):
                    arrays[row] = line[: rollout.lengths[row]].copy()
        return arrays
