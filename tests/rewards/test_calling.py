"""What reward functions may return, and what is said when they do not."""

import asyncio
import math

import numpy as np
import pytest
import torch

from rlkit.errors import RewardError
from rlkit.rewards.calling import Call, outcome_scores, step_scores


def call():
    return Call({"completions": ["4", "x", "2"], "steps": [["a"], ["b", "c"], []]}, ["row 7", "row 8", "row 9"])


async def failing_later(completions, **_):
    return [int(text) for text in completions]


@pytest.mark.parametrize(
    "values",
    [[1, 0, 2.5], (True, False, 2.5), np.array([1, 0, 2.5]), torch.tensor([1, 0, 2.5]), [torch.ones(1), 0, 2.5]],
)
def test_numbers_of_any_kind_are_rewards(values):
    assert outcome_scores({"f": lambda **_: values}, call()) == {"f": [1, 0, 2.5]}


def test_rewards_keep_their_precision_and_none_sits_out():
    first, second, _ = outcome_scores({"f": lambda **_: [1000.00001, None, 0]}, call())["f"]
    assert first == 1000.00001 and math.isnan(second)


def test_async_functions_run_side_by_side():
    signal = asyncio.Event()

    async def waits(**_):
        await asyncio.wait_for(signal.wait(), 60)
        return [1, 1, 1]

    async def signals(**_):
        signal.set()
        return [2, 2, 2]

    assert outcome_scores({"a": waits, "b": signals}, call()) == {"a": [1, 1, 1], "b": [2, 2, 2]}


@pytest.mark.parametrize(
    ("func", "message"),
    [
        (lambda **_: [1, 2], "2 results. Return a list of 3"),
        (lambda **_: None, "returned None"),
        (lambda **_: [1, "1", 1], "'1' for row 8"),
        (lambda **_: [1, 1, -math.inf], "-inf for row 9"),
        (lambda **_: [10**400, 1, 1], "row 7"),
        (lambda completions, **_: [int(text) for text in completions], r"ValueError.*test_calling.py.*row 8.*'x'"),
        (failing_later, "ValueError.*row 8"),
    ],
)
def test_a_fault_names_the_function_and_the_row(func, message):
    with pytest.raises(RewardError, match=f"`mine`.*{message}"):
        outcome_scores({"fine": lambda completions, **_: [0] * len(completions), "mine": func}, call())


def test_a_step_function_owes_one_number_per_step():
    with pytest.raises(RewardError, match=r"`mine` returned 1 results.*step of row 8"):
        step_scores({"mine": lambda **_: [[1], [1], []]}, call())
