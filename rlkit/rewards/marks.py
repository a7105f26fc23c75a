"""The places where a text declares an answer: boxes, answer tags, `####`, and labels such as `Answer:`.

The text is a model's output, so every scan here takes time linear in its length.
"""

import re
from collections.abc import Callable, Iterator
from typing import NamedTuple

from rlkit.rewards.numerals import CURRENCY, DECIMAL

PHANTOM = r"\\(?:[hv]?phantom|hspace) *+\{[^{}]*+\}"

# A box that is left to be filled in, as in `3 + \boxed{?} = 8`.
_BLANK = re.compile(rf"(?:{PHANTOM}|\\(?:q?quad|square|Box|[lc]?dots|underline|text)\b|\\[ ,;:!_]|[\s?_.~{{}}□])*+")
_BRACE = re.compile(r"(?P<box>\\(?:boxed|fbox) *+\{)|\\.|[{}]")
_TAGS = re.compile(r"<answer>((?:(?!</?answer>).)*+)</answer>", re.DOTALL)
_HASHES = re.compile(r"(?<!#)####(?!#)[ \t]*+((?:(?!####).)*+)")
_LABEL = re.compile(
    r"(?:(?P<option>^A:)|(?i:\banswer\**+ ?:|(?P<sentence>\banswer (?:is|would be|must be)\b):?))[\s*]*+", re.MULTILINE
)
_SENTENCE = re.compile(r"(?:(?!\.\s|(?i:\banswer\b)).){0,500}+")
_OPENING_NUMBER = re.compile(rf"[*\s]*+-?\\?{CURRENCY}?-?{DECIMAL}")
_NUMBERED_HEADING = re.compile(r"\**\d++[.)] [* ]*+[A-Za-z]")
_WORD = re.compile(r"(?<![^\s(*])(?!(?:sqrt|sin|cos|tan|log|exp)\b)(?:[A-Za-z]{3,}+|is|or|to|of|[ck]m|kg)(?![\w(^])")


class Span(NamedTuple):
    start: int
    end: int
    text: str


def has_words(text: str) -> bool:
    """Whether the text is prose, rather than a formula."""
    return _WORD.search(text) is not None


def marked_answers(text: str) -> list[Span]:
    """The boxes, answer tags and `####` lines, in order. Of marks inside one another, the innermost is kept."""
    tags = [Span(*match.span(), match[1]) for match in _TAGS.finditer(text)]
    boxes = [box for box in _boxes(text) if not _BLANK.fullmatch(box.text)]
    spans = [span for span in (*boxes, *tags, *_hash_lines(text)) if span.text.strip()]
    innermost: list[Span] = []
    for span in sorted(spans, key=lambda span: (span.end, -span.start)):
        if not innermost or span.start >= innermost[-1].end:
            innermost.append(span)
    return innermost


def with_marks_replaced(text: str, replacement: Callable[[str], str]) -> str:
    """Each mark gives way to what `replacement` makes of its content."""
    pieces, end = [], 0
    for mark in marked_answers(text):
        pieces += [text[end : mark.start], replacement(mark.text)]
        end = mark.end
    return "".join(pieces) + text[end:]


def labelled_answers(text: str) -> Iterator[Span]:
    """The sentences after `A:`, `Answer:` and `the answer is`, unless they only begin the working."""
    last_digit = _last_digit(text)
    lists_options = "\nB:" in text
    for label in _LABEL.finditer(text):
        sentence = _SENTENCE.match(text, label.end())
        if sentence is None or not sentence[0] or (label["option"] and lists_options):
            continue
        begins_list = "\n" in label[0] and _NUMBERED_HEADING.match(text, label.end())
        declared = label["sentence"] and _OPENING_NUMBER.match(sentence[0])
        if not begins_list and (declared or _is_value(sentence[0]) or sentence.end() > last_digit):
            yield Span(*sentence.span(), sentence[0])


def _boxes(text: str) -> Iterator[Span]:
    opened: list[re.Match[str]] = []
    last_start = -1
    for token in _BRACE.finditer(text):
        if token[0] == "{" or token["box"]:
            opened.append(token)
        elif token[0] == "}" and opened:
            opening = opened.pop()
            if opening["box"] and opening.start() > last_start:
                last_start = opening.start()
                yield Span(opening.start(), token.end(), text[opening.end() : token.start()])


def _hash_lines(text: str) -> Iterator[Span]:
    """Markdown headings start with `####` too, so a line of words counts only if it gives a number or is last."""
    end = len(text.rstrip())
    for line in _HASHES.finditer(text):
        if line.end() >= end or (_is_value(line[1]) and not _NUMBERED_HEADING.match(line[1])):
            yield Span(*line.span(), line[1])


def _is_value(text: str) -> bool:
    if "=" in text:
        return False
    number = _OPENING_NUMBER.match(text)
    return not has_words(text) or (number is not None and _last_digit(text) < number.end())


def _last_digit(text: str) -> int:
    return max(map(text.rfind, "0123456789"))
