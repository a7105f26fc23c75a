"""The `exact_match` and `json_match` rewards, which compare an answer with the gold one as text or as JSON."""

import json
import re
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from decimal import Decimal
from typing import Any, NoReturn

from rlkit.rewards.marks import marked_answers
from rlkit.rewards.symbols import standard_form
from rlkit.rewards.text import Text, whole_turns, without_thinking

_FENCE = re.compile(r"```(?:[\w+-]*+[ \t]*+\n|(?i:json)\b)?((?:(?!```).)*+)```", re.DOTALL)
_BRACKETED = re.compile(r"[^{\[]*+(.*[}\]])", re.DOTALL)
_JSON_START = re.compile(r"""[{\[]\s*+(?:["'{}\[\]\d-]|true|false|null)""")
_OR_BEFORE = re.compile(r"\b(?:or|not)\W*+\Z", re.IGNORECASE)
_OR_AFTER = re.compile(r"\W*+or\b", re.IGNORECASE)
_NOT_JSON = (ValueError, ArithmeticError, RecursionError)


def exact_match(
    completions: Sequence[Text], solution: Sequence[object], prompts: Sequence[Text] | None = None, **kwargs: Any
) -> list[float | None]:
    """1 if the answer is the gold text, apart from the space around it; else 0. None where there is no gold."""
    return score_against_golds(completions, prompts, map(gold_text, solution), _gives_text)


def json_match(
    completions: Sequence[Text], solution: Sequence[object], prompts: Sequence[Text] | None = None, **kwargs: Any
) -> list[float | None]:
    """1 if the answer holds one JSON value, and that equals the gold one; else 0. None where there is no gold."""
    return score_against_golds(completions, prompts, map(gold_json, solution), _gives_json)


def score_against_golds(
    completions: Sequence[Text], prompts: Sequence[Text] | None, golds: Iterable, is_right: Callable[[str, Any], bool]
) -> list[float | None]:
    """`is_right` gets what follows the thinking, and the gold. A row whose gold is None is not scored."""
    rows = zip(whole_turns(completions, prompts), golds, strict=True)
    return [None if gold is None else float(is_right(without_thinking(text), gold)) for text, gold in rows]


def gold_text(reference: object) -> str | None:
    """The gold answer as text, in which a list, an object or a boolean is written as JSON. None for an empty cell."""
    if reference is None or (isinstance(reference, float) and reference != reference):
        return None
    if isinstance(reference, bool | list | tuple | dict):
        reference = json.dumps(reference, ensure_ascii=False, default=str)
    return _tidy(str(reference)) or None


def gold_json(reference: object) -> list[Any] | None:
    """The gold value in a list of one, which tells `null` from no gold. Plain text stands for a JSON string."""
    if (text := gold_text(reference)) is None:
        return None
    if fence := _FENCE.fullmatch(text):
        text = fence[1].strip()
    with suppress(*_NOT_JSON):
        return [_loads(text)]
    return None if text.startswith(("{", "[")) else [text]


def _tidy(text: str) -> str:
    """Without what no reader can see: the kind of line break, how an accent is encoded, and the space at the ends."""
    return standard_form(text, "NFC").replace("\r\n", "\n").strip()


def _readings(text: str) -> list[str]:
    """The whole text, then the content of its one mark, then that of a code fence around either."""
    readings = [text]
    if len(marks := marked_answers(text)) == 1 and text.count("####") < 2:
        [(start, end, content)] = marks
        if not _is_hedged(text, start, end):
            readings.append(content.strip())
    return readings + [fence[1].strip() for reading in readings if (fence := _FENCE.fullmatch(reading))]


def _is_hedged(text: str, start: int, end: int) -> bool:
    """Whether `or` or `not` stands next to this part of the text."""
    return bool(_OR_BEFORE.search(text, max(0, start - 40), start) or _OR_AFTER.match(text, end))


def _gives_text(text: str, gold: str) -> bool:
    return gold in _readings(_tidy(text))


def _gives_json(text: str, gold: list[Any]) -> bool:
    text = _tidy(text)
    readings = _readings(text)
    if len(fences := _FENCE.findall(text)) == 1:
        readings.append(fences[0])
    if (bracketed := _BRACKETED.match(text)) and not _is_hedged(text, *bracketed.span(1)):
        readings.append(bracketed[1])
    for reading in readings:
        with suppress(*_NOT_JSON):
            # An object or a list outside the reading is a second answer.
            return [_loads(reading)] == gold and not _JSON_START.search(text.replace(reading, " ", 1))
    return False


def _loads(text: str) -> Any:
    return json.loads(text, parse_int=_number, parse_float=_number, parse_constant=_refuse, object_pairs_hook=_object)


def _number(text: str) -> tuple[Decimal]:
    """Exact at any size, and in a tuple because Python finds 1 equal to True."""
    return (Decimal(text),)


def _refuse(constant: str) -> NoReturn:
    raise ValueError(f"{constant} is not JSON.")


def _object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(fields := dict(pairs)) < len(pairs):
        raise ValueError("A key is given twice.")
    return fields
