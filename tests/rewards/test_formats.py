import pytest

from rlkit.rewards import format, tag_count
from rlkit.rewards.text import text_of

OPEN_R1 = "<think>\n9 * 2\n</think>\n<answer>\n18\n</answer>"
CHAT_PROMPT = [{"role": "user", "content": "Think first, inside <think>"}]


def message(content, **fields):
    return [{"role": "assistant", "content": content, **fields}]


@pytest.mark.parametrize(
    ("completion", "expected"),
    [
        (OPEN_R1, 1),
        ("9 * 2 = 18\n#### 18", 1),
        ("So \\boxed{\\frac{1}{2}}.", 1),
        ("<answer>a wrong answer</answer>", 1),
        ("<answer>\\boxed{18}</answer>", 1),
        ("#### Step 1\n9 * 2\n#### 18", 1),
        ("<think>\\boxed{17}?</think>\\boxed{18}", 1),
        ("", 0),
        ("The answer is 18.", 0),
        ("\\boxed{}", 0),
        ("\\boxed{18", 0),
        ("<answer> </answer>", 0),
        ("<answer>\\boxed{18}", 0),
        ("\\boxed{17} or \\boxed{18}", 0),
        ("\\boxed{18}\n#### 18", 0),
        ("<think>\\boxed{18}", 0),
        ("<think>\\boxed{18}</think>", 0),
        ("<think>a</think>18", 0),
        ("<think>a<think>b</think>#### 18", 0),
        ("<think>a</think></think>#### 18", 0),
        ("</think>a<think>#### 18", 0),
        ("Well, <think>a</think>#### 18", 0),
    ],
)
def test_format_wants_one_marked_answer_and_orderly_thinking(completion, expected):
    assert format(completions=[completion, message(completion)]) == [expected, expected]


@pytest.mark.parametrize("prompt", ["Q: 9 * 2?\n<think>\n", CHAT_PROMPT, [*CHAT_PROMPT, *message("<think>")]])
def test_format_works_when_the_template_opened_the_thinking(prompt):
    good = ["a</think><answer>18</answer>", "a</think>It is 18.", OPEN_R1]
    bad = ["a</think>", "a</think>17 or 18", "a</think>\\boxed{17} \\boxed{18}", "a</think>b</think>#### 18"]
    assert format(completions=good + bad, prompts=[prompt] * 7) == [1, 1, 1, 0, 0, 0, 0]


def test_format_holds_the_completion_to_what_the_prompt_shows():
    completions = ["a</think>#### 18", "#### 18", "#### 18"]
    assert format(completions=completions, prompts=["Q:", "Q: <think>", CHAT_PROMPT]) == [0, 0, 1]


def test_thinking_parsed_out_of_a_message_still_counts():
    completion = message("<answer>18</answer>", reasoning_content="9 * 2")
    assert text_of(completion) == "<think>9 * 2</think><answer>18</answer>"
    assert format(completions=[completion]) == tag_count(completions=[completion]) == [1]


def test_tag_count_gives_a_quarter_for_each_tag_used_once():
    completions = ["", "<think>", "<answer>1</answer>", OPEN_R1 + "</answer>", message(OPEN_R1)]
    assert tag_count(completions=completions) == [0, 0.25, 0.5, 0.75, 1]


def test_tag_count_credits_the_tag_that_the_prompt_wrote():
    assert tag_count(completions=["a</think><answer>1</answer>"], prompts=["Q <think>\n"]) == [1]
