"""Reasons that a study's verdicts may not mean what they seem to."""

from collections.abc import Iterable
from itertools import combinations
from typing import Any

from rlkit.compare.pools import why_apart, why_incomparable
from rlkit.compare.study import LEFT_OUT, Arm, Run, Study, same_settings
from rlkit.store.corrections import in_words

# The switches that change the effective step size or the effective `beta`, by the key that makes up for it.
SCALING = {
    "learning_rate": ("loss_aggregation", "zero_variance", "scale_rewards", "advantage", "surrogate"),
    "beta": ("scale_rewards", "advantage"),
}
WHITENED = ("batch", "gae")


def incomparable(study: Study, arm: Arm, baseline: Arm | None = None) -> str | None:
    """Why an arm's scores cannot be set against the baseline's. The runs within an arm are all of one kind."""
    pair = (baseline or study.arms[0], arm)
    scored = ([run for run in own.runs.values() if run.status == "finished"] for own in pair)
    return next((why_incomparable(base, run, study.metric) for base, run in zip(*scored, strict=False)), None)


def about_the_arms(study: Study) -> list[str]:
    """Runs that are kept apart, and runs that an earlier rlkit trained."""
    caveats = [
        f"{arm.name} is not compared with {study.arms[0].name}. {reason}"
        for arm in study.arms[1:]
        if (reason := incomparable(study, arm))
    ]
    first = {arm.name: run for arm in study.arms for run in reversed(arm.runs.values()) if run.metrics}
    caveats += [
        f"{one} and {other} have the same settings, but are not seeds of one arm: {reason}."
        for one, other in combinations(first, 2)
        if same_settings(first[one], first[other]) and (reason := why_apart(first[one], first[other]))
    ]
    caveats += [f"{run.path} is left out. {run.facts['error']}" for run in study.runs if run.status == LEFT_OUT]
    earlier: dict[str, list[str]] = {}
    for name, run in first.items():
        if run.uncorrected:
            until = f" up to step {run.corrected_after}" if run.corrected_after else ""
            earlier.setdefault(f"{until}, before this correction: {in_words(run.uncorrected)}", []).append(name)
    return caveats + [f"An earlier rlkit trained {', '.join(names)}{text}." for text, names in earlier.items()]


def about_the_runs(runs: list[Run], metric: str) -> list[str]:
    """Their scores cannot tell the arms apart, or their code changed under them."""
    caveats = []
    if len(runs) > 1 and metric == "accuracy" and (scores := {run.score(metric) for run in runs}) in ({0}, {1}):
        caveats.append(
            f"Every run has an accuracy of {scores.pop():.0%}, so the arms cannot be told apart. Use "
            "prompts that the model gets right only in part, or compare by `metric: reward`."
        )
    elif len(runs) > 1 and {run.score(metric) for run in runs} == {0}:
        caveats.append("Every run scores 0, so the arms cannot be told apart. Use easier prompts, or train for longer.")
    changes = [(run, change) for run in runs for change in run.facts.get("code_changes", [])]
    return caveats + [f"{c['file']} was edited during {run.path}, from step {c['step']} on." for run, c in changes]


def about_tuning(study: Study) -> list[str]:
    settings = [next((run.settings for run in arm.runs.values() if run.settings), {}) for arm in study.arms]
    caveats = []
    for key, switches in SCALING.items():
        if key == "beta" and any(own.get("advantage") in WHITENED for own in settings):
            switches += ("kl_placement",)  # these whiten a KL in the reward together with the reward
        differing = [f"`{name}`" for name in switches if _varies(own.get(name) for own in settings)]
        if differing and key not in study.searched and any(own.get(key) for own in settings):
            effect = "step size" if key == "learning_rate" else "`beta`"
            caveats.append(
                f"`{key}` was not tuned, and the arms differ in {', '.join(differing)}, which changes the effective "
                f"{effect}. A verdict may only say which arm suits this `{key}`. "
                f"Put `{key}` under `tune`, with several values."
            )
    if stale := [arm.name for arm in study.arms if arm.is_untuned(study.metric)]:
        caveats.append(
            f"The runs of {', '.join(stale)} are from an earlier start, and do not have the values, the data or "
            "the code of the best tuning runs. Run the sweep again with `--overwrite`."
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
