from decimal import Decimal

import pytest

from rlkit.rewards import accuracy
from rlkit.rewards.answers import readable

WORKED = "She sells 16 - 3 - 4 = <<16-3-4=9>>9 eggs.\nShe makes 9 * 2 = $<<9*2=18>>18.\n#### 18"
FORMS = ["#### {}", "\\boxed{{{}}}", "<answer>{}</answer>", "A: {}", "The answer is {}.", "**Final Answer:** {}"]


def score(completion, gold):
    [reward] = accuracy(completions=[completion], solution=[gold])
    return reward


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("gold", [18, 18.0, Decimal(18), "18", "$18$", WORKED, "2 * 9 gives $\\boxed{18}$.", "A: 18"])
def test_every_form_of_answer_meets_every_form_of_gold(form, gold):
    assert score("There are 9 eggs at $2.\n" + form.format(18), gold) == 1
    assert score("There are 18 eggs at $2.\n" + form.format(36), gold) == 0


@pytest.mark.parametrize(
    ("completion", "gold"),
    [
        ("She makes $70,000.", "70000"),
        ("The answer is **18** eggs", "18"),
        ("57\n", 57),
        ("57.", 57),
        ("57,", 57),
        (" 57!", 57),
        ("The largest of 12, 57, 33 is 57", 57),
        ("It costs $5 and $13, so $18 in all.", 18),
        ("9 * 2 = 18", 18),
        ("16 - 3 = 13\n18", 18),
        ("The answer is 18 eggs in 2 days.", 18),
        ("The answer is 18 because 9 * 2 = 18.", 18),
        ("The answer is 9 * 2 = 18.", 18),
        ("The answer is 18, not 17.", 18),
        ("That is 120 minutes, or 2 hours.", 2),
        ("It falls to −5 degrees.", -5),
        ("He loses -$5.50", "-5.5"),
        ("#### 1,000", 1000),
        ("#### 18.00", 18),
        ("#### 18 eggs\nThat took 2 steps.", 18),
        ("#### Step 1: add 3\n#### 2. Double it\n#### Final Answer\n18", 18),
        ("Answer:\n1. She has 9 eggs.\n2. She makes $18.", 18),
        ("Answer: 16 - 7 = 9\n9 * 2 = 18\n#### 18", 18),
        ("A: 5 apples\nB: 13 apples\n#### 18", 18),
        ("The answer is:\n\\[\n\\boxed{18}\n\\]", 18),
        ("The final answer is $\\boxed{18}$. I hope it is correct.", 18),
        ("The answer is $18$.", 18),
        ("So she has \\( 9 \\times 2 = 18 \\) dollars.", 18),
        ("For n = 3, \\boxed{18}", 18),
        ("Put it in \\boxed{}: \\boxed{18}", 18),
        ("\\boxed{\\$70{,}000}", 70000),
        ("\\boxed{18 \\text{ square cm}}", 18),
        ("\\boxed{\\textbf{18}}", 18),
        ("\\boxed{x = 18}", 18),
        ("\\boxed{90^\\circ}", 90),
        ("<answer>\nShe makes 9 * 2 = $\\boxed{18}$\n</answer>", 18),
        ("<answer>\n9 * 2 = 18\nShe makes $18.\n</answer>", 18),
        ("<think>\\boxed{17}? No.</think>\\boxed{18}", 18),
        ("25%", 0.25),
        ("\\boxed{25\\%}", 25),
        ("0.333333", "1/3"),
        ("1e-7", 0.0000001),
        ("#### 0", 0),
        ("#### 18 ft", 18),
        ("\\boxed{18 \\text{ metres}}", "18\\text{ m}"),
        ("It takes 1 1/2 hours.", 1.5),
        ("It is \\frac{1}{2} of it.", 0.5),
        ("0.5", "\\frac12"),
        ("\\boxed{2^{10}}", 1024),
        ("\\boxed{\\sqrt{12}}", "2\\sqrt{3}"),
        ("So the side is $2\\sqrt{3}$ long.", "\\sqrt{12}"),
        ("\\boxed{1 + 2x + x^2}", "(x+1)^2"),
        ("\\boxed{2, 1}", "1, 2"),
        ("\\boxed{\\left(3, \\frac{\\pi}{2}\\right)}", "(3, \\pi/2)"),
        ("\\boxed{\\begin{pmatrix} 0.5 \\\\\n 2 \\end{pmatrix}}", "\\begin{pmatrix} 1/2 \\\\ 2 \\end{pmatrix}"),
        ("\\boxed{(B)}", "B"),
        ("The answer is paris.", "\\text{Paris}"),
    ],
)
def test_right_answers_score_one(completion, gold):
    assert score(completion, gold) == 1


