"""The reward of keywords.yaml, and an example of a reward function of your own."""

import re
from typing import Any


def words_used(completions: list[str], solution: list[str], **_: Any) -> list[float]:
    """The share of its words that a sentence uses. One that reaches no full stop gets 0."""
    scores = []
    for text, words in zip(completions, solution, strict=True):
        wanted, used = set(words.split()), set(re.findall("[a-z]+", text.lower()))
        scores.append(len(wanted & used) / len(wanted) if text.endswith(".") else 0.0)
    return scores
