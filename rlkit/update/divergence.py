"""How far the policy has moved from its reference, measured on completions that it has sampled."""

from collections.abc import Sequence

import numpy as np
import torch

from rlkit.common.world import all_gather
from rlkit.config.grpo import GRPOConfig
from rlkit.objective.kl import k3
from rlkit.rollouts.types import Group, trajectories_of
from rlkit.update.micro_batches import distribute
from rlkit.update.passes import Models
from rlkit.update.rollout import Experience, Rollout


def divergence(
    groups: Sequence[Group], models: Models, args: GRPOConfig, reuse: bool = False
) -> dict[str, list[float]]:
    """For each prompt, the KL per token and per completion. Every process must call this.

    With `reuse`, the sampler's log-probs stand in for a pass where they are the policy's own.
    """
    rollout, size, passes = Rollout.of(groups, beta=0.0), len(groups[0].outcomes), ["old", "ref"]
    if reuse and all(all_gather(all(trajectory.exact for trajectory in trajectories_of(groups)))):
        logp = {n * size + member: t.sampler_logp for n, g in enumerate(groups) for member, t in g.trajectories.items()}
        rollout, passes = rollout.with_arrays(old=logp), ["ref"]  # type: ignore[arg-type]
    rollout = models.run(distribute(rollout, args, models.scorer.packs), passes, args)
    per_token, summed = np.array(rollout.gather(_sums, (0.0, 0.0))).reshape(-1, size, 2).sum(axis=1).T
    tokens = rollout.live_lengths.reshape(-1, size).sum(axis=1).clip(min=1)
    return {"kl": (per_token / tokens).tolist(), "kl_per_completion": (summed / size).tolist()}


def _sums(_: int, experience: Experience) -> tuple[float, float]:
    gap = torch.tensor(experience.old).double() - torch.tensor(experience.ref)
    return float(k3(gap).sum()), float(gap.sum())
