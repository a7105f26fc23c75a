"""PPO's policy and critic against the float64 loop, and the critic's life cycle."""

import pytest
import torch
from peft import AutoPeftModelForSequenceClassification, LoraConfig
from transformers import AutoModelForSequenceClassification

from rlkit import PPOConfig, PPOTrainer
from rlkit.common.errors import InputError
from tests.kit import oracle
from tests.kit.exactness import TOLERANCE, assert_exact
from tests.kit.models import relative_error, save_tiny, tiny, weights, with_lora
from tests.kit.oracle import Spec
from tests.kit.scripted import Script, logged, make_trainer, numbered

PPO = {"algorithm": "ppo", "max_steps": 6, "value_learning_rate": 0.2}
PPO_SPEC = {"advantage": "gae", "placement": "reward", "beta": 0.05, "passes": 4, "steps": 6, "value_rate": 0.2}


def critic(kind="llama", **changes):
    return tiny(kind, seed=5, auto=AutoModelForSequenceClassification, **{"num_labels": 1} | changes)


@pytest.mark.parametrize("placement", ["loss", "reward"])
@pytest.mark.parametrize("flat", ["keep", "drop", "refill"])
@pytest.mark.parametrize("aggregation", ["sequence", "token", "constant"])
def test_every_combination_of_the_switches(tmp_path, aggregation, flat, placement):
    spec = Spec(**PPO_SPEC | {"aggregation": aggregation, "zero_variance": flat, "placement": placement})
    switches = {"loss_aggregation": aggregation, "zero_variance": flat, "kl_placement": placement}
    assert_exact(tmp_path, tiny(), spec, critic=critic(), **PPO | switches)


@pytest.mark.parametrize("kind", ["llama", "gpt2"])
@pytest.mark.parametrize(
    ("settings", "spec"),
    [
        ({"num_generations": 1, "gamma": 0.9, "lam": 0.8}, {"group": 1, "prompts": 12, "gamma": 0.9, "lam": 0.8}),
        ({"num_mini_batches": 3, "num_ppo_epochs": 2, "max_steps": 8}, {"parts": 3, "passes": 2, "steps": 8}),
        ({"max_grad_norm": 0.05, "entropy_coef": 0.1}, {"max_norm": 0.05, "entropy": 0.1}),
        ({"value_warmup_steps": 2, "vf_coef": 0.5}, {"warmup": 2, "vf_coef": 0.5}),
        ({"cliprange_value": 0.01, "activation_checkpointing": True}, {"value_clip": 0.01}),
        (
            {"kl_target": 0.001, "kl_horizon": 6, "num_iterations": 2},
            {"kl_target": 0.001, "kl_horizon": 6, "passes": 2},
        ),
    ],
    ids=lambda value: ",".join(value),
)
def test_each_option_with_unscored_rows_and_an_env_mask(tmp_path, kind, settings, spec):
    script = Script(unscored=True, env_mask=True)
    assert_exact(tmp_path, tiny(kind), Spec(**PPO_SPEC | spec), script, critic(kind), **PPO | settings)


@pytest.mark.parametrize("lora", [False, True])
def test_the_critic_starts_as_the_policy_with_a_head_of_zeros(tmp_path, lora):
    def wrapped(model, task):
        return with_lora(model, task) if lora else model

    policy, start = wrapped(tiny(), "CAUSAL_LM"), critic()
    start.score.weight.data.zero_()
    start = wrapped(start, "SEQ_CLS")
    start.load_state_dict(policy.state_dict(), strict=False)
    expected = oracle.train(Spec(**PPO_SPEC), Script(), policy, start)[1]
    trainer = make_trainer(tmp_path, policy, **PPO)
    trainer.train()
    assert relative_error(weights(trainer.value_model), weights(expected), weights(start)) < TOLERANCE


def test_with_lora_the_critic_is_an_adapter_and_a_head_on_the_policys_own_weights(tmp_path, tiny_llama):
    trainer = make_trainer(tmp_path, tiny_llama, None, {"peft_config": LoraConfig(target_modules="all-linear")}, **PPO)
    policys = {parameter.data_ptr() for parameter in trainer.model.parameters()}
    own = [name for name, parameter in trainer.value_model.named_parameters() if parameter.data_ptr() not in policys]
    assert own and all("lora_" in name or "score" in name for name in own)
    trainer.train()
    trainer.save_model()
    loaded = AutoPeftModelForSequenceClassification.from_pretrained(tmp_path / "critic", num_labels=1)
    row = {"prompt_ids": [5, 6], "completion_ids": [7, 8], "live": [0, 1]}
    assert oracle.values_of(loaded, row).abs().min() > 0
    torch.testing.assert_close(oracle.values_of(loaded, row), oracle.values_of(trainer.value_model, row))
    again = make_trainer(tmp_path, tiny_llama, None, {"value_model": str(tmp_path / "critic")}, **PPO)
    torch.testing.assert_close(oracle.values_of(again.value_model, row), oracle.values_of(loaded, row))


