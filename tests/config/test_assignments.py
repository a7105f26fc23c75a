"""A setting that is assigned, or given to `dataclasses.replace`, acts or is refused as in the constructor."""

import copy
import dataclasses
import pickle
import random
import re
from dataclasses import dataclass, fields
from types import SimpleNamespace

import pytest

from rlkit import GRPOConfig, GRPOTrainer, PPOConfig
from rlkit.common.errors import InputError
from rlkit.config.launch import check_world
from rlkit.config.presets import LOSS_TYPES, PRESETS
from rlkit.config.refusals import REFUSED
from rlkit.jobs.inspector import inspector
from rlkit.recipe.inputs import prepare
from rlkit.recipe.recipe import load_recipe
from rlkit.rollouts.types import Prompt
from tests.kit.commands import write_recipe
from tests.kit.models import relative_error, tiny, tokenizer, weights
from tests.kit.scripted import BASE, Script, make_trainer, numbered, scripted_reward

# Keys that others are worked out from, and those others. Several values are what a preset would have filled in.
LINKED = {
    "algorithm": [name for name in PRESETS if name != "ppo"],
    "loss_type": list(LOSS_TYPES),
    "loss_aggregation": ["token", "constant"],
    "surrogate": ["clip", "cispo"],
    "beta": [0.0, 0.05],
    "epsilon": [0.2, 0.1],
    "kl_placement": ["loss", "reward"],
    "kl_target": [1.0],
    "use_bias_correction_kl": [True, False],
    "num_iterations": [1, 2],
    "max_completion_length": [100, 512],
    "overlong_buffer": [0, 10],
    "per_device_train_batch_size": [8, 16],
    "gradient_accumulation_steps": [1, 2],
    "steps_per_generation": [1, 4],
    "generation_batch_size": [8, 64],
    "learning_rate": [1e-6, 1e-3],
    "eval_strategy": ["steps", "no"],
    "logging_steps": [5, 7],
    "metric_for_best_model": ["reward", "kl_loss"],
    "bf16": [True, False],
    "gradient_checkpointing": [True, False],
    "gradient_checkpointing_kwargs": [{"use_reentrant": True}, {"use_reentrant": False}],
    "scale_rewards": [False, "batch"],
}
OF_PPO = {"algorithm": ["ppo"], "kl_coef": [0.05, 0.2], "response_length": [53], "num_mini_batches": [2, 4]}
OF_PPO |= {"total_episodes": [100, 1000], "value_learning_rate": [1e-6, 0.1], "scale_rewards": ["group"]}
TWINS = [lambda args: args, copy.copy, copy.deepcopy, lambda args: pickle.loads(pickle.dumps(args))]


def outcome(make, *arguments, **named):
    try:
        args = make(*arguments, **named)
    except (ValueError, TypeError, AttributeError) as error:
        return repr(error)
    return args.to_dict() | {"precision": args.mixed_precision}


def assigned(args, changes):
    for key, value in changes.items():
        setattr(args, key, value)
    args.resolve()
    return args


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("kind", [GRPOConfig, PPOConfig])
def test_any_order_of_changes_gives_the_constructors_config(kind):
    rng, values, accepted = random.Random(0), LINKED | (OF_PPO if kind is PPOConfig else {}), 0
    for _ in range(150):
        first, later = ({key: rng.choice(values[key]) for key in rng.sample(list(values), 3)} for _ in range(2))
        if isinstance(outcome(kind, "out", use_cpu=True, **first), str):
            continue
        args, expected = kind("out", use_cpu=True, **first), outcome(kind, "out", use_cpu=True, **first | later)
        assert outcome(dataclasses.replace, rng.choice(TWINS)(args), **later) == expected, (first, later)
        assert outcome(assigned, rng.choice(TWINS)(args), later) == expected, (first, later)
        accepted += isinstance(expected, dict)
    assert accepted > 50


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("kind", [GRPOConfig, PPOConfig])
def test_every_field_can_be_assigned_and_its_none_is_off_or_refused_by_name(kind):
    plain = kind("out")
    for field in fields(kind):
        default = getattr(plain, field.name)
        others = (
            [not default] if isinstance(default, bool) else [default + 1] if isinstance(default, int | float) else []
        )
        for value in (None, *others):
            expected = outcome(kind, **{"output_dir": "out", field.name: value})
            assert outcome(assigned, copy.copy(plain), {field.name: value}) == expected, field.name
            if value is None and isinstance(expected, str):
                assert re.match(f"(Input|Value)Error.*`{field.name}", expected), expected


