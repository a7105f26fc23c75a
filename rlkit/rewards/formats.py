"""Rewards for the form of a completion, whatever its answer is worth."""

import re
from collections.abc import Sequence
from typing import Any

from rlkit.rewards.extraction import final_answers
from rlkit.rewards.marks import marked_answers
from rlkit.rewards.text import Text, opens_thinking, text_of, whole_turns, without_thinking
from rlkit.rewards.units import split_unit

_TAGS = ("<think>", "</think>", "<answer>", "</answer>")


def format(completions: Sequence[Text], prompts: Sequence[Text] | None = None, **kwargs: Any) -> list[float]:
    """1 for exactly one marked final answer, after well-formed thinking or none; otherwise 0."""
    given: Sequence[Text | None] = [None] * len(completions) if prompts is None else prompts
    return [float(_is_well_formed(text_of(text), prompt)) for text, prompt in zip(completions, given, strict=True)]


def tag_count(completions: Sequence[Text], prompts: Sequence[Text] | None = None, **kwargs: Any) -> list[float]:
    """0.25 for each of `<think>`, `</think>`, `<answer>` and `</answer>` that appears exactly once."""
    return [sum(text.count(tag) == 1 for tag in _TAGS) / 4 for text in whole_turns(completions, prompts)]


def _is_well_formed(text: str, prompt: Text | None) -> bool:
    opened = prompt is not None and opens_thinking(prompt)
    reply = without_thinking(text)
    marks = marked_answers(reply)
    if re.findall("</?answer>", reply) not in ([], ["<answer>", "</answer>"]):
        return False
    match re.findall("</?think>", text):
        case []:
            return not opened and len(marks) == 1
        case ["<think>", "</think>"]:
            return text.lstrip().startswith("<think>") and len(marks) == 1
        # Messages do not show what their template added, so only a text prompt can prove a lone `</think>` wrong.
        case ["</think>"] if opened or not isinstance(prompt, str):
            return len(marks or {split_unit(answer)[0] for answer in final_answers(reply, numeric=False)}) == 1
    return False
