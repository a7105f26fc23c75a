"""Whether a second column holds the same answers, or their worked solutions, or something else."""

import re

WORKED_ROWS_READ = 1000
DIGIT = re.compile(r"\d")
COMMAND = re.compile(r"\\(?:[A-Za-z]+|.)")
THOUSANDS = re.compile(r"(?<=\d)(?:,|\{,\}|,\\!)(?=\d{3}(?!\d))")
# A word, or a number with its sign but without leading zeros and a fraction of zeros.
TOKEN = re.compile(r"([^\W\d_]+)|((?<![\w)}])-)?0*(\d+)(?:\.0+(?!\d)|(\.\d+))?")
WORKING = re.compile(r"=|####|\\boxed|(?<![\\A-Za-z])[^\W\d_]{2}")


def disagreement(answers: list[str], others: list[str]) -> int | None:
    """A row that shows `others` to be no copy of `answers`, and no worked solutions of them. None if they are."""
    worked = []
    for row, (answer, other) in enumerate(zip(answers, others, strict=True)):
        if not answer or not other or answer == other:
            continue
        if len(other) > len(answer) and WORKING.search(other):
            worked.append(row)
        elif _tokens(answer) != _tokens(other):
            return row
    # Some solutions spell their result in another way, so most must hold it, and not all.
    worked = worked[:: len(worked) // WORKED_ROWS_READ + 1]
    lacking = [row for row in worked if _ends_otherwise(others[row], answers[row])]
    return lacking[0] if len(lacking) * 2 > len(worked) else None


def _ends_otherwise(solution: str, answer: str) -> bool:
    if DIGIT.search(answer) and not DIGIT.search(solution) and len(solution.split()) > 2:
        return False  # An explanation in words offers no other number.
    return not set(_tokens(answer)) <= set(_tokens(_result(solution)))


def _result(solution: str) -> str:
    """Where a solution marks its result, a number in its working is not that."""
    return solution[max(solution.rfind("####"), solution.find("\\boxed"), 0) :]


def _tokens(text: str) -> list[str]:
    return ["".join(parts) for parts in TOKEN.findall(COMMAND.sub(" ", THOUSANDS.sub("", text)).casefold())]