def test_a_run_takes_every_none_that_its_config_accepts(tmp_path):
    nones = {f.name: None for f in fields(GRPOConfig) if f.default is not None and f.name != "output_dir"}
    nones = {key: None for key in nones if isinstance(outcome(GRPOConfig, "out", **{key: None}), dict)}
    options = {"rollout_func": None, "reward_funcs": lambda completions, **_: list(map(len, completions))}
    trainer = make_trainer(tmp_path, tiny(), None, options | {"eval_dataset": numbered(2)}, **nones)
    assert trainer.train().global_step == 3 and trainer.evaluate()["eval_reward"] > 0
    assert (trainer.args.top_p, trainer.args.top_k, trainer.args.report_to) == (1, 0, [])


def build(args):
    return GRPOTrainer(tiny(), scripted_reward, args, numbered(), None, tokenizer(), rollout_func=Script())


def trained(args):
    trainer = build(args)
    trainer.train()
    return weights(trainer.model)


@pytest.mark.parametrize(
    ("key", "value"),
    [("loss_type", "dr_grpo"), ("algorithm", "rloo"), ("gradient_accumulation_steps", 1), ("bf16", True)],
)
def test_one_config_trains_as_given_and_then_as_assigned(tmp_path, key, value):
    args, start = GRPOConfig(str(tmp_path), use_cpu=True, **BASE), weights(tiny())
    before = trained(args)
    assert relative_error(trained(args), before, start) == 0
    setattr(args, key, value)
    after = trained(args)
    assert relative_error(after, trained(GRPOConfig(str(tmp_path), use_cpu=True, **BASE | {key: value})), start) == 0
    assert relative_error(after, before, start) > 1e-3


def test_the_trainer_refuses_an_assignment_and_takes_the_config_once_that_is_undone(tmp_path):
    args = GRPOConfig(str(tmp_path), **BASE)
    args.top_entropy_quantile, args.algorithm = 0.2, "rloo"
    with pytest.raises(InputError, match=f"`top_entropy_quantile: 0.2`.*{REFUSED['top_entropy_quantile']}"):
        build(args)
    args.top_entropy_quantile = 1.0
    assert build(args).beta == 0.05


def test_a_pickled_config_finds_its_own_function_again(tmp_path):
    (tmp_path / "mine.py").write_text("def centred(rewards):\n    return rewards - rewards.mean(dim=1, keepdim=True)\n")
    args = GRPOConfig(str(tmp_path), advantage=f"{tmp_path}/mine.py:centred", **BASE)
    expected = trained(GRPOConfig(str(tmp_path), scale_rewards="none", **BASE))
    assert relative_error(trained(pickle.loads(pickle.dumps(args))), expected, weights(tiny())) < 1e-5


@pytest.mark.parametrize(
    ("deepspeed", "settings", "message"),
    [
        ({"zero_optimization": {"stage": 0}}, {}, "stage 0"),
        ({"bf16": {"bf16_master_weights_and_grads": True}}, {}, "`bf16_master_weights_and_grads`"),
        ({"zero_optimization": {"stage": 2}}, {"sync_ref_model": True, "ref_model_mixup_alpha": 0.1}, "mixup_alpha"),
    ],
)
def test_deepspeed_settings_that_round_steps_away_are_refused(deepspeed, settings, message):
    args = GRPOConfig("out", use_cpu=True, bf16=True)
    stage = deepspeed.get("zero_optimization", {"stage": 1})["stage"]
    vars(args).update(settings, deepspeed_plugin=SimpleNamespace(deepspeed_config=deepspeed, zero_stage=stage))
    with pytest.raises(InputError, match=message):
        check_world(args)


def test_a_misspelt_name_is_refused_and_a_subclass_keeps_what_is_its_own():
    @dataclass
    class Mine(GRPOConfig):
        factor: int = 2

        def __post_init__(self):
            super().__post_init__()
            self.learning_rate *= self.factor
            self.cache, self.seeds = {}, [1]

    args = Mine("out", learning_rate=1.0, factor=3)
    args.report_to.append("tensorboard")
    assigned(args, {"algorithm": "grpo"})
    assert (args.learning_rate, args.beta, args.report_to) == (3, 0.04, ["tensorboard"])
    assert args.seeds == [1]
    for config in (args, GRPOConfig("out")):
        with pytest.raises(InputError, match=r"no setting `learing_rate`\. Did you mean `learning_rate`"):
            config.learing_rate = 1.0
    with pytest.raises(InputError, match="no setting `vf_coef`"):
        GRPOConfig("out").vf_coef = 1.0


def test_the_doctor_takes_a_recipe_whose_settings_need_evaluation(tmp_path, tiny_llama):
    settings = {"eval_steps": 2, "save_steps": 2, "load_best_model_at_end": True}
    recipe = write_recipe(tmp_path, tiny_llama, lr_scheduler_type="reduce_lr_on_plateau", **settings)
    assert inspector(prepare(load_recipe(recipe))).source().draw([Prompt(0, 0, {"prompt": "1"})], 2)[0].outcomes
