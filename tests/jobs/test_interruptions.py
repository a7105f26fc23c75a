"""A kill or a failure costs minutes, erases no log, and leaves the scores of an unbroken run."""

import json
from pathlib import Path

import pytest
from transformers import TrainerCallback
from transformers.integrations import integration_utils

from rlkit.compare.study import read_study
from rlkit.recipe import inputs
from rlkit.store.ledger import Ledger
from rlkit.store.run_folder import RunFolder
from tests.kit.commands import REWARDS, command, largest_difference, lines, rlkit, run, write_recipe

KILLER = f"""import os, pathlib{REWARDS}
def killer(completions, trainer_state, **_):
    flag = pathlib.Path(__file__).with_name("kill")
    if trainer_state.global_step == 3 and flag.exists():
        flag.unlink()
        os.kill(os.getpid(), 9)
    return digits(completions)
"""
# Held-out prompts start with 2, and score best at step 4. The file `fail` names a step and a prompt to fail at.
PEAKED = f"""import pathlib{REWARDS}
def peaked(prompts, completions, trainer_state, **_):
    flag, step = pathlib.Path(__file__).with_name("fail"), trainer_state.global_step
    if flag.exists() and flag.read_text() in [f"{{step}} {{prompt}}" for prompt in prompts]:
        raise OSError("the judge is away")
    return [10.0 - abs(step - 4)] * len(prompts) if len(prompts[0]) > 4 else digits(completions)
"""


