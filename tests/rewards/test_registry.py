import sys

import pytest

import rlkit.rewards
from rlkit.common.errors import InputError
from rlkit.rewards.registry import ANSWER_CHECKERS, is_reward_name, missing_arguments, resolve_reward


@pytest.fixture(autouse=True)
def in_own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))


def resolve(name, *folders):
    return resolve_reward(name, max_completion_length=10, folders=folders)


def write_reward(path, value):
    path.parent.mkdir(exist_ok=True)
    path.write_text(f"def constant(completions, **kwargs):\n    return [{value}] * len(completions)\n")


def test_built_in_rewards_go_by_their_own_names():
    names = ["accuracy", "arithmetic_steps", "exact_match", "format", "json_match", "tag_count"]
    assert sorted(rlkit.rewards.__all__) == names
    assert [resolve(name).__name__ for name in rlkit.rewards.__all__] == rlkit.rewards.__all__


def test_trl_rewards_take_strings_messages_and_opened_thinking():
    completions = ["<think>a</think>b", [{"role": "assistant", "content": "<think>a</think>b"}], "a</think>b", "b"]
    assert resolve("think_format_reward")(completions=completions, prompts=["Q", "Q", "Q<think>", "Q"]) == [1, 1, 1, 0]


@pytest.mark.parametrize(
    ("name", "expected"),
    [("accuracy_reward", [1, 0]), ("reasoning_accuracy_reward", [1, 0]), ("cosine", [0.75, -0.75])],
)
def test_trl_answer_checkers_take_strings_and_numeric_gold(name, expected):
    reward = resolve(name)
    completions = ["<think>a</think>\\boxed{18}", "<think>a</think>\\boxed{17}"]
    assert reward(completions=completions, solution=[18, 18], completion_ids=[[1] * 5] * 2) == pytest.approx(expected)
    assert (reward.__name__ in ANSWER_CHECKERS) == (expected == [1, 0])
    assert missing_arguments(reward, []) == ["solution"]


@pytest.mark.parametrize("name", ["get_soft_overlong_punishment", "soft_overlong_punishment"])
def test_overlong_punishment_covers_the_last_fifth(name):
    assert resolve(name)(completion_ids=[[1] * 8, [1] * 9, [1] * 10]) == [0, -0.5, -1]


@pytest.mark.parametrize("name", ["get_repetition_penalty_reward", "repetition_penalty"])
def test_repetition_penalty_counts_trigrams(name):
    assert resolve(name)(completion_ids=[[1, 2, 3, 4], [7, 7, 7, 7]]) == [0, -0.5]


def test_a_file_is_sought_in_the_current_directory_first(tmp_path):
    write_reward(tmp_path / "recipes" / "mine.py", 1)
    assert resolve("mine.py:constant", tmp_path / "recipes")(completions=["a"]) == [1]
    write_reward(tmp_path / "mine.py", 2)
    assert resolve("mine.py:constant", tmp_path / "recipes")(completions=["a"]) == [2]


def test_a_file_runs_once_and_can_import_its_neighbour(tmp_path):
    write_reward(tmp_path / "sub" / "neighbouring_rewards.py", 3)
    (tmp_path / "sub" / "random.py").write_text("from neighbouring_rewards import constant\nother = lambda: 0\n")
    assert resolve("sub/random.py:constant")(completions=["a"]) == [3]
    assert resolve("sub/random.py:other") is resolve("sub/random.py:other")
    assert hasattr(sys.modules["random"], "shuffle")


def test_a_dotted_path_imports_from_the_current_directory(tmp_path):
    write_reward(tmp_path / "reward_package" / "scores.py", 4)
    assert resolve("reward_package.scores.constant")(completions=["a"]) == [4]


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("acuracy", "Did you mean `accuracy`"),
        ("mien.py:constant", "no file .*mien.py. Did you mean `mine.py`"),
        ("mine.py:konstant", "no function `konstant`. Did you mean `constant`"),
        ("mine.py", "Write `mine.py:function`"),
        ("mien.constant", "no module `mien`.*Did you mean `mine`"),
        ("math.pi", "no function `pi`"),
        (".constant", "Unknown reward"),
    ],
)
def test_a_wrong_name_suggests_the_fix(tmp_path, name, message):
    write_reward(tmp_path / "mine.py", 1)
    with pytest.raises(InputError, match=message):
        resolve(name)


@pytest.mark.parametrize("name", ["broken.py:f", "broken.f"])
@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("def f(:", "SyntaxError"),
        ("import absent_dependency", "ModuleNotFoundError.*absent_dependency"),
        ("json.loads('')", "JSONDecodeError"),
        ("raise SystemExit(3)", "SystemExit"),
    ],
)
def test_a_failed_import_names_the_line_and_the_cause(tmp_path, name, line, cause):
    (tmp_path / "broken.py").write_text(f"import json\n{line}\n")
    with pytest.raises(InputError, match=f"broken.py, line 2: {cause}"):
        resolve(name)


def test_reward_names_are_told_from_model_names():
    assert all(map(is_reward_name, ["format", "accuracy_reward", "cosine", "my/file.py:f"]))
    assert not any(map(is_reward_name, ["gpt2", "Qwen/Qwen2.5-0.5B", "./models/judge"]))


def test_missing_arguments_are_the_required_ones_that_nothing_supplies():
    def reward(prompts, completions, solution, level, scale=1, *rest, topic, **kwargs): ...

    assert missing_arguments(reward, ["solution"]) == ["level", "topic"]


@pytest.mark.parametrize("name", ["accuracy", "accuracy_reward", "exact_match", "json_match"])
def test_no_checker_runs_an_answer_as_code(tmp_path, name):
    call = f"open({str(tmp_path / 'marker')!r}, 'w')"
    forms = [
        "@",
        "$@$",
        r"\boxed{@}",
        r"\boxed{\text{@} + 1}",
        r"\boxed{\gcd(\text{@}, 2)}",
        r"\boxed{f(\variable{@})}",
    ]
    texts = [form.replace("@", call) for form in forms]
    assert resolve(name)(completions=texts, solution=[r"$\sqrt{2}$"] * 6) == [0] * 6
    assert not (tmp_path / "marker").exists()


def test_a_failed_import_shows_no_credential(tmp_path, monkeypatch):
    monkeypatch.setenv("JUDGE_API_KEY", "sk-made-up-for-this-test")
    (tmp_path / "leaky.py").write_text("import os\nraise ValueError(os.environ['JUDGE_API_KEY'])\n")
    with pytest.raises(InputError, match="line 2: ValueError") as caught:
        resolve("leaky.py:judge")
    assert "made-up" not in str(caught.value)
