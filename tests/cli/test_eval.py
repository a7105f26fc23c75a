"""`rlkit eval`, checked against the answers that it writes."""

import json
from statistics import mean

import pytest

from tests.kit.commands import lines, rlkit, write_recipe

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
    assert "10 of these 10 prompts are in the run's training data" in capsys.readouterr().err
    (tmp_path / "both.jsonl").write_text("".join((tmp_path / f"{n}.jsonl").read_text() for n in ("train", "test")))
    assert evaluate(capsys, run, "--dataset_name", tmp_path / "both.jsonl", "--k", 1)[0]["n"] == 6
    assert rlkit("eval", tmp_path / "rnu") == 2 and "is no run" in capsys.readouterr().err
    data = ["--eval_dataset_name", tmp_path / "test.jsonl", "--max_completion_length", 4, "--output", tmp_path]
    assert evaluate(capsys, tiny_llama, *data)[0]["n"] == 6
