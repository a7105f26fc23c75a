"""From rewards to each token's advantage. A process works on its own rows, with statistics from all of them."""

from collections.abc import Mapping, Sequence

import numpy as np
import torch
from torch import Tensor

from rlkit.common.world import all_gather
from rlkit.config.grpo import GRPOConfig
from rlkit.objective import process
from rlkit.objective.advantages import (
    gae,
    group_advantages,
    normalised_sum,
    on_last_token,
    relative_penalties,
    rewards_to_go,
    standardised_over_rollout,
)
from rlkit.objective.kl import ESTIMATORS
from rlkit.objective.moments import Moments, whiten
from rlkit.objective.reward_terms import overlong_penalty, repeated_share
from rlkit.rollouts.types import Group, outcomes_of
from rlkit.update.own_methods import own_advantages
from rlkit.update.rollout import Experience, Rollout
from rlkit.usercode.methods import Method


def shaped_rewards(groups: Sequence[Group], args: GRPOConfig, weights: Mapping[str, float]) -> Tensor:
    """Each row's outcome reward with its shaping, (rows,). With step rewards alone, the outcome is 0."""

    def column(values: list[float]) -> Tensor:
        return torch.tensor(values, dtype=torch.float64)

    outcomes = outcomes_of(groups)
    rewards = column([outcome.reward for outcome in outcomes]) * bool(weights)
    if args.multi_objective_aggregation == "normalize_then_sum" and weights:
        scores = torch.stack([*map(_scores(groups).__getitem__, weights)])
        rewards = normalised_sum(scores, column([*weights.values()])).flatten()
    if args.reward_clip:
        rewards = rewards.clamp(-args.reward_clip, args.reward_clip)
    if args.overlong_buffer:
        lengths = column([outcome.length for outcome in outcomes])
        rewards -= overlong_penalty(lengths, args.max_completion_length, args.overlong_buffer)
    if args.missing_eos_penalty:
        rewards -= args.missing_eos_penalty * column([not outcome.stopped for outcome in outcomes])
    if args.repetition_penalty_coef:
        shares = torch.zeros(len(groups), args.num_generations, dtype=torch.float64)
        for number, group in enumerate(groups):
            for member, trajectory in group.trajectories.items():
                shares[number, member] = repeated_share([torch.tensor(trajectory.written)], args.repetition_ngram_size)
        rewards -= args.repetition_penalty_coef * torch.stack(all_gather(shares)).sum(dim=0).flatten()
    return rewards


def against_the_group(rollout: Rollout, groups: Sequence[Group], rewards: Tensor, args: GRPOConfig) -> Rollout:
    """Every token gets its row's advantage within the group, and the credit for its steps."""
    size = args.num_generations
    rewards = rewards.view(-1, size)
    by_group = _row_advantages(rewards, groups, args)
    if rollout.beta and args.kl_placement == "reward":
        penalties = rollout.gather(lambda _, experience: float(_kl_penalty(experience, rollout.beta, args).sum()), 0.0)
        baseline = "group" if isinstance(args.advantage, Method) else args.advantage
        by_group = by_group - relative_penalties(rewards.new_tensor(penalties).view_as(rewards), rewards, baseline)
    by_row = by_group.flatten().tolist()
    step_moments = [Moments.pooled(outcome.steps for outcome in group.outcomes) for group in groups]

    def advantages(row: int, experience: Experience) -> np.ndarray:
        if experience.step_rewards is None:
            return experience.live * np.float32(by_row[row])
        live, steps = _row(experience.live), _row(experience.step_rewards)
        steps = process.standardised_steps(steps, step_moments[row // size])
        credit = process.STEP_CREDITS[args.step_credit](steps, _row(experience.step_ends), live)
        return _array(by_row[row] * live.double() + credit)

    return rollout.with_arrays(advantages={row: advantages(row, own) for row, own in rollout.own.items()})


def _row_advantages(rewards: Tensor, groups: Sequence[Group], args: GRPOConfig) -> Tensor:
    if isinstance(args.advantage, Method):
        lengths = rewards.new_tensor([[outcome.live_length for outcome in group.outcomes] for group in groups])
        return own_advantages(args, {"rewards": rewards, "lengths": lengths, "scores": _scores(groups)})
    if args.multi_objective_aggregation == "normalize_then_sum":
        return standardised_over_rollout(rewards)
    return group_advantages(rewards, args.advantage, args.scale_rewards)


def _scores(groups: Sequence[Group]) -> dict[str, Tensor]:
    """Each reward function's, (groups, members)."""
    names = list(groups[0].outcomes[0].scores)
    table = [[[outcome.scores[name] for outcome in group.outcomes] for group in groups] for name in names]
    return dict(zip(names, torch.tensor(table, dtype=torch.float64), strict=True))


def over_time(rollout: Rollout, groups: Sequence[Group], rewards: Tensor, args: GRPOConfig) -> Rollout:
    """Rewards to go, or with a critic GAE and its returns, whitened over the whole rollout."""
    scored = ~rewards.isnan() | torch.tensor([outcome.steps.size > 0 for outcome in outcomes_of(groups)])
    raw, returns = {}, {}
    for row, experience in rollout.own.items():
        live = _row(experience.live)
        token_rewards = on_last_token(rewards[row : row + 1], live)
        if experience.turn_rewards is not None:  # each moves from the last token to its own turn's
            turns = _row(experience.turn_rewards)
            token_rewards += process.on_step_ends(turns, _row(experience.turn_ends), live)
            token_rewards -= on_last_token(turns.sum(dim=1), live)
        if rollout.beta and args.kl_placement == "reward":
            token_rewards -= _kl_penalty(experience, rollout.beta, args)
        if experience.step_rewards is not None:
            token_rewards += process.on_step_ends(_row(experience.step_rewards), _row(experience.step_ends), live)
        if experience.values is None:
            raw[row] = rewards_to_go(token_rewards, live, args.gamma)
        else:
            values = _row(experience.values)
            raw[row] = gae(token_rewards, values, live, args.gamma, args.lam)
            returns[row] = _array((raw[row] + values).masked_fill(~scored[row], torch.nan))

    def counted(row: int) -> Tensor:
        return _row(rollout.own[row].live) & scored[row]

    moments = Moments.pooled(rollout.gather(lambda row, _: Moments.of(raw[row][counted(row)]), Moments()))
    advantages = {row: _array(whiten(raw.pop(row), counted(row), moments)) for row in rollout.own}
    return rollout.with_arrays(advantages=advantages, **({"returns": returns} if returns else {}))


def _kl_penalty(experience: Experience, beta: float, args: GRPOConfig) -> Tensor:
    return beta * ESTIMATORS[args.kl_estimator](_row(experience.old) - _row(experience.ref)) * _row(experience.live)


def _row(values: np.ndarray | None) -> Tensor:
    """As the formulas take it: one row of a table, and in float64 if it holds real numbers."""
    assert values is not None
    tensor = torch.from_numpy(values)[None]
    return tensor.double() if tensor.is_floating_point() else tensor


def _array(row: Tensor) -> np.ndarray:
    return row[0].numpy().astype(np.float32)
