"""`exact_match` and `json_match`, and the check of gold answers before training."""

import json
import random

import pytest
from datasets import Dataset

from rlkit.common.errors import InputError
from rlkit.rewards import accuracy, exact_match, format, json_match
from rlkit.rewards.golds import check_golds
from rlkit.rewards.registry import ANSWER_CHECKERS, reads_thinking

OBJECT = '{"a": 1, "b": [true, "x"]}'


@pytest.mark.parametrize(
    ("completion", "gold", "reward"),
    [
        (" Paris\n", "Paris ", 1),
        ("<think>London?</think>\nParis", "Paris", 1),
        ("It is in France.\n<answer> Paris </answer>", "Paris", 1),
        ("It is in France.\n#### Paris", "Paris", 1),
        ("```sql\nSELECT 1\r\nFROM t\n```", "SELECT 1\nFROM t", 1),
        ("cafe\u0301", "caf\u00e9", 1),
        (r"\boxed{1}", r"\boxed{1}", 1),
        ("18", 18, 1),
        ("0", 0, 1),
        ("false", False, 1),
        ('["a", "é"]', ["a", "é"], 1),
        ("paris", "Paris", 0),
        ("Paris.", "Paris", 0),
        ("It is Paris", "Paris", 0),
        ("a  b", "a b", 0),
        ("18.0", 18, 0),
        ("7", "007", 0),
        ("<think>Paris", "Paris", 0),
        ("<answer>London</answer><answer>Paris</answer>", "Paris", 0),
        ("#### London\n#### Paris", "Paris", 0),
        (r"London or \boxed{Paris}", "Paris", 0),
        (r"\boxed{Paris}, or London", "Paris", 0),
        ("", "Paris", 0),
        ("", " ", None),
        ("None", None, None),
        ("nan", float("nan"), None),
    ],
)
def test_exact_match(completion, gold, reward):
    assert exact_match([completion], [gold]) == [reward]


@pytest.mark.parametrize("gold", [OBJECT, json.loads(OBJECT), f"```json\n{OBJECT}\n```"])
@pytest.mark.parametrize(
    ("completion", "reward"),
    [
        ('{ "b":[true,"\\u0078"],\n"a":1.0 }', 1),
        (f"```json\n{OBJECT}\n```", 1),
        (f"```json {OBJECT}```", 1),
        (f"Here it is: {OBJECT}. Anything else?", 1),
        (f"With {{name}} filled in:\n```\n{OBJECT}\n```", 1),
        (f'<think>{{"a": 2}}</think><answer>{OBJECT}</answer>', 1),
        (f"<think>{OBJECT}", 0),
        ('{"a": true, "b": [true, "x"]}', 0),
        ('{"a": 1, "b": [1, "x"]}', 0),
        ('{"a": "1", "b": [true, "x"]}', 0),
        ('{"a": 1.0000000000000000001, "b": [true, "x"]}', 0),
        ('{"a": 1, "b": ["x", true]}', 0),
        ('{"a": 1, "b": [true, "X"]}', 0),
        ('{"a": 1, "b": [true, "x"], "c": null}', 0),
        ('{"a": 2, "a": 1, "b": [true, "x"]}', 0),
        ("{'a': 1, 'b': [True, 'x']}", 0),
        (OBJECT[:-1], 0),
        (f"[{OBJECT}]", 0),
        (f'{{"result": {OBJECT}', 0),
        (f'{OBJECT} {{"a": 2}}', 0),
        (f'{{"a": 2}} or\n```json\n{OBJECT}\n```', 0),
        (f'```json\n{OBJECT}\n```\n```json\n{{"a": 2}}\n```', 0),
        (f'<answer>{OBJECT}</answer> {{"a": 2}}', 0),
    ],
)
def test_json_match_on_an_object(completion, gold, reward):
    assert json_match([completion], [gold]) == [reward]


