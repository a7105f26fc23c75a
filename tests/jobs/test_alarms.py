"""Each monitor fires on its planted fault, and none on a healthy run's noise."""

import json
import random

import pytest

from rlkit.jobs.alarms import MONITORS, new_alarms
from rlkit.jobs.history import History
from tests.kit.commands import REWARDS, lines, rlkit, write_recipe

STEPS = 30
# From the first step to the last, in a run that learns.
HEALTHY = {
    "reward": (0.2, 0.9),
    "rewards/a/mean": (0.2, 0.9),
    "rewards/b/mean": (0.5, 0.5),
    "rewards/b/std": (0.4, 0.4),
    "rewards/ensemble/disagreement": (0.1, 0.12),
    "eval_accuracy": (0.4, 0.8),
    "eval_n": (200, 200),
    "completions/mean_length": (50, 70),
    "completions/repetition": (0.05, 0.1),
    "completions/distinct_bigrams": (0.8, 0.25),
    "completions/distinct": (0.9, 0.25),
    "entropy": (2.0, 0.5),
    "kl": (0.0, 1.5),
    "clip_ratio/region_mean": (0.05, 0.1),
    "frac_reward_zero_std": (0.4, 0.7),
    "sampling/sampling_logp_difference/mean": (0.01, 0.015),
    "value/explained_variance": (-0.1, 0.5),
}
FAULTS = {
    "held_out_falls": ("eval_accuracy", 0.1),
    "second_reward_falls": ("rewards/b/mean", 0.1),
    "ensemble_disagrees": ("rewards/ensemble/disagreement", 0.4),
    "length_runs_away": ("completions/mean_length", 200),
    "repetition": ("completions/repetition", 0.7),
    "one_answer": ("completions/distinct", 1 / 16),
    "entropy_collapse": ("entropy", 0.05),
    "kl_spike": ("kl", 30),
    "high_clipping": ("clip_ratio/region_mean", 0.5),
    "flat_groups": ("frac_reward_zero_std", 1.0),
    "sampler_mismatch": ("sampling/sampling_logp_difference/mean", 0.2),
    "idle_critic": ("value/explained_variance", -0.05),
}


def fired(seed, fault=None, group_size=4):
    """A fault holds its metric at a value from half-way on."""
    rng, history, raised = random.Random(seed), History(rows=16, group_size=group_size), set()
    for step in range(STEPS):
        metrics = {name: (a + (b - a) * step / STEPS) * rng.uniform(0.93, 1.07) for name, (a, b) in HEALTHY.items()}
        history.add(metrics | (dict([fault]) if fault and step >= STEPS / 2 else {}))
        raised |= {alarm["monitor"] for alarm in new_alarms(history, raised)}
    return raised


@pytest.mark.parametrize("name", MONITORS)
def test_a_fault_raises_its_own_alarm_only(name):
    assert fired(0, FAULTS[name]) == {name}


@pytest.mark.parametrize("group_size", [4, 8])
def test_one_phrase_for_every_prompt_is_repetition(group_size):
    assert fired(0, ("completions/distinct_bigrams", 0.1), group_size) == {"repetition"}


def test_a_low_held_out_accuracy_can_fall_too():
    history = History(16, 4)
    for step in range(10):
        history.add({"reward": step, "eval_n": 200, "eval_accuracy": 0.14 * (step < 9)})
    assert [alarm["monitor"] for alarm in new_alarms(history, set())] == ["held_out_falls"]


def test_healthy_runs_raise_none():
    assert [fired(seed) for seed in range(50)] == [set()] * 50


def test_a_gamed_run_stops_with_a_checkpoint_warns_once_and_can_go_on(tmp_path, tiny_llama, capsys):
    sevens = "def sevens(completions, **_):\n    return [text.count('7') for text in completions]"
    settings = {"reward_funcs": ["mine.py:sevens"], "max_steps": 60, "per_device_train_batch_size": 32}
    settings |= {"lr_scheduler_type": "constant", "stop_on_alarm": ["repetition"]}
    recipe, run = write_recipe(tmp_path, tiny_llama, sevens, **settings), tmp_path / "run"
    assert rlkit("train", recipe) == 1
    alarm = lines(run / "alarms.jsonl")[-1]
    assert alarm["monitor"] == "repetition" and (run / f"checkpoint-{alarm['step']}" / "complete.json").exists()
    assert json.loads((run / "run.json").read_text())["status"] == "interrupted"
    assert rlkit("train", recipe) == 0
    assert capsys.readouterr().err.count(", repetition:") == 1


def test_the_best_model_is_chosen_on_prompts_outside_the_final_score(tmp_path, tiny_llama):
    peaked = REWARDS + (
        "def peaked(prompts, trainer_state, **_):\n"
        "    return [int(prompt.split('+')[0]) - abs(trainer_state.global_step - 2) for prompt in prompts]"
    )
    settings = {"reward_funcs": ["mine.py:digits", "mine.py:peaked"], "reward_weights": [0.01, 1], "save_steps": 1}
    recipe, run = write_recipe(tmp_path, tiny_llama, peaked, eval_steps=1, keep_best=True, **settings), tmp_path / "run"
    assert rlkit("train", recipe) == 2  # all six held-out prompts are in the final score
    assert rlkit("train", recipe, "--max_eval_samples", 3) == 0
    best, final = (json.loads(path.read_text()) for path in (run / "best" / "best.json", run / "eval.json"))
    others = set(range(20, 26)) - {int(example["prompt"][:2]) for example in final["after"]["examples"]}
    assert (best["step"], best["score"]) == (2, pytest.approx(sum(others) / 3, abs=0.011))
    assert (run / "best" / "model.safetensors").read_bytes() == (
        run / "checkpoint-2" / "model.safetensors"
    ).read_bytes()
