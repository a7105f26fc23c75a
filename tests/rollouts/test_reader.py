"""What rewards, environments and tools get of a turn, in the forms that each family of models really writes."""

import json
import random

import numpy as np
import pytest
from datasets import Dataset

import rlkit
from rlkit.common.errors import InputError
from rlkit.rewards import accuracy
from rlkit.rollouts.chat_tokenizer import ChatTokenizer, schemas_in
from rlkit.rollouts.reader import TurnReader
from tests.kit.scripted import first_groups
from tests.kit.templates import own_stops, reciting_trainer, words_for

ANALYSIS, FINAL = "<|channel|>analysis<|message|>", "<|end|><|start|>assistant<|channel|>final<|message|>"
SQUARE = {"type": "function", "function": {"name": "square", "arguments": {"n": 9}}}


def square(n: int) -> int:
    """Square a number.

    Args:
        n: The number.
    """
    return n * n


def read(name, text, tools=(), words=None):
    words, prompt = words or words_for(name), [{"role": "user", "content": "Go."}]
    chat = ChatTokenizer(words, {})
    reader = TurnReader(chat, [words.eos_token_id, *own_stops(name), words.convert_tokens_to_ids("<|im_end|>")])
    return reader.read(prompt, chat.encode([prompt])[0], np.array(words.encode(text)), tools)


@pytest.mark.parametrize("tools", [None, [square]], ids=["plain", "with tools"])
@pytest.mark.parametrize(
    ("name", "turn", "score"),
    [
        ("gptoss", ANALYSIS + r"So \boxed{7}?", 0),
        ("gptoss", ANALYSIS + r"\boxed{6}? No." + FINAL + "There are 7.<|return|>", 1),
        ("gptoss", "<|channel|>commentary<|message|>It is 7.<|return|>", 0),
        ("gptoss", "<|channel|>commentary to=functions.square7", 0),
        ("gptoss", ANALYSIS + r"a </think> \boxed{7}", 0),
        ("gptoss", '<|channel|>commentary <|constrain|>json to=functions.square<|message|>{"n":7}<|call|>', 0),
        ("gemma4", "<|channel>thought\nNot </think> 7", 0),
        ("muse_spark", " to=self<|message|>It is 7.", 0),
        ("inkling", "<|content_thinking|>It is 7.", 0),
        ("gemma4", "<|channel>thought\nIt is 7.", 0),
        ("gemma4", "<|tool_call>call:square{n:7}<tool_call|><|tool_response>", 0),
        ("glm4_7", "Hm.</think><tool_call>square<arg_key>n</arg_key><arg_value>7</arg_value></tool_call><|user|>", 0),
        ("glm4_7", "It is 7.", 0),
        ("qwen2_5", '<tool_call>\n{"name": "square", "arguments": {"n": 7}\n</tool_call><|im_end|>', 0),
        ("qwen2_5", 'It is 7.<tool_call>\n{"name": "square", "arguments": {"n": 8}}\n</tool_call><|im_end|>', 1),
    ],
)
def test_only_the_answer_is_checked(tmp_path, monkeypatch, name, turn, score, tools):
    settings = {"max_completion_length": len(words_for(name).encode(turn))}
    options = {"reward_funcs": accuracy, "tools": tools}
    trainer = reciting_trainer(tmp_path, monkeypatch, name, [turn], {"solution": "7"}, settings, **options)
    assert first_groups(trainer)[0].outcomes[0].scores == {"accuracy": score}


@pytest.mark.parametrize(
    ("name", "turn", "between"),
    [
        ("qwen3", "<think>Not 3</think>8<|im_end|>", "8<|im_end|>\n<|im_start|>user"),
        ("qwen3", "<think>Not 3</think>8<|endoftext|>", "8<|endoftext|>\n<|im_start|>user"),
        ("olmo3_think", "Not 3</think>8<|endoftext|>", "8<|endoftext|>\n<|im_start|>user"),
        ("gemma4", "<|channel>thought\nNot 3<channel|>8<turn|>", "8<turn|>\n<|turn>user"),
        ("gptoss", f"{ANALYSIS}Not 3{FINAL}8<|return|>", "8<|return|><|start|>user"),
        ("glm4_7", "Not 3</think>8<|endoftext|>", "8<|endoftext|><|user|>Again"),
        ("mistral_large_4", "[THINK]Not 3[/THINK]8<|endoftext|>", "8<|endoftext|>[INST]Again"),
    ],
)
def test_step_gets_the_same_text_from_every_family_and_one_closer_follows(tmp_path, monkeypatch, name, turn, between):
    heard = []

    class Listens(rlkit.TextEnvironment):
        def step(self, text):
            return heard.append(text) or "Again.", 0, False

    trainer = reciting_trainer(
        tmp_path, monkeypatch, name, [turn] * 2, {}, {"max_turns": 2}, environment_factory=Listens
    )
    assert between in words_for(name).decode(first_groups(trainer)[0].trajectories[0].tokens)
    assert set(heard) == {"<think>Not 3</think>8"}


