"""The planner against the ZeRO paper and hand calculations. `benchmarks/memory.py` checks it against real peaks."""

import json
from dataclasses import replace

import pytest
from transformers import LlamaConfig

from rlkit.diagnostics.costs import Job, Model, model_states, traffic, work
from tests.kit.commands import REWARDS, lines, rlkit, write_recipe

PAPER = Job(
    Model(7_500_000_000, 7_500_000_000, 32, 4096, 4096, 4096, 65536, 50000),
    gpus=64,
    stage=0,
    rollout_rows=64,
    step_rows=64,
    micro_batch=1,
    group=1,
    passes=1,
    prompt=10,
    completion=10,
    bf16=True,
)
LLAMA_8B = {"hidden_size": 4096, "intermediate_size": 14336, "num_hidden_layers": 32, "num_attention_heads": 32}
LLAMA_8B |= {"num_key_value_heads": 8, "vocab_size": 128256}


@pytest.mark.parametrize(("stage", "gigabytes"), [(0, 120), (1, 31.4), (2, 16.6), (3, 1.9)])
def test_the_zero_papers_memory(stage, gigabytes):
    assert round(sum(model_states(replace(PAPER, stage=stage)).values()) / 1e9, 1) == gigabytes


def test_the_zero_papers_traffic_and_the_usual_flops():
    volumes = [traffic(replace(PAPER, stage=stage)) / (2 * 7.5e9) * 64 / 63 for stage in (1, 2, 3)]
    assert volumes == pytest.approx([2, 2, 3 + 1])  # ZeRO-3 gathers once more, to sample
    assert work(PAPER)["update"] == (64 * 20, pytest.approx(6 * 7.5e9 * 64 * 20, rel=0.01))


@pytest.fixture
def plan(tmp_path, capsys):
    def plan(*flags, **shape):
        LlamaConfig(**LLAMA_8B | shape).save_pretrained(tmp_path / "config_only")
        recipe = write_recipe(tmp_path, str(tmp_path / "config_only"), beta=0.1, max_completion_length=512)
        assert rlkit("plan", recipe, "--gpus", 8, *flags) == 0
        printed = capsys.readouterr().out
        assert (
            "Nothing fits" in printed
            or " ".join(map(str, [recipe, *flags[:1]])).removesuffix("--gpu-memory") in printed
        )
        assert rlkit("plan", recipe, "--gpus", 8, "--json", *flags) == 0
        return json.loads(capsys.readouterr().out)

    return plan


def test_it_needs_only_a_config_and_shows_ppo_beside_grpo(plan):
    found = plan()
    grpo, ppo = (found["algorithms"][name]["memory_bytes"]["ZeRO-2"] for name in ("GRPO", "PPO"))
    assert grpo["policy"] == grpo["reference"] == ppo["critic"] == 2 * 8_030_261_248
    assert (grpo["critic"], ppo["optimizer"]) == (0, 2 * grpo["optimizer"])
    assert grpo["key-value cache"] == (256 + 512) * 2 * 32 * 1024 * 2  # one row, and more where there is room
    assert found["recommendation"]["config"].endswith("zero1.yaml")
    assert plan("--use_peft")["recommendation"]["config"].endswith("multi_gpu.yaml")
    assert plan("--gpu-memory", 48)["recommendation"]["config"].endswith("zero3.yaml")


def test_what_trains_takes_float32_and_so_does_the_rest_on_a_gpu_without_bfloat16(plan, monkeypatch):
    def bytes_a_weight(use, *flags):
        found = plan(*flags, dtype="bfloat16")["algorithms"]["GRPO"]["memory_bytes"]["DDP"]
        return round(found[use] / 8_030_261_248, 1)

    monkeypatch.setattr("torch.cuda.is_available", lambda: False)
    assert [bytes_a_weight(use, "--dtype", "auto") for use in ("policy", "gradients", "optimizer")] == [4, 4, 8]
    t4 = ["--gpu-memory", 16, "--use_peft"]
    assert bytes_a_weight("policy", *t4) == bytes_a_weight("policy", "--use_peft", "--fp16") == 4
    for flags in (["--bf16"], ["--dtype", "float16"], ["--model_init_kwargs", '{"dtype": "auto"}']):
        assert bytes_a_weight("policy", *t4, *flags) == 2


def test_it_says_when_rlkit_cannot_hold_the_job(plan):
    assert "tensor or pipeline" in plan(num_hidden_layers=400)["recommendation"]["text"]
    assert "sequence parallelism" in plan("--max_completion_length", 10**6)["recommendation"]["text"]


def test_hours_are_projected_from_a_run(tmp_path, tiny_llama, capsys):
    recipe = write_recipe(tmp_path, tiny_llama)
    assert rlkit("train", recipe) == 0
    seconds = sum(line["step_time"] for line in lines(tmp_path / "run" / "metrics.jsonl"))
    capsys.readouterr()
    assert rlkit("plan", recipe, "--gpus", 2, "--max_steps", 400, "--run", tmp_path / "run", "--json") == 0
    assert json.loads(capsys.readouterr().out)["projection"]["gpu_hours"] == pytest.approx(seconds * 200 / 3600)


def test_running_out_of_memory_names_the_keys_to_lower(tmp_path, tiny_llama, capsys):
    greedy = REWARDS + "import torch\ndef rollout(*_): torch.empty(2**55)"
    assert rlkit("train", write_recipe(tmp_path, tiny_llama, greedy, rollout_func="mine.py:rollout")) == 1
    assert "Out of memory while sampling, with a single row. Lower `max_completion_length`" in capsys.readouterr().err
