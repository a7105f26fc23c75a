"""Refuse, before training, data whose gold answers the built-in rewards cannot score."""

import reprlib
from collections.abc import Callable, Sequence
from random import Random
from typing import Any

from rlkit.common.errors import InputError
from rlkit.rewards import accuracy, exact_match, format, json_match, tag_count
from rlkit.rewards.answers import readable
from rlkit.rewards.matches import gold_json, gold_text
from rlkit.usercode.reward_calls import innermost

GOLDS_TRIED = 200
_READERS: dict[Callable, Callable[[object], object]] = {
    accuracy: readable,
    exact_match: gold_text,
    json_match: gold_json,
}


def unreadable_golds(rewards: Sequence[Any], golds: Sequence[object]) -> list[object]:
    """The golds that none of the built-in checkers among `rewards` can score. Empty if there is no such checker."""
    readers = [_READERS[checker] for checker in _checkers(rewards)]
    return [gold for gold in golds if readers and not any(read(gold) for read in readers)]


def check_golds(rewards: Sequence[Any], dataset: Any, name: str = "training") -> None:
    """A row without a readable gold sits out. Where most rows would, the column or the reward is the wrong one."""
    checkers = _checkers(rewards)
    if not checkers or dataset is None or "solution" not in dataset.column_names:
        return
    rows = Random(0).sample(range(len(dataset)), min(len(dataset), GOLDS_TRIED))
    golds = [gold for gold in dataset[rows]["solution"] if gold_text(gold)]
    unread = unreadable_golds(rewards, golds)
    # In a mixture of tasks, a reward of the user's own may be there for the other rows.
    has_others = any(innermost(reward) not in (*_READERS, format, tag_count) for reward in rewards)
    if unread and (len(unread) == len(golds) or (2 * len(unread) > len(golds) and not has_others)):
        raise InputError(
            f"`{checkers[0].__name__}` cannot read {len(unread)} of the {len(golds)} gold answers tried in the {name} "
            f"data, such as {reprlib.repr(unread[0])}. `accuracy` takes a number, a formula, a short label, or a "
            "solution that ends in `#### 18` or a box. `exact_match` takes any text, and `json_match` valid JSON. "
            "Change `reward_funcs` or `dataset_answer_column`."
        )


def _checkers(rewards: Sequence[Any]) -> list[Callable]:
    return [checker for checker in _READERS if any(innermost(reward) is checker for reward in rewards)]
