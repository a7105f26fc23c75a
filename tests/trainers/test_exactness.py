"""GRPO's trained weights against the float64 loop, and against stock TRL."""

from itertools import product
from statistics import mean

import pytest
import torch
import trl
from transformers import AutoModelForCausalLM

from tests.kit.exactness import TOLERANCE, assert_exact
from tests.kit.models import relative_error, save_tiny, tiny, tokenizer, weights, with_lora
from tests.kit.oracle import Spec
from tests.kit.scripted import BASE, Script, logged, make_trainer, numbered, scripted_reward

SWITCHES = list(product(["sequence", "token", "constant", "prompt"], ["keep", "drop", "refill"], ["loss", "reward"]))
FOUR_PARTS = {"parts": 4, "prompts": 16, "steps": 6}
PRESETS = {
    "grpo": Spec(aggregation="sequence", beta=0.04, bias_correction=False),
    "dapo": Spec(zero_variance="refill", high=0.28, overlong=1, **FOUR_PARTS),
    "dr_grpo": Spec(aggregation="constant", scale="none"),
    "gspo": Spec(aggregation="sequence", sequence_ratio=True, low=3e-4, high=4e-4, **FOUR_PARTS),
    "cispo": Spec(zero_variance="refill", cispo=True, high=5, **FOUR_PARTS),
    "rloo": Spec(aggregation="constant", placement="reward", beta=0.05, advantage="leave_one_out", scale="none"),
    "reinforce_pp": Spec(placement="reward", beta=0.01, advantage="batch"),
}
TWO_BY_TWO = {"steps_per_generation": 4, "num_iterations": 2, "max_steps": 6, "beta": 0.1}
TWO_BY_TWO_SPEC = {"parts": 2, "prompts": 8, "passes": 2, "steps": 6, "beta": 0.1}


@pytest.mark.parametrize("kind", ["llama", "gpt2"])
@pytest.mark.parametrize(("aggregation", "flat", "placement"), SWITCHES)
def test_every_combination_of_the_switches(tmp_path, kind, aggregation, flat, placement):
    spec = Spec(aggregation, flat, placement, beta=0.1)
    settings = {"loss_aggregation": aggregation, "zero_variance": flat, "kl_placement": placement}
    assert_exact(tmp_path, tiny(kind), spec, beta=0.1, **settings)


@pytest.mark.parametrize("kind", ["llama", "gpt2"])
@pytest.mark.parametrize("name", PRESETS)
def test_every_preset(tmp_path, kind, name):
    assert_exact(tmp_path, tiny(kind), PRESETS[name], algorithm=name, max_steps=PRESETS[name].steps)


