"""The `accuracy` reward: whether a completion's final answer is the gold one."""

import re
from collections.abc import Callable, Sequence
from numbers import Number
from typing import Any, NamedTuple

from rlkit.rewards import checker
from rlkit.rewards.choices import chosen_options, option_letter
from rlkit.rewards.compound import CLOCK, quotients
from rlkit.rewards.extraction import (
    CODE,
    connectives,
    final_answers,
    final_lists,
    gold_answer,
    items_of,
    stated_gold,
    without_text_commands,
)
from rlkit.rewards.labels import as_label, gives_label, has_digit_boxes, is_text, joined_digit_boxes
from rlkit.rewards.matches import score_against_golds
from rlkit.rewards.numerals import DECIMAL, read_number, same_number
from rlkit.rewards.symbols import GREEK
from rlkit.rewards.text import Text, text_of, without_thinking
from rlkit.rewards.units import Unit, read_unit, split_unit, units_agree

# Each spelling of an answer can cost a call to the checker, so their number is bounded.
_MAX_SPELLINGS = 8
_UNFINISHED_SUM = re.compile(rf"-?{DECIMAL}(?: *+(?:[-+*x\u00d7]|\\times|\\cdot) *+{DECIMAL})++")
_ASSIGNMENT = re.compile(r"[^=,;<>!]++=(?:[^=,;]++=)*+ *+([^=]++)")
_WORDS = re.compile(r"[^\W\d_]{2,}+(?:[ '-][^\W\d_]++)*+")
_BASED = re.compile(r"(?<![\w.\\])(?:(\d[\d.]*+)_\{?(\d++)|([\dA-F]{2,}+)\)?_\{?(1[1-6]))\}?")
_PREFIXED = re.compile(r"\b0(?:b[01]|o[0-7]|x[\dA-Fa-f])")
_INEQUALITY = re.compile(r"[<>]|\\[lg](?:eq?|t)\b")
# The group is a letter that names a variable. Text, other commands and e-notation are passed over.
_VARIABLE = re.compile(
    rf"\\(?:text[a-z]*+|mathrm|mathbb|begin|end) *+\{{[^{{}}]{{2,}}+\}}|\\mathbb\{{.\}}|\dE[-+]?\d"
    rf"|(\\(?i:{'|'.join(GREEK.values())})(?![A-Za-z])|[A-Za-z])|\\[A-Za-z]++"
)
# What tables write in an empty cell, or a JSON object.
_NO_GOLD = re.compile(r"\s*+(?:n/a|nan|\{\s*+[\"'].*\})\s*+", re.IGNORECASE | re.DOTALL)
_NO_LABEL = re.compile(r"[\s?#]*+|.*\\.*")


class _Gold(NamedTuple):
    answer: str
    is_label: bool
    solution: str


def accuracy(
    completions: Sequence[Text],
    solution: Sequence[object],
    prompts: Sequence[Text] | None = None,
    log_metric: Callable[[str, float], None] | None = None,
    **kwargs: Any,
) -> list[float | None]:
    """1 for the gold answer, 0 for a wrong, missing or hedged one, None where the gold cannot be read."""
    rewards = score_against_golds(completions, prompts, map(_read_gold, solution), _is_correct)
    if log_metric is not None:
        log_metric("rewards/accuracy/unreadable_gold", rewards.count(None))
    return rewards


def readable(gold: object) -> bool:
    """Whether `accuracy` can score completions against this gold answer."""
    return _read_gold(gold) is not None


def _read_gold(reference: object) -> _Gold | None:
    if isinstance(reference, list) and all(isinstance(message, dict) for message in reference):
        reference = text_of(reference)
    elif isinstance(reference, list) and len(reference) == 1:
        [reference] = reference
    if not isinstance(reference, str | Number) or _NO_GOLD.fullmatch(str(reference)):
        return None
    solution = without_thinking(str(reference))
    text = joined_digit_boxes(solution)
    stated = stated_gold(text) or ""
    label = as_label(stated)
    if label and _NO_LABEL.fullmatch(label):
        label = None
    if label and not option_letter(stated) and is_text(stated):
        return _Gold(label, True, solution)
    gold = gold_answer(text)
    if gold and (_is_value(gold) or ((items := items_of(gold)) and all(map(_is_value, items)))):
        return _Gold(gold, False, solution)
    return _Gold(label, True, solution) if label else None


