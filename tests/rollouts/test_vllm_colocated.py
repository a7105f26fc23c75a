"""A colocated vLLM: a stand-in engine behind TRL's real `VLLMGeneration`."""

import os
from types import SimpleNamespace

import pytest
import torch

from rlkit.policy.token_choice import Key, Request
from rlkit.rollouts.vllm import NEUTRAL, Row
from tests.kit import fake_vllm
from tests.kit.scripted import numbered
from tests.kit.vllm_runs import assert_draws_follow_the_seed, gaps, lora, through_trl, trainer_on

BFLOAT16 = {"model_init_kwargs": {"dtype": "bfloat16"}}


@pytest.fixture
def build(tmp_path, tiny_llama, monkeypatch):
    fake_vllm.install(monkeypatch)
    monkeypatch.setattr(os, "environ", os.environ.copy())  # TRL sets the ranks there
    return lambda **settings: trainer_on(tmp_path, tiny_llama, **settings)


@pytest.mark.parametrize("options", [{}, {"peft_config": None}, {"rollout_func": through_trl}])
def test_in_float32_the_engine_has_the_policy_after_every_update(build, options):
    trainer = build(options=options, temperature=0.7)
    trainer.train()
    assert len(gaps(trainer)) == 3 and max(gaps(trainer)) < 1e-4
    assert trainer.pipeline.vllm.pinned() is None


@pytest.mark.parametrize("sleeps", [False, True])
def test_an_update_too_small_for_a_merge_in_bfloat16_reaches_the_engine(build, sleeps):
    trainer = build(vllm_enable_sleep_mode=sleeps, **BFLOAT16)
    llm, layer = trainer.vllm_generation.llm, trainer.model.get_base_model().model.layers[0].mlp.up_proj
    layer.lora_B["default"].weight.data.fill_(1e-7)
    base, update = layer.base_layer.weight, layer.get_delta_weight("default")
    assert torch.equal((base + update).bfloat16(), base)
    with trainer.pipeline.sampler_awake():
        trainer.pipeline.sampler().sample([Request([5], 1, Key(0, False, 0, 0))])
        held = llm.adapters[max(llm.adapters)].model.layers[0].mlp.up_proj.weight
        assert update.abs().max() > 0 and not torch.equal(held, base.float())
        torch.testing.assert_close(held, base.float() + update, atol=1e-9, rtol=1e-7)


def test_a_rollout_func_samples_from_the_adapter_and_it_is_not_also_merged(build):
    trainer = build(options={"rollout_func": through_trl}, vllm_enable_sleep_mode=True, learning_rate=2.0, **BFLOAT16)
    trainer.train()
    assert len(gaps(trainer)) == 3 and max(gaps(trainer)) < 0.15


def test_an_adapter_that_vllm_cannot_hold_is_merged_with_a_warning(build, caplog):
    trainer = build(options={"peft_config": lora(use_dora=True)}, **BFLOAT16)
    assert "is not plain LoRA, so vLLM gets it merged in bfloat16" in caplog.text
    assert not trainer.vllm_generation.llm.enable_lora


def test_it_draws_from_the_runs_seed_and_step(build, tmp_path):
    assert_draws_follow_the_seed(build, tmp_path / "checkpoint-1")


def test_asleep_it_gets_the_weights_once_for_all_refill_rounds_and_once_for_all_held_out_batches(build):
    options = {"reward_funcs": lambda prompts, **_: [0.0] * len(prompts)}
    settings = {"zero_variance": "refill", "max_refill_rounds": 2, "max_steps": 2, "max_completion_length": 2}
    trainer = build(options=options, vllm_enable_sleep_mode=True, **settings)
    events = trainer.vllm_generation.llm.events
    events.clear()
    with pytest.warns(UserWarning, match="Refill did not find"):
        trainer.train()
    trainer.evaluate(numbered(36))
    assert events == ["weights", *["draw"] * 3, "sleep"] * 3


def test_processes_that_run_one_engine_give_it_the_same_rows_and_keep_their_own(build):
    engine, options = build().pipeline.vllm, NEUTRAL | {"max_tokens": 4}
    rows = [[Row([5], 10 * process + seed, options) for seed in range(process)] for process in range(4)]
    alone, sent = engine.complete(rows[3]), []

    def exchange(parcels):
        sent.extend(parcels)
        return [[], [], rows[2], rows[3]]

    engine.world = SimpleNamespace(index=3, size=4, exchange=exchange, wait=lambda: None)
    engine.generation.tensor_parallel_size = 2
    assert engine.complete(rows[3]) == alone and sent == [[], [], rows[3], rows[3]]
