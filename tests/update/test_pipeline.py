"""A policy and its pipeline work without a trainer, and give what a trainer gives."""

import pytest
import torch
import transformers
from transformers import AutoModelForCausalLM

import rlkit
from rlkit.config.specs import Specs
from rlkit.jobs.inspector import inspector
from rlkit.jobs.trainer_factory import build_trainer
from rlkit.policy.policy import Policy
from rlkit.recipe.inputs import prepare
from rlkit.recipe.recipe import load_recipe
from rlkit.rollouts.reward_set import RewardSet
from rlkit.rollouts.task import Task
from rlkit.rollouts.types import Prompt, trajectories_of
from rlkit.update.pipeline import Pipeline
from rlkit.update.preparation import prepare_rollout
from tests.kit import commands
from tests.kit.commands import write_recipe
from tests.kit.models import EOS

PROMPTS = [Prompt(number, number, {"prompt": f"{number}+1="}) for number in range(3)]


@pytest.fixture
def no_trainers(monkeypatch):
    monkeypatch.setattr(transformers.Trainer, "__init__", lambda *_, **__: pytest.fail("A trainer was built."))


def test_a_policy_samples_and_scores_on_its_own(tmp_path, tiny_llama, no_trainers):
    specs = Specs.of(rlkit.GRPOConfig(str(tmp_path), beta=0.1, max_completion_length=5, num_generations=4))
    task = Task(RewardSet(specs.rewards, [lambda completions, **_: [*map(len, completions)]], (), ()))
    pipeline = Pipeline(Policy.load(tiny_llama, specs.model), task, specs, [EOS])
    groups = pipeline.source().draw(PROMPTS, 4)
    rollout, _ = prepare_rollout(groups, pipeline.objective(0.1), pipeline.passes())

    plain = AutoModelForCausalLM.from_pretrained(tiny_llama)
    for number, row in enumerate(trajectories_of(groups)):
        logits = plain(torch.tensor([[*row.prompt_ids, *row.tokens]])).logits[0, len(row.prompt_ids) - 1 : -1]
        expected = logits.log_softmax(-1)[range(len(row.tokens)), row.tokens.tolist()].tolist()
        assert row.sampler_logp.tolist() == pytest.approx(expected, abs=1e-5)
        assert rollout.own[number].ref.tolist() == pytest.approx(expected, abs=1e-5)


@pytest.mark.parametrize("settings", [{}, {"use_peft": True, "use_chat_template": True, "temperature": 0.7}])
def test_it_draws_the_groups_that_a_trainer_draws(tmp_path, tiny_llama, settings):
    def drawn(pipeline_of):
        prepared = prepare(load_recipe(write_recipe(tmp_path, tiny_llama, **settings)))
        prompts = [Prompt(n, n, prepared.prompts.train[n]) for n in range(3)]
        return [row.tokens.tolist() for row in trajectories_of(pipeline_of(prepared).source().draw(prompts, 4))]

    assert drawn(inspector) == drawn(lambda prepared: build_trainer(prepared).pipeline)


def test_the_commands_that_only_look_at_a_model_build_no_trainer(tmp_path, tiny_llama, request):
    recipe, sweep = write_recipe(tmp_path, tiny_llama, use_peft=True, max_steps=1), tmp_path / "sweep.yaml"
    sweep.write_text(
        f"base: {recipe}\noutput_dir: {tmp_path / 'sweep'}\nseeds: 2\narms: {{a: {{}}, b: {{beta: 0.1}}}}\n"
    )
    assert commands.rlkit("train", recipe) == 0
    request.getfixturevalue("no_trainers")
    assert commands.rlkit("eval", tmp_path / "run") == commands.rlkit("export", tmp_path / "run", tmp_path / "out") == 0
    assert commands.rlkit("doctor", recipe) in (0, 1) and commands.rlkit("sweep", sweep, "--gradients") == 0


def test_a_rollout_func_gets_a_stand_in_with_the_trainers_settings(tmp_path, tiny_llama):
    code = """
def digits(score, **_):
    return score

def play(prompts, trainer):
    score = trainer.temperature + trainer.num_generations + trainer.generation_config.max_new_tokens
    rows = {"prompt_ids": [5], "completion_ids": [trainer.processing_class.eos_token_id], "score": score}
    return {name: [value] * len(prompts) for name, value in rows.items()} | {"logprobs": None}

def asks_too_much(prompts, trainer):
    return trainer.optimizer
"""

    def draw(name):
        recipe = write_recipe(tmp_path, tiny_llama, code, rollout_func=f"mine.py:{name}", temperature=0.5)
        return inspector(prepare(load_recipe(recipe))).source().draw(PROMPTS, 2)

    assert draw("play")[0].outcomes[0].reward == 0.5 + 2 + 6
    with pytest.raises(AttributeError, match="stand-in for the trainer, which has no `optimizer`"):
        draw("asks_too_much")
