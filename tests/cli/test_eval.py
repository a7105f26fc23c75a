"""`rlkit eval`, checked against the answers that it writes."""

import json
from statistics import mean

import pytest
from scipy import stats

from tests.kit.commands import lines, rlkit, write_recipe
from tests.kit.models import save_tiny

# Named so that it counts as the check of an answer.
LENIENT = "def accuracy(completions, **_):\n    return [float(any(map(str.isdigit, text[:2]))) for text in completions]"


def evaluate(capsys, *arguments):
    capsys.readouterr()
    assert rlkit("eval", *arguments, "--json") == 0
    result = json.loads(capsys.readouterr().out)
    return {name: score["mean"] for name, score in result["scores"].items()} | {"n": result["n"]}, result["answers"]


@pytest.mark.parametrize("settings", [{"use_peft": True, "algorithm": "ppo", "beta": 0}, {}], ids=["ppo_lora", "full"])
def test_a_run_a_checkpoint_and_a_base_model(tmp_path, tiny_llama, capsys, settings):
    recipe = write_recipe(tmp_path, tiny_llama, LENIENT, reward_funcs=["mine.py:accuracy"], save_steps=2, **settings)
    assert rlkit("train", recipe) == 0
    run = tmp_path / "run"
    stored = json.loads((run / "eval.json").read_text())

    scores, file = evaluate(capsys, run)
    rewards = [[row["reward"] for row in lines(file) if row["prompt"] == f"{n}+1="] for n in range(20, 26)]
    assert [len(prompt) for prompt in rewards] == [5] * 6
    assert scores["accuracy"] == mean(prompt[0] for prompt in rewards) == stored["after"]["accuracy"]
    assert scores["mean@4"] == pytest.approx(scores["pass@1"]) == pytest.approx(mean(mean(p[1:]) for p in rewards))
    assert scores["pass@4"] == pytest.approx(mean(max(prompt[1:]) for prompt in rewards))
    assert 0 < evaluate(capsys, run / "checkpoint-2")[0]["kl"] < scores["kl"]
    assert len(list(run.glob("evaluations/answers-*"))) == 2 and json.loads((run / "eval.json").read_text()) == stored

    start = evaluate(capsys, recipe, "--k", 1, "--output", tmp_path / "scores")[0]
    assert (start["kl"], start["reward"]) == (0, pytest.approx(stored["before"]["reward"]))
    assert evaluate(capsys, run, "--dataset_name", tmp_path / "train.jsonl")[0]["n"] == 10
    assert rlkit("eval", run, "--dataset_name", tmp_path / "train.jsonl", "--k", 1) == 0
    assert "10 of these 10 prompts are in the training data of" in capsys.readouterr().err
    (tmp_path / "both.jsonl").write_text("".join((tmp_path / f"{n}.jsonl").read_text() for n in ("train", "test")))
    assert evaluate(capsys, run, "--dataset_name", tmp_path / "both.jsonl", "--k", 1)[0]["n"] == 6
    assert rlkit("eval", tmp_path / "rnu") == 2 and "is no run" in capsys.readouterr().err
    data = ["--eval_dataset_name", tmp_path / "test.jsonl", "--max_completion_length", 4, "--output", tmp_path]
    assert evaluate(capsys, tiny_llama, *data)[0]["n"] == 6


def compare(capsys, *arguments):
    capsys.readouterr()
    assert rlkit("eval", *arguments, "--json") == 0
    return json.loads(capsys.readouterr().out)


