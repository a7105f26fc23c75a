"""A user's tools and environments run as in TRL, and cannot hang or skew a run."""

import asyncio
import itertools
import json
import re
import signal
import sqlite3
import threading
import time
from contextlib import suppress
from functools import partial

import numpy as np
import pytest

import rlkit
from rlkit.common.errors import EnvironmentFailure
from rlkit.usercode.caller import Caller
from rlkit.usercode.watchdog import CallTimeout
from tests.kit import commands
from tests.kit.models import tiny
from tests.kit.scripted import first_groups, logged, make_trainer, numbered
from tests.kit.templates import reciting_trainer, words_for


def results_of(calls, limit=None, timeout=0.3):
    results = [None] * len(calls)

    def job(number):
        try:
            results[number] = yield calls[number]
        except (Exception, SystemExit, CallTimeout) as error:
            results[number] = str(error)

    Caller(limit, timeout).run(map(job, range(len(calls))))
    return results


def counts(n=1):
    while n != 0:
        with suppress(Exception):  # which must not swallow the timeout
            n += 2


def cancels_alarms():
    signal.alarm(0)
    time.sleep(60)


def swallows_the_timeout():
    try:
        time.sleep(60)
    except BaseException:
        return "late"


ENDLESS = {
    "power": lambda eight=8: 7**eight**10,
    "loop": counts,
    "pattern": lambda: re.fullmatch("(a+)+b", "a" * 60),
    "lock": lambda: threading.Event().wait(60),
    "alarm": cancels_alarms,
    "swallowed": swallows_the_timeout,
}


@pytest.mark.parametrize("name", ENDLESS)
def test_a_timeout_ends_a_plain_function_and_the_next_call_runs(name):
    assert results_of([ENDLESS[name], lambda: 1]) == ["Timed out after 0.3 seconds.", 1]


@pytest.mark.parametrize("name", ["power", "loop", "lock"])
def test_an_async_function_that_blocks_is_ended_and_costs_the_others_nothing(name):
    async def blocks():
        ENDLESS[name]()

    innocent = partial(asyncio.sleep, 0.05, "fine")
    assert results_of([innocent, blocks, innocent]) == ["fine", "Timed out after 0.3 seconds.", "fine"]


def test_async_functions_that_each_block_briefly_do_not_add_up_to_a_timeout():
    async def blocks():
        time.sleep(0.2)
        return await asyncio.sleep(0, "fine")

    assert results_of([blocks] * 8, timeout=1) == ["fine"] * 8


def test_async_calls_go_on_while_a_plain_one_runs():
    ticked = threading.Event()

    async def ticks():
        await asyncio.sleep(0.1)
        ticked.set()

    def job(*calls):
        for call in calls:
            found.append((yield call))

    found = []
    Caller(None, 60).run([job(ticks), job(partial(asyncio.sleep, 0), partial(ticked.wait, 30))])
    assert True in found


def test_an_exit_in_a_task_is_that_calls_error():
    async def exits():
        raise SystemExit(3)

    async def starts():
        await asyncio.create_task(exits())

    assert results_of([starts, partial(asyncio.sleep, 0, 1)]) == ["3", 1]


@pytest.mark.parametrize("limit", [2, None])
def test_on_threads_a_timeout_ends_a_loop_too(limit):
    ended = threading.Event()

    def loops():
        try:
            counts()
        finally:
            ended.set()

    call = loops if limit else partial(asyncio.to_thread, loops)
    assert results_of([call, lambda: 1], limit) == ["Timed out after 0.3 seconds.", 1] and ended.wait(30)


def test_calls_work_from_a_notebooks_running_loop_and_from_another_thread():
    calls, found = [partial(asyncio.sleep, 0, 1), ENDLESS["loop"], partial(asyncio.sleep, 60)], []

    async def cell():
        found.append(results_of(calls))

    asyncio.run(cell())
    thread = threading.Thread(target=lambda: found.append(results_of(calls)))
    thread.start()
    thread.join()
    assert found == [[1, "Timed out after 0.3 seconds.", "Timed out after 0.3 seconds."]] * 2


