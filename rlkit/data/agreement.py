"""Whether a second column holds the same answers, or their worked solutions, or something else."""

import re

from rlkit.rewards.calculator import calculate

WORKED_ROWS_READ = 1000
DIGIT = re.compile(r"\d")
COMMAND = re.compile(r"\\(?:[A-Za-z]+|.)")
THOUSANDS = re.compile(r"(?<=\d)(?:,|\{,\}|,\\!)(?=\d{3}(?!\d))")
# A word, or a number with its sign but without leading zeros and a fraction of zeros.
TOKEN = re.compile(r"([^\W\d_]+)|((?<![\w)}])-)?0*(\d+)(?:\.0+(?!\d)|(\.\d+))?")
SYMBOL = re.compile(r"[<>!]|\\sqrt|\\pi")  # these change a value, and are no token
WORDS = re.compile(r"(?<![\\A-Za-z])[^\W\d_]{2}")
MARKED_RESULT = re.compile(r"####|\\boxed")
SENTENCE_END = re.compile(r"[^\W\d_]{2}[.!?]\Z")
PROGRAM = re.compile(r"\b(?:print\(|return\b|def \w+\()")


def disagreement(answers: list[str], others: list[str]) -> int | None:
    """A row that shows `others` to be no copy of `answers`, and no worked solutions of them. None if they are."""
    worked = []
    for row, (answer, other) in enumerate(zip(answers, others, strict=True)):
        if not answer or not other or answer == other:
            continue
        if len(other) > len(answer) and ("=" in other or WORDS.search(other) or MARKED_RESULT.search(other)):
            worked.append(row)
        elif not _same_value(answer, other):
            return row
    # Some solutions spell their result in another way, so most must hold it, and not all.
    worked = worked[:: len(worked) // WORKED_ROWS_READ + 1]
    lacking = [row for row in worked if _has_another_result(others[row], answers[row])]
    return lacking[0] if len(lacking) * 2 > len(worked) else None


def _same_value(one: str, other: str) -> bool:
    if _tokens(one) == _tokens(other) and SYMBOL.findall(one) == SYMBOL.findall(other):
        return True
    first, second = calculate(one), calculate(other)
    return first is not None and second is not None and first.value == second.value


def _has_another_result(solution: str, answer: str) -> bool:
    if set(_tokens(answer)) <= set(_tokens(_result(solution))):
        return False
    if MARKED_RESULT.search(solution):
        return True
    # An explanation or a program need not state its result. `It is 45` does, and `New York City` is no sentence.
    is_prose = len(solution.split()) > 2 and not solution.istitle()
    is_explanation = is_prose and (SENTENCE_END.search(solution) or not DIGIT.search(solution))
    return not (is_explanation or PROGRAM.search(solution))


def _result(solution: str) -> str:
    """Where a solution marks its result, a number in its working is not that."""
    if not WORDS.search(solution) and not MARKED_RESULT.search(solution):
        return solution.rpartition("=")[2]
    return solution[max(solution.rfind("####"), solution.find("\\boxed"), 0) :]


def _tokens(text: str) -> list[str]:
    return ["".join(parts) for parts in TOKEN.findall(COMMAND.sub(" ", THOUSANDS.sub("", text)).casefold())]
