"""Apply each arm's objective to the same rollouts, and compare the gradients."""

import math
from copy import copy
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean

import torch
from torch import Tensor

from rlkit.common.errors import InputError
from rlkit.config.grpo import GRPOConfig
from rlkit.jobs.inspector import inspector
from rlkit.jobs.resume import FREE_KEYS, LAYOUT_KEYS, LENGTH_KEYS
from rlkit.recipe.inputs import Prepared
from rlkit.rollouts.filter import collect
from rlkit.rollouts.group_metrics import is_right
from rlkit.rollouts.source import GroupSource
from rlkit.rollouts.stream import PromptStream
from rlkit.rollouts.types import Group, Outcome, outcomes_of
from rlkit.update.micro_batches import micro_batches, row_weights
from rlkit.update.objective import Objective
from rlkit.update.passes import Models
from rlkit.update.preparation import prepare_rollout
from rlkit.update.token_metrics import TokenMetrics
from rlkit.usercode.methods import SURROGATE_SETTINGS

LEAST_COMPLETIONS = 64
KINDS = ("short, right", "long, right", "short, wrong", "long, wrong")
# What an arm may change and still be applied to the baseline's samples. Of these, the optimizer's do not show.
OBJECTIVE_KEYS = {*FREE_KEYS, *LAYOUT_KEYS, *LENGTH_KEYS, *SURROGATE_SETTINGS} | set(
    """algorithm loss_aggregation zero_variance zero_variance_tolerance zero_variance_reward max_refill_rounds beta
    kl_placement kl_estimator kl_target kl_horizon use_bias_correction_kl advantage scale_rewards gamma surrogate
    epsilon epsilon_high delta importance_sampling_level num_iterations entropy_coef overlong_buffer
    missing_eos_penalty reward_clip repetition_penalty_coef repetition_ngram_size step_credit
    mask_truncated_completions vllm_importance_sampling_correction learning_rate lr_scheduler_type warmup_steps optim
    vllm_importance_sampling_mode weight_decay max_grad_norm advantage_kwargs surrogate_kwargs skip_solved
    off_policy_mask_threshold multi_objective_aggregation""".split()
)


@dataclass
class Gradient:
    norm: float
    cosine: float | None  # None if this gradient or the baseline's is zero
    shares: dict[str, float]  # of the token weights, by kind of completion


class Pool:
    """Groups sampled once, and on demand. Every arm reads them from the start."""

    def __init__(self, source: GroupSource, stream: PromptStream) -> None:
        self.source, self.stream, self.position = source, stream, 0
        self.groups: list[Group] = []

    def draw(self, prompts: int) -> list[Group]:
        start, self.position = self.position, self.position + prompts
        if (missing := self.position - len(self.groups)) > 0:
            self.groups += self.source.draw(self.stream.take(missing), self.source.args.num_generations)
        return self.groups[start : self.position]

    def next_rollout(self, args: GRPOConfig) -> list[Group]:
        collected = collect(self.draw, args)
        self.position -= len(collected.surplus)
        return collected.groups


def why_not(arm: Prepared, baseline: Prepared) -> str | None:
    """The reason that an arm's objective cannot be applied to the baseline's samples, or None."""
    if arm.recipe.args.has_critic:
        return "its gradient depends on a trained critic"
    ours, theirs = arm.recipe.settings, baseline.recipe.settings
    keys = [f"`{key}`" for key in ours if key not in OBJECTIVE_KEYS and ours[key] != theirs.get(key)]
    return f"it differs in {', '.join(keys)}, which is not part of the objective" if keys else None


def compare_gradients(arms: dict[str, Prepared], checkpoint: Path | None, seed: int) -> dict[str, Gradient]:
    """The first arm is the baseline. Each gradient is the mean over the same rollouts, at unchanged weights."""
    baseline = next(iter(arms.values()))
    if baseline.recipe.args.has_critic:
        raise InputError("`--gradients` needs a baseline without a critic. Put another arm first.")
    baseline.recipe.args.seed = seed
    trainer = inspector(
        baseline, checkpoint, with_reference=any(arm.recipe.args.needs_reference for arm in arms.values())
    )
    pool, models = Pool(trainer.group_source(), trainer.stream), trainer.models()
    rollouts = math.ceil(LEAST_COMPLETIONS / trainer.args.generation_batch_size)
    kind_of = _Kinds(outcomes_of(pool.draw(rollouts * trainer.args.prompts_per_rollout)), trainer.rewards.checker)

    results, first = {}, None
    for name, arm in arms.items():
        args, pool.position = copy(arm.recipe.args), 0
        kept = [pool.next_rollout(args) for _ in range(rollouts)]
        gradient, weights = _gradient(Objective(args, args.beta, trainer.rewards.named_weights), models, kept, kind_of)
        first = gradient if first is None else first
        norm, lengths = float(gradient.norm()), float(gradient.norm() * first.norm())
        shares = {kind: weights[kind] / (sum(weights.values()) or 1) for kind in KINDS}
        results[name] = Gradient(norm, float(gradient @ first) / lengths if lengths else None, shares)
    return results


class _Kinds:
    """Long is above the mean length. Right is a correct answer, or else a reward above the mean."""

    def __init__(self, outcomes: list[Outcome], checker: str | None) -> None:
        self.checker, self.length = checker, fmean(outcome.length for outcome in outcomes)
        self.reward = fmean([outcome.reward for outcome in outcomes if not math.isnan(outcome.reward)] or [0.0])

    def __call__(self, outcome: Outcome) -> str:
        right = is_right(outcome.scores[self.checker]) == 1 if self.checker else outcome.reward > self.reward
        return f"{'long' if outcome.length > self.length else 'short'}, {'right' if right else 'wrong'}"


def _gradient(objective: Objective, models: Models, kept: list[list[Group]], kind_of: _Kinds) -> tuple[Tensor, dict]:
    args, trainable = objective.args, [weight for weight in models.policy.parameters() if weight.requires_grad]
    for weight in trainable:
        weight.grad = torch.zeros_like(weight)
    shares = dict.fromkeys(KINDS, 0.0)
    for groups in kept:
        rollout, outcomes = prepare_rollout(groups, objective, models)[0], outcomes_of(groups)
        for part in range(args.parts):
            for batch in micro_batches(rollout, part, args, models.scorer.packs):
                with models.accelerator.autocast():
                    scores = models.scorer.log_probs(models.policy, batch.packed)
                    loss = objective.policy_loss(batch, scores, TokenMetrics())
                (loss / (args.parts * len(kept))).backward()
            for row, share in row_weights(rollout, part, args).items():
                shares[kind_of(outcomes[row])] += share * int(rollout.live_lengths[row])
    return torch.cat([weight.grad.flatten().cpu().double() for weight in trainable if weight.grad is not None]), shares
