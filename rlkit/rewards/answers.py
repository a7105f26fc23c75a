"""The `accuracy` reward: whether a completion's final answer is the gold one."""

import logging
import re
import reprlib
import threading
from collections.abc import Callable, Sequence
from numbers import Number
from typing import Any

from rlkit.rewards import checker
from rlkit.rewards.extraction import final_answers, gold_answer, without_text_commands
from rlkit.rewards.numerals import DECIMAL, read_number, same_number
from rlkit.rewards.text import Text, text_of, whole_turns, without_thinking

# Each spelling of an answer can cost a call to the checker, so their number is bounded.
_MAX_SPELLINGS = 8
_UNFINISHED_SUM = re.compile(rf"-?{DECIMAL}(?: *+(?:[-+*x\u00d7]|\\times|\\cdot) *+{DECIMAL})++")
_ASSIGNMENT = re.compile(r"[^=,;<>!]++=(?:[^=,;]++=)*+ *+([^=]++)")
_WORDS = re.compile(r"[^\W\d_]{2,}+(?:[ '-][^\W\d_]++)*+")
_warned = threading.Lock()


def accuracy(
    completions: Sequence[Text],
    solution: Sequence[object],
    prompts: Sequence[Text] | None = None,
    log_metric: Callable[[str, float], None] | None = None,
    **kwargs: Any,
) -> list[float | None]:
    """1 for the gold answer, 0 for a wrong, missing or hedged one, None where the gold cannot be read."""
    rewards: list[float | None] = []
    for text, reference in zip(whole_turns(completions, prompts), solution, strict=True):
        gold = _read_gold(reference)
        rewards.append(None if gold is None else float(_is_correct(text, gold)))
        if gold is None and _warned.acquire(blocking=False):
            logging.getLogger("rlkit").warning(
                "`accuracy` cannot read the gold answer %s, so it does not score that row. Give a number, LaTeX, or a "
                "solution that ends in `#### 18` or a box. `rewards/accuracy/unreadable_gold` counts such rows.",
                reprlib.repr(reference),
            )
    if log_metric is not None:
        log_metric("rewards/accuracy/unreadable_gold", rewards.count(None))
    return rewards


def readable(gold: object) -> bool:
    """Whether `accuracy` can score completions against this gold answer."""
    return _read_gold(gold) is not None


def _read_gold(reference: object) -> str | None:
    if isinstance(reference, list) and all(isinstance(message, dict) for message in reference):
        reference = text_of(reference)
    if not isinstance(reference, str | Number):
        return None
    gold = gold_answer(without_thinking(str(reference)))
    if gold and (read_number(gold) or _WORDS.fullmatch(without_text_commands(gold)) or checker.parses(gold)):
        return gold
    return None


def _is_correct(text: str, gold: str) -> bool:
    answers = final_answers(without_thinking(text), numeric=read_number(gold) is not None)
    return 0 < len(answers) <= _MAX_SPELLINGS and all(_matches(answer, gold) for answer in answers)


def _matches(answer: str, gold: str) -> bool:
    if answer == gold:
        return True
    if gold_number := read_number(gold):
        if assignment := _ASSIGNMENT.fullmatch(answer):
            answer = assignment[1]
        if number := read_number(answer):
            return same_number(number, gold_number)
        # math-verify would do the sum, and so reward a model for copying out the question.
        if _UNFINISHED_SUM.fullmatch(answer) and not _UNFINISHED_SUM.fullmatch(gold):
            return False
        if not re.search(r"[\d\\]", answer):
            return False
    elif _WORDS.fullmatch(words := without_text_commands(gold)) and (len(words) > 2 or words.lower() == "no"):
        # math-verify reads a word as a product of letters, which its anagrams equal.
        return without_text_commands(answer).casefold() == words.casefold()
    return checker.equivalent(gold, answer)
