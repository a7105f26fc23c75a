"""A run from before `legacy_data` existed keeps its rows and its answers."""

import json
import shutil
from pathlib import Path

import pytest
import yaml

from rlkit.common.errors import InputError
from rlkit.jobs.resume import standing
from rlkit.jobs.targets import find_target
from rlkit.recipe.flags import parse_overrides
from rlkit.recipe.identity import data_facts
from rlkit.recipe.inputs import prepare
from rlkit.recipe.recipe import load_recipe
from rlkit.store.run_folder import RunFolder
from tests.kit.commands import lines, rlkit, write_recipe

# What rlkit 0.1.0 recorded for the rows below.
FINGERPRINT = "80d14361d7bb4088"
CSV = "prompt;solution;answer\n" + "".join(f"{n % 15}/2=;so #### {n % 15},5;{n % 15},5\n" for n in range(20))


@pytest.fixture(scope="module")
def original(tmp_path_factory, tiny_llama):
    """Two steps of a run, with the records that 0.1.0 kept."""
    folder = tmp_path_factory.mktemp("legacy")
    keys = {"dataset_name": "rows.csv", "eval_dataset_name": None, "test_split_size": 0.4, "output_dir": "run"}
    write_recipe(folder, str(tiny_llama), max_steps=2, **keys)
    (folder / "rows.csv").write_text(CSV)
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        assert rlkit("train", "recipe.yaml", "--legacy_data", "true") == 0
    run = RunFolder(folder / "run")
    settings = {key: value for key, value in run.settings().items() if key != "legacy_data"}
    del settings["dataset_decimal_comma"]
    run.save_settings(settings | {"dataset_answer_column": "solution"})
    run.update(status="interrupted")
    return folder


@pytest.fixture(autouse=True)
def copy(original, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(original, tmp_path / "copy"))


@pytest.mark.parametrize("recipe", ["recipe.yaml", "run/recipe.yaml"])
def test_it_goes_on_by_itself(recipe):
    for steps in (3, 4):
        assert rlkit("train", recipe, "--max_steps", steps) == 0
    assert [record["step"] for record in lines("run/metrics.jsonl")] == [1, 2, 3, 4]
    assert RunFolder(Path("run")).facts()["data_fingerprint"] == FINGERPRINT


def test_check_shows_the_data_that_it_would_go_on_with(capsys):
    assert rlkit("check", "recipe.yaml", "--json") == 0
    assert json.loads(capsys.readouterr().out)["train"][0]["solution"].startswith("so ####")


def test_eval_scores_its_own_rows_as_it_did_and_other_rows_as_today():
    own = find_target("run", {})
    assert own.prompts[0]["solution"].startswith("so ####")
    assert not any("has changed" in note for note in own.prepared.prompts.notes)
    Path("other.csv").write_text("prompt,solution,answer\n1+1=,one and one,2\n")
    assert find_target("run", parse_overrides(["--dataset_name", "other.csv"])).prompts["solution"] == ["2"]


def test_where_the_data_would_differ_the_message_names_the_flag():
    def look(*flags):
        recipe = load_recipe("recipe.yaml", [parse_overrides(flags)])
        return standing(RunFolder(Path("run")), recipe, data_facts(prepare(recipe)))

    with pytest.raises(InputError, match="pass `--legacy_data true`"):
        look("--dataset_decimal_comma", "false")
    assert look("--legacy_data", "true").holds_run


def test_overwriting_it_reads_the_data_as_today():
    assert rlkit("train", "recipe.yaml", "--overwrite", "--dataset_decimal_comma", "true") == 0
    assert yaml.safe_load(Path("run/recipe.yaml").read_text())["legacy_data"] is False
    assert find_target("run", {}).prompts[0]["solution"].endswith(".5")
