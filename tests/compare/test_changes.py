"""Sweeps whose files change, and whose runs are killed, between one start and the next."""

import json
import os
import random
import shutil
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

import psutil
import pytest
import yaml

import rlkit as api
from rlkit.common.errors import InputError
from rlkit.store import ledger
from rlkit.store.run_folder import RunFolder
from tests.compare.test_sweep import write_sweep
from tests.compare.test_tuning import summary_of
from tests.kit.commands import REWARDS, ROOT, command, environment, rlkit, warm_python
from tests.kit.models import save_tiny

QUICK = {"max_steps": 1, "max_eval_samples": 3, "eval_strategy": "no", "num_generations_eval": 2}
CONSTANT = "def digits(completions, **_):\n    return [{}] * len(completions)\n"
METHOD = "def centred(rewards):\n    return {} * (rewards - rewards.mean(dim=1, keepdim=True))\n"
LENGTH = "def digits(completion_ids, **_):\n    return [float(len(ids)) for ids in completion_ids]\n"


@pytest.fixture(autouse=True)
def _without_figures(monkeypatch):
    """They would take longer than the runs."""
    monkeypatch.setattr("rlkit.compare.report.draw_figures", lambda _, __, folder: folder.mkdir() or {})


def written(sweep):
    """When each run was last written."""
    return {
        file.parent.relative_to(sweep).as_posix(): file.stat().st_mtime_ns for file in sweep.rglob("seed-*/run.json")
    }


def redone(sweep, before):
    return {name for name, time in written(sweep).items() if time != before.get(name)}


def add_row(file, number):
    with file.open("a") as rows:
        rows.write(json.dumps({"prompt": f"{number}+1=", "solution": str(number + 1)}) + "\n")


def test_the_refusal_names_what_has_changed_and_overwrite_redoes_only_those_runs(tmp_path):
    model, folder = save_tiny(tmp_path / "model"), tmp_path / "sweep"
    (tmp_path / "method.py").write_text(METHOD.format(1))
    arms = {"plain": {}, "own": {"advantage": "method.py:centred"}}
    path = write_sweep(tmp_path, model, CONSTANT.format(1), arms=arms, seeds=1, set=QUICK)
    api.sweep(path)
    before = written(folder)
    for name, added, words in [
        ("mine.py", "\n", "2 runs are out of date.\n.* mine.py has been edited"),
        ("method.py", "\n", "1 run is out of date.\n.*own/seed-1 .* method.py has been edited"),
        ("train.jsonl", '{"prompt": "50+1=", "solution": "51"}\n', "read from .*train.jsonl"),
        ("test.jsonl", None, "held-out data .* read from .*test.jsonl"),
        ("model/config.json", "\n", f"`model_name_or_path`, {model}, had other files"),
        ("recipe.yaml", "temperature: 0.5\n", "`temperature` was 1.0, is 0.5"),
    ]:
        text = (tmp_path / name).read_text()
        (tmp_path / name).write_text(text + added if added else text.replace("+1", "+2"))
        with pytest.raises(InputError, match=f"{words}.*\nPass `--overwrite`"):
            api.sweep(path, seeds=2)
        (tmp_path / name).write_text(text)
    with pytest.raises(InputError, match="`max_steps` was 1, is 2, and the learning rate's schedule depends"):
        api.sweep(path, max_steps=2)
    assert written(folder) == before

    (tmp_path / "method.py").write_text(METHOD.format(20))
    (folder / "own" / "seed-1" / "notes.txt").write_text("mine")
    api.sweep(path, overwrite=True)
    assert redone(folder, before) == {"own/seed-1"} and (folder / "own" / "seed-1" / "notes.txt").exists()
    (tmp_path / "mine.py").write_text(CONSTANT.format(5.0))
    assert rlkit("sweep", path, "--overwrite", "--shard", "0/2") == 0
    assert [arm["scores"] for arm in summary_of(tmp_path)["arms"]] == [{"1": 5}, {}]


def test_a_run_that_went_on_after_an_edit_or_was_half_deleted_is_out_of_date(tmp_path, tiny_llama, monkeypatch):
    shared = QUICK | {"lr_scheduler_type": "constant"}
    path = write_sweep(tmp_path, tiny_llama, CONSTANT.format(1), arms={"a": {}}, seeds=1, set=shared)
    own = api.sweep(path).path / "a" / "seed-1"
    (tmp_path / "mine.py").write_text(CONSTANT.format(5.0))
    api.train(own / "recipe.yaml", max_steps=2)
    with pytest.raises(InputError, match=r"mine\.py was edited before its step 2"):
        api.sweep(path, max_steps=2)

    def cut_off(self, names):
        if self.folder == own:
            (own / "eval.json").unlink()
            raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(ledger.Ledger, "remove", cut_off)
        api.sweep(path, max_steps=2, overwrite=True)
    with pytest.raises(InputError, match="was being deleted"):
        api.sweep(path, max_steps=2)
    api.sweep(path, max_steps=2, overwrite=True)
    assert list(api.load(own).metrics.reward) == [5, 5]


