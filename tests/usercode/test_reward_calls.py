"""What reward functions may return, and what is said when they do not."""

import asyncio
import math
import re
import threading
from dataclasses import replace

import numpy as np
import pytest
import torch

from rlkit.common.errors import RewardError
from rlkit.rewards.registry import resolve_reward
from rlkit.usercode.reward_calls import Call, outcome_scores, step_scores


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
        (lambda completions, **_: [int(text) for text in completions], r"ValueError.*test_reward_calls.py.*row 8.*'x'"),
        (failing_later, "ValueError.*row 8"),
    ],
)
def test_a_fault_names_the_function_and_the_row(func, message):
    with pytest.raises(RewardError, match=f"`mine`.*{message}"):
        outcome_scores({"fine": lambda completions, **_: [0] * len(completions), "mine": func}, call())


def test_a_step_function_owes_one_number_per_step():
    with pytest.raises(RewardError, match=r"`mine` returned 1 results.*step of row 8"):
        step_scores({"mine": lambda **_: [[1], [1], []]}, call())


@pytest.mark.parametrize(("bad", "calls", "place"), [("37", 2, "row 37, with"), (None, 1, "the batch that starts")])
def test_a_function_that_fails_on_a_large_batch_is_called_again_on_one_row_at_most(bad, calls, place):
    sizes = []

    def judge(completions, **_):
        sizes.append(len(completions))
        if bad is None:
            raise TimeoutError
        return [1 / (completion[0]["content"] != bad) for completion in completions]

    batch = Call({"completions": [[{"content": str(n)}] for n in range(64)]}, [f"row {n}" for n in range(64)])
    with pytest.raises(RewardError, match=place):
        outcome_scores({"judge": judge}, batch)
    assert sizes == [64, 1][:calls]


def test_an_error_inside_a_library_points_at_the_users_line_and_at_text_of():
    def numbers(completions, **_):
        return [len(re.findall(r"\d", completion)) for completion in completions]

    line = numbers.__code__.co_firstlineno + 1
    with pytest.raises(RewardError, match=rf"\({re.escape(__file__)}, line {line}\).*text_of"):
        outcome_scores({"numbers": numbers}, Call({"completions": [[{"content": "1"}]]}, ["row 1"]))


def test_a_function_that_hangs_is_named_with_its_line(monkeypatch):
    printed, warned = [], threading.Event()
    monkeypatch.setattr("builtins.print", lambda message, **_: printed.append(message) or warned.set())

    def stuck(**_):
        return [warned.wait(60)] * 3

    assert outcome_scores({"stuck": stuck}, replace(call(), warning_seconds=0.2)) == {"stuck": [1, 1, 1]}
    [message] = printed
    assert (
        f"`stuck` has not returned after 0.2 seconds ({__file__}, line {stuck.__code__.co_firstlineno + 1})" in message
    )


def test_an_async_function_that_hangs_is_named_with_its_line(monkeypatch):
    printed = []
    monkeypatch.setattr("builtins.print", lambda message, **_: printed.append(message))

    async def waiting(**_):
        while not printed: await asyncio.sleep(0.01)  # fmt: skip  # noqa: E701
        return [1] * 3

    outcome_scores({"waiting": waiting}, replace(call(), warning_seconds=0.5))
    assert f"({__file__}, line {waiting.__code__.co_firstlineno + 1})" in printed[0]


def test_the_warning_can_be_put_off_for_any_time():
    assert outcome_scores({"one": lambda **_: [1] * 3}, replace(call(), warning_seconds=1e12)) == {"one": [1, 1, 1]}


POOLED = """
import multiprocessing

def size(text):
    return len(text)

def pooled(completions, **_):
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        return pool.map(size, completions)
"""


@pytest.mark.parametrize("name", ["mine.py", "random.py"])
def test_a_function_in_a_file_can_use_a_spawn_pool(tmp_path, name):
    (tmp_path / name).write_text(POOLED)
    pooled = resolve_reward(f"{tmp_path / name}:pooled", max_completion_length=1)
    assert outcome_scores({"pooled": pooled}, call()) == {"pooled": [1, 1, 1]}
