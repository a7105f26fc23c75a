"""rlkit deletes and replaces only the files that it wrote."""

import shutil
from pathlib import Path

import pytest
import yaml

from rlkit.common.errors import InputError
from rlkit.store.ledger import Ledger
from rlkit.store.run_folder import RunFolder
from tests.kit import stored
from tests.kit.commands import REWARDS, largest_difference, lines, rlkit, write_recipe
from tests.kit.models import tiny
from tests.kit.scripted import make_trainer, numbered

# A run that writes every kind of file.
EVERYTHING = {"algorithm": "ppo", "max_steps": 2, "save_steps": 1, "log_completions": True}
EVERYTHING |= {"keep_best": True, "eval_steps": 1, "max_eval_samples": 2}


def plant(folder, *names):
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(f"my own {name}\n")


def damaged(folder, *names):
    return [
        name
        for name in names
        if not (folder / name).is_file() or (folder / name).read_bytes() != f"my own {name}\n".encode()
    ]


def files_in(folder):
    return sorted(path.relative_to(folder).as_posix() for path in folder.rglob("*") if path.is_file())


def test_a_users_file_under_any_name_that_rlkit_writes_stays_whole(tmp_path, tiny_llama, capsys):
    recipe, run = write_recipe(tmp_path, tiny_llama, **EVERYTHING), tmp_path / "run"
    sweep = {"base": "recipe.yaml", "seeds": 1, "arms": {"a": {}}, "output_dir": str(tmp_path / "sweep")}
    (tmp_path / "sweep.yaml").write_text(yaml.safe_dump(sweep))
    assert rlkit("sweep", tmp_path / "sweep.yaml") == 0
    (tmp_path / "sweep").rename(tmp_path / "swept")
    done = tmp_path / "swept" / "a" / "seed-1"
    assert rlkit("eval", done, "--k", 1) == rlkit("report", done) == 0
    in_run, in_sweep = [*files_in(done), "alarms.jsonl", ".lock"], files_in(tmp_path / "swept")
    assert {"best/best.json", "critic/config.json", "checkpoint-1/rollout_0.pt", "evaluations/scores-1.json"} < {
        *in_run
    }

    # One name at a time, a run stops before it trains. The names that it does not write itself are tried together.
    of_others = [
        name for name in in_run if name.startswith(("evaluations", "figures", "summary", "samples", "report", ".lock"))
    ]
    for name in sorted({*in_run} - {*of_others}):
        plant(run, name)
        for flags in ([], ["--overwrite"]):
            assert rlkit("train", recipe, *flags) == 2, name
            assert not damaged(run, name) and files_in(run) == [name]
        assert name.split("/")[-1] in capsys.readouterr().err
        shutil.rmtree(run)
    plant(run, *of_others)
    assert rlkit("train", recipe) == rlkit("train", recipe, "--overwrite") == rlkit("eval", run, "--k", 1) == 0
    assert rlkit("report", run) == 2 and "report.html" in capsys.readouterr().err
    assert rlkit("train", recipe, "--overwrite", "--max_steps", 1) == 0
    assert not damaged(run, *of_others) and not (run / "evaluations" / "scores-2.json").exists()

    # All names at once, in the folder that each other command writes.
    for names, command in [
        (in_sweep, ["sweep", tmp_path / "sweep.yaml", "--output_dir"]),
        (
            [name for name in in_sweep if not name.startswith(".rlkit")],
            ["sweep", tmp_path / "sweep.yaml", "--output_dir"],
        ),
        (["a/seed-1.log"], ["sweep", tmp_path / "sweep.yaml", "--output_dir"]),
        (["a/seed-1/metrics.jsonl"], ["sweep", tmp_path / "sweep.yaml", "--output_dir"]),
        (of_others, ["report", done, "--output"]),
        ([".rlkit/files.jsonl"], ["report", done, "--output"]),
        (["quickstart.yaml"], ["recipes", "quickstart"]),
    ]:
        plant(tmp_path / "out", *names)
        assert rlkit(*command, tmp_path / "out") == 2
        assert not damaged(tmp_path / "out", *names) and files_in(tmp_path / "out") == sorted(names)
        shutil.rmtree(tmp_path / "out")
    plant(tmp_path / "out", "answers-1.jsonl", "scores-2.json")
    assert rlkit("eval", done, "--k", 1, "--output", tmp_path / "out") == 0
    assert not damaged(tmp_path / "out", "answers-1.jsonl", "scores-2.json")


