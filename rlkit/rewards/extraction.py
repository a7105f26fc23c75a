"""Every final answer that a text gives. More than one different answer is a hedge."""

import re
from bisect import bisect_right
from itertools import pairwise

from rlkit.rewards.calculator import as_arithmetic, calculate
from rlkit.rewards.compound import CLOCK, list_items
from rlkit.rewards.marks import PHANTOM, Span, has_words, labelled_answers, marked_answers
from rlkit.rewards.numerals import CURRENCY, DECIMAL, read_number
from rlkit.rewards.symbols import TEXT_COMMAND, as_latex
from rlkit.rewards.units import read_unit, split_unit

_DECORATION = re.compile(r"\*\*(?!\d)|(?<!\d)\*\*|\\[!,]|\\(?=[$%])|\\(?:left|right|displaystyle)\b")
_TIGHT_COMMA = re.compile(r"(?<=\d),\\! *+(?=\d{3}(?!\d))")
_SPACING = re.compile(rf"\\q?quad\b|(?<!\\)\\[ ;:]|~|{PHANTOM}")
_DEGREES = re.compile(r"(?:\{\})?\^(?:\\circ\b|\{\\circ\})|\\degree\b")
_PERCENT = re.compile(r"(?<=\d) *+(?:per ?cent\b|\\text\{ *+(?:per ?cent|%) *+\})")
_NEGATIVE = re.compile(r"(?i:\bnegative|(?:^|(?<=\bis )|(?<=[#:=] )|(?<=[{>]))minus) (?=\d)")
_SPELLED_BASE = re.compile(r"(?<=[\dA-F]) (?:\((?:in )?base[ -](\d++)\)|(?:in )?base[ -](\d++))")
_NUMBER_NAMES = "two three four five six seven eight nine ten eleven twelve".split()
_BASES = {name: base for base, name in enumerate(_NUMBER_NAMES, start=2)}
_NAMED_BASE = re.compile(rf"_(\{{)?\\(?:text|mathrm)\{{ ?(\d++|{'|'.join(_BASES)})\}}(?(1)\}})")
_BRACKETED_DIGITS = re.compile(r"\((\d[\dA-F.]*+)\)(?=_\{?\d)")
_TEXT_COMMAND = re.compile(TEXT_COMMAND + r"(?:\^\{?[23]\}?)?")
_DELIMITED = re.compile(r"\$\$?([^$]++)\$\$?|\\\(((?:(?!\\\)).)*+)\\\)|\\\[((?:(?!\\\]).)*+)\\\]", re.DOTALL)

