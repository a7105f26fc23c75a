"""Reasons that a study's verdicts may not mean what they seem to."""

from collections.abc import Iterable
from typing import Any

from rlkit.compare.study import REWARD_KEYS, Run, Study

# The switches that change the effective step size or the effective `beta`, by the key that makes up for it.
SCALING = {
    "learning_rate": ("loss_aggregation", "zero_variance", "scale_rewards", "advantage", "surrogate"),
    "beta": ("kl_placement", "kl_estimator", "scale_rewards", "advantage"),
}


def about_the_runs(runs: list[Run], metric: str) -> list[str]:
    """Their scores may not measure the same thing, or cannot tell the arms apart."""
    caveats = []
    if _varies(run.facts.get("held_out_fingerprint") for run in runs):
        caveats.append("The runs were scored on different held-out prompts.")
    if metric == "reward" and any(_varies(run.settings.get(key) or "" for run in runs) for key in REWARD_KEYS):
        caveats.append("The runs have different rewards, so their scores do not mean the same.")
    if len(runs) > 1 and metric == "accuracy" and (scores := {run.score(metric) for run in runs}) in ({0}, {1}):
        caveats.append(
            f"Every run has an accuracy of {scores.pop():.0%}, so the arms cannot be told apart. Use "
            "prompts that the model gets right only in part, or compare by `metric: reward`."
        )
    elif len(runs) > 1 and {run.score(metric) for run in runs} == {0}:
        caveats.append("Every run scores 0, so the arms cannot be told apart. Use easier prompts, or train for longer.")
    code = [run.facts.get("code_fingerprints", {}) for run in runs]
    edited = [name for name in sorted({name for own in code for name in own}) if _varies(own.get(name) for own in code)]
    caveats += [f"{name} was not the same in all runs. Redo those from before the edit." for name in edited]
    changes = [(run, change) for run in runs for change in run.facts.get("code_changes", [])]
    return caveats + [f"{c['file']} was edited during {run.path}, from step {c['step']} on." for run, c in changes]


def about_tuning(study: Study) -> list[str]:
    settings = [next((run.settings for run in arm.runs.values() if run.settings), {}) for arm in study.arms]
    caveats = []
    for key, switches in SCALING.items():
        differing = [f"`{name}`" for name in switches if _varies(own.get(name) for own in settings)]
        if differing and key not in study.searched and any(own.get(key) for own in settings):
            effect = "step size" if key == "learning_rate" else "`beta`"
            caveats.append(
                f"The arms were not tuned, and differ in {', '.join(differing)}, which changes the effective {effect}. "
                f"A verdict may only say which arm suits this `{key}`. Put `{key}` under `tune`, with several values."
            )
    if stale := [arm.name for arm in study.arms if arm.is_untuned(study.metric)]:
        caveats.append(
            f"The runs of {', '.join(stale)} are from an earlier start, and do not have the values that tuning chose. "
            "Move their `seed-*` folders away, and run the sweep again."
        )
    for key, values in study.searched.items():
        if tied := [arm.name for arm in study.arms if arm.is_tied(study.metric, key)]:
            caveats.append(
                f"For {', '.join(tied)}, tuning found several values of `{key}` equally good, and took the first. "
                "Use more `tuning_seeds`, or longer runs."
            )
        if not all(type(value) in (int, float) for value in values):
            continue
        chosen = {arm.name: arm.tuned(study.metric).get(key) for arm in study.arms if arm.name not in tied}
        for end, value in (("lowest", min(values)), ("highest", max(values))):
            names = [name for name, best in chosen.items() if best == value]
            if names and value:  # there is nothing below 0 to try
                caveats.append(
                    f"For {', '.join(names)}, the best `{key}` was {value:g}, the {end} that was tried. "
                    "A better one may lie beyond, so widen the range."
                )
    return caveats


def about_the_design(study: Study) -> list[str]:
    caveats = [
        f"{lost} of the {len(arm.runs)} runs of {arm.name} failed. Its score leaves them out, which may flatter it."
        for arm in study.arms
        if 0 < (lost := sum(run.status == "failed" for run in arm.runs.values())) < len(arm.runs)
    ]
    return caveats + [
        f"{change} after some results were in. If they led to that, the verdicts err more often than stated."
        for change in study.changes
    ]


def _varies(values: Iterable[Any]) -> bool:
    return len({str(value) for value in values if value is not None}) > 1