def test_a_second_try_after_a_failed_reward_spares_the_users_folders(tmp_path, tiny_llama):
    mine = ["figures/plot.png", "ref/paper.pdf", "samples.csv", "critic/notes.txt"]
    plant(tmp_path / "run", *mine)
    recipe = write_recipe(tmp_path, tiny_llama, REWARDS + "def broken(**_): 1 / 0")
    assert rlkit("train", recipe, "--reward_funcs", "mine.py:broken") == 2
    assert rlkit("train", recipe) == rlkit("train", recipe, "--overwrite") == 0
    assert not damaged(tmp_path / "run", *mine)


def test_a_run_in_the_projects_own_folder_stops_and_names_the_files(tmp_path, tiny_llama, capsys, monkeypatch):
    recipe = write_recipe(tmp_path, tiny_llama, output_dir=".")
    plant(tmp_path, "README.md", "config.json")
    monkeypatch.chdir(tmp_path)
    before = {name: Path(name).read_bytes() for name in files_in(tmp_path) if "pycache" not in name}
    assert rlkit("train", recipe) == 2 and "README.md, config.json, recipe.yaml" in capsys.readouterr().err
    assert before == {name: Path(name).read_bytes() for name in files_in(tmp_path) if "pycache" not in name}


def test_what_the_user_edits_or_adds_later_is_theirs(tmp_path, tiny_llama, capsys):
    recipe, run = write_recipe(tmp_path, tiny_llama, save_steps=2, save_total_limit=1), tmp_path / "run"
    assert rlkit("train", recipe) == rlkit("report", run) == rlkit("report", run) == 0
    mine = ["README.md", "summary.csv", "checkpoint-4/notes.txt"]
    plant(run, *mine)
    assert rlkit("train", recipe, "--max_steps", 6) == rlkit("train", recipe, "--overwrite") == 0
    assert not damaged(run, *mine) and not (run / "report.html").exists() and not (run / "checkpoint-6").exists()
    plant(run, "model.safetensors")
    assert rlkit("train", recipe, "--overwrite") == 2 and "model.safetensors" in capsys.readouterr().err
    assert not damaged(run, "model.safetensors") and len(lines(run / "metrics.jsonl")) == 4


def test_a_finished_run_without_checkpoints_is_not_started_over(tmp_path, tiny_llama, capsys):
    recipe, run = write_recipe(tmp_path, tiny_llama), tmp_path / "run"
    assert rlkit("train", recipe) == 0
    shutil.rmtree(run / "checkpoint-4")
    before = {name: (run / name).read_bytes() for name in files_in(run)}
    assert rlkit("train", recipe, "--max_steps", 6) == 2
    assert f"--model_name_or_path {run}" in capsys.readouterr().err
    assert before == {name: (run / name).read_bytes() for name in files_in(run)}


def test_in_a_folder_of_format_1_only_what_is_surely_rlkits_goes(tmp_path, monkeypatch):
    shutil.copytree(stored.FORMAT_1, tmp_path, dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path)
    run, final = tmp_path / "run", ["model.safetensors", "config.json", "tokenizer.json", "training_args.bin"]
    for name in final:
        shutil.copy(stored.FOLDER / "format_1" / name, run)
    mine = ["README.md", "figures/cost.png", "ref/paper.pdf", "samples.csv", "checkpoint-3/notes.txt", "my.safetensors"]
    plant(run, *mine)
    RunFolder(run).clear()
    assert [name for name in files_in(run) if not name.startswith(".rlkit")] == sorted(mine)