# A dollar sign opens maths only where it hugs a formula; in `$5 and $6` it is money.
_MATHS = (
    r"\$\$[^$]{1,500}+\$\$|\$(?=\S)[^$\n]{1,500}+(?<=[^\s=*+/-])\$(?![\d.]?\d)"
    r"|\\\((?:(?!\\[()]).){1,500}+\\\)|\\\[(?:(?!\\[\[\]])[\s\S]){1,500}+\\\]"
)
_GROUP = r"\{(?:[^{}]|\{(?:[^{}]|\{[^{}]*+\})*+\})*+\}"
_COMMAND = r"\\(?:[dt]?frac|sqrt(?:\[\d\])?|pi(?: (?=[\d\\/]))?|infty|binom|pm ?)"
_TERM = (
    rf"(?:{CURRENCY}?{DECIMAL}(?:[eE][-+]?\d++)?(?: \d++/\d++)?%?|{_COMMAND}(?:{_GROUP})*+|(?<![A-Za-z])[a-z](?=[+^])"
    rf"|(?:\^|(?<=\d)_)(?:{_GROUP}|-)?|(?<=[\d!])!(?=!)|[√±°])++"
)
_FORMULA = (
    rf"(?<![A-Za-z_])(?:(?<![\d)-]){CURRENCY}?-)?{_TERM}"
    rf"(?: ?(?:[-+*/x\u00d7·⋅÷:]|\*\*|\\times|\\cdot|\\div) ?{_TERM})*+"
)
_LARGER = r"(?:h(?:ou)?rs?|h|min(?:ute)?s?|days?|weeks?|years?|feet|foot|ft|pounds?|lbs?|k?m|kg|dollars|[mb]illion)"
_SMALLER = r"(?:min(?:ute)?s?|sec(?:ond)?s?|hours?|days?|months?|inch(?:es)?|ounces?|oz|c?m|g|cents|thousand|hundred)\b"
# As in `2 hours 30 minutes`, of which neither number is the answer.
MIXED_UNITS = rf"(?<![\d.])(?:\d++ ?{_LARGER},? (?:and )?){{1,3}}\d++(?= ?{_SMALLER})"
MONTH = r"(?:Jan|Feb|Mar|Apr|May|Jun|Jul|Aug|Sep|Oct|Nov|Dec)[a-z]*+\.?"
# A version, a date or a name such as `B12`, of which no part is an answer either.
CODE = (
    r"(?<![\w.\\])(?:\d++(?:\.\d++){2,}+|[A-Z][A-Za-z]*+-?\d++"
    rf"|\d\d?/\d\d?/\d{{2,4}}|\d\d?(?:st|nd|rd|th)? {MONTH},? \d{{4}})"
)
_VALUE = re.compile(
    r"(?P<denied>\b(?:not|(?:more|less|fewer|greater|other) than) )?"
    rf"(?:(?P<maths>{_MATHS})|{MIXED_UNITS}|{CODE}|{_FORMULA}(?:(?<=:\d\d) ?(?i:[ap]\.?m)\b)?)"
)
_FOLLOWING = re.compile(
    r" ?(?:\\(?:text|mathrm)\{[^{}]{1,40}+\}|[ap]\.m\.|[^\W\d_]{1,30}+|[€£¥₹¢°])"
    r"(?:[ /-]?(?:\\(?:text|mathrm)\{[^{}]{1,40}+\}|[^\W\d_]{1,30}+)|\^\{?-?\d\}?){0,5}+"
)

DOUBT = r"(?:or(?! (?:more|less|fewer|so)\b)|maybe|perhaps|possibly|alternatively|(?:could|might) (?:also )?be)"
_ALTERNATIVE = re.compile(rf"\W*+(?:\w++\W++){{0,2}}?{DOUBT}\b\W*+(?:\w++\W*+){{0,4}}", re.IGNORECASE)
_LIST_GAP = re.compile(r"(?:[\s,;.|*•?()\[\]-]|\band\b)*+")
_BARE_LIST = re.compile(rf"-?{DECIMAL}(?:[\s,;]++-?{DECIMAL})++")
_UNIT = re.compile(rf"[ $]*+(?!{DOUBT}\b)([a-z]++)")
_NAMED_BOX = re.compile(r"(?<![^\s$(])([a-z] *+= *+)(\\boxed\{)")
_RELATION = re.compile(r"[=<>≤≥]|\\[lg]eq?\b")
_CONNECTIVE = re.compile(r"(?<= )(and|or)(?= )(?![^{}]*+\})")
_CLAUSE_BREAK = re.compile(r"[$,;:\n]|\\[(\[]|\.\s|(?<![\\\w])[A-Za-z]{2,}+ ")
_SENTENCE_END = re.compile(r"[.!?][$\s]")
_CORRECTION = re.compile(r"\b(?:no|not|wait|wrong|actually|rather|instead|mean|answer)\b", re.IGNORECASE)
_CALLED_ANSWER = re.compile(r"\banswers?(?: is| are|:)[\s:$\\(\[]*+\Z", re.IGNORECASE)
_UNSURE = re.compile(r"(?<![a-z])(?:maybe|perhaps|possibly|alternatively|could|might|either|else)\b", re.IGNORECASE)


