"""Sweeps of real runs, and the comparison of gradients."""

import json
import subprocess
import sys
import time
from pathlib import Path

import pytest
import yaml

from rlkit.common.errors import InputError
from rlkit.compare.arms import concerns, prepare_arms
from rlkit.compare.gradients import compare_gradients
from rlkit.compare.sweep_file import read_sweep
from rlkit.recipe.bundled import bundled
from rlkit.recipe.handover import hand_over
from rlkit.recipe.recipe import load_recipe
from rlkit.store.sweep_folder import folder_names
from tests.kit.commands import REWARDS, ROOT, command, environment, lines, rlkit, warm_python, write_recipe


def write_sweep(folder, model, rewards=REWARDS, **content):
    write_recipe(folder, model, rewards)
    sweep = {"base": "recipe.yaml", "output_dir": str(folder / "sweep"), "seeds": [1, 2, 3]} | content
    (folder / "sweep.yaml").write_text(yaml.safe_dump(sweep, sort_keys=False))
    return folder / "sweep.yaml"


def arms_of(path):
    sweep = read_sweep(str(path), {})
    return sweep, prepare_arms(sweep)


@pytest.mark.parametrize("name", [name for name in bundled() if name.startswith("sweeps/")])
def test_every_arm_of_a_bundled_sweep_loads_and_differs(name):
    sweep = read_sweep(name.removeprefix("sweeps/"), {})
    settings = [str(load_recipe(sweep.base, [*sweep.shared, arm]).settings) for arm in sweep.arms.values()]
    assert len(set(settings)) == len(settings) >= 2
    if name != "sweeps/distill":  # whose runs take minutes each
        assert len(settings) >= 3 and len(sweep.seeds) >= 5


def test_a_planted_effect_is_found_and_a_killed_sweep_gives_the_same_summary(tmp_path, tiny_llama, capsys):
    shared = {"max_steps": 24, "save_steps": 5, "eval_steps": 12, "num_generations_eval": 32}
    shared |= {"per_device_train_batch_size": 32}
    path = write_sweep(tmp_path, tiny_llama, set=shared, grid={"learning_rate": [0.0, 0.005]}, seeds=[1, 2, 3])
    folder, last = tmp_path / "sweep", tmp_path / "sweep" / "learning_rate=0.005" / "seed-3"
    assert rlkit("sweep", path, "--seeds", "[1,2]", "--jobs", 2) == 0
    assert rlkit("sweep", path, "--shard", "0/2") == 0
    assert "1 runs to do" in capsys.readouterr().out and not last.exists()
    assert rlkit("sweep", path) == 0
    summary = (folder / "summary.json").read_text()
    assert [arm["verdict"] for arm in json.loads(summary)["arms"]] == ["baseline", "better"]
    first = [[row["prompt"] for row in lines(run / "rollouts.jsonl")] for run in folder.glob("*/seed-1")]
    assert first[0] == first[1]

    # Do the last run again, and kill the sweep in the middle of it.
    last.rename(tmp_path / "aside")
    kept = (last.with_name("seed-2") / "run.json").stat().st_mtime_ns
    with subprocess.Popen(command("sweep", path), env=environment(), stdout=subprocess.DEVNULL) as process:
        while process.poll() is None and not (last / "checkpoint-5" / "complete.json").exists():
            time.sleep(0.01)
        process.kill()
    assert rlkit("sweep", path) == 0
    assert "Resuming from" in last.with_name("seed-3.log").read_text()
    assert (folder / "summary.json").read_text() == summary
    assert (last.with_name("seed-2") / "run.json").stat().st_mtime_ns == kept
    assert rlkit("sweep", path, "--temperature", 0.5) == 2 and "`temperature` was 1.0" in capsys.readouterr().err


