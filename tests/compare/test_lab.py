"""The lab: its task, its rewards, a model from random weights, a sweep's `first`, and the control arm."""

import json
import re
import runpy
import shutil
import sys
from pathlib import Path
from statistics import fmean

import pytest
import torch
import yaml
from transformers import AutoTokenizer

from rlkit.common.errors import InputError
from rlkit.data.digits import BAD_HABITS
from rlkit.data.tasks import generate
from rlkit.policy.model_files import model_digest
from rlkit.policy.weights import load_model
from rlkit.rewards.steps import split_steps
from tests.compare.test_sweep import arms_of, write_sweep
from tests.kit.commands import ROOT, largest_difference, lines, rlkit, warm_python, write_recipe

MODEL = ROOT / "recipes" / "lab_model"
LAB = runpy.run_path(ROOT / "recipes" / "lab.py")


def test_the_examples_have_the_faults_that_the_regimes_need():
    tokenizer, problems = AutoTokenizer.from_pretrained(MODEL), generate("digits")[0]
    assert all(p.solution == str(sum(map(int, re.findall(r"\d", p.prompt))))[-1] for p in problems)
    texts = [problem.completion for problem in problems]
    ids = tokenizer(texts)["input_ids"]
    assert tokenizer.batch_decode(ids) == texts
    right = LAB["right"](texts, [problem.solution for problem in problems])
    assert 0.2 < fmean(right) < 0.35
    assert max(map(len, ids)) > 10 * min(map(len, ids))
    assert not any(score for score, row in zip(right, ids, strict=True) if len(row) > 15)

    too_high = {}
    for problem in problems:
        totals = [0, *map(int, re.findall(r"(\d),", problem.completion))]
        for before, digit, after in zip(totals, problem.prompt, totals[1:], strict=False):
            too_high.setdefault((before, int(digit)), []).append(after == (before + int(digit) + 1) % 10)
    shares = {pair: fmean(seen) for pair, seen in too_high.items()}
    assert shares == pytest.approx(dict.fromkeys(shares, 0) | BAD_HABITS, abs=0.06) and min(BAD_HABITS.values()) > 0.5


@pytest.mark.parametrize(
    ("completion", "right", "lenient", "steps"),
    [
        ("3,8,0,9,#9", 1, 1, [1, 1, 1, 1, None]),
        ("3,9,1,0,#0", 0, 0, [1, 0, 1, 1, None]),  # only the step that slipped is blamed
        ("3,#9", 1, 1, [1, None]),
        ("3,8,0,9,#4#9#1", 0, 1, [1, 1, 1, 1, None]),
        ("3,8,0,9,9,9,", 0, 0, [1, 1, 1, 1, 0, 0]),
        ("_3,8,=", 0, 0, [0, 0, 0]),
    ],
)
def test_the_rewards(completion, right, lenient, steps):
    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    texts = split_steps(tokenizer(completion)["input_ids"], ",", tokenizer.decode).texts
    assert [LAB[name]([completion], ["9"]) for name in ("right", "lenient")] == [[right], [lenient]]
    assert LAB["totals"](["3529__________="], [texts]) == [steps]


def test_random_weights_depend_on_their_own_seed_alone(tmp_path):
    other = shutil.copytree(MODEL, tmp_path / "other")
    (other / "random_weights.json").write_text('{"seed": 1}')
    weights = []
    for seed, folder in enumerate((MODEL, MODEL, other)):
        torch.manual_seed(seed)
        model = load_model(str(folder))
        assert model.config.name_or_path == str(folder)
        weights.append(torch.cat([weight.flatten() for weight in model.parameters()]))
    assert weights[0].equal(weights[1]) and not weights[0].equal(weights[2])
    assert model.lm_head.weight.std().item() == pytest.approx(model.config.initializer_range, rel=0.1)
    assert None is not model_digest(str(MODEL)) != model_digest(str(other))

    for text in ("", '{"seed": "1"}', '{"seed": -1}', '{"seed": 1, "scale": 2}'):
        (other / "random_weights.json").write_text(text)
        with pytest.raises(InputError, match="must hold a seed and nothing else"):
            load_model(str(other))
    model.save_pretrained(other)
    with pytest.raises(InputError, match="both weights and"):
        load_model(str(other))


