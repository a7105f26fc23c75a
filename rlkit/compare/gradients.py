"""Apply each arm's objective to the same rollouts, and compare the gradients."""

import math
from collections import Counter
from copy import copy
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean

import torch
from torch import Tensor

from rlkit.errors import InputError
from rlkit.runs.inspecting import inspector
from rlkit.runs.preparation import Prepared
from rlkit.runs.resuming import FREE_KEYS, LAYOUT_KEYS, LENGTH_KEYS
from rlkit.trainers.batching import micro_batches
from rlkit.trainers.config import GRPOConfig
from rlkit.trainers.drawing import Drawer
from rlkit.trainers.filtering import collect
from rlkit.trainers.grpo import GRPOTrainer
from rlkit.trainers.rollout import Row

LEAST_COMPLETIONS = 64
KINDS = ("short, right", "long, right", "short, wrong", "long, wrong")
# What an arm may change and still be applied to the baseline's samples. Of these, the optimizer's do not show.
OBJECTIVE_KEYS = {*FREE_KEYS, *LAYOUT_KEYS, *LENGTH_KEYS} | set(
    """algorithm loss_aggregation zero_variance zero_variance_tolerance zero_variance_reward max_refill_rounds beta
    kl_placement kl_estimator kl_target kl_horizon use_bias_correction_kl advantage scale_rewards gamma surrogate
    epsilon epsilon_high delta importance_sampling_level num_iterations entropy_coef overlong_buffer
    missing_eos_penalty reward_clip repetition_penalty_coef repetition_ngram_size step_credit
    mask_truncated_completions vllm_importance_sampling_correction learning_rate lr_scheduler_type warmup_steps optim
    vllm_importance_sampling_mode weight_decay max_grad_norm""".split()  # noqa: SIM905
)


@dataclass
class Gradient:
    norm: float
    cosine: float | None  # None if this gradient or the baseline's is zero
    shares: dict[str, float]  # of the token weights, by kind of completion


class Pool:
    """Groups sampled once, and on demand. Every arm reads them from the start."""

    def __init__(self, trainer: GRPOTrainer) -> None:
        self.trainer, self.position, self.masks_truncated = trainer, 0, False
        self.rows: list[Row] = []

    def draw(self, prompts: int) -> list[Row]:
        args = self.trainer.args
        start, end = self.position * args.num_generations, (self.position + prompts) * args.num_generations
        while len(self.rows) < end:
            more = self.trainer.stream.take(
                min(args.prompts_per_rollout, (end - len(self.rows)) // args.num_generations)
            )
            self.rows += Drawer(self.trainer, self.trainer.judge).draw(more, args.num_generations)
        self.position += prompts
        rows = [copy(row) for row in self.rows[start:end]]
        for row in rows:
            row.live = [flag and (row.stopped or not self.masks_truncated) for flag in row.live]
        return rows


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
    trainer = inspector(baseline, checkpoint, with_reference=any(arm.recipe.args.beta for arm in arms.values()))
    sampling, pool = trainer.args, Pool(trainer)
    sampling.mask_truncated_completions = False
    rollouts = math.ceil(LEAST_COMPLETIONS / sampling.generation_batch_size)
    kind_of = _Kinds(pool.draw(rollouts * sampling.prompts_per_rollout), trainer.judge.checker)

    results, first = {}, None
    for name, arm in arms.items():
        args, pool.position = arm.recipe.args, 0
        pool.masks_truncated = args.mask_truncated_completions
        trainer.args = sampling
        kept = [collect(pool.draw, args).kept for _ in range(rollouts)]
        gradient, weights = _gradient(trainer, args, kept, kind_of)
        first = gradient if first is None else first
        norm, lengths = float(gradient.norm()), float(gradient.norm() * first.norm())
        shares = {kind: weights[kind] / (sum(weights.values()) or 1) for kind in KINDS}
        results[name] = Gradient(norm, float(gradient @ first) / lengths if lengths else None, shares)
    return results


class _Kinds:
    """Long is above the mean length. Right is a correct answer, or else a reward above the mean."""

    def __init__(self, rows: list[Row], checker: str | None) -> None:
        self.checker, self.length = checker, fmean(len(row.completion_ids) for row in rows)
        self.reward = fmean([row.reward for row in rows if not math.isnan(row.reward)] or [0.0])

    def __call__(self, row: Row) -> str:
        right = row.scores[self.checker] >= 1 if self.checker else row.reward > self.reward
        return f"{'long' if len(row.completion_ids) > self.length else 'short'}, {'right' if right else 'wrong'}"


def _gradient(trainer: GRPOTrainer, args: GRPOConfig, kept: list[list[Row]], kind_of: _Kinds) -> tuple[Tensor, Counter]:
    trainer.args, trainer.beta = copy(args), args.beta
    trainer.args.fast_path = False  # so that rows of advantage 0 show their weight too
    trainer.model.zero_grad()
    weights: Counter = Counter()
    for rows in kept:
        rollout = trainer.build_rollout(rows)
        for part in range(args.parts):
            for micro in micro_batches(rollout, part, args, trainer.scorer.share_prompts):
                with trainer.accelerator.autocast():
                    loss = trainer.compute_loss(trainer.model, {"micro_batch": micro})
                (loss / (args.parts * len(kept))).backward()
                for row, weight in zip(micro.rows, micro.weights.sum(dim=1).tolist(), strict=False):
                    weights[kind_of(rows[row])] += weight
    gradients = [p.grad.flatten().cpu().double() for p in trainer.model.parameters() if p.grad is not None]
    return torch.cat(gradients), weights