def test_a_released_sweep_is_redone_where_a_correction_applies_and_goes_on_reading_its_data_as_it_did(
    tmp_path, monkeypatch
):
    monkeypatch.chdir(shutil.copytree(ROOT / "tests" / "store" / "release_0_2", tmp_path / "project"))
    folder = Path("sweep")
    before, data = written(folder), RunFolder(folder / "loss" / "seed-1").facts()["data_fingerprint"]
    assert api.sweep("my_sweep.yaml", overwrite=True).summary["arms"][1]["n"] == 2
    assert redone(folder, before) == {"reward/seed-1", "reward/seed-2"}
    api.sweep("my_sweep.yaml", overwrite=True, temperature=0.5)  # which leaves no run of that release
    before = written(folder)
    api.sweep("my_sweep.yaml", temperature=0.5)
    assert written(folder) == before and {RunFolder(folder / run).facts()["data_fingerprint"] for run in before} == {
        data
    }


def test_an_edit_while_the_sweep_runs_is_refused(tmp_path, tiny_llama):
    edit = "    open(__file__, 'a').write('#')\n    return"
    path = write_sweep(tmp_path, tiny_llama, CONSTANT.format(1).replace("    return", edit), arms={"a": {}}, set=QUICK)
    with pytest.raises(InputError, match=r"changed while the sweep ran(.|\n)*seed-2 .* mine\.py has been edited"):
        api.sweep(path, seeds=2, jobs=1)


def test_another_choice_of_values_redoes_the_final_runs_and_a_divergence_only_loses(tmp_path, tiny_llama, capsys):
    def tuning(*lengths):
        tune = {"max_completion_length": [*lengths], "learning_rate": [0.01]}
        return write_sweep(tmp_path, tiny_llama, LENGTH, arms={"a": {}}, seeds=1, tuning_seeds=1, tune=tune, set=QUICK)

    assert rlkit("sweep", tuning(3)) == 0
    assert rlkit("sweep", tuning(3, 6)) == 2 and "`max_completion_length` was 3, is 6" in capsys.readouterr().err
    before = written(tmp_path / "sweep")
    assert rlkit("sweep", tuning(3, 6), "--overwrite") == 0 and redone(tmp_path / "sweep", before) == {"a/seed-1"}
    assert summary_of(tmp_path)["arms"][0]["tuned"]["max_completion_length"] == 6

    design = {"arms": {"a": {}}, "seeds": 1, "tuning_seeds": 1, "tune": {"learning_rate": [1e30, 0.01]}}
    path = write_sweep(tmp_path / "b", tiny_llama, set=QUICK | {"max_steps": 4}, **design)
    assert rlkit("sweep", path) == 1
    [arm] = summary_of(tmp_path / "b")["arms"]
    assert (arm["tuned"], arm["trials"][0]["score"], arm["n"]) == ({"learning_rate": 0.01}, None, 1)


FAULTY = """
import os, pathlib
def digits(completion_ids, trainer_state, **_):
    fault, is_last = pathlib.Path(__file__).with_name("fault"), os.environ.get("RANK", "1") == "1"
    if is_last and trainer_state.global_step == 1 and max(map(len, completion_ids)) > 3 and fault.exists():
        exec(fault.read_text())
    return [float(len(ids)) for ids in completion_ids]
"""


@pytest.mark.parametrize(
    ("config", "fault", "status"),
    [
        (None, "os.kill(os.getpid(), 9)", "interrupted"),
        ("single_gpu", "os.kill(os.getpid(), 9)", "interrupted"),
        ("two_cpus", "os.kill(os.getpid(), 9)", "interrupted"),
        (None, "raise ConnectionError", "failed"),
    ],
)
def test_a_kill_or_an_accident_does_not_count_against_a_setting(
    tmp_path, tiny_llama, monkeypatch, config, fault, status
):
    monkeypatch.setattr(sys, "executable", str(warm_python()))
    design = {"arms": {"a": {}}, "seeds": 1, "tuning_seeds": 1, "tune": {"max_completion_length": [3, 6]}}
    shared = QUICK | {"max_steps": 2, "save_steps": 1, "use_cpu": True}
    words = ["sweep", write_sweep(tmp_path, tiny_llama, FAULTY, set=shared, **design)]
    words += ["--accelerate_config", ROOT / "accelerate_configs" / f"{config}.yaml"] if config else []
    (tmp_path / "fault").write_text(fault)
    assert rlkit(*words) == 1 and not (tmp_path / "sweep" / "a" / "seed-1").exists()
    hit = tmp_path / "sweep" / "a" / "tuning" / "max_completion_length=6" / "seed-1001"
    assert RunFolder(hit).facts()["status"] == status
    (tmp_path / "fault").unlink()
    assert rlkit(*words) == 0 and "Resuming from" in hit.with_suffix(".log").read_text()
    assert summary_of(tmp_path)["arms"][0]["tuned"] == {"max_completion_length": 6}