def test_a_killed_run_is_done_again_and_edited_code_is_refused(tmp_path, tiny_llama, capsys):
    killer = f"import os\ndef killer(prompts, **_):\n    if os.path.exists({str(tmp_path / 'kill')!r}):\n"
    killer += "        os.kill(os.getpid(), 9)\n    return [0] * len(prompts)"
    shared = {"reward_funcs": ["mine.py:digits", "mine.py:killer"], "max_steps": 1, "max_eval_samples": 3}
    design = {"arms": {"a": {}}, "seeds": 1, "tune": {"beta": [0]}, "tuning_seeds": 1, "set": shared}
    path = write_sweep(tmp_path, tiny_llama, REWARDS + killer, **design)
    (tmp_path / "kill").touch()
    assert rlkit("sweep", path) == 1 and "was killed by signal 9. Run the same command" in capsys.readouterr().out
    (tmp_path / "kill").unlink()
    assert rlkit("sweep", path) == 0
    (tmp_path / "mine.py").write_text(REWARDS.replace("> 1", "> 2") + killer)
    assert rlkit("sweep", path) == rlkit("sweep", path, "--seeds", 2) == 2
    assert capsys.readouterr().err.count("mine.py has been edited") == 2
    assert not (tmp_path / "sweep" / "a" / "seed-2").exists()


def test_a_failed_run_stops_no_other_and_shows_in_the_report(tmp_path, tiny_llama, monkeypatch):
    monkeypatch.setattr(sys, "executable", str(warm_python()))
    crash = REWARDS + "import os\ndef crash(**_): os._exit(9)"
    arms = {"broken": {"reward_funcs": ["mine.py:crash"]}, "../fine": None}
    path = write_sweep(tmp_path, tiny_llama, crash, arms=arms, seeds=1)
    assert rlkit("sweep", path, "--accelerate_config", ROOT / "accelerate_configs" / "single_gpu.yaml") == 1
    broken, fine = json.loads((tmp_path / "sweep" / "summary.json").read_text())["arms"]
    assert (broken["failed"], broken["n"], fine["n"], fine["verdict"]) == ([1], 0, 1, "unclear")
    assert "<td>failed</td>" in (tmp_path / "sweep" / "report.html").read_text()
    assert not (tmp_path / "fine").exists()


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ({"arms": {"a": {}, "b": {"zero_variance": "dorp"}}}, "Arm `b`.*line 10.*`drop`"),
        ({"arms": {"a": {"seed": 1}}}, "sets each run's `seed`"),
        ({"arms": {"a": {"eval_dataset_name": None}}}, "held-out"),
        ({"grid": {"beta": 0.1}}, "list of different values"),
        ({"grid": {"beta": [0]}, "seeds": [1, 1]}, "`seeds`"),
        ({"arms": {"a": {}, "b": {"use_peft": False}}, "set": {"lora_r": 2}}, "Arm `a`.*`lora_r` would do nothing"),
        ({"arms": {"a": {"use_peft": True}, "b": {"lora_r": 2}}}, "Arm `b`.*`lora_r` would do nothing"),
        ({"grid": {"vf_coef": [0.1, 1]}, "set": {"algorithm": "grpo"}}, "`vf_coef` would do nothing"),
        ({"gird": {}}, "Did you mean `grid`"),
        ({"grid": {"beta": [0]}, "base": "nowhere.yaml"}, "line 1.*nowhere"),
        ({}, "either `grid`"),
    ],
)
def test_a_bad_sweep_is_refused_before_anything_trains(tmp_path, tiny_llama, content, message):
    with pytest.raises(InputError, match=message):
        arms_of(write_sweep(tmp_path, tiny_llama, **content))


@pytest.mark.parametrize(
    ("shared", "grid", "warning"),
    [
        ({}, {"epsilon_high": [0.2, 0.28]}, "one update per rollout"),
        ({"num_iterations": 2}, {"epsilon_high": [0.2, 0.28]}, None),
        ({}, {"kl_placement": ["loss", "reward"]}, "`beta` 0"),
        ({"beta": 0.1}, {"kl_placement": ["loss", "reward"]}, None),
        ({}, {"reward_weights": [[1], [2]]}, "another reward"),
    ],
)
def test_arms_that_cannot_differ_or_be_compared_are_named(tmp_path, tiny_llama, shared, grid, warning):
    found = concerns(*arms_of(write_sweep(tmp_path, tiny_llama, set=shared, grid=grid)))
    assert [warning in line for line in found] == ([True] if warning else [])


