"""Call reward functions with TRL's arguments, and check what they return.

TRL's own caller rounds rewards to float32, needs equally many rows on every process, and cannot say which row failed.
"""

import asyncio
import inspect
import math
import reprlib
import traceback
from collections import defaultdict
from collections.abc import Awaitable, Callable, Mapping, Sequence
from dataclasses import dataclass, field
from fractions import Fraction
from functools import cache, partial
from threading import Thread
from typing import Any

from rlkit.errors import RewardError, is_out_of_memory

LARGEST = 1e100  # a variance squares rewards, and must stay finite


@dataclass
class Call:
    """One batch to score. `columns` holds a list per argument, and `labels` names each row for error messages."""

    columns: dict[str, list[Any]]
    labels: Sequence[str]
    trainer_state: Any = None
    extra: dict[str, list[Any]] = field(default_factory=dict)
    metrics: dict[str, list[float]] = field(default_factory=lambda: defaultdict(list))

    def arguments(self, rows: slice = slice(None)) -> dict[str, Any]:
        return {
            **{name: values[rows] for name, values in self.columns.items()},
            "trainer_state": self.trainer_state,
            "log_extra": self.extra.__setitem__,
            "log_metric": lambda name, value: self.metrics[name].append(float(value)),
        }


def name_of(func: Callable) -> str:
    while isinstance(func, partial):
        func = func.func
    return getattr(func, "__name__", type(func).__name__)


def outcome_scores(funcs: Mapping[str, Callable], call: Call) -> dict[str, list[float]]:
    """Each function's reward for each row, with NaN where it sits out."""
    return {
        name: [_number(value, name, label) for value, label in zip(values, call.labels, strict=True)]
        for name, values in _results(funcs, call).items()
    }


def step_scores(funcs: Mapping[str, Callable], call: Call) -> dict[str, list[list[float]]]:
    """Each function's reward for each step of each row. `call` has a `steps` column."""
    scores: dict[str, list[list[float]]] = {name: [] for name in funcs}
    for name, rows in _results(funcs, call).items():
        for values, steps, label in zip(rows, call.columns["steps"], call.labels, strict=True):
            values = [None] * len(steps) if values is None else _list(values, len(steps), name, f"step of {label}")
            scores[name].append([_number(value, name, f"a step of {label}") for value in values])
    return scores


@cache
def _loop() -> asyncio.AbstractEventLoop:
    """One lasting loop, since clients that async rewards keep are bound to the loop that first used them."""
    loop = asyncio.new_event_loop()
    Thread(target=loop.run_forever, name="rlkit-rewards", daemon=True).start()
    return loop


def _start(func: Callable, arguments: dict[str, Any]) -> Callable[[], Any]:
    """Call a function, and return what waits for its result. Async functions run meanwhile."""

    async def wait(pending: Awaitable) -> Any:
        return await pending

    result = func(**arguments)
    if inspect.isawaitable(result):
        return asyncio.run_coroutine_threadsafe(wait(result), _loop()).result
    return lambda: result


def _results(funcs: Mapping[str, Callable], call: Call) -> dict[str, list[Any]]:
    waiting, results = {}, {}
    try:
        for name, func in funcs.items():
            waiting[name] = _start(func, call.arguments())
        for name, wait in waiting.items():
            results[name] = wait()
    except Exception as error:
        if is_out_of_memory(error):
            raise
        raise _explained(error, name, funcs[name], call) from error
    return {name: _list(values, len(call.labels), name, "completion") for name, values in results.items()}


def _explained(error: Exception, name: str, func: Callable, call: Call) -> RewardError:
    """Find the row that a function fails on, by giving it one row at a time."""
    where = f"the batch that starts with {call.labels[0]}"
    for row, label in enumerate(call.labels):
        try:
            _start(func, call.arguments(slice(row, row + 1)))()
        except Exception as alone:
            if type(alone) is type(error):
                where = f"{label}, with the completion {reprlib.repr(call.columns['completions'][row])}"
                break
    frame = traceback.extract_tb(error.__traceback__)[-1]
    source = "" if frame.filename == __file__ else f" ({frame.filename}, line {frame.lineno})"
    return RewardError(
        f"Reward function `{name}` raised {type(error).__name__}: {error}{source} on {where}. "
        "Fix the function, or have it return None for rows that it cannot score."
    )


def _list(values: Any, expected: int, name: str, unit: str) -> list[Any]:
    values = values.tolist() if hasattr(values, "tolist") else values
    if not isinstance(values, list | tuple):
        found = reprlib.repr(values)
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
            f"Reward function `{name}` returned {reprlib.repr(value)} for {label}. "
            "Return a finite number, or None to leave the row unscored."
        )
    return float(value)
