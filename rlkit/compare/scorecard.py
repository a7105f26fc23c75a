"""What `rlkit eval` reports: a model's scores on a set of prompts, each with an interval over the prompts."""

import math
from collections.abc import Callable, Sequence
from statistics import fmean
from typing import Any

from datasets import Dataset

from rlkit import rewards
from rlkit.compare.statistics import Estimate, estimate, pass_at_k, share
from rlkit.objective.kl import k3
from rlkit.objective.rewards import repeated_share
from rlkit.trainers.evaluation import Evaluation
from rlkit.trainers.filtering import groups_of
from rlkit.trainers.grpo import GRPOTrainer
from rlkit.trainers.rollout import Rollout, Row


def score_model(trainer: GRPOTrainer, prompts: Dataset, k: int) -> tuple[dict[str, Estimate], list[dict[str, Any]]]:
    """The scores by name, and every answer."""
    evaluation = trainer.evaluate_prompts(prompts, k)
    groups, checker = groups_of(evaluation.sampled, k), trainer.judge.checker

    def per_prompt(value: Callable[[Row], float]) -> list[float]:
        """Samples of one prompt are not independent, so an interval counts prompts."""
        known = ([number for number in map(value, group) if not math.isnan(number)] for group in groups)
        return [fmean(numbers) for numbers in known if numbers]

    scores = {}
    if checker:
        correct = per_prompt(lambda row: row.scores[checker])
        scores["accuracy"] = share([v for row in evaluation.greedy if not math.isnan(v := row.scores[checker])])
        scores[f"mean@{k}"] = share(correct)
        for size in sorted({k, *(2**power for power in range(k.bit_length()))}):
            scores[f"pass@{size}"] = share([pass_at_k(k, round(rate * k), size) for rate in correct])
    scores["reward"] = estimate(per_prompt(lambda row: row.reward))
    scores["format_rate"] = share(per_prompt(lambda row: rewards.format([row.completion], prompts=[row.prompt])[0]))
    scores["length"] = estimate(per_prompt(lambda row: len(row.completion_ids)))
    scores["truncated"] = share(per_prompt(lambda row: not row.stopped))
    scores["repetition"] = share(per_prompt(lambda row: repeated_share([row.completion_ids], 2)))
    return scores | _divergence(trainer, evaluation.sampled, k), _answers(evaluation, groups)


def _divergence(trainer: GRPOTrainer, rows: Sequence[Row], k: int) -> dict[str, Estimate]:
    rollout = Rollout.of(rows, trainer.beta)
    trainer.score_rollout(rollout, with_old=True)
    assert rollout.old is not None and rollout.ref is not None
    gap, tokens = rollout.old - rollout.ref, rollout.live.sum(dim=1).view(-1, k).sum(dim=1)
    return {
        "kl": estimate((k3(gap).sum(dim=1).view(-1, k).sum(dim=1) / tokens.clamp(min=1)).tolist()),
        "kl_per_completion": estimate(gap.sum(dim=1).view(-1, k).mean(dim=1).tolist()),
    }


def _answers(evaluation: Evaluation, groups: list[Sequence[Row]]) -> list[dict[str, Any]]:
    return [
        {
            "prompt": row.prompt,
            "solution": example.get("solution"),
            "sample": sample,
            "completion": row.completion,
            "reward": row.reward,
            "rewards": row.scores,
        }
        for index, (example, group) in enumerate(zip(evaluation.examples, groups, strict=True))
        for sample, row in [*(("greedy", row) for row in evaluation.greedy[index : index + 1]), *enumerate(group)]
    ]
