"""Runs reasoning-gym's scorers, in a process of `server.py`."""

import json
import pickle
import warnings
from functools import cache
from pathlib import Path
from typing import Any

import reasoning_gym

warnings.simplefilter("ignore")  # Python and sympy warn about what the model wrote, such as `2(3)`.


@cache
def load(name: str, options: str, path: str) -> tuple[Any, list[dict[str, Any]]]:
    return reasoning_gym.create_dataset(name, **json.loads(options)), pickle.loads(Path(path).read_bytes())


def reply(task: list[str], problem: int, answer: str) -> float:
    dataset, problems = load(*task)
    if answer and answer == problems[problem]["answer"]:  # A few hold an `Integral(...)`, which `evaluate` refuses.
        return 1.0
    try:
        return float(dataset.score_answer(answer, problems[problem]))
    except Exception:  # Some scorers trip over an answer that they cannot read.
        return 0.0
