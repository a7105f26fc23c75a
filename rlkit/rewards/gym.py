"""The generated problems of reasoning-gym, and their own scorers."""

import json
import os
import pickle
import subprocess
import sys
from collections.abc import Callable, Sequence
from functools import cache
from hashlib import sha256
from importlib.metadata import version
from importlib.util import find_spec
from pathlib import Path
from typing import Any
from uuid import uuid4

from huggingface_hub import cached_assets_path

from rlkit.common.errors import InputError, nearest
from rlkit.common.terminal import note
from rlkit.rewards.child import Child
from rlkit.rewards.marks import marked_answers
from rlkit.rewards.text import Text, whole_turns, without_thinking

PREFIX = "reasoning_gym/"
COLUMN = "reasoning_gym_problem"
SIZE = 5000
JUNK = "qzx wvk"
# Some generators walk through sets or draw from the global generators, so they get a process in which both are fixed.
GENERATE = """
import json, pickle, random, sys, numpy, reasoning_gym
random.seed(0), numpy.random.seed(0)
dataset = reasoning_gym.create_dataset(sys.argv[1], **json.loads(sys.argv[2]))
with open(sys.argv[3], "wb") as file:
    pickle.dump(list({entry["question"]: entry for entry in dataset}.values()), file)
"""
_scorer = Child("gym_worker.py", "reasoning_gym", cpu_seconds=5)


class Gym:
    """`problems` have distinct questions, and are the same on every call."""

    def __init__(self, name: str, options: dict[str, Any]) -> None:
        if not find_spec("reasoning_gym"):
            raise InputError(f"`task: {PREFIX}{name}` needs the `reasoning-gym` extra. Install it.")
        from reasoning_gym.factory import DATASETS, create_dataset

        if name not in DATASETS:
            raise InputError(f"`task`: reasoning-gym has no `{name}`.{nearest(name, DATASETS)} See its gallery.")
        self.name, options = name, {"size": SIZE, "seed": 0} | options
        try:
            create_dataset(name, **options)
        except (TypeError, ValueError, AssertionError) as error:
            raise InputError(f"`task_kwargs` do not suit `{name}`: {error}") from error
        path = _generated(name, options)
        self.problems: list[dict[str, Any]] = pickle.loads(path.read_bytes())
        self._task = [name, json.dumps(options), str(path)]

    def marks(self, text: str, problem: int) -> float:
        """Of the last `<answer>`, or else of the one box or `####` line, or else of the whole text."""
        from reasoning_gym.utils import extract_answer

        text = without_thinking(text)
        marked = [span.text.strip() for span in marked_answers(text)]
        answer = extract_answer(text) or (marked[0] if len({*marked}) == 1 else text.strip())
        return _scorer.ask(self._task, int(problem), answer) or 0.0

    def reward(self, name: str) -> Callable[..., list[float]]:
        """`accuracy` counts only full marks, since the default scorer gives some for a substring."""
        if any(self.marks(JUNK, problem) >= 1 for problem in range(min(20, len(self.problems)))):
            raise InputError(
                f"reasoning-gym's scorer of `{self.name}` gives full marks to nonsense. Choose another task, or a "
                "reward of your own."
            )

        def score(completions: Sequence[Text], reasoning_gym_problem: Sequence[int], **named: Any) -> list[float]:
            marks = map(self.marks, whole_turns(completions, named.get("prompts")), reasoning_gym_problem)
            return [float(mark >= 1) if name == "accuracy" else mark for mark in marks]

        score.__name__, score.scores_gym = name, True  # type: ignore[attr-defined]
        return score


def _generated(name: str, options: dict[str, Any]) -> Path:
    """The file of the problems. It is kept in Hugging Face's cache, since some tasks take minutes."""
    given = json.dumps(options, sort_keys=True)
    folder = cached_assets_path("rlkit", "reasoning_gym", version("reasoning_gym"))
    path = folder / f"{name}-{sha256(given.encode()).hexdigest()[:16]}.pickle"
    if not path.exists():
        note(f"Generating {options['size']:,} problems of `{name}`. If that is slow, lower `size` in `task_kwargs`.")
        draft = path.with_suffix(f".{uuid4().hex}")
        command, env = [sys.executable, "-P", "-c", GENERATE, name, given, str(draft)], {"PYTHONHASHSEED": "0"}
        done = subprocess.run(command, env=os.environ | env, capture_output=True, text=True, check=False)
        if done.returncode:
            draft.unlink(missing_ok=True)
            cause = done.stderr.strip().rpartition("\n")[2]
            raise InputError(f"reasoning-gym could not generate `{name}`: {cause}. Check `task_kwargs`.")
        draft.replace(path)
    return path


def gym_for(task: str | None, options: dict[str, Any] | None) -> Gym | None:
    """None for a task that is not reasoning-gym's."""
    if not task or not task.startswith(PREFIX):
        return None
    return _cached(task.removeprefix(PREFIX), json.dumps(options or {}, sort_keys=True))


@cache
def _cached(name: str, options: str) -> Gym:
    return Gym(name, json.loads(options))