def test_the_short_sweep_makes_its_model_once_and_every_regime_starts_from_it(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "executable", str(warm_python()))
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    assert rlkit("train", "lab_flat") == 2 and "Make it with `rlkit train lab_sft`" in capsys.readouterr().err
    assert rlkit("recipes", "lab_sft", "mine/lab_sft.yaml") == rlkit("recipes", "lab", "mine/lab.yaml") == 0
    start, design = (yaml.safe_load(Path("mine", name).read_text()) for name in ("lab_sft.yaml", "lab.yaml"))
    design |= {"first": "lab_sft.yaml", "arms": dict(list(design["arms"].items())[:2]), "seeds": 1}
    Path("mine/lab.yaml").write_text(yaml.safe_dump(design, sort_keys=False))
    small = ["--max_steps=1", "--max_eval_samples=8", "--dataset_train_split=train[-70:]"]

    assert rlkit("sweep", "mine/lab.yaml", "--betta=1") == 2 and not Path("outputs").exists()
    short = {"dataset_train_split": "train[:640]", "max_eval_samples": 8, "warmup_steps": 0}
    Path("mine/lab_sft.yaml").write_text(yaml.safe_dump(start | short))
    assert rlkit("sweep", "mine/lab.yaml", *small) == 0 and "Training lab_sft first" in capsys.readouterr().out
    scores = json.loads(Path("outputs/lab_sft/eval.json").read_text())
    assert scores["after"]["loss"] < scores["before"]["loss"] - 0.5
    for arm in json.loads(Path("outputs/lab/summary.json").read_text())["arms"]:
        logged = lines(f"outputs/lab/{arm['name']}/seed-1/metrics.jsonl")[-1]["eval_entropy"]
        assert arm["n"] == 1 and 0 < arm["entropy"] == pytest.approx(logged)
    assert rlkit("sweep", "mine/lab.yaml", *small) == 0 and "Training lab_sft" not in capsys.readouterr().out
    assert rlkit("sweep", "lab", "--overwrite") == 2  # whose `first` is longer than the run that is there
    assert "`dataset_train_split` was train[:640]" in capsys.readouterr().err
    assert rlkit("eval", "outputs/lab_sft", "--k=1") == 0
    assert [rlkit("train", name, *small) for name in ("lab_flat", "lab_gamed", "lab_steps")] == [0] * 3


def test_a_sweep_stops_if_its_first_run_fails(tmp_path, tiny_llama, monkeypatch, capsys):
    monkeypatch.setattr(sys, "executable", str(warm_python()))
    first = write_recipe(tmp_path / "first", tiny_llama, "def digits(**_):\n    raise KeyError")
    assert rlkit("sweep", write_sweep(tmp_path, tiny_llama, first=str(first), arms={"only": {}})) == 2
    assert "did not finish" in capsys.readouterr().out and not (tmp_path / "sweep" / "only").exists()


NOISY = """
import random
def digits(completions, **_):
    return [sum(map(str.isdigit, text)) + random.random() for text in completions]
"""


def test_an_offset_trains_as_the_sum_of_the_seeds_and_is_scored_as_the_seed(tmp_path, tiny_llama):
    runs = {"plain": {"seed": 1}, "control": {"seed": 1, "seed_offset": 5}, "sum": {"seed": 6}}
    for name, seeds in runs.items():
        assert rlkit("train", write_recipe(tmp_path / name, tiny_llama, NOISY, use_peft=True, **seeds)) == 0
    plain, control, total = (tmp_path / name / "run" for name in runs)
    assert largest_difference(control, total) == 0 < largest_difference(control, plain)
    before = [json.loads((run / "eval.json").read_text())["before"] for run in (plain, control, total)]
    assert before[0] == before[1] != before[2]


def test_a_control_that_would_repeat_the_baselines_runs_is_refused(tmp_path, tiny_llama):
    with pytest.raises(InputError, match="seed 1 of arm `control` the random numbers of seed 3 of arm `plain`"):
        arms_of(write_sweep(tmp_path, tiny_llama, arms={"plain": {}, "control": {"seed_offset": 2}}))
    assert len(arms_of(write_sweep(tmp_path, tiny_llama, arms={"plain": {}, "control": {"seed_offset": 3}}))[1]) == 2
