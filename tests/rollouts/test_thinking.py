"""Built-in rewards know what the model saw and wrote of its thinking. Users' functions get what it wrote."""

import numpy as np
import pytest
from datasets import Dataset

from rlkit.rewards import accuracy, format, tag_count
from rlkit.rollouts.chat_tokenizer import ChatTokenizer
from rlkit.rollouts.reader import TurnReader
from tests.kit.models import CHARACTERS, CHAT, EOS, tiny, tokenizer
from tests.kit.scripted import first_groups, make_trainer

OPENING = CHAT.replace("assistant:", "assistant:<think>\n")
CLOSED = CHAT.replace("assistant:", "assistant:<think>\n</think>\n")
CUT_OFF = r"so \boxed{18}, but wait"
WHOLE = "a</think><answer>18</answer>"


def scores(folder, template, completion, tags=None, question="9 * 2?", prefill=None):
    """`tags` are the two tags as special tokens."""
    words, seen, plain = tokenizer(CHARACTERS + "<>/\\{}*", chat=template), [], completion
    if tags:
        words.add_special_tokens({"extra_special_tokens": tags})
        words.chat_template = template.replace("<think>", tags[0]).replace("</think>", tags[1])
        completion = completion.replace("<think>", tags[0]).replace("</think>", tags[1])
    prompt = [{"role": "user", "content": question}]
    text = words.apply_chat_template(prompt, add_generation_prompt=True, tokenize=False) + (prefill or "")
    episode = {"prompt_ids": words.encode(text), "completion_ids": [*words.encode(completion), EOS]}

    def mine(completions, prompts, **_):
        seen.append((prompts[0], completions[0]))
        return [0] * len(prompts)

    options = {
        "processing_class": words,
        "reward_funcs": [accuracy, format, tag_count, mine],
        "train_dataset": Dataset.from_dict({"prompt": [prompt] * 4, "solution": ["18"] * 4}),
    }
    output = {name: [ids] * 12 for name, ids in episode.items()} | {"logprobs": None}
    found = first_groups(make_trainer(folder, tiny(), lambda *_: output, options))[0].outcomes[0].scores
    assert seen == [(prompt, [{"role": "assistant", "content": plain}])]
    return [found[name] for name in ("accuracy", "format", "tag_count")]


@pytest.mark.parametrize("tags", [None, ["<think>", "</think>"], ["[THINK]", "[/THINK]"]], ids=str)
@pytest.mark.parametrize(
    ("template", "completion", "expected"),
    [
        (OPENING, CUT_OFF, [0, 0, 0.25]),
        (OPENING, WHOLE, [1, 1, 1]),
        (OPENING, r"\boxed{18}</think>\boxed{17}", [0, 1, 0.5]),
        (OPENING, r"\boxed{17}?</think>\boxed{18}", [1, 1, 0.5]),
        (CHAT, "<think>" + CUT_OFF, [0, 0, 0.25]),
        (CHAT, r"<think>\boxed{17}?</think>\boxed{18}", [1, 1, 0.5]),
        (CHAT, WHOLE, [1, 0, 0.75]),
        (CLOSED, r"\boxed{18}", [1, 1, 0]),
    ],
    ids=lambda value: {OPENING: "opens", CHAT: "plain", CLOSED: "closes"}.get(str(value), str(value)),
)
def test_thinking_is_never_read_as_the_answer(tmp_path, template, completion, expected, tags):
    assert scores(tmp_path, template, completion, tags) == expected


def test_a_tag_in_the_question_opens_nothing_and_one_in_a_prefilled_reply_does(tmp_path):
    assert scores(tmp_path, CHAT, r"\boxed{18}", question="reason inside <think>") == [1, 1, 0]
    assert scores(tmp_path, CHAT, CUT_OFF, prefill="<think>okay, ") == [0, 0, 0.25]


@pytest.mark.parametrize(
    "tags",
    [
        ["<|START_THINKING|>", "<|END_THINKING|>"],
        ["<thought>", "</thought>"],
        ["<thinking>", "</thinking>"],
        ["<|channel>", "<channel|>"],
    ],
    ids=str,
)
def test_other_spellings_of_the_tags(tmp_path, tags):
    assert scores(tmp_path, OPENING, CUT_OFF, tags) == [0, 0, 0.25]
    assert scores(tmp_path, CHAT, "<think>" + CUT_OFF, tags) == [0, 0, 0.25]
    assert scores(tmp_path, OPENING, WHOLE, tags) == [1, 1, 1]


@pytest.mark.parametrize("mention", ["you may use <think> first\n", "<think> is optional\n"])
def test_a_template_that_only_names_the_tag_opens_nothing(tmp_path, mention):
    assert scores(tmp_path, CHAT.replace("assistant:", mention + "assistant:"), r"\boxed{18}") == [1, 1, 0]


@pytest.mark.parametrize(
    ("prompt", "opens"),
    [
        ("9 * 2?\n<think>\nokay, ", True),
        ("use <think> tags. 9 * 2?\nassistant: <think> okay, ", True),
        ("9 * 2? so <think>\n", True),
        ("9 * 2?\n<think>\nokay</think>", False),
        ("reason inside <think> first. 9 * 2?", False),
        ("start with: <think>. 9 * 2?", False),
        ("<think> comes first. 9 * 2?</s>model\n", False),
        ([{"role": "user", "content": "9 * 2?"}, {"role": "assistant", "content": "so <think>hm\nanswer:"}], True),
    ],
)
def test_a_prompt_can_leave_thinking_open(prompt, opens):
    chat = ChatTokenizer(tokenizer(CHARACTERS + "<>/*"), {"continue_final_message": True})
    assert TurnReader(chat).read(prompt, chat.encode([prompt])[0], np.array([5])).opened == opens
