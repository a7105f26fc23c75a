"""The lab's task: add up digits, writing the last digit of each running total. Its worked examples are faulty."""

from collections.abc import Iterator, Sequence
from itertools import product
from random import Random

FEWEST, MOST = 3, 14
# For 20 pairs of a total and the next digit, the chance that an example is one too high. It is over a half, so greedy
# answers are wrong too, and RL has to find out which step of a long answer was to blame.
_PAIRS = Random(0).sample(list(product(range(10), repeat=2)), 20)
BAD_HABITS = {pair: 0.55 + 0.01 * rank for rank, pair in enumerate(_PAIRS)}
SLIP, GIVE_UP = 0.02, 0.015  # the chances at each step
HEDGE, HEDGE_ON, MOST_HEDGES = 0.1, 0.92, 24  # of adding a guess after the answer, and then of each further one


def draw_digits(random: Random) -> list[int]:
    """Their number is even on a log scale."""
    return random.choices(range(10), k=int(FEWEST * ((MOST + 1) / FEWEST) ** random.random()))


def question(digits: Sequence[int]) -> str:
    """The padding puts each digit a fixed distance before its total, which a tiny model learns in seconds."""
    return "".join(map(str, digits)).ljust(MOST, "_") + "="


def worked_example(digits: Sequence[int], random: Random) -> str:
    """Such as `3,8,0,9,#9` for 3529. An example that gives up guesses its answer."""
    totals = list(_totals(digits, random))
    answers = [totals[-1] if len(totals) == len(digits) else random.randrange(10)]
    while len(answers) <= MOST_HEDGES and random.random() < (HEDGE if len(answers) == 1 else HEDGE_ON):
        answers.append(random.randrange(10))
    return "".join(f"{total}," for total in totals) + "".join(f"#{answer}" for answer in answers)


def _totals(digits: Sequence[int], random: Random) -> Iterator[int]:
    total = 0
    for digit in digits:
        if random.random() < GIVE_UP:
            return
        too_high = random.random() < BAD_HABITS.get((total, digit), 0)
        total = random.randrange(10) if random.random() < SLIP else (total + digit + too_high) % 10
        yield total
