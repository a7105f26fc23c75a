"""reasoning-gym's tasks, with the real library."""

import json
import os
import subprocess
import sys

import pytest

from rlkit.common.errors import InputError
from rlkit.recipe.inputs import prepare
from rlkit.recipe.recipe import load_recipe
from rlkit.rewards.gym import Gym
from tests.kit.commands import lines, rlkit, write_recipe

NO_FILES = dict.fromkeys(["dataset_name", "eval_dataset_name"])


def recipe(folder, model, task, rewards=("reasoning_gym", "accuracy"), **options):
    settings = {
        "task": f"reasoning_gym/{task}",
        "task_kwargs": {"size": 60} | options,
        "reward_funcs": rewards and list(rewards),
    }
    return write_recipe(folder, model, max_steps=1, **NO_FILES | settings)


def test_only_full_marks_are_accuracy_and_held_out_problems_are_new(tmp_path, tiny_llama):
    few = {"min_terms": 2, "max_terms": 2, "min_digits": 1, "max_digits": 1, "size": 400}  # so problems repeat
    prepared = prepare(load_recipe(recipe(tmp_path, tiny_llama, "chain_sum", **few)))
    train, held_out = prepared.prompts.train, prepared.prompts.heldout
    assert not {*train["prompt"]} & {*held_out["prompt"]} and len(held_out) == (len(train) + len(held_out)) // 5

    row = train[0]
    gold = str(eval(row["prompt"].rpartition(":")[2].strip(" =")))
    texts = [gold, f"so <answer>{gold}</answer>", f"#### {gold}", f"<think><answer>{gold}</answer>", f"{gold}0000", "x"]
    marks, right = (reward(texts, [row["reasoning_gym_problem"]] * len(texts)) for reward in prepared.rewards)
    assert marks[:4] == [1, 1, 1, 0] and right == [1, 1, 1, 0, float(int(gold) == 0), 0]


def test_a_tasks_own_scorer_gives_part_marks(tmp_path, tiny_llama):
    prepared = prepare(load_recipe(recipe(tmp_path, tiny_llama, "letter_counting")))
    row = prepared.prompts.train[0]
    text = row["solution"] + "x" * len(row["solution"])
    assert [reward([text], [row["reasoning_gym_problem"]]) for reward in prepared.rewards] == [[0.5], [0.0]]


def test_a_task_trains_with_its_own_scorer_by_default(tmp_path, tiny_llama):
    assert rlkit("train", recipe(tmp_path, tiny_llama, "chain_sum", rewards=None)) == 0
    assert "rewards/reasoning_gym/mean" in lines(tmp_path / "run" / "metrics.jsonl")[0]
    assert json.loads((tmp_path / "run" / "eval.json").read_text())["after"]["accuracy"] == 0


@pytest.mark.parametrize(
    ("task", "options", "message"),
    [("chain_sums", {}, "Did you mean `chain_sum`"), ("chain_sum", {"terms": 2}, "`task_kwargs` do not suit.*terms")],
)
def test_a_wrong_task_or_option_is_named(tmp_path, tiny_llama, task, options, message):
    with pytest.raises(InputError, match=message):
        prepare(load_recipe(recipe(tmp_path, tiny_llama, task, **options)))


def test_problems_do_not_depend_on_the_process_and_a_scorers_faults_are_contained(tmp_path, tiny_llama):
    script = "from rlkit.rewards.gym import Gym; print(Gym('isomorphic_strings', {'size': 30}).problems)"
    homes = [{"PYTHONHASHSEED": seed, "HF_ASSETS_CACHE": str(tmp_path / seed)} for seed in "12"]
    first, second = (subprocess.check_output([sys.executable, "-c", script], env=os.environ | home) for home in homes)
    assert first == second and b"question" in first

    [marks, _] = prepare(load_recipe(recipe(tmp_path, tiny_llama, "prime_factorization"))).rewards
    assert marks(["two \N{MULTIPLICATION SIGN} three"], [0]) == [0]
    with pytest.raises(InputError, match="full marks to nonsense"):
        prepare(load_recipe(recipe(tmp_path, tiny_llama, "game_of_life_halting", size=12)))


EVALUATING = ["countdown", "puzzle24", "n_queens", "binary_matrix", "spiral_matrix", "string_insertion"]
EVALUATING += ["simple_integration", "intermediate_integration", "polynomial_multiplication"]


@pytest.mark.parametrize("task", EVALUATING)
def test_a_scorer_that_evaluates_answers_runs_no_code_and_pays_right_ones(tmp_path, task):
    gym, marker = Gym(task, {"size": 3}), tmp_path / "marker"
    call = f"open({str(marker)!r}, 'w')"
    code = [call, f"1 + {call}", f"__import__('pathlib').Path({str(marker)!r}).touch()", f"[{call} for _ in 'a']"]
    code += [f"{name}({call!r})" for name in ("eval", "exec", "S", "sin", "sqrt")]
    assert max(gym.marks(text, 0) for text in code) <= 0.01 and not marker.exists()
    assert [gym.marks(f"<answer>{entry['answer']}</answer>", at) for at, entry in enumerate(gym.problems)] == [1] * 3
    if task in ("countdown", "puzzle24", "polynomial_multiplication"):
        assert gym.marks(f"({gym.problems[0]['answer']})", 0) == 1


def test_other_spellings_keep_their_marks_and_an_endless_sum_earns_nothing():
    integrals, spirals = Gym("simple_integration", {"size": 3}), Gym("spiral_matrix", {"size": 3})
    assert integrals.marks("9**9**9**9", 0) == 0
    assert integrals.marks(f"{integrals.problems[0]['answer']} + sqrt(2.5) * pi", 0) == 1
    assert spirals.marks(f"[{spirals.problems[0]['answer'].replace(' ', ', ')}]", 0) == 0.1
