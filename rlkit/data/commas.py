"""Answers such as `2,5` and `1,250`, whose comma may mark decimals, thousands or a list."""

import re

from rlkit.common.errors import InputError
from rlkit.data.table import Table

# One number with its sign, currency and unit, alone or closing a worked solution. `(2,5)` is not one.
ANSWER = re.compile(
    r"(?P<before>(?>.*####)?[-+\u2212$€£\s]*+)(?P<number>\d(?:[.,\s]?\d)*+)(?P<after>(?:[eE][-+]?\d+)?[^\d,]*+)",
    re.DOTALL,
)
# Once the comma is known to mark decimals, also in a box, after `x =` and before a unit with a power.
DRESSED_ANSWER = re.compile(
    r"(?P<before>(?>.*(?:####|\\boxed\{))?(?:[^\d,=]*=)?[-+\u2212$€£\s]*+)(?P<number>\d(?:[.,\s]?\d)*+)"
    r"(?P<after>(?:[eE][-+]?\d+)?(?:[^\d,]|(?<=[a-z])[23]\b|(?<=\^)\d|(?<=\^\{)\d)*+)",
    re.DOTALL,
)
COMMA_DECIMAL = re.compile(r"[1-9]\d{0,2}(?:[.\s]\d{3})+(?:,\d+)?|\d+,\d+")
THOUSANDS = re.compile(r"[1-9]\d{0,2},\d{3}")
NO_LIST = re.compile(r"0,\d{3,}|\d+,0\d+|.*[.\s].*")
UNIT = re.compile(r"[€£%°]|\s[^\W\d]|\\(?:text|mathrm|circ)")
# A number, or brackets in which a comma separates items: `(2,5)`, `[0,1)`, `\{1,2\}`, `x_{1,2}`, but not `(1,5; 2)`,
# and not brackets that are a factor, as in `2*(1,5+x)`.
PIECE = re.compile(
    r"(?<![*/^\d])[(\[][^()\[\];]*+[)\]](?![*/^])|(?<![A-Za-z}^\d])\{[^{};]*+\}"
    r"|(?P<number>\d(?:(?:[.,]|\{,\})?\d)*+)",
)


def _comma_numbers(answer: str) -> list[re.Match[str]]:
    """The numbers of the final answer in which a comma could mark decimals."""
    if "," not in answer:
        return []
    pieces = PIECE.finditer(answer, max(answer.rfind("####"), answer.rfind("\\boxed"), 0))
    return [piece for piece in pieces if "," in (piece["number"] or "") and COMMA_DECIMAL.fullmatch(_plain(piece[0]))]


def _plain(number: str) -> str:
    return number.replace("{,}", ",")


def _pointed(number: str) -> str:
    return re.sub(r"[.\s]", "", _plain(number)).replace(",", ".")


def with_points(answer: str) -> str:
    """`1.234,5 kg` as `1234.5 kg`, and `2,5 or 3,5` as `2.5 or 3.5`. A pair such as `(2,5)` stays as it is."""
    match = ANSWER.fullmatch(answer) or DRESSED_ANSWER.fullmatch(answer)
    if match and COMMA_DECIMAL.fullmatch(match["number"]):
        return match["before"] + _pointed(match["number"]) + match["after"]
    parts, position = [], 0
    for number in _comma_numbers(answer):
        parts += [answer[position : number.start()], _pointed(number[0])]
        position = number.end()
    return "".join(parts) + answer[position:]


def refuse_doubtful_commas(table: Table, answers: list[str]) -> None:
    # Spreadsheets separate cells by semicolons where the comma marks decimals, so there even `1,250` is in doubt.
    thousands_in_doubt = table.delimiter == ";" and not any(map(_has_decimal_point, answers))
    for row, answer in enumerate(answers):
        for number in _comma_numbers(answer):
            if THOUSANDS.fullmatch(_plain(number[0])):
                doubtful = thousands_in_doubt
            else:
                # In JSON and Parquet, `2,5` is how maths sets write two answers.
                doubtful = bool(table.delimiter) or "{" in number[0] or _is_one_number(answer)
            if doubtful:
                raise InputError(
                    f"{table.place(row)}: the comma in the answer `{number[0][:60]}` may mark decimals. Set "
                    "`dataset_decimal_comma` to true if it does, or to false if commas separate thousands or several "
                    "answers."
                )


def _has_decimal_point(answer: str) -> bool:
    match = ANSWER.fullmatch(answer)
    return bool(match and "." in match["number"] and not COMMA_DECIMAL.fullmatch(match["number"]))


def _is_one_number(answer: str) -> bool:
    """Its digits or its unit make a list of two unlikely."""
    match = ANSWER.fullmatch(answer) or DRESSED_ANSWER.fullmatch(answer)
    if not match:
        return False
    return bool(NO_LIST.fullmatch(match["number"]) or UNIT.search(match["after"]) or "€" in match["before"])
