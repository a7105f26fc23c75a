"""Sweeps that tune their arms, and that add seeds until their verdicts are in."""

import json
import os
from pathlib import Path

import pytest

from rlkit.common.errors import InputError
from rlkit.compare.resources import Resources
from tests.compare.test_sweep import arms_of, write_sweep
from tests.kit.commands import REWARDS, largest_difference, lines, rlkit

# With SGD, the second arm's step is exactly four times the first's, which is the length limit.
STEP_SIZES = {"small": {"loss_aggregation": "constant"}, "large": {"loss_aggregation": "sequence_sum"}}
SHARED = {
    "optim": "sgd",
    "max_grad_norm": 0,
    "max_completion_length": 4,
    "per_device_train_batch_size": 64,
    "num_generations": 16,
    "max_steps": 4,
    "max_eval_samples": 3,
    "num_generations_eval": 200,
    "eval_strategy": "no",
    "save_strategy": "no",
}
VARIETY = """
def variety(completions, **_):
    # A policy that collapses onto one text earns nothing, so too large a step is bad too.
    return [sum(map(str.isdigit, text)) / 4 * (completions.count(text) < 8) for text in completions]
"""


def summary_of(folder):
    return json.loads((folder / "sweep" / "summary.json").read_text())


def test_arms_that_differ_in_their_step_size_alone_differ_untuned_and_are_the_same_once_tuned(
    tmp_path, tiny_llama, capsys
):
    shared = SHARED | {"reward_funcs": ["mine.py:variety"]}
    design = {"arms": STEP_SIZES, "margin": 0.02, "max_seeds": 9}
    assert (
        rlkit("sweep", write_sweep(tmp_path / "a", tiny_llama, VARIETY, set=shared | {"learning_rate": 0.25}, **design))
        == 0
    )
    untuned = summary_of(tmp_path / "a")
    assert untuned["arms"][1]["verdict"] == "better" and "not tuned" in untuned["caveats"][0]

    tune = {"tune": {"learning_rate": [0.25, 1, 4, 16]}, "tuning_seeds": 1}
    path, folder = (
        write_sweep(tmp_path / "b", tiny_llama, VARIETY, set=shared, **design | tune),
        tmp_path / "b" / "sweep",
    )
    assert rlkit("sweep", path, "--shard", "0/2") == 0 and not list(folder.glob("*/seed-*"))
    assert "14 runs, and up to 26" in (printed := capsys.readouterr().out) and "run each shard again" in printed
    assert rlkit("sweep", path) == 0 and "Tuning: 4 runs to do" in capsys.readouterr().out
    small, large = summary_of(tmp_path / "b")["arms"]
    assert small["tuned"]["learning_rate"] == 4 * large["tuned"]["learning_rate"]
    assert (large["verdict"], large["n"]) == ("same", 3)

    def prompts(run):
        return {row["prompt"] for row in json.loads((run / "eval.json").read_text())["after"]["examples"]}

    trials = list(folder.glob("*/tuning/*/seed-*/"))
    assert len(trials) == 8 and {run.name for run in trials} == {"seed-1001"}
    assert not prompts(trials[0]) & prompts(folder / "small" / "seed-1")
    assert [*json.loads((trials[0] / "eval.json").read_text())] == ["after"]
    page = (folder / "report.html").read_text()
    assert "with learning_rate tuned for each arm: large is the same to within 0.02" in page
    assert "4 runs for each arm" in page and (folder / "figures" / "tuning" / "learning_rate.pdf").exists()
    assert (folder / "figures" / "tuning.svg").read_text().startswith("<?xml")


PLANTED = """
import os

def luck(completions, trainer_state, **_):
    # The run's folder says which arm and seed this is.
    arm, seed = os.readlink("/proc/self/fd/1").removesuffix(".log").split("/")[-2:]
    if arm == "crashes":
        os._exit(9)
    noise = (-1) ** int(seed[5:]) * 0.1
    return [{"base": 0, "clear": 1 + noise / 1000, "late": 0.3 + noise, "never": noise}[arm]] * len(completions)
"""


def test_seeds_go_only_to_arms_whose_verdict_is_open_and_a_crash_stops_no_other(tmp_path, tiny_llama, capsys):
    arms = {name: {"run_name": name} for name in ("clear", "late", "base", "never", "crashes")}
    shared = {"reward_funcs": ["mine.py:digits", "mine.py:luck"], "max_steps": 1, "eval_strategy": "no"}
    design = {"seeds": 3, "max_seeds": 8, "metric": "luck", "baseline": "base"}
    path = write_sweep(tmp_path, tiny_llama, REWARDS + PLANTED, arms=arms, set=shared, **design)
    assert rlkit("sweep", path) == 1
    assert "left" in capsys.readouterr().out
    found = [(arm["name"], arm["n"], arm["verdict"]) for arm in summary_of(tmp_path)["arms"]]
    assert found == [
        ("base", 8, "baseline"),
        ("clear", 3, "better"),
        ("late", 6, "better"),
        ("never", 8, "unclear"),
        ("crashes", 0, "unclear"),
    ]
    assert "crashes is without enough finished runs" in (tmp_path / "sweep" / "report.html").read_text()


