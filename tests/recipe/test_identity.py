"""An edit between a stop and the resume is noticed, and a move is not an edit."""

import json
import shutil
import sys
from pathlib import Path

import pytest

from rlkit.store.run_folder import RunFolder
from tests.kit import stored
from tests.kit.commands import REWARDS, largest_difference, lines, rlkit, write_recipe
from tests.kit.models import save_tiny


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    """A project with its own model, data and code, whose run has finished four steps."""
    folder = tmp_path_factory.mktemp("projects") / "original"
    save_tiny(folder / "model")
    settings = {"output_dir": None, "lr_scheduler_type": "constant", "use_peft": True}
    recipe = write_recipe(folder, "model", "import limits_of_mine\n" + REWARDS, **settings)
    (folder / "limits_of_mine.py").write_text("LEAST = 1\n")
    for name in ("train.jsonl", "test.jsonl"):
        (folder / name).write_text("".join(json.dumps(row | {"topic": "sums"}) + "\n" for row in lines(folder / name)))
    with pytest.MonkeyPatch.context() as patch:  # a worker may make this fixture more than once
        patch.delitem(sys.modules, "limits_of_mine", raising=False)
        patch.syspath_prepend(folder)
        assert rlkit("train", recipe, "--output_dir", folder / "outputs" / "run") == 0
    return folder


@pytest.fixture
def copy(original, tmp_path, monkeypatch):
    monkeypatch.delitem(sys.modules, "limits_of_mine", raising=False)
    monkeypatch.setattr(sys, "path", [str(tmp_path / "copy"), *sys.path])
    monkeypatch.chdir(shutil.copytree(original, tmp_path / "copy"))
    return tmp_path / "copy"


def extend(steps=6):
    return rlkit("train", "recipe.yaml", "--output_dir", "outputs/run", "--max_steps", steps)


def edit(name, old, new):
    Path(name).write_text(Path(name).read_text().replace(old, new, 1))


@pytest.mark.parametrize(
    ("name", "old", "new", "words"),
    [
        ("test.jsonl", "20+1", "30+1", "held-out data had other prompts"),
        (
            "test.jsonl",
            '{"prompt": "20+1=", "solution": "21", "topic": "sums"}\n',
            "",
            "held-out data had other prompts",
        ),
        ("train.jsonl", "sums", "proofs", "training data had other values in `topic`"),
        ("test.jsonl", "sums", "proofs", "held-out data had other values in `topic`"),
        ("model/chat_template.jinja", "assistant", "robot", "`model_name_or_path`"),
    ],
)
def test_edited_data_stops_the_run_and_changes_nothing(copy, original, capsys, name, old, new, words):
    edit(name, old, new)
    assert extend() == extend(4) == 2 and capsys.readouterr().err.count(words) == 2
    for record in ("run.json", "eval.json", "metrics.jsonl"):
        assert Path("outputs/run", record).read_bytes() == (original / "outputs/run" / record).read_bytes()


def test_other_weights_under_the_same_name_stop_the_run(copy, capsys):
    save_tiny(copy / "model", seed=9)
    assert extend() == 2 and "had other files" in capsys.readouterr().err


@pytest.mark.parametrize("name", ["mine.py", "limits_of_mine.py"])
def test_edited_code_goes_on_and_the_step_is_recorded(copy, capsys, name):
    first = RunFolder(Path("outputs/run")).facts()["code_fingerprints"]
    edit(name, "1", "2")
    assert extend(4) == 0 and f"{name} has been edited since" in capsys.readouterr().err
    assert extend(6) == extend(8) == 0
    facts = RunFolder(Path("outputs/run")).facts()
    assert [(change["file"], change["step"]) for change in facts["code_changes"]] == [(name, 5)]
    assert facts["code_fingerprints"] == first and facts["code_changes"][0]["fingerprint"] != first[name]
    assert rlkit("report", "outputs/run") == 0 and "from step 5 on" in capsys.readouterr().err


def test_a_file_that_a_reward_imports_only_when_called_counts(tmp_path, tiny_llama, capsys):
    reward = (
        "def digits(completions, **_):\n    from late_weights import BONUS\n    return [BONUS] * len(completions)\n"
    )
    recipe = write_recipe(tmp_path, tiny_llama, reward, max_steps=1, eval_dataset_name=None)
    for steps, bonus in ((1, "1.0"), (2, "2.00")):
        (tmp_path / "late_weights.py").write_text(f"BONUS = {bonus}\n")
        assert rlkit("train", recipe, "--max_steps", steps) == 0
        del sys.modules["late_weights"]
    assert [line["reward"] for line in lines(tmp_path / "run" / "metrics.jsonl")] == [1, 2]
    changes = RunFolder(tmp_path / "run").facts()["code_changes"]
    assert [(change["file"], change["step"]) for change in changes] == [("late_weights.py", 2)]