@pytest.mark.parametrize("aggregation", ["sequence", "token", "constant"])
@pytest.mark.parametrize("size", [1, 4, 12])
def test_the_micro_batch_size_changes_nothing(tmp_path, aggregation, size):
    layout = {"per_device_train_batch_size": size, "gradient_accumulation_steps": 12 // size}
    spec = Spec(aggregation, "drop", **TWO_BY_TWO_SPEC)
    settings = TWO_BY_TWO | layout | {"steps_per_generation": 24 // size}
    trainer = assert_exact(tmp_path, tiny(), spec, loss_aggregation=aggregation, zero_variance="drop", **settings)
    assert max(logged(trainer, "clip_ratio/region_mean")) > 0


@pytest.mark.parametrize(
    ("settings", "spec"),
    [
        ({"kl_estimator": "k2"}, {"estimator": "k2"}),
        ({"use_bias_correction_kl": False}, {"bias_correction": False}),
        ({"kl_target": 0.01, "kl_horizon": 6}, {"kl_target": 0.01, "kl_horizon": 6}),
        ({"scale_rewards": "batch"}, {"scale": "batch"}),
        ({"advantage": "leave_one_out"}, {"advantage": "leave_one_out"}),
        ({"advantage": "batch", "gamma": 0.9}, {"advantage": "batch", "gamma": 0.9}),
        ({"surrogate": "cispo", "epsilon_high": 1.05}, {"cispo": True, "high": 1.05}),
        ({"delta": 1.1, "epsilon": 0.05}, {"delta": 1.1, "low": 0.05, "high": 0.05}),
        ({"entropy_coef": 0.3, "temperature": 0.7}, {"entropy": 0.3, "temperature": 0.7}),
        ({"overlong_buffer": 4, "missing_eos_penalty": 0.5}, {"overlong": 4, "eos_penalty": 0.5}),
        ({"mask_truncated_completions": True}, {"mask_truncated": True}),
        ({"max_grad_norm": 0.1}, {"max_norm": 0.1}),
        ({"fast_path": False}, {}),
        ({"activation_checkpointing": True}, {}),
        ({"pad_to_multiple_of": 16}, {}),
    ],
    ids=lambda value: ",".join(value),
)
def test_each_option_with_unscored_rows_and_an_env_mask(tmp_path, settings, spec):
    script = Script(unscored=True, env_mask=True)
    assert_exact(tmp_path, tiny(attention_dropout=0.3), Spec(**TWO_BY_TWO_SPEC | spec), script, **TWO_BY_TWO | settings)


@pytest.mark.parametrize(("flat", "advantage"), list(product(["keep", "drop", "refill"], ["group", "batch"])))
def test_an_env_mask_with_the_kl_in_the_reward(tmp_path, flat, advantage):
    spec = Spec("sequence", flat, "reward", beta=0.1, advantage=advantage, kl_target=0.01, kl_horizon=6)
    settings = {"zero_variance": flat, "advantage": advantage, "kl_target": 0.01, "kl_horizon": 6, "beta": 0.1}
    script = Script(unscored=True, env_mask=True)
    assert_exact(tmp_path, tiny(), spec, script, loss_aggregation="sequence", kl_placement="reward", **settings)


@pytest.mark.parametrize("advantage", ["group", "leave_one_out", "tests.kit.methods.centred"])
@pytest.mark.parametrize("scale", ["group", "batch"])
def test_on_flat_groups_the_kl_in_the_reward_moves_the_weights_in_proportion_to_beta(tmp_path, advantage, scale):
    reference = save_tiny(tmp_path / "reference", seed=7)
    settings = {"kl_placement": "reward", "ref_model_name_or_path": reference, "advantage": advantage, "max_steps": 1}
    settings |= {} if "." in advantage else {"scale_rewards": scale}

    def update(beta):
        trainer = make_trainer(tmp_path, tiny(), Script(flat=range(4), unscored=True), beta=beta, **settings)
        trainer.train()
        return torch.cat([(weights(trainer.model)[name] - start).flatten() for name, start in weights(tiny()).items()])

    small, large = update(0.01), update(1.0)
    assert large.norm() > 1e-2 and (100 * small - large).norm() < TOLERANCE * large.norm()


@pytest.mark.parametrize(
    ("settings", "spec"),
    [
        ({"advantage": "leave_one_out"}, {"advantage": "leave_one_out"}),
        ({"scale_rewards": "batch"}, {"scale": "batch"}),
        ({"advantage": "tests.kit.methods.centred"}, {"own_advantage": lambda own, group, _: own - mean(group)}),
        ({"mask_truncated_completions": True, "overlong_buffer": 4}, {"mask_truncated": True, "overlong": 4}),
    ],
    ids=lambda value: ",".join(value),
)
def test_the_kl_in_the_reward_is_outside_each_scale(tmp_path, settings, spec):
    spec = Spec(placement="reward", beta=0.5, **spec)
    assert_exact(tmp_path, tiny(), spec, Script(unscored=True), kl_placement="reward", beta=0.5, **settings)


@pytest.mark.parametrize("mode", ["token_truncate", "token_mask", "sequence_truncate", "sequence_mask"])
@pytest.mark.parametrize("passes", [1, 2])
def test_the_log_probs_of_a_rollout_func_are_corrected_for(tmp_path, mode, passes):
    spec, script = Spec(correction=mode, passes=passes), Script(logprobs=True, env_mask=True)
    trainer = assert_exact(tmp_path, tiny(), spec, script, vllm_importance_sampling_mode=mode, num_iterations=passes)
    assert 0 < max(logged(trainer, "sampling/frac_modified_importance_sampling_ratio")) < 1
    assert all(0 < share < 1 for share in logged(trainer, "sampling/effective_sample_size"))


def test_an_adapter_trains_on_against_itself_as_loaded(tmp_path):
    trainer = assert_exact(tmp_path, with_lora(tiny(), lora_dropout=0.1), Spec(**TWO_BY_TWO_SPEC), **TWO_BY_TWO)
    assert trainer.ref_model is None
    assert logged(trainer, "kl")[0] == 0


def test_reinforce_pp_with_groups_of_one(tmp_path):
    spec = Spec(placement="reward", beta=0.01, advantage="batch", group=1, prompts=12)
    trainer = assert_exact(tmp_path, tiny(), spec, algorithm="reinforce_pp", num_generations=1)
    assert logged(trainer, "frac_reward_zero_std") == []


@pytest.mark.parametrize(
    "settings",
    [
        {"loss_type": "grpo", "beta": 0.1},
        {"loss_type": "dapo", "num_iterations": 2, "epsilon": 0.02, "epsilon_high": 0.05, "shuffle_dataset": True},
        {"loss_type": "dr_grpo", "scale_rewards": "none", "beta": 0.1, "use_bias_correction_kl": False},
        {"loss_type": "cispo", "num_iterations": 2, "epsilon_high": 1.02},
        {"loss_type": "grpo", "importance_sampling_level": "sequence", "num_iterations": 2, "temperature": 0.8},
    ],
    ids=lambda settings: settings["loss_type"],
)
def test_settings_that_trl_shares_give_its_weights(tmp_path, tiny_llama, settings):
    script = Script(flat=())  # TRL's float32 gives a flat group an advantage that is not 0
    ours = make_trainer(tmp_path, tiny_llama, script, **settings)
    ours.train()
    args = trl.GRPOConfig(str(tmp_path), use_cpu=True, bf16=False, activation_checkpointing=False, **BASE | settings)
    theirs = trl.GRPOTrainer(tiny_llama, scripted_reward, args, numbered(), None, tokenizer(), rollout_func=script)
    theirs.train()
    start = weights(AutoModelForCausalLM.from_pretrained(tiny_llama))
    assert relative_error(weights(ours.model), weights(theirs.model), start) < TOLERANCE
