"""The samplers behind one interface. vLLM's server and engine are stand-ins, behind TRL's real `VLLMGeneration`."""

import os
from types import SimpleNamespace
from unittest.mock import MagicMock

import numpy as np
import pytest
import torch
import trl
from trl.generation import vllm_generation
from trl.generation.vllm_generation import VLLMGeneration

from rlkit.jobs.inspector import inspector
from rlkit.jobs.trainer_factory import build_trainer
from rlkit.policy.token_choice import Key, Request
from rlkit.recipe import inputs
from rlkit.recipe.recipe import load_recipe
from rlkit.rollouts.types import Prompt
from tests.kit import oracle
from tests.kit.commands import write_recipe
from tests.kit.models import EOS, tiny
from tests.kit.scripted import LIMIT, logged, make_trainer, numbered


def accuracy(completions, **_):
    return [float(len(completion) % 2) for completion in completions]


def trainer_with(folder, **settings):
    return make_trainer(folder, tiny(), None, {"rollout_func": None, "reward_funcs": accuracy}, **settings)


def test_a_second_turn_on_fewer_rows_with_what_is_left_of_their_budgets(tmp_path):
    sampler = trainer_with(tmp_path).pipeline.sampler()
    first = sampler.sample([Request([5, 6], 3, Key(0, False, 0, member)) for member in range(4)])
    requests = [
        Request([5, 6, *first[row].tokens, 9], left, Key(0, False, 0, row, 1)) for row, left in ((1, 2), (3, 5))
    ]
    second = sampler.sample(requests)
    assert [len(sample.tokens) for sample in second] == [2, 5]
    for request, sample in zip(requests, second, strict=True):
        row = {"prompt_ids": request.ids, "completion_ids": sample.tokens.tolist(), "live": range(request.budget)}
        assert sample.logp == pytest.approx(oracle.log_probs(tiny(), row, 1.0)[0].tolist(), abs=1e-5)
    assert sampler.sample([]) == []


@pytest.fixture
def server(monkeypatch):
    """Answers each prompt `n` times with its own last token, once more each time. It records what it is asked."""
    calls = []

    def generate(prompts, n, max_tokens, **settings):
        calls.append({"prompts": prompts, "n": n, "max_tokens": max_tokens, **settings})
        ids = [([prompt[-1]] * (copy + 1) + [EOS])[:max_tokens] for prompt in prompts for copy in range(n)]
        return {"prompt_ids": prompts, "completion_ids": ids, "logprobs": [[[-3.0]] * len(row) for row in ids]}

    client = SimpleNamespace(
        generate=generate,
        update_named_params=lambda _, tensors: calls.append("weights"),
        reset_prefix_cache=lambda: None,
        get_server_info=lambda: {"model_config": {"logprobs_mode": "processed_logprobs"}},
    )
    monkeypatch.setattr(VLLMGeneration, "_init_vllm", lambda self: setattr(self, "vllm_client", client))
    monkeypatch.setattr(trl.trainer.grpo_trainer, "is_vllm_available", lambda **_: False)
    return calls


def test_vllm_gets_each_prompt_once_and_new_weights_once_a_step(tmp_path, server):
    trainer = trainer_with(tmp_path, use_vllm=True, vllm_mode="server", temperature=0.7, stop_token_id=9, max_steps=2)
    trainer.train()
    assert [call if call == "weights" else (len(call["prompts"]), call["n"]) for call in server] == [
        "weights",
        (4, 3),
    ] * 2
    assert (server[1]["temperature"], server[1]["max_tokens"]) == (0.7, LIMIT)
    assert server[1]["generation_kwargs"]["stop_token_ids"] == [EOS, 9]
    assert logged(trainer, "completions/mean_length") == [3, 3]
    assert min(logged(trainer, "sampling/sampling_logp_difference/mean")) > 0

    server.clear()
    evaluation = trainer.evaluate_prompts(numbered(2))
    assert [call if call == "weights" else call["n"] for call in server] == ["weights", 1]
    assert all(group.trajectories[0].exact for group in evaluation.greedy)


