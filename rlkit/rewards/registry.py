"""Turns the names in a recipe's `reward_funcs` into functions."""

import importlib
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any

from rlkit.common.errors import InputError, nearest
from rlkit.rewards import accuracy, arithmetic_steps, exact_match, format, json_match, tag_count
from rlkit.rewards.text import Text, whole_turns
from rlkit.usercode.functions import innermost, keyword_parameters, unsupplied
from rlkit.usercode.loader import import_named, names_code

Reward = Callable[..., Any]

# Those whose mean is an accuracy. TRL's cosine reward checks answers too, but mixes in the length.
ANSWER_CHECKERS = frozenset(
    {"accuracy", "exact_match", "json_match", "accuracy_reward", "reasoning_accuracy_reward", "reasoning_gym"}
)

_READ_THE_TEXT = (accuracy, exact_match, json_match, format, tag_count)
_BUILT_IN: dict[str, Any] = {reward.__name__: reward for reward in (*_READ_THE_TEXT, arithmetic_steps)}
# Each takes `trl.rewards` and the longest completion allowed.
_FROM_TRL: dict[str, Callable[[Any, int], Reward]] = {
    "accuracy_reward": lambda trl, length: _OnMessages(trl.accuracy_reward),
    "reasoning_accuracy_reward": lambda trl, length: _OnMessages(trl.reasoning_accuracy_reward),
    "think_format_reward": lambda trl, length: _OnMessages(trl.think_format_reward),
    "get_cosine_scaled_reward": lambda trl, length: _OnMessages(trl.get_cosine_scaled_reward(length)),
    "get_repetition_penalty_reward": lambda trl, length: trl.get_repetition_penalty_reward(),
    # The last fifth, as in DAPO and in TRL's own script.
    "get_soft_overlong_punishment": lambda trl, length: trl.get_soft_overlong_punishment(length, length // 5),
}
_FROM_OPEN_R1 = {
    "cosine": "get_cosine_scaled_reward",
    "repetition_penalty": "get_repetition_penalty_reward",
    "soft_overlong_punishment": "get_soft_overlong_punishment",
}
_NAMES = (*_BUILT_IN, *_FROM_TRL, *_FROM_OPEN_R1)
_STANDARD_ARGUMENTS = {"prompts", "completions", "completion_ids", "trainer_state", "log_extra", "log_metric", "steps"}


def resolve_reward(name: str, *, max_completion_length: int, folders: Sequence[Path] = ()) -> Reward:
    """The function that a name stands for. A file is looked for in the current directory, then in `folders`."""
    if name in _BUILT_IN:
        return _BUILT_IN[name]
    if name in _NAMES:
        return _FROM_TRL[_FROM_OPEN_R1.get(name, name)](importlib.import_module("trl.rewards"), max_completion_length)
    if names_code(name):
        return import_named(name, "Reward", folders)
    raise InputError(
        f"Unknown reward `{name}`.{nearest(name, _NAMES)} Use `file.py:function`, `package.module.function`, "
        f"or one of: {', '.join(_NAMES)}."
    )


def reads_thinking(func: Reward) -> bool:
    """Whether this is a built-in reward that reads the text, and so must know where the thinking is."""
    func = innermost(func)
    return func in _READ_THE_TEXT or isinstance(func, _OnMessages) or hasattr(func, "scores_gym")


def is_reward_name(name: str) -> bool:
    """Whether the name can only mean a reward function. False for a dotted path, which could also name a model."""
    return name in _NAMES or ".py:" in name


def names_a_model(name: str) -> bool:
    """Whether an entry of `reward_funcs` is a model's name or folder, and not a function's."""
    return not is_reward_name(name) and not name.endswith(".py") and ("/" in name or "-" in name)


def missing_arguments(func: Reward, columns: Iterable[str]) -> list[str]:
    """The required parameters of a reward function that neither the trainer nor the data's columns supply."""
    return unsupplied(keyword_parameters(func), {*_STANDARD_ARGUMENTS, *columns})


class _OnMessages:
    """One of TRL's rewards, which reads only chat messages and text gold, made to take strings and numbers too."""

    def __init__(self, func: Reward) -> None:
        self.__wrapped__ = func
        self.__name__ = func.__name__

    def __call__(self, completions: Sequence[Text], **kwargs: Any) -> Any:
        texts = whole_turns(completions, kwargs.get("prompts"))
        if "solution" in kwargs:
            kwargs["solution"] = ["" if gold is None else str(gold) for gold in kwargs["solution"]]
        return self.__wrapped__(completions=[[{"role": "assistant", "content": text}] for text in texts], **kwargs)