@pytest.mark.parametrize(
    ("completion", "gold", "reward"),
    [
        ("1e2", 100, 1),
        ("0.1", 0.1, 1),
        ("false", False, 1),
        ("null", "null", 1),
        ("[]", [], 1),
        ('"Paris"', "Paris", 1),
        ('{"a": "#### 1 ```b```"}', {"a": "#### 1 ```b```"}, 1),
        ("0", "false", 0),
        ("7", [7], 0),
        ("[7]", 7, 0),
        ("", "null", 0),
        ("Paris", "Paris", 0),
        ("9007199254740993", 9007199254740992, 0),
        ("NaN", "NaN", 0),
        ("[NaN]", [float("nan")], None),
        ("{'a': 1}", "{'a': 1}", None),
        ("null", None, None),
    ],
)
def test_json_match_on_other_values(completion, gold, reward):
    assert json_match([completion], [gold]) == [reward]


def test_any_layout_of_a_value_matches_that_value_alone():
    rng = random.Random(0)

    def value(depth):
        if depth == 0 or rng.random() < 0.3:
            return rng.choice([0, 1, 2.5, True, False, None, "", "1", "é}", "null"])
        items = [value(depth - 1) for _ in range(rng.randrange(3))]
        return rng.choice([items, dict(zip(rng.sample("ab", 2), items, strict=False))])

    for _ in range(500):
        first, second = [value(2)], [value(2)]
        text = json.dumps(first, indent=rng.choice([None, 2]), sort_keys=True, ensure_ascii=rng.random() < 0.5)
        same = json.dumps(first, sort_keys=True) == json.dumps(second, sort_keys=True)
        assert json_match([text, text], [first, second]) == [1, same]


@pytest.mark.parametrize(
    "piece", ["[", '{"a":', "9", "1e9", "```", "`", "{} ", " ", "or ", "<answer>", "\ud800"], ids=ascii
)
def test_very_deep_or_long_text_earns_nothing(piece):
    texts = [piece * 50_000, "[" + piece * 50_000 + "]" * 50_001, "[1e" + "9" * 50 + "]"]
    assert json_match(texts, [OBJECT] * 3) == exact_match(texts, [OBJECT] * 3) == [0, 0, 0]


@pytest.mark.parametrize("reward", [exact_match, json_match])
def test_both_check_answers_and_know_of_opened_thinking(reward):
    assert reward.__name__ in ANSWER_CHECKERS and reads_thinking(reward)
    completions = ["7", "8</think>7", [{"role": "assistant", "reasoning_content": "8", "content": "7"}]]
    assert reward(completions, ["7"] * 3, prompts=["Q<think>", "Q<think>", "Q"]) == [0, 1, 1]


def test_data_is_refused_where_most_golds_cannot_be_scored():
    def own(completions, **_): ...

    def check(rewards, *golds):
        check_golds(rewards, Dataset.from_dict({"solution": list(golds)}))

    check([accuracy], "18", "19", "???", "", "", None)
    check([accuracy, json_match], "18", OBJECT, OBJECT)
    check([accuracy, own, "a/model"], "18", "???", "???")
    check([own], "???")
    with pytest.raises(InputError, match=r"`accuracy` cannot read 2 of the 3 .*'\?\?\?'.*`exact_match`"):
        check([accuracy, format], "18", "???", "???")
    with pytest.raises(InputError, match="`json_match` cannot read 1 of the 1"):
        check([json_match, own], "{'a': 1}")


def test_json_beside_a_denial_or_an_alternative_earns_nothing():
    assert json_match(["It is [1].", "It is not [1].", "[1] or 2", "2 or [1]"], ["[1]"] * 4) == [1, 0, 0, 0]


def test_a_huge_run_of_accents_is_scored():
    text = "a" + "\u0301\u0323" * 250_000  # normalised in one piece, this takes minutes
    assert exact_match([text], ["a"]) == accuracy([text], ["spam"]) == [0]