def final_answers(text: str, *, numeric: bool, units: bool = False) -> list[str]:
    """The distinct answers, as numbers or LaTeX, each with its unit.

    With `numeric`, `1, 2` is two answers and not one set. With `units`, a unit that follows a mark belongs to it.
    """
    text = normalize(text)
    declared = _declared(text)
    if not declared:
        return list(dict.fromkeys(_read(text, numeric, marked=False)))
    stated = dict.fromkeys((span.text, _following(text, span) if units else "") for span in declared)
    answers = [_with_unit(answer, after) for content, after in stated for answer in _read(content, numeric)]
    # An alternative can also stand outside the mark: `\boxed{18} or maybe 17`.
    edges = [0, *(edge for span in declared for edge in (span.start, span.end)), len(text)]
    for index, span in enumerate(declared):
        before = _values(text, max(edges[2 * index], span.start - 200), span.start)[-1:]
        after = _values(text, span.end, min(edges[2 * index + 3], span.end + 200))[:1]
        rivals = [value for value in before if _are_alternatives(text, value, span)]
        rivals += [value for value in after if _are_alternatives(text, span, value)]
        answers += [
            _with_unit(answer, _following(text, value)) for value in rivals for answer in _read(value.text, numeric)
        ]
    return list(dict.fromkeys(answers))


def final_lists(text: str) -> list[list[str]]:
    """Each list that a text gives for a question with several values, in one mark or in a run of them."""
    text = _names_in_boxes(normalize(text))
    declared = _declared(text)
    if not declared:
        return [[item for answer in _read(text, numeric=False, marked=False) for item in items_of(answer)]]
    lists = [_items_in(run) for run in _runs(text, declared)]
    # A value outside the marks, as in `\boxed{2} or 9`, belongs to every list.
    marked = {item for items in lists for item in items}
    others = [item for answer in final_answers(text, numeric=False) for item in items_of(answer) if item not in marked]
    return [[*items, *others] for items in dict.fromkeys(map(tuple, lists))]


def items_of(answer: str) -> list[str]:
    """The values in one answer."""
    return [value for item in list_items(answer) for value in _read(item, numeric=False)]


def stated_gold(text: str) -> str | None:
    """The content of a solution's last mark as it is written, or else the whole text. None for a list of boxes."""
    declared = marked_answers(text) or _declared(text)
    if len({box.text for box in _boxes(text)}) > 1 and text[declared[-1].start] == "\\":
        return None
    return declared[-1].text if declared else text


def connectives(text: str) -> set[str]:
    """Which of `and` and `or` stand in a text's last list of marks, or between them."""
    text = normalize(text)
    run = _runs(text, _declared(text))[-1]
    return set(re.findall(r"\b(?:and|or)\b", text[run[0].start : run[-1].end] if run else text.rpartition("\n")[2]))


def gold_answer(text: str) -> str | None:
    """The answer that a reference solution ends in, or the list of its boxes; None when it gives none, or hedges."""
    text = normalize(text)
    declared = marked_answers(text) or _declared(text)
    boxes = _boxes(text)
    several = any(first.text != second.text or first.end == second.start for first, second in pairwise(boxes))
    if several and declared[-1] in boxes:
        return _boxed_gold(_names_in_boxes(text))
    if declared:
        text = declared[-1].text
    elif has_words(text) and not re.search(r"[\d\\^+=(]", text):
        return None
    if not has_words(listed := _CONNECTIVE.sub(r"\\text{\1}", text)):
        text = listed
    answers = set(_read(text, numeric=False))
    return answers.pop() if len(answers) == 1 else None


def without_text_commands(latex: str) -> str:
    """Turn `18\\text{ eggs}` into `18 eggs`."""
    return _TEXT_COMMAND.sub(r" \1 ", latex).strip()


def normalize(text: str) -> str:
    """Drop what only changes the look: bold type, spacing and the like. Respell Unicode as LaTeX."""
    text = as_latex(text).replace("{,}", ",").replace("{:}", ":")
    text = _SPACING.sub(" ", _DECORATION.sub("", _DEGREES.sub("°", _TIGHT_COMMA.sub(",", text))))
    text = _NAMED_BASE.sub(lambda base: f"_{{{_BASES.get(base[2], base[2])}}}", text)
    text = _BRACKETED_DIGITS.sub(r"\1", text)
    return _SPELLED_BASE.sub(r"_{\1\2}", _NEGATIVE.sub("-", _PERCENT.sub("%", text)))


def _boxes(text: str) -> list[Span]:
    return [mark for mark in marked_answers(text) if text[mark.start] == "\\"]


