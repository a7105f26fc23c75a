"""From rewards to each token's advantage."""

from collections.abc import Sequence

import torch
from torch import Tensor

from rlkit.objective import process
from rlkit.objective.advantages import GROUP_BASELINES, gae, group_advantages, on_last_token, rewards_to_go
from rlkit.objective.kl import ESTIMATORS
from rlkit.objective.moments import whiten
from rlkit.objective.rewards import overlong_penalty, repeated_share
from rlkit.trainers.config import GRPOConfig
from rlkit.trainers.rollout import Rollout, Row, table


def shaped_rewards(rows: Sequence[Row], args: GRPOConfig, has_outcome: bool) -> Tensor:
    """Each row's outcome reward with its shaping. With step rewards alone, the outcome is 0."""

    def column(values: list[float]) -> Tensor:
        return torch.tensor(values, dtype=torch.float64)

    rewards = column([row.reward for row in rows]) * has_outcome
    if args.reward_clip:
        rewards = rewards.clamp(-args.reward_clip, args.reward_clip)
    if args.overlong_buffer:
        lengths = column([len(row.completion_ids) for row in rows])
        rewards -= overlong_penalty(lengths, args.max_completion_length, args.overlong_buffer)
    if args.missing_eos_penalty:
        rewards -= args.missing_eos_penalty * column([not row.stopped for row in rows])
    if args.repetition_penalty_coef:
        shares = [repeated_share([row.completion_ids], args.repetition_ngram_size) for row in rows]
        rewards -= args.repetition_penalty_coef * column(shares)
    return rewards


def assign_credit(rollout: Rollout, rows: Sequence[Row], rewards: Tensor, args: GRPOConfig) -> None:
    """Set the rollout's advantages, and with a critic its returns."""
    live, size = rollout.live, args.num_generations
    steps = table([row.step_rewards for row in rows], torch.nan)
    ends = table([row.step_ends for row in rows], -1, torch.long)
    penalty = torch.zeros_like(rollout.advantages)
    if args.kl_placement == "reward" and rollout.ref is not None and rollout.old is not None:
        penalty = rollout.beta * ESTIMATORS[args.kl_estimator](rollout.old - rollout.ref) * live

    if args.advantage in GROUP_BASELINES:
        outcome = group_advantages((rewards - penalty.sum(dim=1)).view(-1, size), args.advantage, args.scale_rewards)
        stepwise = process.STEP_CREDITS[args.step_credit](process.standardised_steps(steps, size), ends, live)
        rollout.advantages = outcome.view(-1, 1) * live + stepwise
        return

    scored = (~rewards.isnan() | ~steps.isnan().all(dim=1))[:, None]
    token_rewards = on_last_token(rewards, live) + process.on_step_ends(steps, ends, live) - penalty
    if rollout.values is None:
        advantages = rewards_to_go(token_rewards, live, args.gamma)
    else:
        advantages = gae(token_rewards, rollout.values, live, args.gamma, args.lam)
        rollout.returns = (advantages + rollout.values).masked_fill(~scored, torch.nan)
    rollout.advantages = whiten(advantages, live & scored)