@pytest.mark.parametrize(
    ("completion", "gold"),
    [
        ("570", 57),
        ("5.7", 57),
        ("-57", 57),
        ("18.01", 18),
        ("1/18", 18),
        ("2^18", 18),
        ("\\boxed{18 x}", 18),
        ("\\boxed{18\\pi}", 18),
        ("17-18", 18),
        ("1/0", 0),
        ("0.33", "1/3"),
        ("0.0000001", "0.0000002"),
        ("100000000000000000001", 10**20),
        ("It is not 18.", 18),
        ("She had 18 and now has 20.", 18),
        ("#### 17\nSo it is 18", 18),
        ("\\boxed{23 * 45}", 1035),
        ("\\boxed{x \\ge 18}", 18),
        ("\\boxed{\\sqrt{18}}", 18),
        ("<think>So it is \\boxed{18}", 18),
        ("<think>\\boxed{18}</think>", 18),
        ("\\boxed{(2, 1)}", "(1, 2)"),
        ("\\boxed{silent}", "\\boxed{listen}"),
    ],
)
def test_wrong_answers_score_zero(completion, gold):
    assert score(completion, gold) == 0


@pytest.mark.parametrize("completion", ["", " \n", "\\boxed{}", "####", "<answer></answer>", "I do not know.", []])
@pytest.mark.parametrize("gold", [0, 18, "x"])
def test_no_answer_scores_zero(completion, gold):
    assert score(completion, gold) == 0


@pytest.mark.parametrize("first", FORMS)
@pytest.mark.parametrize("second", FORMS)
def test_two_declared_answers_must_agree(first, second):
    hedge = first.format(17) + "\n" + second.format(18)
    assert [score(hedge, 17), score(hedge, 18)] == [0, 0]
    assert score(first.format(18) + "\n" + second.format("18.0"), 18) == 1


@pytest.mark.parametrize(
    "hedge",
    [
        "\\boxed{17} or \\boxed{18}",
        "\\boxed{17} or 18",
        "17 or \\boxed{18}",
        "\\boxed{17, 18}",
        "\\boxed{17 \\text{ or } 18}",
        "\\boxed{17 \\text{ or 18}}",
        "\\boxed{x = 17, x = 18}",
        "#### 17 #### 18",
        "#### 17 or 18",
        "<answer>17 18</answer>",
        "<answer>17\n18</answer>",
        "<answer>17 or \\boxed{18}</answer>",
        "17 or 18",
        "17, 18",
        "17,18",
        "16 17 18",
        "17\n18",
        "- 17\n- 18",
        "[17, 18]",
        "It is $17$ or $18$.",
        "It is either $17 or $18.",
        "She has 17 eggs or maybe 18 eggs.",
        "It could be 16, 17, and 18.",
        "The answer is 17. Or perhaps it is 18.",
        "The answer is 17 (or 18).",
    ],
)
def test_hedging_earns_nothing_whichever_candidate_is_right(hedge):
    assert [score(hedge, 17), score(hedge, 18)] == [0, 0]


def test_listed_numbers_are_not_added_up():
    assert score("\\boxed{9 \\quad 9}", 18) == 0


def test_messages_score_as_strings_do():
    completions = [
        [{"role": "assistant", "content": "#### 18"}],
        [{"role": "assistant", "content": "#### 17"}],
        [{"role": "assistant", "content": [{"type": "text", "text": "#### 18"}]}],
        [{"role": "assistant", "reasoning_content": "\\boxed{17}", "content": "#### 18"}],
        [{"role": "assistant", "reasoning_content": "\\boxed{18}", "content": None}],
    ]
    assert accuracy(completions=completions, solution=["18"] * 5) == [1, 0, 1, 1, 0]


def test_thinking_that_the_prompt_opened_must_end():
    completions = ["\\boxed{17}? No.</think>18", "It may be 18"]
    assert accuracy(completions=completions, solution=[18, 18], prompts=["Q<think>\n"] * 2) == [1, 0]


@pytest.mark.parametrize(
    "gold",
    [None, "", "  ", float("nan"), "no answer here " * 5, '{"a": 1}', "N/A", "???", "\\frac{1}{", "#### ", {"a": 1}],
)
def test_unreadable_gold_sits_out(gold):
    assert not readable(gold)
    assert score("18", gold) is None


def test_unreadable_gold_is_counted_in_every_batch():
    metrics = []
    for solution in (["", "18", None], ["18"] * 3):
        accuracy(completions=["18"] * 3, solution=solution, log_metric=lambda *metric: metrics.append(metric))
    assert metrics == [("rewards/accuracy/unreadable_gold", 2), ("rewards/accuracy/unreadable_gold", 0)]