def _is_value(gold: str) -> bool:
    value = split_unit(gold)[0]
    plain = without_text_commands(value)
    return bool(
        read_number(value)
        or option_letter(gold)
        or _WORDS.fullmatch(plain)
        or CLOCK.fullmatch(plain)
        or checker.parses(value)
    )


def _is_correct(text: str, reference: _Gold) -> bool:
    gold, is_label, solution = reference
    if has_digit_boxes(solution):
        text = joined_digit_boxes(text)
    if is_label:
        return gives_label(text, gold)
    if letter := option_letter(gold):
        # A small letter up to e is an option in some data sets, and a variable in others.
        if (letter.isupper() or letter <= "e") and chosen_options(text) == {letter.upper()}:
            return True
        if letter.isupper():
            return False
    if len(wanted := items_of(gold)) > 1:
        if _INEQUALITY.search(gold) and _joins_differently(text, solution):
            return False
        lists = final_lists(text)
        return len(lists) <= _MAX_SPELLINGS and all(_same_list(items, wanted) for items in lists)
    # A question can ask for dozens or millions. Then the solution writes `7 dozen`, and ends in `#### 7`.
    if read_number(gold) and (
        counted_in := re.search(rf"(?<![\d.,]){re.escape(gold)} (dozen|thousand|[mb]illion)", solution)
    ):
        text = re.sub(rf"\b{counted_in[1]}s?\b", "units", text)
    value, unit = split_unit(gold)
    return _covers(final_answers(text, numeric=read_number(value) is not None, units=bool(unit)), [gold])


def _joins_differently(text: str, solution: str) -> bool:
    """Whether one has `and` where the other has `or`."""
    given, wanted = connectives(text), connectives(solution)
    return bool(given and wanted and given != wanted)


def _same_list(answers: list[str], wanted: list[str]) -> bool:
    """Whether the lists hold the same values, in any order. Where one repeats a value, the counts must agree too."""
    if not _covers(answers, wanted):
        return False
    return all(len(set(items)) == len(items) for items in (answers, wanted)) or all(
        sum(_matches(answer, gold) for answer in answers) == sum(_matches(other, gold) for other in wanted)
        for gold in wanted
    )


def _covers(answers: list[str], wanted: list[str]) -> bool:
    """Whether every answer is a wanted value, and every wanted value is among the answers."""
    return (
        len(answers) <= _MAX_SPELLINGS * len(wanted)
        and all(
            any(not _is_unfinished(answer, gold) and _matches(answer, gold) for answer in answers) for gold in wanted
        )
        and all(any(_matches(answer, gold) for gold in wanted) for answer in answers)
    )


def _is_unfinished(answer: str, gold: str) -> bool:
    """math-verify would do the sum, and so reward a model for copying out the question."""
    return bool(read_number(split_unit(gold)[0]) and _UNFINISHED_SUM.fullmatch(_assigned(split_unit(answer)[0])))


def _assigned(answer: str) -> str:
    assignment = _ASSIGNMENT.fullmatch(answer)
    return assignment[1] if assignment else answer


def _matches(answer: str, gold: str) -> bool:
    if answer == gold:
        return True
    if len(answer) > checker.MAX_LENGTH:
        return False
    # The m of `2m` is a unit where the other side has one, and else a variable.
    touching = any(split_unit(text)[1] for text in (answer, gold))
    (answer, unit), (gold, gold_unit) = (_measured(text, touching) for text in (answer, gold))
    if not units_agree(unit, gold_unit):
        return False
    if {"am", "pm"} & {*unit.powers, *gold_unit.powers}:
        return bool(_times(answer, unit) & _times(gold, gold_unit))
    if unit.scale != gold_unit.scale:
        answer, gold = _scaled(answer, unit.scale), _scaled(gold, gold_unit.scale)
    return _matches_with_colons(answer, gold) if ":" in answer + gold else _same_value(answer, gold)


def _measured(text: str, touching: bool) -> tuple[str, Unit]:
    value, unit = split_unit(text, touching=touching)
    return value, read_unit(f"% {unit}" if value.endswith("%") else unit)