def _boxed_gold(text: str) -> str:
    """The values in a solution's boxes. Where only the last ones are called the answer, the others are working."""
    runs = _runs(text, _boxes(text))
    starts = [0, *(run[-1].end for run in runs)]
    called = [run for start, run in zip(starts, runs, strict=False) if _CALLED_ANSWER.search(text, start, run[0].start)]
    if len(runs) == 1 or called == runs[-1:]:
        return ", ".join(value for box in runs[-1] for value in _read(box.text, numeric=False))
    return ", ".join(dict.fromkeys(item for run in runs for item in _items_in(run)))


def _runs(text: str, marks: list[Span]) -> list[list[Span]]:
    """The marks, in groups that each make up one list."""
    runs = [marks[:1]]
    for first, second in pairwise(marks):
        if not _continues(text[first.end : second.start], first, second):
            runs.append([])
        runs[-1].append(second)
    return runs


def _continues(gap: str, first: Span, second: Span) -> bool:
    """True of `2 and 9` and of `2 or 9`, which list two roots, but not of `2 or maybe 9` or `2, no, 9`."""
    if any(stop.search(gap) for stop in (_SENTENCE_END, _CORRECTION, _UNSURE)):
        return False
    if re.search(r"\band\b", gap):
        return True
    return len(_items_in([first, second])) == 2 and bool(re.search(r"\bor\b", gap) or not has_words(gap))


def _items_in(marks: list[Span]) -> list[str]:
    return [item for mark in marks for answer in _read(mark.text, numeric=False) for item in items_of(answer)]


def _names_in_boxes(text: str) -> str:
    """Turn `x = \\boxed{2}` into `\\boxed{x = 2}`, so that the values of two unknowns cannot be swapped."""
    return _NAMED_BOX.sub(r"\2\1", text)


def _declared(text: str) -> list[Span]:
    """Marked answers, and the labelled ones that do not overlap a mark."""
    marks = marked_answers(text)
    ends = [mark.end for mark in marks]
    labels = []
    for label in labelled_answers(text):
        following = bisect_right(ends, label.start)
        overlaps = following < len(marks) and marks[following].start < label.end
        # `The answer is:` often leads into a box, with only an opening bracket or a few words on its own line.
        if not overlaps and re.search(r"\d" if has_words(label.text) and marks else r"\w", label.text):
            labels.append(label)
    return sorted(marks + labels)


def _read(text: str, numeric: bool, *, marked: bool = True) -> list[str]:
    """The answers in the content of one mark, or in a whole text that has no marks."""
    text = text.strip().rstrip(".,").strip()
    if maths := _DELIMITED.fullmatch(text):
        text, marked = maths[maths.lastindex or 0].strip().rstrip(".,"), True
    if (whole := _TEXT_COMMAND.fullmatch(text)) and split_unit(whole[1].strip())[1]:
        text = whole[1].strip()
    if not numeric and _RELATION.search(text):
        text = _CONNECTIVE.sub(r"\\text{\1}", text[:5000]) + text[5000:]
    value, unit = split_unit(text)
    is_typeset = (marked or not numeric) and "\\" in text[len(value) :] and not has_words(value) and "\n" not in text
    if unit and (is_typeset or read_number(value) or CLOCK.fullmatch(value)):
        return [text]
    if numeric:
        text = without_text_commands(text)
    outside_maths = _DELIMITED.sub(" ", _TEXT_COMMAND.sub(" ", text)[:5000])
    is_list = numeric and _BARE_LIST.fullmatch(text)
    is_formula = marked or not numeric or re.fullmatch(r"[^=\n]*\\[a-z][^=\n]*", text[:500])
    if is_formula and not (is_list or has_words(outside_maths) or "\n" in text.replace("\\\\\n", "")):
        return [text] if text else []
    values = _values(text, 0, len(text))
    if not values:
        return [text] if text and (marked or not numeric) else []
    # `18 eggs in 2 days` leads with its answer; `9 * 2 = 18` and running prose end with it.
    leads = marked and values[0].start == 0 and "\n" not in text and not re.match(r"[^,.]*=", text.split("because")[0])
    first = last = 0 if leads else len(values) - 1
    while first > 0 and _are_listed(text, values[first - 1], values[first]):
        first -= 1
    while last + 1 < len(values) and _are_listed(text, values[last], values[last + 1]):
        last += 1
    return [_with_unit(_unwrapped(value.text, numeric), _following(text, value)) for value in values[first : last + 1]]


