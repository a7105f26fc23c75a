"""A run of rlkit 0.1.0 keeps its answers, and is never scored on a prompt that it trained on.

That release took `solution` beside any `answer`, left commas alone, and split a file by rows and not by prompts.
"""

import json
import shutil
from pathlib import Path

import pytest
import yaml

from rlkit.jobs.targets import find_target
from rlkit.recipe.flags import parse_overrides
from rlkit.store.run_folder import RunFolder
from tests.kit import stored
from tests.kit.commands import lines, rlkit, write_recipe

# What rlkit 0.1.0 recorded for 20 rows with this many distinct prompts, and what it held out of the 15.
FINGERPRINTS = {20: "5c8fb2e67f1df09b", 15: "80d14361d7bb4088"}
HELD_OUT = {"4/2=", "6/2=", "8/2=", "12/2=", "13/2="}


def write_rows(folder, distinct):
    numbers = [n % distinct for n in range(20)]
    rows = "".join(f"{n}/2=;so #### {n},5;{n},5\n" for n in numbers)
    (folder / "rows.csv").write_text(f"prompt;solution;answer\n{rows}")


@pytest.fixture(scope="module")
def original(tmp_path_factory, tiny_llama):
    """Two steps of a run, with only the records that 0.1.0 kept."""
    folder = tmp_path_factory.mktemp("first_release")
    keys = {"dataset_name": "rows.csv", "eval_dataset_name": None, "test_split_size": 0.4, "output_dir": "run"}
    write_recipe(folder, str(tiny_llama), max_steps=2, **keys)
    write_rows(folder, 20)
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        flags = ["--dataset_answer_column", "solution", "--dataset_decimal_comma", "false"]
        assert rlkit("train", "recipe.yaml", *flags, "--use_chat_template", "false") == 0
    run = RunFolder(folder / "run")
    old_keys = yaml.safe_load((stored.FORMAT_1 / "run/recipe.yaml").read_text())
    old_facts = json.loads((stored.FORMAT_1 / "run/run.json").read_text())
    settings = {key: value for key, value in run.settings().items() if key in old_keys}
    facts = {key: value for key, value in run.facts().items() if key in old_facts}
    run.save_settings(settings | {"use_chat_template": None})
    facts |= {"format_version": 1, "status": "interrupted", "data_fingerprint": FINGERPRINTS[20]}
    (run.path / "run.json").write_text(json.dumps(facts))
    return folder


@pytest.fixture(autouse=True)
def copy(original, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(original, tmp_path / "copy"))
    saved = Path("run/recipe.yaml")
    saved.write_text(saved.read_text().replace(str(original), str(Path.cwd())))


@pytest.fixture
def repeated_prompts(copy):
    write_rows(Path(), 15)
    RunFolder(Path("run")).update(data_fingerprint=FINGERPRINTS[15])


@pytest.mark.parametrize("recipe", ["recipe.yaml", "run/recipe.yaml"])
def test_it_goes_on_by_itself(recipe):
    for steps in (3, 4):
        assert rlkit("train", recipe, "--max_steps", steps) == 0
    assert [record["step"] for record in lines("run/metrics.jsonl")] == [1, 2, 3, 4]
    assert RunFolder(Path("run")).facts()["data_fingerprint"] == FINGERPRINTS[20]


def test_check_shows_the_data_that_it_would_go_on_with(capsys):
    assert rlkit("check", "recipe.yaml", "--json") == 0
    assert json.loads(capsys.readouterr().out)["train"][0]["solution"].startswith("so ####")


def test_eval_scores_its_own_rows_as_it_did_and_other_rows_as_today():
    own = find_target("run", {})
    assert own.prompts[0]["solution"].startswith("so ####")
    assert not any("has changed" in note for note in own.prepared.prompts.notes)
    Path("other.csv").write_text("prompt,solution,answer\n1+1=,one and one,2\n")
    assert find_target("run", parse_overrides(["--dataset_name", "other.csv"])).prompts["solution"] == ["2"]


def test_with_repeated_prompts_it_is_scored_on_those_that_it_held_out(repeated_prompts):
    assert sorted(find_target("run", {}).prompts["prompt"]) == sorted(HELD_OUT)
    Path("other.csv").write_text("prompt,solution\n" + "".join(f"{n}/2=,1\n" for n in range(15)))
    assert set(find_target("run", parse_overrides(["--dataset_name", "other.csv"])).prompts["prompt"]) == HELD_OUT


def test_with_repeated_prompts_the_message_says_how_to_go_on_from_its_weights(repeated_prompts, capsys):
    assert rlkit("train", "recipe.yaml", "--max_steps", 3) == 2
    assert "pass `--model_name_or_path run/checkpoint-2` and a new `--output_dir`" in capsys.readouterr().err


def test_overwriting_it_reads_the_data_as_today():
    assert rlkit("train", "recipe.yaml", "--overwrite", "--dataset_decimal_comma", "true") == 0
    assert yaml.safe_load(Path("run/recipe.yaml").read_text())["dataset_answer_column"] == "auto"
    assert find_target("run", {}).prompts[0]["solution"].endswith(".5")
