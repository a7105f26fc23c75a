"""The doctor's check of whether the rewards can teach anything."""

import math
from collections.abc import Sequence
from statistics import fmean

import numpy as np
from scipy.stats import betabinom

from rlkit.diagnostics.findings import Finding
from rlkit.objective.advantages import GROUP_BASELINES
from rlkit.trainers.filtering import find_flat, groups_of
from rlkit.trainers.grpo import GRPOTrainer
from rlkit.trainers.rollout import Row
from rlkit.trainers.summaries import describe_groups, mean_and_std

DROWNED = 20


def check_signal(rows: Sequence[Row], trainer: GRPOTrainer) -> list[Finding]:
    return [_variation(rows, trainer), *_each_reward(rows, trainer)]


def _variation(rows: Sequence[Row], trainer: GRPOTrainer) -> Finding:
    args = trainer.args
    mean, deviation = mean_and_std([row.reward for row in rows])
    stuck = "There is no signal: use other prompts or a stronger model, or give partial credit."
    if args.num_generations == 1:
        message = f"The reward has a mean of {mean:.3g} and a deviation of {deviation:.3g}."
        return Finding("ok", message) if deviation else Finding("problem", f"{message} {stuck}")

    flat = find_flat(rows, args)
    shares = describe_groups(rows, flat, args.zero_variance_reward or trainer.judge.checker)
    message = (
        f"{fmean(flat):.0%} of {len(flat)} groups are flat: {shares['groups/all_right']:.0%} all right, and "
        f"{shares['groups/all_wrong']:.0%} all wrong."
    )
    if all(flat) and (args.advantage in GROUP_BASELINES or args.zero_variance != "keep" or not deviation):
        return Finding("problem", f"{message} {stuck}")
    if fmean(flat) <= 0.7:
        return Finding("ok", message)
    size = helpful_group_size(groups_of(rows, args.num_generations))
    advice = (
        f"`num_generations: {size}` would leave about half flat" if size else "No likely group size would halve that"
    )
    return Finding("warning", f"{message} {advice}; `zero_variance: refill` replaces them.")


def helpful_group_size(groups: Sequence[Sequence[Row]]) -> int | None:
    """The size at which half the groups would be flat, if prompts' success rates follow the beta law that fits best."""
    size, lowest = len(groups[0]), np.nanmin([row.reward for group in groups for row in group])
    successes = np.array([sum(row.reward > lowest for row in group) for group in groups])
    a, b = (axis.ravel() for axis in np.meshgrid(*[np.logspace(-2, 2.5, 40)] * 2))
    best = betabinom.logpmf(successes[:, None], size, a, b).sum(axis=0).argmax()
    larger = (size * 2**power for power in range(1, 6))
    return next((n for n in larger if betabinom.pmf([0, n], n, a[best], b[best]).sum() <= 0.5), None)


def _each_reward(rows: Sequence[Row], trainer: GRPOTrainer) -> list[Finding]:
    judge, findings, pulls = trainer.judge, [], {}
    weights = dict(zip(judge.funcs, judge.weights.tolist(), strict=True))
    size = trainer.args.num_generations if trainer.args.num_generations > 1 else len(rows)
    for name in rows[0].scores:
        values = [row.scores[name] for row in rows]
        missing, (mean, deviation) = fmean(map(math.isnan, values)), mean_and_std(values)
        if missing > 0.5:
            alone = fmean(math.isnan(row.reward) for row in rows) > 0.5
            message = f"`{name}` returns None for {missing:.0%} of completions. Check the columns that it reads."
            findings.append(Finding("problem" if alone else "warning", message))
        elif not deviation and weights.get(name, 1):
            findings.append(Finding("warning", f"`{name}` is constant at {mean:.3g}, so it teaches nothing yet."))
        elif weights.get(name):
            within = [mean_and_std([row.scores[name] for row in group])[1] for group in groups_of(rows, size)]
            if any(within):  # a reward that is rarely earned is judged where it does vary
                pulls[name] = abs(weights[name]) * fmean(filter(None, within))
    loudest = max(pulls, key=pulls.__getitem__, default="")
    for name, pull in pulls.items():
        if pulls[loudest] > DROWNED * pull:
            message = f"`{loudest}` drowns `{name}`: in a group it varies {pulls[loudest] / pull:.0f} times as much."
            findings.append(Finding("warning", f"{message} Unless that is a tie-breaker, change `reward_weights`."))
    return findings