def _following(text: str, value: Span) -> str:
    """The words after a value or a mark, which may be its unit."""
    start = value.end
    if value.text[:1] != "$" and text.startswith(("$ ", "\\) "), start):  # It ends a formula.
        start = text.index(" ", start)
    words = _FOLLOWING.match(text, start)
    return words[0] if words else ""


def _with_unit(value: str, after: str) -> str:
    """Letters that touch a value, as in `2r` and `4k`, are part of it. Other words are its unit, or are dropped."""
    if not after or split_unit(value + after)[0] == split_unit(value)[0]:
        return value + after
    letters = re.match(r"[^\W\d_]*+", after)[0]  # type: ignore[index]
    if letters and (len(letters) > 2 or letters in "ghlmsL"):
        return _with_unit(value, f" {after}")
    return value + letters


def _unwrapped(value: str, numeric: bool) -> str:
    maths = _DELIMITED.fullmatch(value)
    if maths is None:
        return value
    answers = _read(maths[maths.lastindex or 0], numeric)
    return answers[0] if len(set(answers)) == 1 else ", ".join(answers)


def _values(text: str, start: int, end: int) -> list[Span]:
    """The numbers and formulas in a stretch of prose."""
    return [Span(*match.span(), match[0]) for match in _VALUE.finditer(text, start, end) if not match["denied"]]


def _are_alternatives(text: str, first: Span, second: Span) -> bool:
    """True of `17 or 18`, but not of a conversion such as `120 minutes, or 2 hours`."""
    if not _ALTERNATIVE.fullmatch(text, first.end, second.start) or _is_working(text, first, second):
        return False
    first_unit, second_unit = _UNIT.match(text, first.end), _UNIT.match(text, second.end)
    if not (first_unit and second_unit) or first.text == second.text:
        return True
    is_scaled = any(read_unit(unit[1]).scale not in (1, 12) for unit in (first_unit, second_unit))
    return is_scaled or first_unit[1].rstrip("s") == second_unit[1].rstrip("s")


def _is_working(text: str, first: Span, second: Span) -> bool:
    """True of `2x + 4 = 10, or x = 3`, where an equation is solved, but not of `2x = 10 or x = 3`."""
    equation, solution = _sides(text, first), _sides(text, second)
    if min(len(equation), len(solution)) < 2 or _UNSURE.search(text, max(0, first.start - 40), second.start):
        return False
    unknown = solution[0]
    if not re.search("[A-Za-z]", unknown) or unknown in equation or unknown not in "=".join(equation):
        return False
    value = f"({as_arithmetic(solution[-1])})"
    left, right = (calculate(as_arithmetic(side).replace(unknown, value)) for side in equation[-2:])
    return left is not None and right is not None and left.value is not None and left.value == right.value


def _sides(text: str, value: Span) -> list[str]:
    """The sides of the equation or inequality that ends in a value, without spaces."""
    maths = _DELIMITED.fullmatch(value.text)
    lead_in = _CLAUSE_BREAK.split(text[max(0, value.start - 80) : value.start])[-1]
    return [
        side.replace(" ", "")
        for side in _RELATION.split(maths[maths.lastindex or 0] if maths else lead_in + value.text)
    ]


def _are_listed(text: str, first: Span, second: Span) -> bool:
    gap = text[first.end : second.start]
    if gap == " to " and first.start == 0:  # A range. Later in a text it can be a change: `from 5 to 6`.
        return True
    if not _LIST_GAP.fullmatch(gap):
        return _are_alternatives(text, first, second)
    # A number that ends a sentence or a calculation does not form a list with one that starts the next.
    lead_in = text[max(0, first.start - 20) : first.start].rpartition("\n")[2].rstrip()
    return not (("\n" in gap or "." in gap) and (lead_in[-1:].isalpha() or lead_in.endswith(("=", ">>"))))
