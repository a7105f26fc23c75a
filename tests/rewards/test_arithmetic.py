import pytest

from rlkit.rewards import arithmetic_steps


def scores(*steps):
    [rewards] = arithmetic_steps(steps=[list(steps)])
    return rewards


@pytest.mark.parametrize(
    ("step", "right", "wrong"),
    [
        ("She makes 9 * 2 = $<<9*2={0}>>{0} a day.", "18", "19"),
        ("She makes 9 * 2 = $<<9*2=18>>{} a day.", "18", "19"),
        ("Nine eggs at two dollars is <<9*2={}>>18.", "18", "19"),
        ("$80,000 + $50,000 = ${}.", "130,000", "13,000"),
        ("3 x 4 = {}", "12", "7"),
        ("3×4 − 10÷5 = {}", "10", "0.4"),
        ("\\( 3 \\times \\frac{{1}}{{2}} = {} \\)", "1.5", "3"),
        ("2 * (3 + 4) = 2 * {} = 14", "7", "8"),
        ("2(3 + 4) = {}", "14", "10"),
        ("-2^2 + 2^3^2 = {}", "508", "68"),
        ("10 / 3 = {}", "3.33", "3.34"),
        ("2 / 3 = {}", "0.67", "1"),
        ("10 / 3 ≈ {}", "3", "4"),
        ("<<.1+.2={}>>", "0.30000000000000004", "0.31"),
        ("100000000000000000000 + 2 = {}", "100000000000000000002", "100000000000000000000"),
        ("20% of 50 = {}", "10", "1000"),
        ("5 / 20 * 100 = {}", "25%", "20%"),
        ("1 1/2 + 2 = {}", "3.5", "7.5"),
        ("- 5 + 3 = {}", "8", "-2"),
        ("He has some (5 + 3 = {}) left.", "8", "9"),
        ("2 + 3 = 5, and 5 * 4 = **{}**", "20", "21"),
        ("{} = 6 * 7", "42", "43"),
        ("6 / {} = 3", "2", "0"),
    ],
)
def test_equations_are_checked(step, right, wrong):
    assert scores(step.format(right)) == [1]
    assert scores(step.format(wrong)) == [0]


@pytest.mark.parametrize(
    "step",
    [
        "",
        "She has 3 eggs.",
        "x + 2 * 3 = 10",
        "2x - 4 = 10",
        "4 + 6 = 2y",
        "16 eggs - 3 = 13",
        "Half of 8 = 4",
        "Day 1 = 20",
        "60 students x 2/3 = 40",
        "4 / 3 = 1 and 1/3",
        "12 x 1 and 1/4 = 15",
        "√(144) = 12",
        "$1 / 2 = 50 cents",
        "7 / 2 = 3 remainder 1",
        "9^9^9^9 = 1",
        "(" * 90 + "1" + ")" * 90 + " = 2",
        "__import__('os').getpid() = 1",
    ],
)
def test_a_step_without_checkable_arithmetic_sits_out(step):
    assert scores(step) == [None]


@pytest.mark.parametrize(
    "step", ["1 = 1", "<<5=5>>", "2 + 3 = 3 + 2", "7 * 1 = 7", "7 + 0 = 7", "7 * 0 = 0", "(4) = 4"]
)
def test_trivial_equations_earn_nothing(step):
    assert scores(step) == [None]


def test_an_equation_earns_once_but_a_mistake_always_costs():
    steps = ["2 + 3 = 5", "2+3=5", "5.0 = 3 + 2", "2 + 3 + 0 = 5", "2 * 3 = 6", "1 = 2", "1 = 2"]
    assert scores(*steps) == [1, None, None, None, 1, 0, 0]


def test_completions_are_scored_apart():
    assert arithmetic_steps(steps=[["2 + 3 = 5"], [], ["2 + 3 = 5"]], prompts=["a", "b", "c"]) == [[1], [], [1]]