def test_added_seeds_follow_a_longer_run_and_a_changed_design_is_told(tmp_path, tiny_llama):
    design = {"arms": {"a": {}, "b": {"run_name": "b"}}, "seeds": 2, "max_seeds": 3}
    path = write_sweep(tmp_path, tiny_llama, set={"eval_strategy": "no", "lr_scheduler_type": "constant"}, **design)
    assert rlkit("sweep", path, "--max_steps", 1) == 0
    assert rlkit("sweep", path, "--max_steps", 2, "--margin", 0.1) == 0  # at which two seeds would do
    summary = summary_of(tmp_path)
    assert [(arm["n"], arm["steps"]) for arm in summary["arms"]] == [(3, 2), (3, 2)]
    assert summary["caveats"][0].startswith("`margin` was changed from none after some results")


def test_tuning_goes_on_without_a_broken_arm_and_earlier_runs_do_not_pass_for_tuned(tmp_path, tiny_llama, capsys):
    crash, shared = REWARDS + "import os\ndef crash(**_): os._exit(9)", {"max_steps": 1, "max_eval_samples": 3}
    design = {"arms": {"a": {}, "b": {"reward_funcs": ["mine.py:crash"]}, "c": {}}, "seeds": 1, "set": shared}
    path = write_sweep(tmp_path, tiny_llama, crash, tune={"learning_rate": [0.02]}, tuning_seeds=1, **design)
    assert rlkit("sweep", path) == 1 and "No setting of arm `b` finished" in capsys.readouterr().err
    assert [arm["n"] for arm in summary_of(tmp_path)["arms"]] == [1, 0, 1]
    saved = tmp_path / "sweep" / "c" / "seed-1" / "recipe.yaml"
    saved.write_text(saved.read_text().replace("learning_rate: 0.02", "learning_rate: 0.01"))
    assert rlkit("report", tmp_path / "sweep") == 0
    assert "The runs of c are from an earlier start" in capsys.readouterr().err


def test_a_tuning_run_that_an_alarm_stopped_is_named(tmp_path, tiny_llama, capsys):
    shared = {"max_steps": 7, "max_eval_samples": 3, "stop_on_alarm": True}
    design = {"arms": {"a": {}}, "seeds": 1, "set": shared, "tune": {"beta": [0]}, "tuning_seeds": 1}
    path = write_sweep(tmp_path, tiny_llama, "def digits(prompts, **_): return [0] * len(prompts)", **design)
    assert rlkit("sweep", path) == 1
    assert "seed-1001 was stopped by the alarm flat_groups" in capsys.readouterr().out


def test_a_run_of_a_sweep_is_a_lone_run_and_its_held_out_kl_is_evals(tmp_path, tiny_llama, capsys):
    path = write_sweep(tmp_path, tiny_llama, grid={"beta": [0.01, 0.1]}, seeds=[2], metric="kl")
    assert rlkit("sweep", path) == 0
    run = tmp_path / "sweep" / "beta=0.1" / "seed-2"
    assert rlkit("train", tmp_path / "recipe.yaml", "--beta", 0.1, "--seed", 2) == 0
    assert largest_difference(run, tmp_path / "run") == 0
    capsys.readouterr()
    assert rlkit("eval", run, "--k", 1, "--json") == 0
    kl = json.loads(capsys.readouterr().out)["scores"]["kl"]["mean"]
    assert (
        summary_of(tmp_path)["arms"][1]["mean"]
        == pytest.approx(kl, rel=1e-3)
        == lines(run / "metrics.jsonl")[-1]["eval_kl"]
    )


def test_the_users_threads_are_respected(monkeypatch):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(8))
    monkeypatch.setenv("OMP_NUM_THREADS", "4")
    assert Resources().slots() == [{"OMP_NUM_THREADS": "4"}] * 2
    monkeypatch.delenv("OMP_NUM_THREADS")
    assert Resources().slots() == [{"OMP_NUM_THREADS": "2"}] * 4


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ({"tuning_seeds": 2}, "no effect without `tune`"),
        ({"tune": {"beta": [0, 1]}, "tuning_seeds": [3]}, "seed 3 is in `seeds` too"),
        ({"tune": {"beta": 1}}, "in `tune` takes a list"),
        ({"tune": {"loss_aggregation": ["token"]}}, "`tune` chooses `loss_aggregation`"),
        ({"max_seeds": 2}, "from the 3 of `seeds`"),
        ({"margin": "2%"}, "`margin` takes a number"),
        ({"baseline": "smal"}, "Did you mean `small`"),
        ({"metric": "digit"}, "Did you mean `digits`"),
    ],
)
def test_a_bad_design_is_refused(tmp_path, tiny_llama, content, message):
    with pytest.raises(InputError, match=message):
        arms_of(write_sweep(tmp_path, tiny_llama, arms=STEP_SIZES, **content))


def test_tuning_needs_prompts_of_its_own(tmp_path, tiny_llama, capsys):
    assert rlkit("sweep", write_sweep(tmp_path, tiny_llama, arms=STEP_SIZES, tune={"beta": [0, 1]})) == 2
    assert "set `max_eval_samples: 3`" in capsys.readouterr().err and not Path(tmp_path, "sweep").exists()