def edit_at_random(folder, chance):
    kind, number = chance.choice(["reward", "method", "data", "key", "tune", "nothing"]), chance.randrange(30, 99)
    sweep = yaml.safe_load((folder / "sweep.yaml").read_text())
    if kind == "reward":
        (folder / "mine.py").write_text(REWARDS.replace("> 1", f"/ {number}"))
    elif kind == "method":
        (folder / "method.py").write_text(METHOD.format(-number))
    elif kind == "data":
        add_row(folder / "train.jsonl", number)
    elif kind == "key":
        sweep["arms"]["Own"]["temperature"] = number / 50
    elif kind == "tune":
        sweep["tune"]["learning_rate"][0] = number / 1000
    (folder / "sweep.yaml").write_text(yaml.safe_dump(sweep, sort_keys=False))


def kill_at_random(words, folder, chance):
    """After some number of writes to its runs' files, kill the sweep, the runs that it has going, or both."""

    def writes():
        with suppress(OSError):
            return {(file, file.stat().st_mtime_ns) for file in folder.glob("sweep/**/seed-*/*.json*")}
        return set()

    def runs():
        for child in psutil.Process().children(recursive=True):
            with suppress(psutil.Error):
                if any(word.startswith(f"--output_dir={folder}") for word in child.cmdline()):
                    yield child

    # Under so long a path a sweep can have no fork server, and starts its runs with the stand-in that has the imports.
    (temporary := folder / ("t" * 80)).mkdir(exist_ok=True)
    options = {"stdout": subprocess.DEVNULL, "stderr": subprocess.PIPE, "text": True}
    seen, victims = writes(), chance.choice(["sweep", "runs", "sweep and runs", "sweep and runs"])
    wanted = len(seen) + chance.randrange(1, 50)
    with subprocess.Popen(command(*words), env=environment(TMPDIR=str(temporary)), **options) as process:
        while process.poll() is None and len(seen := seen | writes()) < wanted:
            time.sleep(0.01)
        going = list(runs())
        for child in going if "runs" in victims else ():
            with suppress(psutil.NoSuchProcess):
                child.kill()
        if "sweep" in victims:
            process.kill()
        printed = process.stderr.read()
    assert "Traceback" not in printed and (process.returncode != 2 or "out of date" in printed), printed
    while any(RunFolder(path).is_busy() for path in folder.glob("sweep/**/seed-*/")):
        time.sleep(0.05)  # a run whose sweep was killed saves first


@pytest.mark.parametrize("seed", json.loads(os.environ.get("RLKIT_TEST_SEEDS", "[0]")))
def test_a_sweep_that_is_killed_and_edited_at_random_ends_as_an_unbroken_one_or_refuses(tmp_path, tiny_llama, seed):
    chance = random.Random(seed)
    (tmp_path / "method.py").write_text(METHOD.format(1))
    arms = {"plain": {}, "Own": {"advantage": "method.py:centred"}}
    shared = QUICK | {"max_steps": 3, "save_steps": 1, "num_generations_eval": 8}
    design = {"arms": arms, "seeds": 2, "tuning_seeds": 1, "tune": {"learning_rate": [0.02, 0.001]}, "set": shared}
    words = ["sweep", write_sweep(tmp_path, tiny_llama, REWARDS.replace("> 1", "/ 6"), **design), "--jobs", 2]
    for _ in range(3):
        kill_at_random([*words, *(["--overwrite"] if chance.random() < 0.8 else [])], tmp_path, chance)
        edit_at_random(tmp_path, chance)

    try:
        api.sweep(words[1])
    except InputError as refusal:
        assert "out of date" in str(refusal)
        api.sweep(words[1], overwrite=True)
    assert summary_of(tmp_path) == api.sweep(words[1], output_dir=tmp_path / "unbroken").summary