def _times(value: str, unit: Unit) -> set[str]:
    """A time of day as it is written, and on the 24-hour clock."""
    time = re.fullmatch(r"(\d\d?)(:\d\d(?::\d\d)?)?", without_text_commands(_assigned(value)))
    if time is None:
        return {value}
    hour = int(time[1])
    hours = {hour, hour % 12 + 12 * ("pm" in unit.powers)} if {"am", "pm"} & unit.powers.keys() else {hour}
    return {f"{hour}{time[2] or ':00'}" for hour in hours}


def _scaled(value: str, scale: int) -> str:
    if scale == 1:
        return value
    number = read_number(_assigned(value))
    return str(number.value * scale) if number and not number.percent else f"({_assigned(value)}) \\times {scale}"


def _matches_with_colons(answer: str, gold: str) -> bool:
    """math-verify divides at every colon, so that 2:30 equals 1:15, and 1:2:3 equals 1:3:2."""
    answer, gold = (re.sub(" ?: ?", ":", " ".join(without_text_commands(text).split())) for text in (answer, gold))
    given, wanted = CLOCK.findall(answer), CLOCK.findall(gold)
    if given or wanted:
        same_times = len(given) == len(wanted) and all(
            time == other and {half.lower(), other_half.lower()} != {"a", "p"}
            for (time, half), (other, other_half) in zip(given, wanted, strict=True)
        )
        # The times agree, so what stands around them is compared with plain numbers in their place.
        answer, gold = (CLOCK.sub(lambda time: time[1].replace(":", ""), text) for text in (answer, gold))
        return same_times and _covers(items_of(answer), items_of(gold))
    (name, _, answer), (gold_name, _, gold) = (text.replace(" =", "=").rpartition("=") for text in (answer, gold))
    given, wanted = quotients(answer) or [answer.strip()], quotients(gold) or [gold.strip()]
    same_name = name == gold_name or not (name and gold_name)
    return same_name and len(given) == len(wanted) and all(map(_same_value, given, wanted))


def _same_value(answer: str, gold: str) -> bool:
    # A colon that is still here stands inside brackets, where math-verify would divide.
    if answer == gold or ":" in answer + gold:
        return answer.replace(" ", "") == gold.replace(" ", "")
    # math-verify drops the base of `101_2`, and takes the letters of `2A_{16}` for variables.
    if _numerals_with_bases(answer) != _numerals_with_bases(gold) or _PREFIXED.search(answer):
        return False
    if re.fullmatch(r"[A-Za-z]++\d++", answer):  # `K4` is a name, and no product.
        return False
    if gold_number := read_number(gold):
        answer = _assigned(answer)
        if number := read_number(answer):
            return same_number(number, gold_number)
        if not re.search(r"[\d\\]", answer) or re.fullmatch(CODE, answer):
            return False
    elif _WORDS.fullmatch(words := without_text_commands(gold)) and (len(words) > 2 or words.lower() == "no"):
        # math-verify reads a word as a product of letters, which its anagrams equal.
        return without_text_commands(answer).casefold() == words.casefold()
    formulas = _with_cases_apart(gold, answer)
    return formulas is not None and checker.equivalent(*formulas)


def _numerals_with_bases(text: str) -> set[tuple[str, str]]:
    numerals = {
        ((digits or letters).lstrip("0"), base or large) for digits, base, letters, large in _BASED.findall(text)
    }
    return {(digits, base) for digits, base in numerals if base != "10"}


def _with_cases_apart(*formulas: str) -> list[str] | None:
    """math-verify ignores case, so where both `R` and `r` occur, a spare letter, if there is one, replaces `R`."""
    letters = {letter for formula in formulas for letter in _VARIABLE.findall(formula)}
    capitals = sorted(letter for letter in letters if letter != letter.lower() and letter.lower() in letters)
    spare = [letter for letter in "qwzkjuvpybhmnsxa" if not {letter, letter.upper()} & letters]
    if len(spare) < len(capitals):
        return None
    renamed = dict(zip(capitals, spare, strict=False))
    return [_VARIABLE.sub(lambda token: renamed.get(token[1], token[0]), formula) for formula in formulas]
