"""Runs and sweeps of rlkit 0.2.0, which wrote the folder release_0_2. Never regenerate it.

Its model is a chat model, its prompts are text, and its rows have a `solution` that disagrees with their `answer`.
"""

import json
import shutil
from pathlib import Path

import pytest
import yaml

from rlkit.recipe.inputs import first_prompts, prepare
from rlkit.recipe.recipe import load_recipe
from rlkit.store.migrations import corrections_for
from rlkit.store.run_folder import RunFolder
from tests.kit.commands import largest_difference, lines, rlkit

KL = "the KL in the reward is not scaled"


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(Path(__file__).parent / "release_0_2", tmp_path / "project"))


def edit(name, old, new):
    assert old in Path(name).read_text()
    Path(name).write_text(Path(name).read_text().replace(old, new))


def snapshot(*patterns):
    return {path: path.read_bytes() for pattern in patterns for path in Path().glob(pattern)}


def test_it_is_scored_reported_and_exported_with_the_prompts_that_it_trained_on():
    before = snapshot("run/*.json*", "run/recipe.yaml")
    assert rlkit("eval", "run", "--k", 1) == rlkit("report", "run") == rlkit("export", "run", "exported") == 0
    scored = [(row["prompt"], row["solution"]) for row in lines("run/evaluations/answers-1.jsonl")]
    assert scored == [(f"{n}+1=", str(n + 1)) for n in range(20, 24)]
    assert largest_difference("exported", "run/checkpoint-2") == 0
    assert all(path.read_bytes() == content for path, content in before.items())

    Path("other.csv").write_text("prompt,solution\n50+1=,51\n")
    assert rlkit("eval", "run", "--k", 1, "--dataset_name", "other.csv") == 0
    assert [row["prompt"] for row in lines("run/evaluations/answers-2.jsonl")] == ["50+1="]


@pytest.mark.parametrize("recipe", ["my.yaml", "run/recipe.yaml"])
def test_the_same_command_goes_on_and_the_old_defaults_are_written_down(recipe, capsys):
    earlier = lines("run/metrics.jsonl")
    assert rlkit("train", recipe) == 0
    printed = capsys.readouterr().err
    assert f"From step 3 on, these corrections apply to the run: {KL}" in printed and "refill" not in printed
    saved = yaml.safe_load(Path("run/recipe.yaml").read_text())
    assert (saved["use_chat_template"], saved["dataset_answer_column"]) == (False, "answer")
    facts = RunFolder(Path("run")).facts()
    assert (facts["format_version"], facts["uncorrected"], facts["migrated_at_step"]) == (3, ["kl_in_reward"], 2)

    assert rlkit("train", recipe, "--max_steps", 5) == 0 and "corrections" not in capsys.readouterr().err
    assert lines("run/metrics.jsonl")[:2] == earlier and len(lines("run/metrics.jsonl")) == 5
    assert {row["prompt"] for row in lines("run/rollouts.jsonl")} == {f"{n}+1=" for n in range(8)}
    assert rlkit("report", "run") == 0 and f"up to step 2, before this correction: {KL}" in capsys.readouterr().err


def test_a_new_run_of_the_same_recipe_has_todays_defaults(capsys):
    assert rlkit("train", "my.yaml", "--overwrite") == rlkit("train", "my.yaml", "--output_dir", "new") == 2
    assert capsys.readouterr().err.count("`vf_coef` would do nothing") == 2
    edit("my.yaml", "vf_coef: 0.5", "dataset_answer_column: answer")
    prepared = prepare(load_recipe("my.yaml"))
    assert prepared.tokenizer.decode(first_prompts(prepared, 1)[0]) == "user:0+1=</s>assistant:"


@pytest.mark.parametrize("flags", [["--dataset_train_split", "train[:4]"], ["--dataset_train_split", "validation"]])
def test_where_its_prompts_would_differ_the_message_says_how_to_go_on_from_its_weights(flags, capsys):
    edit("run/recipe.yaml", "dataset_train_split: train", f"dataset_train_split: {flags[1]}")  # which 0.2.0 ignored
    before = snapshot("run/*.json*", "run/recipe.yaml")
    assert rlkit("train", "my.yaml", *flags) == 2 and snapshot("run/*.json*", "run/recipe.yaml") == before
    assert "pass `--model_name_or_path run/checkpoint-2` and a new `--output_dir`" in capsys.readouterr().err
    assert rlkit("train", "run/recipe.yaml") == 0


def test_files_that_were_taken_for_windows_1252_are_still_read_so():
    for name in ("train.jsonl", "test.jsonl"):
        Path(name).write_text(Path(name).read_text().replace("}", ', "note": "café"}'), encoding="cp1252")
    assert prepare(load_recipe("run/recipe.yaml")).prompts.heldout[0]["note"] == "café"
    assert rlkit("train", "my.yaml") == 0


def test_a_fork_of_its_checkpoint_knows_how_its_first_steps_were_taken():
    assert rlkit("train", "run/recipe.yaml", "--resume_from_checkpoint", "run/checkpoint-2", "--output_dir", "a") == 0
    assert RunFolder(Path("a")).record().uncorrected == ["kl_in_reward"]


def test_a_stored_sweep_reports_the_scores_that_it_had_and_names_the_arm_with_the_old_formula(capsys):
    stored = json.loads(Path("sweep/summary.json").read_text())
    assert rlkit("sweep", "my_sweep.yaml") == 0 and "0 runs to do" in capsys.readouterr().out
    summary = json.loads(Path("sweep/summary.json").read_text())
    assert summary["arms"] == stored["arms"]
    assert [f"An earlier rlkit trained reward, before this correction: {KL}" in c for c in summary["caveats"]] == [True]


def test_a_stored_sweep_gets_new_seeds_only_beside_runs_that_no_correction_applies_to(capsys):
    assert rlkit("sweep", "my_sweep.yaml", "--seeds", 3) == 2 and not list(Path().glob("sweep/*/seed-3"))
    printed = capsys.readouterr().err
    assert "trained sweep/reward/seed-1, sweep/reward/seed-2, before" in printed and KL in printed
    shutil.rmtree("sweep/reward")
    assert rlkit("sweep", "my_sweep.yaml", "--seeds", "[1,3]") == 0 and "3 runs to do" in capsys.readouterr().out
    assert [arm["n"] for arm in json.loads(Path("sweep/summary.json").read_text())["arms"]] == [2, 2]
    folders = [RunFolder(path) for path in Path().glob("sweep/*/seed-?")]
    assert len(folders) == 5 and len({folder.facts()["data_fingerprint"] for folder in folders}) == 1


@pytest.mark.parametrize(
    ("settings", "names"),
    [
        ({"kl_placement": "loss"}, []),
        ({"beta": 0}, []),
        ({"advantage": "leave_one_out", "scale_rewards": "none"}, []),  # RLOO, for which the two formulas agree
        ({"advantage": "gae"}, []),
        ({"advantage": "leave_one_out"}, ["kl_in_reward"]),
        ({"advantage": "mine.py:rank", "scale_rewards": "none"}, ["kl_in_reward"]),
        ({"beta": 0, "zero_variance": "refill", "reward_funcs": ["accuracy"]}, ["refill", "checker"]),
        ({"beta": 0, "tools": ["mine.py:add"], "dtype": "bfloat16"}, ["turns", "precision"]),
        ({"beta": 0, "dtype": "bfloat16", "use_peft": True}, []),
    ],
)
def test_only_the_corrections_that_change_a_run_apply_to_it(settings, names):
    assert corrections_for(RunFolder(Path("run")).settings() | settings, {}) == names
