"""Sampling from a vLLM server, over real HTTP, with a stand-in that answers as the real one did."""

import asyncio
import gc
import itertools
import json
from base64 import b64encode
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest
import torch
from trl.generation.vllm_generation import VLLMGeneration

from rlkit.common.errors import InputError, SamplerFailure
from rlkit.jobs.inspector import inspector
from rlkit.policy.token_choice import Key, Request
from rlkit.recipe.inputs import prepare
from rlkit.recipe.recipe import load_recipe
from rlkit.rollouts import vllm_client
from rlkit.rollouts.vllm import Completion
from rlkit.rollouts.vllm_client import Call, Client
from tests.kit import fake_vllm, oracle, vllm_calls
from tests.kit.commands import command, largest_difference, rlkit, run, write_recipe
from tests.kit.episodes import SETTINGS, Parity
from tests.kit.layouts import sharding_everything
from tests.kit.models import EOS, save_tiny, weights
from tests.kit.scripted import numbered
from tests.kit.vllm_runs import assert_draws_follow_the_seed, gaps, lora, through_trl, trainer_on

COMMAND = "Start it with: VLLM_ALLOW_RUNTIME_LORA_UPDATING=1 vllm serve .*llama .*"


@pytest.fixture
def server(tiny_llama, monkeypatch):
    monkeypatch.setattr(vllm_client, "PAUSE", 0.001)
    with fake_vllm.Server(tiny_llama) as server:
        yield server


@pytest.fixture
def build(tmp_path, server):
    return lambda name="run", **settings: trainer_on(tmp_path / name, server.name, server.url, **settings)


def lora_recipe(folder, server, **settings):
    vllm = {"use_vllm": True, "vllm_mode": "server", "vllm_server_base_url": server.url}
    return write_recipe(folder, server.name, use_peft=True, lora_r=4, optim="sgd", learning_rate=0.3, **vllm | settings)


def test_the_stand_in_answers_as_the_real_server_did(tmp_path):
    with fake_vllm.Server(vllm_calls.save_model(tmp_path / "model")) as server:
        answers = vllm_calls.answers(server.url, server.name, tmp_path)
    assert answers.keys() == fake_vllm.ANSWERS.keys()
    for name, real in fake_vllm.ANSWERS.items():
        assert vllm_calls.essentials(answers[name]) == vllm_calls.essentials(real), name


@pytest.mark.parametrize(
    "adapter", [{}, {"use_rslora": True, "rank_pattern": {"q_proj": 2}, "alpha_pattern": {"up_proj": 3}}]
)
def test_the_server_has_the_policy_after_every_update(build, server, adapter):
    trainer = build(
        options={"peft_config": lora(**adapter)}, temperature=0.7, stop_token_id=9, activation_checkpointing=True
    )
    server.calls.clear()
    trainer.train()
    assert len(gaps(trainer)) == 3 and max(gaps(trainer)) < 1e-4
    requests = server.bodies("completions")
    assert [(body["n"], body["stop_token_ids"]) for body in requests] == [(3, [EOS, 9])] * 12
    assert len({body["model"] for body in requests}) == len(server.bodies("load_lora_adapter")) == 3
    assert list(server.adapters) == [requests[-1]["model"]]

    # The updates were large enough for an old adapter to show.
    trainer._vllm.stale = False
    (sample,) = trainer.pipeline.sampler().sample([Request([5, 6], 8, Key(0, False, 0, 0))])
    row = {"prompt_ids": [5, 6], "completion_ids": sample.tokens.tolist(), "live": range(len(sample.tokens))}
    assert sample.logp != pytest.approx(oracle.log_probs(trainer.model, row, 0.7)[0].tolist(), abs=1e-2)


def test_a_run_repeats_and_resumes_and_leaves_nothing_behind(build, server, tmp_path):
    assert_draws_follow_the_seed(build, tmp_path / "run" / "checkpoint-1")
    gc.collect()
    assert not server.adapters and not [*tmp_path.rglob("vllm-*")]


def test_a_sample_is_the_same_alone_and_in_any_batch(build, server):
    sampler = build().pipeline.sampler()
    requests = [Request([5, 6], 4, Key(0, False, 0, member)) for member in range(4)]
    requests += [
        Request([5, 6], 2, Key(0, False, 0, 4)),
        Request([5, 7], 2, Key(0, False, 0, 5)),
        Request([5], 3, None),
    ]
    server.calls.clear()
    together = [sample.tokens.tolist() for sample in sampler.sample(requests)]
    assert sorted(body["n"] for body in server.bodies("completions")) == [1, 1, 1, 4]
    assert together == [sampler.sample([request])[0].tokens.tolist() for request in requests]
    assert sampler.sample([]) == []