@pytest.mark.parametrize(
    ("name", "turn"),
    [
        ("gptoss", '<|channel|>commentary to=functions.square json<|message|>{"n":9}<|call|>'),
        ("gptoss", '<|channel|>commentary to=functions.square <|constrain|>json<|message|>{"n":9}<|call|>'),
        ("gptoss", '<|channel|>analysis to=functions.square<|constrain|>json<|message|>{"n":9}<|call|>'),
        ("gptoss", ' to=functions.square<|channel|>commentary <|constrain|>json<|message|>{"n":9}<|call|>'),
        (
            "gptoss",
            ANALYSIS + 'Hm.<|end|><|start|>assistant<|channel|>commentary to=functions.square<|message|>{"n":9}',
        ),
        ("gptoss", '<|channel|>commentary json  to=functions.square<|message|>{"n":9}<|call|>'),
        ("gptoss", ' to=functions.square<|message|>{"n":9}<|call|>'),
        ("llama3_1", '{"parameters": {"n": 9}, "name" : "square"}<|eot_id|>'),
        ("olmo3_instruct", "<function_calls>square(\n  n=9\n)\n\n</function_calls><|im_end|>"),
        ("llama3_1", '<|python_tag|>{"type": "function", "name": "square", "parameters": {"n": "9"}}<|eot_id|>'),
        ("qwen3_coder", "<tool_call><function=square><parameter=n>9</parameter></function></tool_call><|im_end|>"),
        ("lfm2_2_5_v4", "<|tool_call_start|>[square(n=9)]<|tool_call_end|><|im_end|>"),
    ],
)
def test_other_ways_to_write_a_call(name, turn):
    reading = read(name, turn, [square])
    assert reading.calls == [SQUARE] and reading.message["content"] == ""


@pytest.mark.parametrize(
    ("name", "turn", "content"),
    [
        ("lfm2_2_5_v4", "Well, square(n=9) is 81.<|im_end|>", "Well, square(n=9) is 81."),
        ("qwen3", f"<think><tool_call>{json.dumps(SQUARE['function'])}</tool_call></think>81<|im_end|>", "81"),
        ("gptoss", "<|channel|>final<|message|>Set to=functions.square<|return|>", "Set to=functions.square"),
        ("qwen2_5", "<tool_call>[9]</tool_call><|im_end|>", "<tool_call>[9]</tool_call>"),
    ],
)
def test_what_only_looks_like_a_call(name, turn, content):
    reading = read(name, turn, [square])
    assert (reading.calls, reading.message["content"]) == ([], content)


@pytest.mark.parametrize(
    ("name", "turn"),
    [
        ("qwen3_coder", "<tool_call><function=square><parameter=n>9</parameter><parameter=s>abc<|im_end|>"),
        ("qwen3_coder", "<tool_call><function=square><parameter=n>9</function></tool_call><|im_end|>"),
        ("glm4moe", "<tool_call>square<arg_key>n</arg_key><arg_value>9</tool_call><|observation|>"),
        ("olmo3_instruct", '<function_calls>square(n="9\n9")</function_calls><|im_end|>'),
        ("llama3_1", "<|python_tag|>square.call(n=9)<|eot_id|>"),
        ("llama3_1", '{"name": "square", "arguments": {"n": 9}}<|eot_id|>'),
    ],
)
def test_a_malformed_call_is_not_made_and_is_no_answer(name, turn):
    reading = read(name, turn, [square])
    assert not reading.calls and "9" not in reading.without_calls


