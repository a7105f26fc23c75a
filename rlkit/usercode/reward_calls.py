"""Call reward functions with TRL's arguments, and check what they return.

TRL's own caller rounds rewards to float32, needs equally many rows on every process, and cannot say which row failed.
"""

import inspect
import math
import reprlib
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from fractions import Fraction
from functools import partial
from typing import Any

from rlkit.common.errors import RewardError
from rlkit.common.secrets import masked
from rlkit.common.terminal import excerpt
from rlkit.usercode.blame import blamed, reported_if_slow, suspect_rows
from rlkit.usercode.caller import FAILURES
from rlkit.usercode.event_loop import shared_loop

LARGEST = 1e100  # a variance squares rewards, and must stay finite
MOST_RETRIES = 2


@dataclass
class Call:
    """One batch to score. `columns` holds a list per argument, and `labels` names each row for error messages."""

    columns: dict[str, list[Any]]
    labels: Sequence[str]
    trainer_state: Any = None
    warning_seconds: float = 60.0
    extra: dict[str, list[Any]] = field(default_factory=dict)
    metrics: dict[str, list[float]] = field(default_factory=lambda: defaultdict(list))
    replaced: dict[str, dict[str, list[Any]]] = field(default_factory=dict)  # other columns, for some functions
    only_nan: set[str] = field(default_factory=set)  # the functions that returned NaN, and not None, for every row

    def arguments(self, function: str, rows: slice = slice(None)) -> dict[str, Any]:
        return {
            **{name: values[rows] for name, values in (self.columns | self.replaced.get(function, {})).items()},
            "trainer_state": self.trainer_state,
            "log_extra": self.extra.__setitem__,
            "log_metric": lambda name, value: self.metrics[name].append(float(value)),
        }


def outcome_scores(funcs: Mapping[str, Callable], call: Call) -> dict[str, list[float]]:
    """Each function's reward for each row, with NaN where it gives none."""
    scores = {}
    for name, values in _results(funcs, call).items():
        scores[name] = [_number(value, name, label) for value, label in zip(values, call.labels, strict=True)]
        if all(map(math.isnan, scores[name])) and all(value is not None for value in values):
            call.only_nan.add(name)
    return scores


def step_scores(funcs: Mapping[str, Callable], call: Call) -> dict[str, list[list[float]]]:
    """Each function's reward for each step of each row. `call` has a `steps` column."""
    scores: dict[str, list[list[float]]] = {name: [] for name in funcs}
    for name, rows in _results(funcs, call).items():
        for values, steps, label in zip(rows, call.columns["steps"], call.labels, strict=True):
            values = [None] * len(steps) if values is None else _list(values, len(steps), name, f"step of {label}")
            scores[name].append([_number(value, name, f"a step of {label}") for value in values])
    return scores


def _start(result: Any) -> Callable[[], Any]:
    """Start an async function's result on the event loop. Returns a function that waits for the value."""
    return shared_loop().submit(result).result if inspect.isawaitable(result) else lambda: result


def _results(funcs: Mapping[str, Callable], call: Call) -> dict[str, list[Any]]:
    started, results, seconds = {}, {}, call.warning_seconds
    for name, func in funcs.items():
        with blamed(partial(_explained, name, func, call)), reported_if_slow(name, seconds):
            result = func(**call.arguments(name))
        started[name] = result, _start(result)
    for name, (result, wait) in started.items():
        with blamed(partial(_explained, name, funcs[name], call)), reported_if_slow(name, seconds, result):
            results[name] = wait()
    return {name: _list(values, len(call.labels), name, "completion") for name, values in results.items()}


def _explained(name: str, func: Callable, call: Call, error: BaseException, cause: str) -> RewardError:
    """The function may be paid for, so it is called again on two single rows at most, to confirm a suspect."""
    completions, where = call.columns["completions"], f"the batch that starts with {call.labels[0]}"
    for row in suspect_rows(error, call.columns)[:MOST_RETRIES]:
        try:
            with reported_if_slow(name, call.warning_seconds):
                _start(func(**call.arguments(name, slice(row, row + 1))))()
        except FAILURES as alone:
            if type(alone) is type(error):
                where = f"{call.labels[row]}, with the completion {reprlib.repr(completions[row])}"
                break
    advice = "Fix the function, or have it return None for rows that it cannot score."
    if isinstance(error, TypeError | AttributeError) and "list" in str(error) and isinstance(completions[0], list):
        advice = "With chat prompts a completion is a list of messages: `rlkit.rewards.text.text_of` gives its text."
    return RewardError(masked(f"Reward function `{name}` raised {cause} on {where}. {advice}"))


def _shown(value: Any) -> str:
    """Masked before it is shortened, which could leave half of a secret."""
    return excerpt(masked(repr(value)), 60)


def _list(values: Any, expected: int, name: str, unit: str) -> list[Any]:
    values = values.tolist() if hasattr(values, "tolist") else values
    if not isinstance(values, list | tuple):
        found = _shown(values)
    elif len(values) != expected:
        found = f"{len(values)} results"
    else:
        return list(values)
    raise RewardError(f"Reward function `{name}` returned {found}. Return a list of {expected}: one for each {unit}.")


def _number(value: Any, name: str, label: str) -> float:
    if value is None:
        return math.nan
    if hasattr(value, "item") and math.prod(getattr(value, "shape", ())) == 1:
        value = value.item()
    if not isinstance(value, int | float | Fraction) or value > LARGEST or value < -LARGEST:
        raise RewardError(
            f"Reward function `{name}` returned {_shown(value)} for {label}. "
            "Return a finite number, or None to leave the row unscored."
        )
    return float(value)