def test_requests_in_flight_are_bounded_and_work_inside_a_running_event_loop(monkeypatch):
    flying, most = set(), []

    async def answer(self, http, call):
        flying.add(call.path)
        most.append(len(flying))
        await asyncio.sleep(0)
        flying.remove(call.path)
        return call.path

    async def notebook_cell():
        return Client("http://127.0.0.1:1", 60).call_all([Call(str(number)) for number in range(1100)])

    monkeypatch.setattr(Client, "_answer", answer)
    assert asyncio.run(notebook_cell()) == list(map(str, range(1100)))
    assert max(most) == 256


def test_greedy_answers_come_from_the_server(build, server):
    trainer = build(max_steps=1)
    trainer.train()
    server.calls.clear()
    greedy = [group.trajectories[0] for group in trainer.evaluate_prompts(numbered(3)).greedy]
    assert [body["temperature"] for body in server.bodies("completions")].count(0) == 3
    for row in greedy:
        expected = trainer.model.generate(input_ids=torch.tensor(row.prompt_ids[None]).long(), max_new_tokens=8)
        assert row.tokens.tolist() == expected[0, len(row.prompt_ids) :].tolist()


@pytest.mark.parametrize("top_k", [0, 5])
def test_episodes_sample_each_turn_from_the_server(build, top_k):
    trainer = build(options={"environment_factory": Parity}, max_steps=2, top_k=top_k, **SETTINGS)
    trainer.train()
    assert len(gaps(trainer)) == (0 if top_k else 2) and max(gaps(trainer), default=0) < 1e-4


@pytest.mark.parametrize("options", [{}, {"rollout_func": through_trl}])
def test_renormalised_log_probs_weigh_nothing_and_raw_ones_are_compared(build, server, options):
    cut = build(options=options, top_k=3, max_steps=2)
    cut.train()
    server.raw = True
    raw = build(options=options, top_k=3, max_steps=2)
    raw.train()
    assert not gaps(cut) and len(gaps(raw)) == 2 and max(gaps(raw)) < 1e-4
    torch.testing.assert_close(weights(cut.model), weights(raw.model), atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    ("settings", "sent"),
    [
        ({"top_p": 0.9}, None),
        ({"min_p": 0.1}, None),
        ({"repetition_penalty": 1.1}, None),
        ({"vllm_structured_outputs_regex": "a+"}, {"structured_outputs": {"regex": "a+"}}),
        ({"generation_kwargs": {"allowed_token_ids": [4]}}, {"allowed_token_ids": [4]}),
    ],
)
def test_every_cut_reaches_the_server_and_leaves_no_log_probs(build, server, settings, sent):
    (sample,) = build(**settings).pipeline.sampler().sample([Request([5], 2, Key(0, False, 0, 0))])
    assert sample.logp is None and server.bodies("completions")[-1].items() >= (sent or settings).items()


def test_a_sweep_may_share_a_server_only_for_adapters(tmp_path, server, capsys):
    design = {"base": str(lora_recipe(tmp_path, server, max_steps=1)), "output_dir": str(tmp_path / "sweep")}
    design |= {"seeds": [1], "arms": {"plain": {}, "dora": {"use_dora": True}}}
    (tmp_path / "sweep.yaml").write_text(json.dumps(design))
    assert rlkit("sweep", tmp_path / "sweep.yaml", "--jobs", 1) == 2
    assert "Arm `dora` replaces the weights of its vLLM server" in capsys.readouterr().err

    (tmp_path / "sweep.yaml").write_text(json.dumps(design | {"arms": {"plain": {}, "small": {"lora_r": 2}}}))
    assert rlkit("sweep", tmp_path / "sweep.yaml", "--jobs", 2) == 0
    assert len(server.bodies("load_lora_adapter")) == 8 and not server.adapters


def test_a_rollout_func_is_told_what_it_cannot_use(build):
    with pytest.raises(AttributeError, match=r"has no `vllm_client`. Sample with its `generate`"):
        build().vllm_generation.vllm_client.chat([])