def test_keys_for_all_arms_may_be_meant_for_the_one_with_an_adapter_or_a_critic(tmp_path, tiny_llama):
    arms = {"plain": {}, "lora": {"use_peft": True}, "ppo": {"algorithm": "ppo"}}
    path = write_sweep(tmp_path, tiny_llama, arms=arms, set={"lora_r": 2}, tune={"vf_coef": [0.3]})
    found = []
    for arm in arms_of(path)[1].values():
        hand_over(arm.recipe, tmp_path / "handed.yaml")
        recipe = load_recipe(tmp_path / "handed.yaml")
        found.append((recipe.model.use_peft and recipe.model.lora_r, recipe.settings.get("vf_coef")))
    assert found == [(False, None), (2, None), (False, 0.3)]


def test_names_that_differ_get_folders_that_differ_on_any_file_system():
    names = ["GRPO", "grpo", "a b", "a_b", "A_b", "..", "a/b", "sweep.json", "Figures", "summary.tex", "-x"]
    names += ["\N{KELVIN SIGN}", "k"]
    folders = folder_names(names, set())
    assert (folders["GRPO"], folders["a_b"], folders["k"]) == ("GRPO", "a_b", "k")
    lower = {folder.lower() for folder in folders.values()}
    assert len(lower) == len(names) and not lower & {"..", "sweep.json", "figures", "summary.tex"}
    assert all(Path(folder).name == folder for folder in lower)
    # Whatever is added, dropped or reordered later, a name keeps its folder, and no other name gets it.
    assert folder_names(reversed(names), {*folders.values()}) == folders
    assert folder_names(["grpo"], {"GRPO"})["grpo"].lower() != "grpo"


def test_an_arms_folder_has_its_name_unless_a_released_version_gave_it_another(tmp_path, tiny_llama, capsys):
    path = write_sweep(tmp_path, tiny_llama, arms={"GRPO": {}}, seeds=1, set={"max_steps": 1})
    assert rlkit("sweep", path) == 0
    (old := tmp_path / "old" / "grpo-892f45").mkdir(parents=True)
    (tmp_path / "sweep" / "GRPO" / "seed-1").rename(old / "seed-1")
    capsys.readouterr()
    assert rlkit("sweep", path, "--seeds", 2, "--output_dir", old.parent) == 0
    assert "1 runs to do" in capsys.readouterr().out
    assert [run.parent.name for run in old.parent.glob("*/seed-?")] == ["grpo-892f45"] * 2


def test_gradients_show_the_length_effect_and_what_a_checkpoint_adds(tmp_path, tiny_llama, capsys):
    arms = {
        "sequence": {"loss_aggregation": "sequence"},
        "token": {},
        "constant": {"loss_aggregation": "constant"},
        "kl": {"loss_aggregation": "sequence", "beta": 1.0},
        "refill": {"zero_variance": "refill"},
    }
    shared = {"max_completion_length": 40, "per_device_train_batch_size": 16, "gradient_accumulation_steps": 4}
    path = write_sweep(tmp_path, tiny_llama, arms=arms, set=shared | {"num_generations": 8})
    found = compare_gradients(arms_of(path)[1], None, seed=1)

    def long(name):
        return found[name].shares["long, right"] + found[name].shares["long, wrong"]

    assert long("sequence") + 0.1 < long("token") == pytest.approx(long("constant"))
    assert found["token"].cosine == pytest.approx(found["constant"].cosine) and found["token"].cosine < 0.99
    assert found["kl"].cosine == pytest.approx(1) and found["kl"].norm == pytest.approx(found["sequence"].norm)

    assert rlkit("train", tmp_path / "recipe.yaml") == 0
    assert compare_gradients(arms_of(path)[1], tmp_path / "run" / "checkpoint-4", seed=1)["kl"].cosine < 0.99
    assert rlkit("sweep", path, "--gradients") == 0
    assert "cosine" in capsys.readouterr().out and not (tmp_path / "sweep").exists()