def test_two_models_are_scored_on_the_same_prompts_by_the_same_reward(tmp_path, tiny_llama, capsys, monkeypatch):
    monkeypatch.chdir(tmp_path)
    length = f"{LENIENT}\ndef length(completions, **_):\n    return [len(text) / 2 for text in completions]"
    recipe = write_recipe(tmp_path, tiny_llama, length, reward_funcs=["mine.py:accuracy", "mine.py:length"])
    assert rlkit("train", recipe) == 0
    # The other run has another reward and another length limit, and has trained on two of the held-out prompts.
    (tmp_path / "leaky.jsonl").write_text("".join(f'{{"prompt": "{n}+1=", "solution": "0"}}\n' for n in range(12, 22)))
    other = ["--reward_funcs", "accuracy", "--max_completion_length", 3, "--use_peft", "--dataset_name", "leaky.jsonl"]
    assert rlkit("train", recipe, *other, "--output_dir", "other") == 0

    result = compare(capsys, "run", "other")
    answers = [row for row in lines(result["answers"]) if row["sample"] != "greedy"]
    a, b = (
        [mean(r["reward"] for r in answers if (r["model"], r["prompt"]) == (m, f"{n}+1=")) for n in range(22, 26)]
        for m in "ab"
    )
    assert result["n"] == 4 and len(answers) == 32 and all("length" in row["rewards"] for row in answers)
    interval, found = stats.ttest_rel(b, a).confidence_interval(), result["difference"]["reward"]
    assert [found["mean"], found["low"], found["high"]] == pytest.approx([mean(b) - mean(a), *interval])
    assert result["a"]["origin"]["code"] == result["b"]["origin"]["code"] != {}
    assert result["a"]["origin"]["weights"] != result["b"]["origin"]["weights"]

    # A plain model takes the run's recipe, on whichever side it stands.
    stored, result = json.loads((tmp_path / "run" / "eval.json").read_text()), compare(capsys, tiny_llama, "run")
    assert result["difference"]["accuracy"]["mean"] == pytest.approx(
        stored["after"]["accuracy"] - stored["before"]["accuracy"]
    )
    same = compare(capsys, "run", "run/checkpoint-4")["difference"]
    assert same["reward"]["mean"] == 0 and same["accuracy"]["low"] < 0 < same["accuracy"]["high"]
    assert rlkit("eval", "run", "other", "--k", 1) == 0 and "B - A" in capsys.readouterr().out
    assert rlkit("eval", "run", "other", "run") == 2
    assert rlkit("eval", "run", "other", "--dataset_name", "train.jsonl") == 2  # only the first has seen those

    assert rlkit("train", recipe, *other, "--prompt_template", "Q: {prompt}", "--output_dir", "reworded") == 0
    assert compare(capsys, "run", "reworded", "--k", 1)["n"] == 4


def test_a_run_is_not_scored_as_another_model_and_keeps_its_checker(tmp_path, tiny_llama, capsys):
    rewards = LENIENT.replace("accuracy", "exact") + "\n" + LENIENT.replace("accuracy", "other")
    keys = {"reward_funcs": ["mine.py:exact", "mine.py:other"], "success_reward": "exact", "max_steps": 1}
    keys |= {"eval_dataset_name": None, "test_split_size": 2}
    assert rlkit("train", write_recipe(tmp_path, tiny_llama, rewards, **keys)) == 0
    run, mine = tmp_path / "run", tmp_path / "mine.py"
    whole, one = evaluate(capsys, run)[0], evaluate(capsys, run, "--reward_funcs", f"{mine}:exact")[0]
    assert (one["accuracy"], one["pass@4"]) == (whole["accuracy"], whole["pass@4"])
    assert rlkit("eval", run, "--reward_funcs", f"{mine}:other") == 0
    assert "`success_reward` was exact" in capsys.readouterr().err
    assert evaluate(capsys, run, "--test_split_size", 5)[0]["n"] == 2  # it has trained on the other three
    assert rlkit("eval", run, "--model_name_or_path", save_tiny(tmp_path / "other", seed=3)) == 2
    assert "is not the model that the run started from" in capsys.readouterr().err
    with (tmp_path / "train.jsonl").open("a") as file:
        file.write('{"prompt": "77+1=", "solution": "78"}\n')
    assert rlkit("eval", run, "--temperature", 0.7) == 2 and "has changed since" in capsys.readouterr().err


def test_other_data_is_compared_with_the_runs_on_what_its_environment_reads(tmp_path, tiny_llama):
    game = "import rlkit\nclass Game(rlkit.TextEnvironment):\n    def reset(self, level): return f'level {level}'\n"
    game += "    def step(self, text): return '', float(len(text)), True\n"
    settings = {"environment": "mine.py:Game", "max_turns": 1, "reward_funcs": None, "eval_dataset_name": None}
    recipe = write_recipe(tmp_path, tiny_llama, game, max_steps=1, **settings)
    for name, levels in (("train", range(4)), ("other", range(2, 7))):
        rows = [json.dumps({"level": level, "id": f"{name}{level}"}) for level in levels]
        (tmp_path / f"{name}.jsonl").write_text("\n".join(rows))
    assert rlkit("train", recipe) == 0
    assert rlkit("eval", tmp_path / "run", "--k", 1, "--dataset_name", tmp_path / "other.jsonl") == 0
    assert len(lines(tmp_path / "run" / "evaluations" / "answers-1.jsonl")) == 3