@pytest.mark.parametrize(
    ("flags", "settings", "message"),
    [
        ({"loads": False}, {}, f"refused to load the adapter .404.*{COMMAND}--enable-lora"),
        ({}, {"options": {"peft_config": lora(r=20)}}, f"greater than max_lora_rank.*{COMMAND}--max-lora-rank 32"),
        ({"raw": True}, {"temperature": 0.7}, f"leave out `temperature: 0.7`.*{COMMAND}--logprobs-mode processed_"),
        ({}, {"max_completion_length": 128}, f"takes 128 tokens.*{COMMAND}"),
        ({"sees_files": False}, {}, "cannot read the adapter in .*run.*a disk that both share"),
        ({"applies": False}, {}, "loads the adapter and then ignores it"),
        ({"authorization": "Bearer other"}, {}, "Set VLLM_API_KEY"),
        ({"mishap": lambda *_: "drop"}, {"vllm_server_timeout": 0.1}, f"has been away.*{COMMAND}"),
        ({}, {"options": {"peft_config": lora(use_dora=True)}}, "is not plain LoRA"),
        ({}, {"options": {"peft_config": lora(init_lora_weights="pissa")}}, "changes the base weights"),
        ({}, {"options": {"peft_config": lora(modules_to_save=["lm_head"])}}, "trains other weights too"),
        ({}, {"options": {"peft_config": lora(target_modules=["embed_tokens"])}}, "adapts an embedding"),
        ({}, {"options": {"peft_config": None}}, "needs the `vllm` extra"),
    ],
)
def test_a_server_that_does_not_suit_is_refused_at_the_start(build, server, flags, settings, message):
    vars(server).update(flags)
    with pytest.raises(InputError, match=message):
        build(**settings)


def test_a_server_with_another_model_is_refused(tmp_path, server):
    with pytest.raises(InputError, match=f"which has {server.name}, gives log-probs that differ.*vllm serve .*other"):
        trainer_on(tmp_path, save_tiny(tmp_path / "other", seed=1), server.url)


def test_a_completion_that_the_server_cuts_short_is_an_error(build):
    with pytest.raises(SamplerFailure, match=r"after 1 of 8 tokens.*--max-model-len.*prompt of 127"):
        build().pipeline.sampler().sample([Request([5] * 127, 8, None)])


def test_credentials_reach_the_server_and_no_message(tmp_path, server, monkeypatch):
    server.authorization = f"Basic {b64encode(b'me:sEcReT').decode()}"
    trainer = trainer_on(tmp_path, server.name, server.url.replace("//", "//me:sEcReT@") + "/v1/")
    server.authorization = "Bearer made-up-key"
    with pytest.raises(SamplerFailure, match="401") as error:
        trainer.train()
    assert "sEcReT" not in str(error.value)
    monkeypatch.setenv("VLLM_API_KEY", "made-up-key")
    assert Client(server.url, 60).call("/v1/models").status_code == 200


def test_lost_requests_and_a_restart_change_nothing(build, server):
    calm = build()
    calm.train()
    troubled, count, failed = build(), itertools.count(), set()

    def mishap(path, body):
        if path == "/v1/completions" and next(count) == 10:
            server.adapters.clear()
        if body and json.dumps(body) not in failed and "unload" not in path:
            failed.add(json.dumps(body))
            if "load" in path:  # only the answer is lost
                server.answer(path, body)
            return ["drop", 503][len(failed) % 2]

    server.mishap = mishap
    troubled.train()
    torch.testing.assert_close(weights(troubled.model), weights(calm.model), atol=0, rtol=0)


def test_a_request_that_is_always_lost_and_a_server_that_hangs_are_given_up(server):
    server.mishap = lambda path, body: "drop" if path != "/health" else None
    with pytest.raises(SamplerFailure, match="is up, but lost one request 6 times"):
        Client(server.url, 60).call("/v1/models")
    server.mishap = lambda path, body: "hang"
    with pytest.raises(SamplerFailure, match="has been away"):
        Client(server.url, 0).call("/v1/models")


def test_a_server_that_stays_away_stops_the_run_with_a_checkpoint(tmp_path, server, capsys):
    recipes = [lora_recipe(tmp_path / name, server) for name in "ab"]
    assert rlkit("train", recipes[0]) == 0
    server.calls.clear()
    # Two adapters are for the check at the start.
    server.mishap = lambda path, body: "drop" if len(server.bodies("load_lora_adapter")) > 4 else None
    assert rlkit("train", recipes[1], "--vllm_server_timeout", 2) == 2
    assert "has been away" in capsys.readouterr().err and (tmp_path / "b" / "run" / "checkpoint-2").is_dir()
    server.mishap = lambda path, body: None
    assert rlkit("train", recipes[1]) == 0
    assert largest_difference(tmp_path / "a" / "run", tmp_path / "b" / "run") == 0


