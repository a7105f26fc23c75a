"""What `rlkit eval` reports: a model's scores on a set of prompts, each with an interval over the prompts."""

import math
from collections.abc import Callable
from functools import partial
from statistics import fmean
from typing import Any

import torch
from datasets import Dataset

from rlkit.common.statistics import Estimate, estimate, pass_at_k, share
from rlkit.objective.reward_terms import repeated_share
from rlkit.rollouts.evaluation import Evaluation
from rlkit.rollouts.group_metrics import is_right
from rlkit.rollouts.log import as_shown
from rlkit.rollouts.records import turn_records
from rlkit.rollouts.types import Group, Outcome, outcomes_of
from rlkit.update.divergence import divergence
from rlkit.update.pipeline import Pipeline


def score_model(pipeline: Pipeline, prompts: Dataset, k: int) -> tuple[dict[str, Estimate], list[dict[str, Any]]]:
    """The scores by name, and every answer. It runs in one process."""
    evaluation = pipeline.evaluate(prompts, k)
    groups, checker = evaluation.sampled, pipeline.task.rewards.checker

    def per_prompt(value: Callable[[Outcome], float]) -> list[float]:
        return _means([[*map(value, group.outcomes)] for group in groups])

    scores = {}
    if checker:
        correct = per_prompt(lambda outcome: is_right(outcome.scores[checker]))
        greedy = [is_right(outcome.scores[checker]) for outcome in outcomes_of(evaluation.greedy)]
        scores["accuracy"] = share([value for value in greedy if not math.isnan(value)])
        scores[f"mean@{k}"] = share(correct)
        for size in sorted({k, *(2**power for power in range(k.bit_length()))}):
            scores[f"pass@{size}"] = share([pass_at_k(k, round(rate * k), size) for rate in correct])
    # Scores of 0 and 1 are a share, under whatever name, and so get one and the same interval.
    every = outcomes_of(groups)
    columns: dict[str, Callable[[Outcome], float]] = {"reward": lambda outcome: outcome.reward}
    columns |= {f"rewards/{name}": partial(_score_of, name) for name in every[0].scores if len(every[0].scores) > 1}
    for name, value in columns.items():
        binary = all(number in (0, 1) or math.isnan(number) for number in map(value, every))
        scores[name] = (share if binary else estimate)(per_prompt(value))
    if "format" in pipeline.task.rewards.funcs:
        scores["format_rate"] = share(per_prompt(partial(_score_of, "format")))
    scores["length"] = estimate(per_prompt(lambda outcome: outcome.length))
    scores["truncated"] = share(per_prompt(lambda outcome: not outcome.stopped))
    scores["repetition"] = share(
        _means([[repeated_share([torch.from_numpy(t.written)], 2) for t in g.trajectories.values()] for g in groups])
    )
    scores |= {name: estimate(values) for name, values in divergence(groups, pipeline.passes()).items()}
    return scores, _answers(evaluation)


def _score_of(name: str, outcome: Outcome) -> float:
    return outcome.scores[name]


def _means(by_prompt: list[list[float]]) -> list[float]:
    """Samples of one prompt are not independent, so an interval counts prompts."""
    known = ([number for number in numbers if not math.isnan(number)] for numbers in by_prompt)
    return [fmean(numbers) for numbers in known if numbers]


def _answers(evaluation: Evaluation) -> list[dict[str, Any]]:
    def answers(group: Group, name: str | None = None) -> list[dict[str, Any]]:
        return [
            {
                "prompt": as_shown(group.prompt, trajectory).text,
                "solution": group.prompt.example.get("solution"),
                "sample": name or member,
                "completion": trajectory.shown,
                "reward": group.outcomes[member].reward,
                "rewards": group.outcomes[member].scores,
                **({"turns": turn_records(trajectory.dialogue)} if trajectory.dialogue else {}),
            }
            for member, trajectory in group.trajectories.items()
        ]

    result = []
    for index, group in enumerate(evaluation.sampled):
        result += (answers(evaluation.greedy[index], "greedy") if evaluation.greedy else []) + answers(group)
    return result
