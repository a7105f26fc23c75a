"""What `rlkit train` does with a folder that is not empty."""

import json
import shutil
from pathlib import Path

import pytest

from rlkit.store.run_folder import RunFolder
from tests.kit import stored
from tests.kit.commands import largest_difference, lines, rlkit, write_recipe


@pytest.fixture
def recipe(tmp_path, tiny_llama):
    """A recipe whose run has finished, with checkpoints 2 and 4."""
    path = write_recipe(tmp_path, tiny_llama, save_steps=2, lr_scheduler_type="constant")
    assert rlkit("train", path) == 0
    return path


def snapshot(folder):
    return {path: (path.stat().st_mtime_ns, path.read_bytes()) for path in folder.rglob("*") if path.is_file()}


def test_a_finished_run_is_left_alone_and_another_recipe_is_named(recipe, tmp_path, capsys):
    before = snapshot(tmp_path / "run")
    assert rlkit("train", recipe) == 0
    assert "already finished" in capsys.readouterr().out
    for flags, words in [
        (["--learning_rate", 0.02, "--seed", 1], ["`learning_rate` was 0.01, is 0.02", "`seed`"]),
        (["--max_steps", 3], ["`max_steps` was 4, is 3"]),
        (["--gradient_accumulation_steps", 2], ["`gradient_accumulation_steps`"]),
    ]:
        assert rlkit("train", recipe, *flags) == 2
        message = capsys.readouterr().err
        assert all(word in message for word in words)
    (tmp_path / "train.jsonl").write_text((tmp_path / "train.jsonl").read_text().replace("+", "-"))
    assert rlkit("train", recipe) == 2 and "other prompts" in capsys.readouterr().err
    assert snapshot(tmp_path / "run") == before


def test_a_higher_max_steps_extends_the_run_on_any_layout(recipe, tmp_path):
    layout = ["--per_device_train_batch_size", 2, "--gradient_accumulation_steps", 4]
    assert rlkit("train", recipe, "--max_steps", 7, *layout) == 0
    assert rlkit("train", recipe, "--max_steps", 7, "--output_dir", tmp_path / "whole") == 0
    assert largest_difference(tmp_path / "run", tmp_path / "whole") < 1e-4
    assert RunFolder(tmp_path / "run").settings()["max_steps"] == 7


def test_a_named_checkpoint_starts_a_run_and_does_not_rewind_it(recipe, tmp_path, capsys):
    flags = ["--resume_from_checkpoint", tmp_path / "run" / "checkpoint-2", "--output_dir", tmp_path / "fork"]
    assert rlkit("train", recipe, *flags) == 0 and largest_difference(tmp_path / "run", tmp_path / "fork") == 0
    assert rlkit("train", recipe, *flags, "--max_steps", 5, "--logging_steps", 2) == 0
    assert f"Resuming from {tmp_path / 'fork' / 'checkpoint-4'}" in capsys.readouterr().out
    assert rlkit("train", recipe, *flags[:2], "--overwrite") == 2 and (tmp_path / "run" / "checkpoint-2").exists()


def test_an_extended_run_takes_up_the_longer_schedule(tmp_path, tiny_llama):
    recipe = write_recipe(tmp_path, tiny_llama, max_steps=2)
    assert rlkit("train", recipe) == rlkit("train", recipe, "--max_steps", 4) == 0
    rates = [line["learning_rate"] for line in lines(tmp_path / "run" / "metrics.jsonl")]
    assert rates == pytest.approx([0.01, 0.005, 0.005, 0.0025])


@pytest.mark.parametrize("damaged", [None, "complete.json", "optimizer.pt", "rng_state.pth"])
def test_only_a_complete_checkpoint_is_resumed(recipe, tmp_path, capsys, damaged):
    folder = tmp_path / "run"
    shutil.copytree(folder, tmp_path / "whole")
    RunFolder(folder).update(status="running")
    (folder / "model.safetensors").unlink()
    with (folder / "metrics.jsonl").open("a") as file:
        file.write('{"step": 5, "rew')
    if damaged:
        (folder / "checkpoint-4" / damaged).write_bytes(b"{")
    capsys.readouterr()
    assert rlkit("train", recipe) == 0
    printed = capsys.readouterr()
    assert f"checkpoint-{2 if damaged else 4}" in printed.out and ("incomplete" in printed.err) == bool(damaged)
    assert largest_difference(folder, tmp_path / "whole") == 0
    assert [line["step"] for line in lines(folder / "metrics.jsonl")] == [1, 2, 3, 4]
    assert RunFolder(folder).evaluation() == RunFolder(tmp_path / "whole").evaluation()


def test_a_run_that_was_killed_before_its_first_checkpoint_keeps_its_logs(recipe, tmp_path):
    folder, logged = tmp_path / "run", lines(tmp_path / "run" / "metrics.jsonl")
    for checkpoint in folder.glob("checkpoint-*"):
        shutil.rmtree(checkpoint)
    RunFolder(folder).update(status="running", steps=None)
    assert rlkit("train", recipe) == 0
    assert lines(folder / "metrics.earlier.jsonl") == logged and len(lines(folder / "metrics.jsonl")) == 4


def test_a_run_that_a_sweep_saw_die_before_it_began_starts_afresh(tmp_path, tiny_llama):
    RunFolder(tmp_path / "run").update(status="interrupted", error="killed by signal 9")
    assert rlkit("train", write_recipe(tmp_path, tiny_llama, max_steps=1)) == 0
    assert RunFolder(tmp_path / "run").facts()["status"] == "finished"


def test_overwriting_is_asked_for_and_spares_the_users_files(recipe, tmp_path):
    (tmp_path / "run" / "notes.txt").write_text("mine")
    assert rlkit("train", recipe, "--max_steps", 1, "--overwrite") == 0
    assert [path.name for path in (tmp_path / "run").glob("checkpoint-*")] == ["checkpoint-1"]
    assert (tmp_path / "run" / "notes.txt").read_text() == "mine"
    assert rlkit("train", recipe, "--model_name_or_path", tmp_path / "run" / "checkpoint-1", "--overwrite") == 2
    (tmp_path / "run" / "run.json").unlink()
    assert rlkit("train", recipe) == 2


def test_two_jobs_cannot_write_one_folder(tmp_path, tiny_llama, capsys):
    with RunFolder(tmp_path / "run").locked():
        assert rlkit("train", write_recipe(tmp_path, tiny_llama)) == 2
    assert "Another job" in capsys.readouterr().err


def test_a_run_of_format_1_opens_and_resumes(tmp_path, monkeypatch):
    """The fixture was written by a released rlkit: never regenerate it. It stopped in the middle of a PPO rollout."""
    shutil.copytree(stored.FORMAT_1, tmp_path, dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path)
    assert json.loads(Path("run/run.json").read_text())["format_version"] == 1
    earlier = lines("run/metrics.jsonl")
    assert rlkit("train", "run/recipe.yaml") == 0
    assert lines("run/metrics.jsonl")[:3] == earlier and len(lines("run/metrics.jsonl")) == 6
    assert largest_difference("run", "finished") < 1e-5


def test_a_run_of_a_newer_format_is_refused(recipe, tmp_path, capsys):
    (tmp_path / "run" / "run.json").write_text('{"format_version": 99}')
    assert rlkit("train", recipe) == 2 and "newer rlkit" in capsys.readouterr().err
