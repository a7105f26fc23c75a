"""A run's score at a budget of steps, tokens or KL, read off the line between two of its evaluations."""

from typing import NamedTuple

import numpy as np

from rlkit.compare.study import Run

# A learning curve bends most before its first evaluation, so a straight line is a crude guess there, unless the
# place is at least this share of the way to that evaluation.
NEAR = 0.8


class Reading(NamedTuple):
    score: float
    crude: bool


def _between(points: list[tuple[float, float]], place: float) -> Reading:
    """Where the points first reach `place`. The first of them is the start of the run."""
    after = next((at for at, (reached, _) in enumerate(points) if reached >= place), len(points) - 1)
    places, scores = zip(*points[max(0, after - 1) : after + 1], strict=True)
    score = float(np.interp(place, places, scores))
    return Reading(score, crude=after <= 1 and len(points) > 1 and place < NEAR * points[1][0])


def at_total(run: Run, metric: str, axis: str, budget: float) -> Reading | None:
    return None if run.score(metric) is None else _between(run.curve(f"eval_{metric}", axis), budget)


def highest_kl(run: Run) -> float:
    """On held-out prompts. It is 0 for a run that did not score it."""
    return max((kl for _, kl in run.curve("eval_kl", "step")), default=0.0)


def at_kl(run: Run, metric: str, budget: float) -> Reading:
    """Scores rise about in line with the KL's square root."""
    scores = dict(run.curve(f"eval_{metric}", "step"))
    points = [(kl**0.5, scores[step]) for step, kl in run.curve("eval_kl", "step") if step in scores]
    return _between(points, budget**0.5)