def calling(folder, monkeypatch, function, arguments=None, name="tool", rewards=None, **settings):
    """A trainer whose policy calls the function once in each episode."""
    function.__name__, function.__annotations__ = "tool", {"n": int}
    function.__doc__ = "A tool.\n\nArgs:\n    n: A number."
    call = f"<tool_call>{json.dumps({'name': name, 'arguments': arguments or {'n': 1}})}</tool_call><|im_end|>"
    options = {"tools": [function], "reward_funcs": rewards or (lambda prompts, **_: [0] * len(prompts))}
    return reciting_trainer(folder, monkeypatch, "qwen2_5", [call, "<|im_end|>"], None, settings, **options)


def test_by_default_a_tool_may_need_the_main_thread(tmp_path, monkeypatch):
    database = sqlite3.connect(":memory:")

    def tool(n):
        before = signal.signal(signal.SIGALRM, lambda *_: None)
        signal.alarm(60)
        signal.alarm(0)
        signal.signal(signal.SIGALRM, before)
        return asyncio.run(asyncio.sleep(0, database.execute("select 7").fetchone()[0]))

    assert first_groups(calling(tmp_path, monkeypatch, tool))[0].trajectories[0].completion[1]["content"] == "7"


def test_async_tools_and_rewards_share_one_loop(tmp_path, monkeypatch):
    lock, loops, inside = asyncio.Lock(), set(), []

    async def tool(n):
        inside.append(lock.locked())
        async with lock:
            loops.add(await asyncio.sleep(0, asyncio.get_running_loop()))

    async def reward(prompts, **_):
        await tool(0)
        return [0] * len(prompts)

    trainer = calling(tmp_path, monkeypatch, tool, rewards=reward, max_steps=2)
    trainer.train()
    assert len(loops) == 1 and any(inside) and logged(trainer, "tools/failure_frequency") == [0, 0]


@pytest.mark.parametrize(
    ("value", "read"),
    [
        (["red", "blue"], "['red', 'blue']"),
        ([], "[]"),
        ([{"type": "text", "id": 4, "title": "Moby-Dick"}], "[{'type': 'text', 'id': 4, 'title': 'Moby-Dick'}]"),
        ([{"type": "image", "id": 4}], "[{'type': 'image', 'id': 4}]"),
        ([{"type": "text", "text": "A"}, {"type": "text", "text": "B"}], "AB"),
    ],
)
def test_rewards_get_a_tools_list_and_the_model_reads_all_of_it(tmp_path, monkeypatch, value, read):
    row = first_groups(calling(tmp_path, monkeypatch, lambda n: value))[0].trajectories[0]
    assert row.completion[1] == {"role": "tool", "name": "tool", "content": value}
    assert f"<tool_response>\n{read}\n</tool_response>" in words_for("qwen2_5").decode(row.tokens)
    assert row.shown[1]["content"] == row.dialogue[0].observation == read


def test_a_tool_that_never_works_stops_the_run_with_its_error(tmp_path, monkeypatch):
    numbers = itertools.count()
    trainer = calling(
        tmp_path, monkeypatch, lambda n: (tmp_path / f"prices{next(numbers)}.csv").read_text(), max_steps=5
    )
    with pytest.raises(EnvironmentFailure, match=r"all 24 .*FileNotFoundError.*prices0.csv.*test_user_calls.py, line"):
        trainer.train()
    assert trainer.state.global_step == 1


@pytest.mark.parametrize(("name", "arguments"), [("other", {"n": 1}), ("tool", {"m": 1}), ("tool", {"n": "one"})])
def test_malformed_calls_stop_nothing(tmp_path, monkeypatch, name, arguments):
    trainer = calling(tmp_path, monkeypatch, lambda n: n + 1, arguments, name)
    assert [first_groups(trainer)[0].outcomes[0].tool_calls["failures"] for _ in range(3)] == [1, 1, 1]


def test_a_tool_that_has_worked_once_stops_nothing_also_after_a_resume(tmp_path, monkeypatch):
    results = [7]
    for steps, resume in ((1, None), (3, True)):
        trainer = calling(tmp_path, monkeypatch, lambda n: results.pop(), max_steps=steps, save_strategy="steps")
        trainer.train(resume)
    assert logged(trainer, "tools/failure_frequency") == pytest.approx([11 / 12, 1, 1])