@pytest.fixture
def released(tmp_path, monkeypatch):
    """A stopped run of format 1: PPO with LoRA."""
    monkeypatch.chdir(shutil.copytree(stored.FORMAT_1, tmp_path / "project"))
    return Path("run")


def test_in_format_1_a_users_copies_of_a_model_are_theirs(released):
    for name in ("model.safetensors", "config.json", "training_args.bin"):  # of a run without a critic
        shutil.copy(stored.FOLDER / "format_1" / name, released)
    for name in ("checkpoint-3-keep", "best", "ref", "critic"):
        shutil.copytree(stored.FOLDER / "format_1", released / name)
    mine = [name for name in files_in(released) if name.startswith(("checkpoint-3-", "best", "ref", "critic"))]
    RunFolder(released).clear()
    assert [name for name in files_in(released) if not name.startswith(".rlkit")] == mine


def test_format_1_goes_on_past_a_cut_off_checkpoint_and_cards_in_its_subfolders(released):
    (released / "checkpoint-6").mkdir()
    for name in ("adapter_config.json", "adapter_model.safetensors"):
        shutil.copy(released / "checkpoint-3" / name, released / "checkpoint-6")
    plant(released, "critic/README.md")
    assert rlkit("train", released / "recipe.yaml") == 0
    assert largest_difference(released, "finished") < 1e-5 and not damaged(released, "critic/README.md")


def test_a_checkpoint_that_was_moved_and_linked_loses_only_its_link(released):
    archive = (released / "checkpoint-3").rename("archive").resolve()
    (released / "checkpoint-3").symlink_to(archive)
    before = files_in(archive)
    RunFolder(released).clear()
    assert files_in(archive) == before and not (released / "checkpoint-3").is_symlink()


def test_the_names_of_a_deleted_run_are_free_for_the_users_files(released):
    ledger, mine = Ledger(released), ["metrics.jsonl", "recipe.yaml"]
    ledger.begin()
    for name in ("run.json", *mine):
        (released / name).unlink()
    plant(released, *mine)
    assert ledger.foreign(mine) == mine
    RunFolder(released).update(status="running")
    RunFolder(released).clear()
    assert not damaged(released, *mine)


def test_a_record_cannot_name_a_file_outside_its_folder(tmp_path):
    plant(tmp_path, "precious")
    ledger = Ledger(tmp_path / "run")
    ledger.begin()
    with (ledger.private / "files.jsonl").open("a") as record:
        record.write(
            f'{{"file": "../precious", "content": "any"}}\n{{"file": "{tmp_path}/precious", "content": "any"}}\n'
        )
    RunFolder(ledger.folder).clear()
    assert not damaged(tmp_path, "precious")


def test_in_python_too_saving_and_pruning_spare_the_users_files(tmp_path):
    saving = {
        "save_strategy": "steps",
        "save_steps": 1,
        "save_total_limit": 1,
        "eval_strategy": "steps",
        "eval_steps": 1,
    }
    options = {
        "eval_dataset": numbered(3),
        "reward_funcs": lambda score, trainer_state, **_: [s - trainer_state.global_step for s in score],
    }
    mine = ["README.md", "checkpoint-3/notes.txt", "config.json"]
    plant(tmp_path, *mine)
    trainer = make_trainer(tmp_path, tiny(), None, options, load_best_model_at_end=True, **saving)
    trainer.train()
    assert trainer.state.best_model_checkpoint == str(tmp_path / "checkpoint-1")
    assert files_in(tmp_path / "checkpoint-3") == ["notes.txt"]
    with pytest.raises(InputError, match=r"config\.json.*What was to be saved is in (.*)") as refusal:
        trainer.save_model()
    assert not damaged(tmp_path, *mine) and Path(str(refusal.value).split()[-1][:-1], "model.safetensors").exists()