def test_the_head_of_a_16_bit_critic_takes_small_steps(tmp_path):
    options = {"value_model": critic().bfloat16(), "peft_config": LoraConfig()}
    settings = {"bf16": True, "optim": "adamw_torch", "value_learning_rate": 3e-6}
    trainer = make_trainer(tmp_path, tiny().bfloat16(), None, options, **PPO | settings)
    trainer.train()
    head = weights(trainer.value_model)["base_model.model.score.modules_to_save.default.weight"]
    assert (head != critic().score.weight.bfloat16()).all()


def test_during_warm_up_not_even_weight_decay_moves_the_policy(tmp_path):
    settings = {"value_warmup_steps": 6, "optim": "adamw_torch", "weight_decay": 0.5, "value_learning_rate": 0.01}
    trainer = make_trainer(tmp_path, tiny(), **PPO | settings)
    trainer.train()
    assert all(torch.equal(value, weights(tiny())[name]) for name, value in weights(trainer.model).items())
    assert logged(trainer, "value/loss")[3] < logged(trainer, "value/loss")[0]


def test_the_critic_follows_the_schedule_of_an_optimizer_that_the_user_made(tmp_path):
    model = tiny()
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01, betas=(0.5, 0.6))
    schedule = torch.optim.lr_scheduler.StepLR(optimizer, 2, 0.5)
    trainer = make_trainer(tmp_path, model, None, {"optimizers": (optimizer, schedule)}, **PPO)
    trainer.train()
    group = trainer.critic.optimizer.param_groups[0]
    assert (group["betas"], group["lr"]) == ((0.5, 0.6), pytest.approx(0.2 / 4))


def test_a_resume_inside_a_rollout_brings_back_the_critic_its_optimizer_and_beta(tmp_path):
    settings = PPO | {"optim": "adamw_torch", "learning_rate": 0.01, "kl_target": 0.001, "max_steps": 14}
    settings |= {"save_strategy": "steps", "save_steps": 6, "lr_scheduler_type": "linear", "value_learning_rate": 0.01}
    whole, resumed = (make_trainer(tmp_path / name, tiny(), **settings) for name in ("whole", "resumed"))
    whole.train()
    resumed.train(tmp_path / "whole" / "checkpoint-6")
    assert logged(resumed, "beta") == logged(whole, "beta") and len(set(logged(whole, "beta"))) == 4
    for first, second in ((whole.model, resumed.model), (whole.value_model, resumed.value_model)):
        assert all(torch.equal(value, weights(second)[name]) for name, value in weights(first).items())


def test_trl_1_12s_names_and_a_critic_that_starts_from_the_reward_model(tmp_path, tiny_llama):
    reward = save_tiny(tmp_path / "reward", seed=5, auto=AutoModelForSequenceClassification, num_labels=1)
    old = {"kl_coef": 0.03, "cliprange": 0.1, "num_ppo_epochs": 2, "num_mini_batches": 2, "total_episodes": 20}
    paths = {"sft_model_path": tiny_llama, "reward_model_path": reward, "stop_token": "eos", "response_length": 5}
    args = PPOConfig(str(tmp_path), num_generations=1, learning_rate=0.01, save_strategy="no", **old, **paths)
    assert (args.beta, args.epsilon, args.max_completion_length) == (0.03, 0.1, 5)
    assert (args.generation_batch_size, args.updates_per_rollout, args.max_steps) == (8, 4, 12)
    trainer = PPOTrainer(args=args, train_dataset=numbered(), value_model=reward)
    assert torch.equal(trainer.value_model.score.weight, critic().score.weight)
    trainer.train()
    assert torch.equal(trainer.rewards.funcs["reward"].model.score.weight, critic().score.weight)
    assert not torch.equal(trainer.value_model.score.weight, critic().score.weight)


@pytest.mark.parametrize(("changes", "message"), [({"vocab_size": 99}, "vocabulary"), ({"num_labels": 2}, "one label")])
def test_a_value_model_that_cannot_be_one_is_refused(tmp_path, changes, message):
    with pytest.raises(InputError, match=message):
        make_trainer(tmp_path, tiny(), None, {"value_model": critic(**changes)}, **PPO)