def test_another_function_of_the_same_name_is_another_run(copy, capsys):
    Path("other").mkdir()
    Path("other/mine.py").write_text(REWARDS.replace("> 1", "> 2"))
    assert rlkit("train", "recipe.yaml", "--output_dir", "outputs/run", "--reward_funcs", "other/mine.py:digits") == 2
    assert "`reward_funcs` was" in capsys.readouterr().err


def test_a_copied_and_then_moved_project_goes_on_with_its_own_files(copy, tmp_path, monkeypatch, capsys):
    assert extend(5) == 0
    monkeypatch.chdir(tmp_path)
    moved = copy.rename(tmp_path / "moved")
    assert rlkit("eval", "moved/outputs/run", "--k", 1) == 0 and "Warning" not in capsys.readouterr().err
    assert rlkit("train", "moved/outputs/run/recipe.yaml", "--max_steps", 6) == 0
    assert rlkit("train", "moved/recipe.yaml", "--max_steps", 6, "--output_dir", "whole") == 0
    assert largest_difference(moved / "outputs/run", "whole") == 0 and not copy.exists()

    Path("moved/train.jsonl").rename("moved/renamed.jsonl")
    flags = ["--dataset_name", "moved/renamed.jsonl", "--output_dir", "moved/outputs/run", "--max_steps", 7]
    assert rlkit("train", "moved/recipe.yaml", *flags) == 0
    edit("moved/test.jsonl", "20+1", "30+1")
    assert rlkit("eval", "moved/outputs/run", "--k", 1) == 0 and "has changed" in capsys.readouterr().err


def test_a_moved_run_of_format_1_finds_its_files(tmp_path):
    shutil.copytree(stored.FORMAT_1, tmp_path / "new")
    saved = tmp_path / "new" / "run" / "recipe.yaml"
    for name in (": model", ": train.jsonl", ": test.jsonl", "- mine.py"):  # as a run saves them by default
        edit(saved, name, f"{name[:2]}/gone/project/{name[2:]}")
    assert rlkit("eval", saved.parent, "--k", 1) == rlkit("train", saved, "--output_dir", saved.parent) == 0
    assert largest_difference(saved.parent, tmp_path / "new" / "finished") < 1e-5


def test_format_1_tells_a_copy_of_its_model_from_another_of_the_same_name(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(shutil.copytree(stored.FORMAT_1, tmp_path / "project"))
    edit("run/recipe.yaml", ": model", f": {Path('model').resolve()}")
    shutil.copytree("model", "copy/model")
    shutil.copytree("model", "other/model")
    edit("other/model/chat_template.jinja", "assistant", "robot")
    assert rlkit("train", "run/recipe.yaml", "--model_name_or_path", "other/model") == 2
    assert "`model_name_or_path` was" in capsys.readouterr().err
    assert rlkit("train", "run/recipe.yaml", "--model_name_or_path", "copy/model") == 0


def test_the_secrets_that_format_1_stored_are_not_among_its_settings(tmp_path):
    text = "vllm_server_base_url: http://localhost/?api_key=made-up\nchat_template_kwargs: {a: [{api_key: x, b: 1}]}\n"
    (tmp_path / "recipe.yaml").write_text(text)
    expected = {"vllm_server_base_url": "http://localhost/", "chat_template_kwargs": {"a": [{"b": 1}]}}
    assert RunFolder(tmp_path).settings() == expected


def test_eval_refuses_another_starting_model_and_names_a_command_that_works(copy, capsys):
    save_tiny(copy / "other", seed=9)
    assert rlkit("eval", "outputs/run", "--k", 1, "--model_name_or_path", "other") == 2
    save_tiny(copy / "model", seed=9)
    assert rlkit("eval", "outputs/run", "--k", 1) == 2
    printed = capsys.readouterr().err
    assert printed.count("is not the model that the run started from") == 2
    assert "`rlkit eval outputs/run/recipe.yaml --model_name_or_path MODEL`" in printed
    assert rlkit("eval", "outputs/run/recipe.yaml", "--k", 1, "--model_name_or_path", "other") == 0


def test_after_an_edit_one_reward_scores_before_and_after(copy):
    first = RunFolder(Path("outputs/run")).evaluation()["before"]
    edit("mine.py", "[float(", "[5 + float(")
    assert extend() == 0 and rlkit("train", "recipe.yaml", "--output_dir", "whole", "--max_steps", 1) == 0
    again, fresh = (RunFolder(Path(name)).evaluation()["before"] for name in ("outputs/run", "whole"))
    assert again == fresh and again["reward"] == pytest.approx(first["reward"] + 5)