@pytest.mark.parametrize("observation", [">", "n", "hi", "Use <think>"])
@pytest.mark.parametrize(("name", "opens"), [("qwen3_thinking_2507", True), ("qwen3", False), ("bare", False)])
def test_only_the_template_opens_a_later_turns_thinking(tmp_path, monkeypatch, observation, name, opens):
    game = type("Game", (rlkit.TextEnvironment,), {"step": lambda *_: (observation, 0, False)})
    row, name = ({"prompt": "Go."}, "qwen3") if name == "bare" else ({}, name)
    limits = {"max_turns": 2, "max_turn_length": 3}
    trainer = reciting_trainer(tmp_path, monkeypatch, name, ["<think>hm", "7"], row, limits, environment_factory=game)
    assert first_groups(trainer)[0].trajectories[0].dialogue[1].text == ("<think>7" if opens else "7")


def test_without_tools_json_is_an_answer_and_a_tag_in_a_call_ends_no_thinking():
    call = '{"name": "square", "parameters": {"n": 9}}'
    assert read("llama3_1", call + "<|eot_id|>").without_calls == call
    reading = read("qwen3", 'So<tool_call>{"name": "say", "arguments": {"text": "</think>"}}</tool_call>', [square])
    assert (reading.message["content"], reading.calls[0]["function"]["arguments"]) == ("So", {"text": "</think>"})


def test_a_tokenizers_own_response_template_reads_marks_that_the_tables_lack(monkeypatch):
    fields = {
        "reasoning_content": {"open": "((", "close": "))"},
        "tool_calls": {"open": "{{", "close": "!", "repeats": True, "content": "json"},
        "content": {"close": "<|im_end|>"},
    }
    template = {"defaults": {"role": "assistant"}, "start_anchor": "assistant\n", "fields": fields}
    monkeypatch.setattr(words_for("smollm2"), "response_template", template)
    assert read("smollm2", "((Not 3))8<|im_end|>").text == "<think>Not 3</think>8"
    assert read("smollm2", "{{" + json.dumps(SQUARE) + "!<|im_end|>", [square]).calls == [SQUARE]


@pytest.mark.parametrize("name", ["gptoss", "gemma4", "qwen3_coder", "muse_spark", "olmo3_instruct", "deepseekv3_v5"])
def test_any_tokens_can_be_read(name):
    words, rng = words_for(name), random.Random(0)
    pieces = [*(token.content for token in words.added_tokens_decoder.values()), "{", "}", " to=", "square", '"', "\n"]
    for _ in range(40):
        reading = read(name, "".join(rng.choices(pieces, k=rng.randint(1, 12))), [square])
        assert isinstance(reading.message["content"], str) and "\ufdd2" not in reading.text


SCHEMAS = [
    {"type": "function", "function": {"name": name, "parameters": {"properties": {key: {"type": "integer"}}}}}
    for name, key in (("square", "n"), ("halve", "m"))
]


def test_the_forms_of_a_tools_cell():
    one = SCHEMAS[0]
    assert [schemas_in(cell) for cell in (one, json.dumps(one), [json.dumps(one)])] == [[one]] * 3
    assert [schemas_in(cell) for cell in ("a hammer", ["hammer"], "[", 7, None, [])] == [[]] * 6


@pytest.mark.parametrize("as_text", [False, True])
def test_a_rows_own_tools_are_in_its_prompt_and_rewards_get_their_calls(tmp_path, monkeypatch, as_text):
    prompt, got = [{"role": "user", "content": "The square of 9?"}], []
    cells = [[SCHEMAS[0]], [SCHEMAS[1]], SCHEMAS, None]
    data = Dataset.from_dict({"prompt": [prompt] * 4, "tools": [json.dumps(c) if as_text else c for c in cells]})
    options = {"train_dataset": data, "reward_funcs": lambda completions, **_: got.extend(completions) or [0] * 12}
    turn = '{"name": "square", "parameters": {"n": 9}}<|eot_id|>'
    groups = first_groups(reciting_trainer(tmp_path, monkeypatch, "llama3_1", [turn], **options))
    words = words_for("llama3_1")
    for group, cell in zip(groups, cells, strict=True):
        expected = words.apply_chat_template(prompt, tools=cell, add_generation_prompt=True, tokenize=False)
        assert words.decode(group.trajectories[0].prompt_ids) == expected
    assert got[0][0]["tool_calls"] == [SQUARE]

    with pytest.raises(InputError, match="`square`, which the model would never see"):
        first_groups(reciting_trainer(tmp_path, monkeypatch, "smollm2", [turn], **options))