def test_two_sharded_processes_train_as_one_and_stop_together(tmp_path, server):
    layouts = {"one": {}, "two": {"per_device_train_batch_size": 4}}
    one, two = (lora_recipe(tmp_path / name, server, bf16=False, **own) for name, own in layouts.items())
    assert rlkit("train", one, "--save_steps", 3) == 0
    last = server.bodies("completions")[-7]  # of the last step: six more are for the held-out prompts
    server.mishap = lambda path, body: 400 if body.get("seed") == last["seed"] else None
    launch = command("train", two, config=sharding_everything(tmp_path / "config"))
    assert "refused to sample" in run(launch, check=False).stdout
    assert largest_difference(*(tmp_path / name / "run" / "checkpoint-3" for name in layouts)) < 1e-4


def test_a_pinned_engine_keeps_its_weights_and_needs_no_model(build, server):
    pipeline, requests = build().pipeline, [Request([5, 6], 8, Key(0, False, 0, 0))]
    (before,) = pipeline.sampler().sample(requests)
    lagging = replace(pipeline, vllm=pipeline.vllm.pinned(), policy=replace(pipeline.policy, model=None, wrapped=None))
    for name, weight in pipeline.policy.model.named_parameters():
        weight.data += 0.1 * ("lora_B" in name)
    pipeline.weights_changed()
    lagging.weights_changed()
    state = torch.get_rng_state()
    with ThreadPoolExecutor() as pool:
        (pinned,) = pool.submit(lagging.sampler().sample, requests).result()
    assert torch.equal(state, torch.get_rng_state())
    assert before.logp.tolist() == pinned.logp.tolist() != pipeline.sampler().sample(requests)[0].logp.tolist()


def test_two_runs_share_a_server(build, server):
    samplers = [build(name).pipeline.sampler() for name in "ab"]
    samplers[1].engine.adapter.nudge = 0.1
    drawn = [sampler.sample([Request([5, 6], 8, Key(0, False, 0, 0))])[0].logp.tolist() for sampler in samplers * 2]
    assert drawn[:2] == drawn[2:] and drawn[0] != drawn[1]


def test_a_pipeline_without_a_trainer_asks_the_server_and_writes_no_folder(tmp_path, server):
    pipeline = inspector(prepare(load_recipe(lora_recipe(tmp_path, server, temperature=0.7))))
    pipeline.sampler().sample([Request([5, 6], 8, Key(0, False, 0, 0))])
    assert server.bodies("completions")[-1]["temperature"] == 0.7 and not (tmp_path / "run").exists()


def test_whole_weights_go_through_trl_and_a_restart_that_lost_them_ends_the_run(build, server, monkeypatch):
    class OverNCCL:
        def update_named_params(self, _, tensors):
            server.base.load_state_dict(dict(tensors))

        def reset_prefix_cache(self):
            pass

    fake_vllm.install(monkeypatch)
    monkeypatch.setattr(VLLMGeneration, "_init_vllm", lambda self: setattr(self, "vllm_client", OverNCCL()))
    with pytest.raises(InputError, match=r"does not take whole weights.*VLLM_SERVER_DEV_MODE=1 vllm serve"):
        build(options={"peft_config": None})
    server.takes_weights = True
    trainer = build(options={"peft_config": None})
    trainer.train()
    assert len(gaps(trainer)) == 3 and max(gaps(trainer)) < 1e-4
    server.mishap = lambda path, body: 503
    with pytest.raises(SamplerFailure, match="has lost the run's weights"):
        trainer.evaluate(numbered(2))


@pytest.mark.parametrize("url", ["127.0.0.1:8000", "http://127.0.0.1:80x"])
def test_what_is_no_address_is_refused_at_once(url):
    with pytest.raises(InputError, match="no address"):
        Client(url, patience=240)


def test_a_completion_that_ends_at_a_stop_string_is_not_cut_off(build, monkeypatch):
    trainer = build(generation_kwargs={"stop": ["a"]})
    monkeypatch.setattr(trainer._vllm, "complete", lambda rows: [Completion([5] * n, [-1.0] * n) for n in (2, 8, 7)])
    [group] = trainer.pipeline.source().draw(trainer.stream.take(1), 3)
    assert [outcome.stopped for outcome in group.outcomes] == [True, False, True]