def playing(folder, factory, **settings):
    options = {"rollout_func": None, "reward_funcs": None, "environment_factory": factory}
    return make_trainer(folder, tiny(), None, options, **{"max_turns": 2, "max_turn_length": 2} | settings)


def stepping(*result):
    return type("Game", (rlkit.TextEnvironment,), {"step": lambda *_: result})


def test_a_turn_that_the_completions_limit_cuts_is_answered(tmp_path):
    trainer = playing(tmp_path, stepping("", -0.5, True), max_turn_length=None, max_completion_length=3)
    outcomes = [outcome for group in first_groups(trainer) for outcome in group.outcomes]
    assert {outcome.reward for outcome in outcomes} == {-0.5} and not all(outcome.stopped for outcome in outcomes)


@pytest.mark.parametrize("result", [(True, 0.0), (False, 1), (0.0, "no"), (0.0, None), (0.0, 2), (0.0, [])])
def test_a_done_that_is_no_flag_is_refused(tmp_path, result):
    with pytest.raises(EnvironmentFailure, match=r"`Game.step` returned .* `done` as True or False"):
        first_groups(playing(tmp_path, stepping("x", *result)))


@pytest.mark.parametrize("result", [(True, True), (1.0, 1), (np.float32(1), np.True_)])
def test_other_ways_to_say_done(tmp_path, result):
    outcome = first_groups(playing(tmp_path, stepping("x", *result)))[0].outcomes[0]
    assert (outcome.turns, outcome.reward) == (1, 1)


def test_a_factory_that_hands_out_an_instance_again_is_refused(tmp_path):
    few = [stepping("", 0, True)() for _ in range(3)]
    with pytest.raises(EnvironmentFailure, match="the same Game twice"):
        playing(tmp_path, lambda: few[0])
    with pytest.raises(EnvironmentFailure, match="the same Game twice"):
        first_groups(playing(tmp_path, iter(few * 9).__next__))


@pytest.mark.parametrize("ending", ["finishes", "raises", "cannot close"])
@pytest.mark.parametrize("is_async", [False, True])
def test_each_instance_is_closed_once(tmp_path, ending, is_async):
    closed = []

    class Game(rlkit.TextEnvironment):
        def __init__(self):
            self.number = len(closed)
            closed.append(0)

        def step(self, text):
            return "", 1 / (ending != "raises") + closed[self.number], True

        def close(self):
            return asyncio.to_thread(self.count) if is_async else self.count()

        def count(self):
            closed[self.number] += 1
            assert ending != "cannot close"

    trainer = playing(tmp_path, Game, max_steps=2)
    if ending == "raises":
        with pytest.raises(EnvironmentFailure, match="ZeroDivisionError"):
            trainer.train()
    else:
        trainer.train()
        assert closed == [1] * 12 and trainer.evaluate(numbered(2))["eval_reward"] == 1
    assert len(closed) >= 12 and set(closed) == {1}


def test_among_tools_close_is_a_tool_only_if_it_takes_or_gives_something(tmp_path, monkeypatch):
    class Door:
        def reset(self, **_):
            pass

        def get_reward(self):
            return 0

        def close(self) -> str:
            """Close the door."""

    class Files(Door):
        def close(self):
            pass

    for factory, tools in ((Door, ["close"]), (Files, [])):
        trainer = reciting_trainer(tmp_path, monkeypatch, "qwen2_5", [], environment_factory=factory)
        assert [tool.__name__ for tool in trainer.tools] == tools


CLOSING = """
import pathlib, rlkit

class Game(rlkit.TextEnvironment):
    def __init__(self):
        self.note("+")

    def step(self, text):
        return "", len(text) % 2, True

    def close(self):
        self.note("-")

    def note(self, sign):
        with pathlib.Path(__file__).with_name("signs").open("a") as file:
            file.write(sign)
"""


@pytest.mark.parametrize("command", ["train", "check", "doctor"])
def test_a_command_closes_its_instances_once_it_is_done_with_all(tmp_path, tiny_llama, command):
    recipe = commands.write_recipe(tmp_path, tiny_llama, CLOSING, environment="mine.py:Game", reward_funcs=None)
    assert commands.rlkit(command, recipe) in (0, 1)
    opened = (signs := (tmp_path / "signs").read_text()).count("+")
    assert opened > 2 and signs == "+" * opened + "-" * opened
