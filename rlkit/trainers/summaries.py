"""Metrics that describe sampled rows, under TRL's names where TRL has one."""

import math
from collections.abc import Sequence
from statistics import fmean

import torch

from rlkit.objective.moments import variance
from rlkit.objective.rewards import repeated_share
from rlkit.trainers.filtering import groups_of
from rlkit.trainers.rollout import Row


def mean_and_std(values: Sequence[float]) -> tuple[float, float]:
    """Over the values that are not NaN. The mean of none is NaN."""
    column = torch.tensor(values, dtype=torch.float64)
    return float(column.nanmean()), float(variance(column).sqrt())


def describe_rows(rows: Sequence[Row]) -> dict[str, float]:
    metrics = {}
    metrics["reward"], metrics["reward_std"] = mean_and_std([row.reward for row in rows])
    for name in rows[0].scores:
        values = [row.scores[name] for row in rows]
        metrics[f"rewards/{name}/mean"], metrics[f"rewards/{name}/std"] = mean_and_std(values)
        metrics[f"rewards/{name}/unscored"] = fmean(map(math.isnan, values))

    lengths = [len(row.completion_ids) for row in rows]
    stopped = [len(row.completion_ids) for row in rows if row.stopped] or [0]
    for kind, values in (("length", [*map(float, lengths)]), ("terminated_length", [*map(float, stopped)])):
        for name, statistic in (("mean", fmean), ("min", min), ("max", max)):
            metrics[f"completions/{name}_{kind}"] = statistic(values)  # type: ignore[operator]
    ids = [row.completion_ids for row in rows]
    metrics["completions/clipped_ratio"] = fmean(not row.stopped for row in rows)
    metrics["completions/repetition"] = fmean(repeated_share([completion], 2) for completion in ids)
    metrics["completions/distinct_bigrams"] = 1 - repeated_share(ids, 2)
    metrics["completions/distinct"] = len(set(map(tuple, ids))) / len(ids)
    if entropies := [value for row in rows for value in row.entropy or []]:
        metrics["entropy"] = fmean(entropies)
    return metrics


def describe_groups(rows: Sequence[Row], flat: Sequence[bool], judged_by: str | None) -> dict[str, float]:
    """The share of flat groups. One is all right if `judged_by`, or else the reward, is 1 or more in every row."""
    if not flat:
        return {}
    right = wrong = 0
    for group, is_flat in zip(groups_of(rows, len(rows) // len(flat)), flat, strict=True):
        values = [row.scores[judged_by] if judged_by else row.reward for row in group]
        values = [value for value in values if not math.isnan(value)]
        if is_flat and values:
            right += min(values) >= 1
            wrong += max(values) <= 0
    return {
        "frac_reward_zero_std": fmean(flat),
        "groups/all_right": right / len(flat),
        "groups/all_wrong": wrong / len(flat),
    }