def test_a_pipeline_without_a_trainer_asks_vllm_as_a_trainer_does(tmp_path, tiny_llama, server, monkeypatch):
    monkeypatch.setattr(inputs, "missing_packages", lambda recipe: [])
    settings = {"use_vllm": True, "vllm_mode": "server", "temperature": 0.7, "stop_token_id": 9}
    for pipeline_of in (inspector, lambda prepared: build_trainer(prepared).pipeline):
        pipeline = pipeline_of(inputs.prepare(load_recipe(write_recipe(tmp_path, tiny_llama, **settings))))
        pipeline.source().draw([Prompt(0, 0, {"prompt": "1"})], 4)
    assert server[:2] == server[2:] and server[1]["temperature"] == 0.7


def test_vllm_takes_uneven_requests_with_their_own_budgets(tmp_path, server):
    sampler = trainer_with(tmp_path, use_vllm=True, vllm_mode="server").pipeline.sampler()
    key = Key(0, False, 0, 0)
    samples = sampler.sample([Request(np.array([5]), 2, key), Request([5], 1, key), Request([6, 7], 4, key)])
    assert [sample.tokens.tolist() for sample in samples] == [[5, EOS], [5], [7, EOS]]
    assert [sample.logp.tolist() for sample in samples] == [[-3, -3], [-3], [-3, -3]]


@pytest.fixture
def engine(monkeypatch):
    """Like a colocated vLLM, it seeds the global generators when it starts, and draws from them."""
    events = []

    class LLM:
        def __init__(self, seed, **_):
            torch.manual_seed(seed)
            self.llm_engine = MagicMock()
            self.has = {"weights", "kv_cache"}

        def reset_prefix_cache(self):
            assert "weights" in self.has
            events.append("weights")

        def sleep(self, level):
            self.has.clear()
            events.append("sleep")

        def wake_up(self, tags):
            assert not self.has & {*tags}
            self.has |= {*tags}

        def generate(self, prompts, sampling_params, use_tqdm):
            assert len(self.has) == 2 and "seed" not in sampling_params
            rows = torch.randint(4, 40, (len(prompts), 4)).tolist()
            events.append(rows)
            logps = [{0: SimpleNamespace(rank=1, logprob=-3.0)}] * 4
            outputs = [[SimpleNamespace(token_ids=ids, logprobs=logps)] for ids in rows]
            return [SimpleNamespace(prompt_token_ids=[], outputs=output) for output in outputs]

    for name, value in {"LLM": LLM, "SamplingParams": dict, "is_vllm_available": lambda **_: True}.items():
        monkeypatch.setattr(vllm_generation, name, value, raising=False)
    monkeypatch.setattr(os, "environ", os.environ.copy())  # TRL sets the ranks there
    return events


def test_colocated_vllm_draws_from_the_runs_seed_and_step(tmp_path, engine):
    def drawn(resume=None, **settings):
        engine.clear()
        trainer_with(tmp_path, use_vllm=True, max_steps=2, **settings).train(resume)
        return [event for event in engine if isinstance(event, list)]

    first, second = drawn(seed=1, save_strategy="steps", save_steps=1)
    assert first != second and len({*map(tuple, first)}) == len(first)
    assert drawn(seed=1) == [first, second]
    assert drawn(seed=1, resume=tmp_path / "checkpoint-1") == [second]
    assert not {*map(str, drawn(seed=2))} & {str(first), str(second)}


def test_sleeping_vllm_gets_the_weights_once_for_all_refill_rounds_and_once_for_all_held_out_batches(tmp_path, engine):
    options = {"rollout_func": None, "reward_funcs": lambda prompts, **_: [0.0] * len(prompts)}
    settings = {"zero_variance": "refill", "max_refill_rounds": 2, "max_steps": 2}
    trainer = make_trainer(tmp_path, tiny(), None, options, use_vllm=True, vllm_enable_sleep_mode=True, **settings)
    engine.clear()
    with pytest.warns(UserWarning, match="Refill did not find"):
        trainer.train()
    trainer.evaluate(numbered(36))
    assert [event if isinstance(event, str) else "draw" for event in engine] == ["weights", *["draw"] * 3, "sleep"] * 3
