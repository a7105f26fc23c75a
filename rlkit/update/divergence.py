"""How far the policy has moved from its reference, measured on completions that it has sampled."""

from collections.abc import Sequence

import numpy as np
import torch

from rlkit.objective.kl import k3
from rlkit.rollouts.types import Group, trajectories_of
from rlkit.update.passes import Passes
from rlkit.update.rollout import Experience, Rollout


def divergence(groups: Sequence[Group], passes: Passes, reuse: bool = False) -> dict[str, list[float]]:
    """For each prompt, the KL per token and per completion. Every process must call this.

    With `reuse`, the sampler's log-probs stand in for a pass where they are the policy's own.
    """
    world, size = passes.policy.world, len(groups[0].outcomes)
    rollout, needed = Rollout.of(groups, beta=0.0), ["old", "ref"]
    if reuse and all(world.all_gather(all(trajectory.exact for trajectory in trajectories_of(groups)))):
        logp = {n * size + member: t.sampler_logp for n, g in enumerate(groups) for member, t in g.trajectories.items()}
        rollout, needed = rollout.with_arrays(old=logp), ["ref"]  # type: ignore[arg-type]
    rollout = passes.run(rollout, needed)
    per_token, summed = np.array(rollout.gather(_sums, (0.0, 0.0), world)).reshape(-1, size, 2).sum(axis=1).T
    tokens = rollout.live_lengths.reshape(-1, size).sum(axis=1).clip(min=1)
    return {"kl": (per_token / tokens).tolist(), "kl_per_completion": (summed / size).tolist()}


def _sums(_: int, experience: Experience) -> tuple[float, float]:
    gap = torch.tensor(experience.old).double() - torch.tensor(experience.ref)
    return float(k3(gap).sum()), float(gap.sum())