@pytest.fixture(autouse=True)
def _in_the_project(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def checkpoints(folder="run"):
    return sorted(path.name for path in Path(folder).glob("checkpoint-*"))


def test_a_kill_loses_only_the_steps_since_the_clock_last_saved(tmp_path, tiny_llama):
    recipe = write_recipe(tmp_path, tiny_llama, KILLER, reward_funcs=["mine.py:killer"], max_steps=5)
    assert rlkit("train", recipe, "--output_dir", "whole") == 0
    assert RunFolder(Path("whole")).settings()["save_minutes"] == 10 and checkpoints("whole") == ["checkpoint-5"]
    Path("kill").touch()
    assert run(command("train", recipe, "--save_minutes", 1e-6), check=False).returncode
    assert checkpoints() == ["checkpoint-3"]
    logged = lines("run/metrics.jsonl")
    assert rlkit("train", recipe) == 0
    assert largest_difference("run", "whole") == 0 and checkpoints() == ["checkpoint-5"]
    assert len(logged) == 3 and lines("run/metrics.jsonl")[:3] == logged


def test_the_clock_leaves_the_checkpoints_that_were_asked_for(tmp_path, tiny_llama):
    recipe = write_recipe(tmp_path, tiny_llama, save_minutes=1e-6, save_steps=2, save_total_limit=2, max_steps=6)
    assert rlkit("train", recipe) == 0 and checkpoints() == ["checkpoint-4", "checkpoint-6"]
    log = json.loads(Path("run/checkpoint-6/trainer_state.json").read_text())["log_history"]
    assert [line["reward"] for line in log] == [line["reward"] for line in lines("run/metrics.jsonl")]
    assert rlkit("train", recipe, "--save_strategy", "no", "--output_dir", "none") == 0 and not checkpoints("none")


def test_the_ledger_stays_as_small_as_the_folder(tmp_path):
    ledger = Ledger(tmp_path / "run")
    for step in range(1, 60):
        with ledger.drafting("checkpoint", by_name=True) as draft:
            (draft / f"checkpoint-{step}").mkdir()
            for name in "abcde":
                (draft / f"checkpoint-{step}" / name).write_text(name)
        ledger.remove(ledger.owned(f"checkpoint-{step - 2}/*"))
        assert len(lines(tmp_path / "run/.rlkit/files.jsonl")) < 150
    (tmp_path / "run").rename(tmp_path / "moved")
    assert sorted(Ledger(tmp_path / "moved").owned("*")) == [f"checkpoint-{s}/{n}" for s in (58, 59) for n in "abcde"]
    assert not ledger.entries()


def best():
    return json.loads(Path("run/best/best.json").read_text())


@pytest.mark.parametrize("failure", ["4 20+1=", "4 25+1=", "6 20+1="], ids=["scored", "choosing", "last"])
def test_an_evaluation_that_failed_is_made_on_the_resume(tmp_path, tiny_llama, capsys, failure):
    keys = {"eval_steps": 2, "keep_best": True, "max_eval_samples": 3, "max_steps": 6}
    recipe = write_recipe(tmp_path, tiny_llama, PEAKED, reward_funcs=["mine.py:peaked"], **keys)
    Path("fail").write_text(failure)
    assert rlkit("train", recipe) == 2
    Path("fail").unlink()
    capsys.readouterr()
    assert rlkit("train", recipe) == 0
    scores = [(line["step"], line.get("eval_reward")) for line in lines("run/metrics.jsonl")]
    assert scores == [(1, None), (2, 8), (3, None), (4, 10), (5, None), (6, 8)]
    assert (best()["step"], best()["score"]) == (4, 10)
    shown = capsys.readouterr().out
    assert f"{Path('run/best').resolve()}: step 4" in shown
    assert failure[0] == "6" or "held out 10.000 (step 4)" in shown


def test_after_an_edit_one_reward_scores_the_start_the_best_and_the_end(tmp_path, tiny_llama):
    constant = "def digits(completions, **_):\n    return [5.0] * len(completions)\n"
    recipe = write_recipe(tmp_path, tiny_llama, constant, eval_steps=1, keep_best=True, max_eval_samples=3, max_steps=2)
    assert rlkit("train", recipe) == 0
    Path("mine.py").write_text(constant.replace("5.0", "1.25"))
    assert run(command("train", recipe, "--max_steps", 3))
    scores = RunFolder(Path("run")).evaluation()
    assert scores["before"]["reward"] == scores["after"]["reward"] == best()["score"] == 1.25 and best()["step"] == 1
    assert json.loads(Path("run/eval.earlier.json").read_text())["after"]["reward"] == 5
    assert read_study([Path("run")]).runs[0].curve("eval_reward", "step") == [(0, 1.25), (3, 1.25)]
    assert run(command("train", recipe, "--max_steps", 4)) and rlkit("eval", "run/best", "--max_eval_samples", 6) == 2
    copies = [json.loads(Path(f"run/eval.earlier{number}.json").read_text()) for number in ("-1", "")]
    assert [copy["after"]["reward"] for copy in copies] == [5, 1.25]


def test_a_score_from_before_an_edit_does_not_choose_the_final_model(tmp_path, tiny_llama):
    rising = "def digits(prompts, trainer_state, **_):\n    return [{} + trainer_state.global_step] * len(prompts)\n"
    keys = {"eval_steps": 1, "save_steps": 1, "load_best_model_at_end": True, "save_total_limit": 2}
    assert rlkit("train", recipe := write_recipe(tmp_path, tiny_llama, rising.format(100), max_steps=1, **keys)) == 0
    Path("mine.py").write_text(rising.format(0))
    assert run(command("train", recipe, "--max_steps", 4))
    assert json.loads(Path("run/checkpoint-4/trainer_state.json").read_text())["best_metric"] == 4
    assert checkpoints() == ["checkpoint-1", "checkpoint-3", "checkpoint-4"]


def test_a_run_that_began_at_anothers_checkpoint_is_no_seed_beside_a_whole_one(tmp_path, tiny_llama):
    assert rlkit("train", recipe := write_recipe(tmp_path, tiny_llama, save_steps=1, max_steps=2)) == 0
    assert (
        rlkit("train", recipe, "--seed", 1, "--output_dir", "fork", "--resume_from_checkpoint", "run/checkpoint-1") == 0
    )
    assert len(read_study([Path("run"), Path("fork")]).arms) == 2
    assert "first 1 steps are those of another run" in Path("fork/README.md").read_text()
    assert rlkit("report", "run", "fork") == 0 and str(tmp_path) not in Path("report/report.html").read_text()


def test_lines_after_the_checkpoint_are_moved_aside(tmp_path, tiny_llama):
    recipe = write_recipe(tmp_path, tiny_llama, save_steps=2)
    assert rlkit("train", recipe) == 0
    logged = lines("run/metrics.jsonl")
    Path("run/checkpoint-4/complete.json").unlink()
    RunFolder(Path("run")).update(status="running")
    assert rlkit("train", recipe) == 0 and lines("run/metrics.earlier.jsonl") == logged[2:]


def test_a_tracker_gets_both_scores_before_it_closes(tmp_path, tiny_llama, monkeypatch):
    heard = []

    class Tracker(TrainerCallback):
        def on_log(self, args, state, control, logs, **_):
            names = [name for name in sorted(logs) if name.startswith("eval_") and name.endswith("reward")]
            heard.extend((state.global_step, name, logs[name]) for name in names)

        def on_train_end(self, *_, **__):
            heard.append("closed")

    monkeypatch.setitem(integration_utils.INTEGRATION_TO_CALLBACK, "wandb", Tracker)
    monkeypatch.setattr(inputs, "get_available_reporting_integrations", lambda: ["wandb"])
    assert rlkit("train", write_recipe(tmp_path, tiny_llama, report_to="wandb", max_steps=2)) == 0
    before, after = (RunFolder(Path("run")).evaluation()[side]["reward"] for side in ("before", "after"))
    assert heard == [
        *[(0, name, before) for name in ("eval_before/reward", "eval_reward")],
        *[(2, name, after) for name in ("eval_after/reward", "eval_reward")],
        "closed",
    ]
