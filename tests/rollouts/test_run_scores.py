"""What a run makes of its scores: which are right, which prompts are solved, and whether there are any."""

import math

import numpy as np
import pytest

from rlkit.common.errors import InputError, RewardError
from rlkit.rollouts import reward_set as rewards
from rlkit.rollouts.group_metrics import is_right
from tests.kit.commands import command, rlkit, run, write_recipe
from tests.kit.models import tiny
from tests.kit.scripted import logged, make_trainer, numbered


def trainer_for(folder, funcs, steps=None, **settings):
    options = {"reward_funcs": funcs, "step_reward_funcs": steps, "eval_dataset": numbered(12)}
    return make_trainer(folder, tiny(), None, options, **settings)


def repeating(*scores):
    def marks(completions, **_):
        return [scores[row % len(scores)] for row in range(len(completions))]

    return marks


def test_full_marks_are_right_up_to_rounding(tmp_path):
    sums = [float(np.cumsum(np.full(parts, 1 / parts, kind))[-1]) for parts in (10, 100) for kind in ("f4", "f8")]
    assert min(sums) < 1 and [is_right(score) for score in [*sums, 0.99999]] == [1, 1, 1, 1, 0]
    trainer = trainer_for(tmp_path, repeating(0.9999999999999999), success_reward="marks", skip_solved=1, max_steps=1)
    trainer.train()
    assert logged(trainer, "groups/all_right") == [1] and logged(trainer, "solved_prompts") == [4]


def test_skip_solved_is_refused_where_scores_run_above_1_unless_it_does_too(tmp_path):
    with pytest.raises(RewardError, match=r"`skip_solved: 0.9`.* gave 8"):
        trainer_for(tmp_path, repeating(0, 0, 8), skip_solved=0.9).train()
    trainer = trainer_for(tmp_path, repeating(0, 0, 8, 9, 9, 10), skip_solved=9, max_steps=1)
    trainer.train()
    assert trainer.stream.solved == {1, 3}


def test_skip_solved_does_not_read_a_sum_that_part_of_the_rewards_can_reach(tmp_path):
    funcs = [repeating(0), repeating(1)]
    with pytest.raises(InputError, match=r"`skip_solved: 0.9`.*sum of 2 rewards.*`success_reward`"):
        trainer_for(tmp_path, funcs, skip_solved=0.9)
    for settings in ({"success_reward": "marks"}, {"reward_weights": [0.8, 0.2]}):
        trainer = trainer_for(tmp_path, funcs, skip_solved=0.9, max_steps=1, **settings)
        trainer.train()
        assert trainer.stream.solved == set()


def no_steps(steps, **_):
    return [None] * len(steps)


@pytest.mark.parametrize(
    ("funcs", "steps", "message"),
    [
        (repeating(None), None, "`marks` has returned None"),
        ([repeating(None), repeating(math.nan)], no_steps, "`marks_2` has returned .*NaN.*`no_steps`"),
        (None, no_steps, "`no_steps` has returned None"),
    ],
)
def test_a_short_run_without_any_score_fails_also_when_it_is_resumed(tmp_path, funcs, steps, message):
    for resume in (None, tmp_path / "checkpoint-1"):
        trainer = trainer_for(tmp_path, funcs, steps, max_steps=1, save_strategy="no" if resume else "steps")
        with pytest.raises(RewardError, match=f"nothing to learn from.*{message}"):
            trainer.train(resume)


def test_a_reward_of_weight_0_keeps_no_run_going(tmp_path):
    trainer = trainer_for(tmp_path, [repeating(None), repeating(0, 1)], reward_weights=[1, 0], max_steps=1)
    with pytest.raises(RewardError, match=r"nothing to learn from.*`marks_2` has the weight 0"):
        trainer.train()


def test_a_long_run_without_any_score_stops_early(tmp_path, monkeypatch):
    monkeypatch.setattr(rewards, "UNSCORED_PROMPTS", 12)
    trainer = trainer_for(tmp_path, repeating(None), max_steps=9)
    with pytest.raises(RewardError, match="12 prompts"):
        trainer.train()
    assert trainer.state.global_step == 2


@pytest.mark.parametrize("nothing", [None, math.nan])
def test_one_scored_row_keeps_a_run_going_also_after_a_resume(tmp_path, nothing):
    def rare(prompts, **_):
        return [1.0 if prompt == "13" else nothing for prompt in prompts]

    for resume in (None, tmp_path / "checkpoint-4"):
        trainer = trainer_for(tmp_path, rare, max_steps=5, save_strategy="no" if resume else "steps", save_steps=4)
        trainer.train(resume)
        assert trainer.state.global_step == 5


@pytest.mark.parametrize("verb", ["check", "train"])
def test_golds_that_cannot_be_scored_are_refused_before_training(tmp_path, tiny_llama, capsys, verb):
    recipe = write_recipe(tmp_path, tiny_llama, reward_funcs=["accuracy"])
    (tmp_path / "train.jsonl").write_text("".join(f'{{"prompt": "a{n}", "solution": "???"}}\n' for n in range(16)))
    assert rlkit(verb, recipe) == 2 and "cannot read 16 of the 16" in capsys.readouterr().err


@pytest.mark.parametrize(("scoring_rank", "fails"), [("1", False), ("none", True)])
def test_two_processes_stop_together_and_only_if_neither_has_a_score(tmp_path, tiny_llama, scoring_rank, fails):
    code = f"""
import os
def partial(completions, **_):
    return [len(text) if os.environ["RANK"] == {scoring_rank!r} else float("nan") for text in completions]
"""
    settings = {"reward_funcs": ["mine.py:partial"], "max_steps": 5, "eval_dataset_name": None}
    recipe = write_recipe(tmp_path, tiny_llama, code, per_device_train_batch_size=8, **settings)
    done = run(command("train", recipe, "--use_cpu", config="two_cpus"), check=False)
    assert (bool(done.returncode), "nothing to learn from" in done.stdout) == (fails, fails)
