"""The folder of a trainer that was built in Python is recorded, and can be reported, scored and exported."""

import json
from functools import partial
from pathlib import Path
from statistics import mean

import pytest
import torch
from datasets import Dataset
from peft import LoraConfig
from transformers import AutoModelForCausalLM, TrainerCallback

import rlkit
from rlkit.common.errors import InputError
from rlkit.compare.study import read_study
from tests.kit import commands
from tests.kit.commands import largest_difference, lines, write_recipe
from tests.kit.models import save_tiny, tiny, tokenizer

LORA = {"r": 2, "lora_alpha": 4, "target_modules": ["q_proj", "v_proj"]}


@pytest.fixture(autouse=True)
def _project(tmp_path, tiny_llama, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_recipe(tmp_path, tiny_llama)


def trainer_of(model, ppo=False, lora=False, callbacks=None, reward=None, **settings):
    def digits(completions, **_):
        return [float(sum(map(str.isdigit, text)) > 1) for text in completions]

    defaults = {"max_steps": 2, "logging_steps": 1, "learning_rate": 0.01, "max_completion_length": 6, "bf16": False}
    defaults |= {"num_iterations": 1}
    args = (rlkit.PPOConfig if ppo else rlkit.GRPOConfig)("out", num_generations=4, **defaults | settings)
    data = [Dataset.from_list(lines(f"{name}.jsonl")) for name in ("train", "test")]
    adapter = LoraConfig(**LORA) if lora else None
    kind = rlkit.PPOTrainer if ppo else rlkit.GRPOTrainer
    return kind(model, reward or digits, args, *data, tokenizer(), callbacks=callbacks, peft_config=adapter)


def logits(model):
    with torch.no_grad():
        return model.eval()(input_ids=torch.arange(4, 12)[None]).logits


@pytest.mark.parametrize("kind", ["name", "loaded_with_lora", "random", "ppo"])
def test_it_is_reported_scored_and_exported(tiny_llama, tmp_path, capsys, kind):
    loaded = AutoModelForCausalLM.from_pretrained(tiny_llama)
    model = {"loaded_with_lora": loaded, "random": tiny(seed=5)}.get(kind, tiny_llama)
    trainer = trainer_of(model, ppo=kind == "ppo", lora=kind == "loaded_with_lora", hub_token="hf_notforanyfile")
    trainer.train()
    held_out = trainer.evaluate()["eval_reward"]
    trainer.save_model()

    run = rlkit.load("out")
    assert run.status == "finished" and run.settings["learning_rate"] == 0.01
    assert list(run.metrics.reward.dropna()) == [log["reward"] for log in trainer.state.log_history if "reward" in log]
    assert run.scores["after"]["reward"] == held_out and {row["step"] for row in lines("out/rollouts.jsonl")} == {1, 2}
    assert not [file for file in run.path.rglob("*") if file.is_file() and b"notforanyfile" in file.read_bytes()]
    assert commands.rlkit("report", "out") == 0
    assert json.loads((run.path / "summary.json").read_text())["arms"][0]["mean"] == held_out

    assert commands.rlkit("eval", "out") == 2
    assert "`--dataset_name` with a file of the prompts to score and `--reward_funcs`" in capsys.readouterr().err
    result = rlkit.evaluate(run, k=1, dataset_name="test.jsonl", reward_funcs="mine.py:digits")
    scores = {name: score["mean"] for name, score in result["scores"].items()}
    assert scores["reward"] == pytest.approx(held_out) == mean(row["reward"] for row in lines(result["answers"]))
    assert "kl" not in scores if kind == "random" else scores["kl"] > 0

    exported = AutoModelForCausalLM.from_pretrained(run.export("model"))
    torch.testing.assert_close(logits(exported), logits(trainer.model))
    assert commands.rlkit("export", "out/checkpoint-2", "narrow", "--dtype", "bfloat16") == 0
    assert ("survives the rounding. Of" in capsys.readouterr().out) == (kind != "random")


class Echo(rlkit.TextEnvironment):
    def reset(self, seed=0, **_):
        return "say 1"

    def step(self, action):
        return "", float("1" in action), True


def test_a_run_in_an_environment_is_scored_only_with_that_environment(tiny_llama):
    factory = partial(Echo)
    args = rlkit.GRPOConfig("out", max_steps=1, num_generations=4, max_completion_length=32, bf16=False)
    rlkit.GRPOTrainer(tiny_llama, args=args, environment_factory=factory).train()
    with pytest.raises(InputError, match="`--environment`"):
        rlkit.evaluate("out")
    result = rlkit.evaluate("out", environment=factory, max_eval_samples=5)
    rewards = [float("1" in row["turns"][0]["policy"]) for row in lines(result["answers"])]
    assert len(rewards) == 20 and result["scores"]["reward"]["mean"] == pytest.approx(mean(rewards))


def test_a_run_that_began_with_a_saved_adapter_is_scored_against_it(tiny_llama, tmp_path):
    first = trainer_of(tiny_llama, lora=True)
    first.train()
    first.save_model("adapter")
    trainer = trainer_of("adapter", learning_rate=0.0, max_steps=1)
    trainer.train()
    result = rlkit.evaluate("out", dataset_name="test.jsonl", reward_funcs="mine.py:digits")
    assert result["scores"]["kl"]["mean"] == pytest.approx(0, abs=1e-9)
    exported = AutoModelForCausalLM.from_pretrained(rlkit.load("out").export("model"))
    torch.testing.assert_close(logits(exported), logits(first.model))


@pytest.mark.parametrize("edit", ["a_matrix", "one_embedding", "more_embeddings"])
def test_an_adapter_is_not_put_on_other_weights_than_it_trained_on(tiny_llama, edit):
    model = AutoModelForCausalLM.from_pretrained(tiny_llama)
    if edit == "a_matrix":
        model.model.layers[1].mlp.up_proj.weight.data += 1e-3
    elif edit == "one_embedding":
        model.get_input_embeddings().weight.data[-1] *= 3
    else:
        model.resize_token_embeddings(model.config.vocab_size + 6)
    trainer = trainer_of(model, lora=True, max_steps=1)
    trainer.train()
    with pytest.raises(InputError, match="other weights than any file"):
        rlkit.load("out").export("model")


def test_the_best_model_is_exported_if_training_ends_with_it(tiny_llama):
    class FirstIsBest(TrainerCallback):
        def on_evaluate(self, args, state, control, metrics, **_):
            metrics["eval_reward"] = -state.global_step

    best = {"load_best_model_at_end": True, "metric_for_best_model": "reward", "eval_strategy": "steps"}
    trainer = trainer_of(tiny_llama, callbacks=[FirstIsBest()], eval_steps=1, save_steps=1, **best)
    trainer.train()
    exported = rlkit.load("out").export("model", torch.float32)
    assert largest_difference(exported, "out/checkpoint-1") == 0 < largest_difference(exported, "out/checkpoint-2")


@pytest.mark.parametrize("same_prompts", [True, False])
def test_a_score_from_before_training_is_kept_if_it_is_of_the_same_prompts(tiny_llama, same_prompts):
    trainer = trainer_of(tiny_llama)
    before = trainer.evaluate()["eval_reward"]
    if not same_prompts:
        trainer.eval_dataset = trainer.eval_dataset.take(3)
    trainer.train()
    expected = ({"before": before} if same_prompts else {}) | {"after": trainer.evaluate()["eval_reward"]}
    assert {side: scores["reward"] for side, scores in rlkit.load("out").scores.items()} == expected


def test_a_run_from_the_weights_of_an_earlier_training_is_no_seed_of_a_fresh_one(tiny_llama, tmp_path):
    for name, trainings, seed in (("a", 1, 1), ("b", 1, 2), ("c", 2, 3)):
        trainer = trainer_of(tiny_llama, max_steps=1, seed=seed)
        for _ in range(trainings):
            trainer.train()
        (tmp_path / "out").rename(name)
    assert [list(arm.runs) for arm in read_study([*map(Path, "abc")]).arms] == [[1, 2], [3]]


def test_a_starting_model_whose_files_have_changed_is_not_used(tmp_path):
    trainer_of(save_tiny(tmp_path / "start"), lora=True, max_steps=1).train()
    save_tiny(tmp_path / "start", seed=1)
    with pytest.raises(InputError, match="its files differ"):
        rlkit.evaluate("out", dataset_name="test.jsonl", reward_funcs="mine.py:digits")


def test_a_report_pools_seeds_only_if_they_began_with_the_same_weights(tmp_path):
    for name, start, seed in (("a", 5, 1), ("b", 5, 2), ("c", 6, 3)):
        trainer = trainer_of(tiny(seed=start), max_steps=1, seed=seed)
        trainer.train()
        trainer.evaluate()
        (tmp_path / "out").rename(name)
    assert [list(arm.runs) for arm in read_study([*map(Path, "abc")]).arms] == [[1, 2], [3]]


def test_a_second_training_moves_the_logs_aside_and_a_resume_continues_them(tiny_llama, capsys):
    first = trainer_of(tiny_llama, max_steps=4)
    first.train()
    first.evaluate()
    first.save_model()
    earlier = lines("out/metrics.jsonl")

    trainer_of(tiny_llama, seed=7, save_steps=1).train()
    run = rlkit.load("out")
    assert lines("out/metrics.earlier.jsonl") == earlier and list(run.metrics.step) == [1, 2] and not run.scores
    assert json.loads((run.path / "eval.earlier.json").read_text())["after"]["n"] == 6 and run.settings["seed"] == 7
    # The model in the folder, and checkpoint-4, are still the first run's.
    assert largest_difference(run.export("model"), "out/checkpoint-2") == 0 < largest_difference("model", "out")
    assert commands.rlkit("export", "out/checkpoint-4", "stale") == 2 and "not from the last" in capsys.readouterr().err

    trainer_of(tiny_llama, seed=7, max_steps=3).train("out/checkpoint-1")
    resumed = rlkit.load("out").metrics
    assert list(resumed.step) == [1, 2, 3] and resumed.seconds[0] == run.metrics.seconds[0]
    *first_run, replaced = lines("out/metrics.earlier.jsonl")
    assert first_run == earlier and replaced["step"] == 2
    with pytest.raises(InputError, match="a trainer that was built in Python"):
        rlkit.train("recipe.yaml", output_dir="out")


@pytest.mark.parametrize("name", ["metrics.jsonl", "recipe.yaml", "run.json"])
def test_a_file_of_the_users_stays_and_training_goes_ahead(tiny_llama, tmp_path, caplog, name):
    (tmp_path / "out").mkdir()
    (tmp_path / "out" / name).write_text('{"mine": 1}\n')
    trainer = trainer_of(tiny_llama, max_steps=1)
    trainer.train()
    trainer.save_model()
    assert (tmp_path / "out" / name).read_text() == '{"mine": 1}\n' and "is not recorded" in caplog.text
    assert (tmp_path / "out" / "model.safetensors").is_file()


def test_a_callback_may_keep_a_log_of_the_same_name(tiny_llama):
    class Mine(TrainerCallback):
        def on_log(self, args, state, control, **_):
            with open("out/metrics.jsonl", "a") as file:
                file.write('{"mine": 1}\n')

    trainer_of(tiny_llama, callbacks=[Mine()]).train()
    assert lines("out/metrics.jsonl") == [{"mine": 1}] * 3


def test_a_failure_and_a_model_that_was_not_saved_are_told(tiny_llama):
    class Failing(TrainerCallback):
        def on_step_end(self, *_, **__):
            raise ZeroDivisionError("in my callback")

    with pytest.raises(ZeroDivisionError):
        trainer_of(tiny_llama, callbacks=[Failing()]).train()
    assert rlkit.load("out").status == "failed"
    unscored = trainer_of(tiny_llama, max_steps=1, reward=lambda prompts, **_: [None] * len(prompts))
    with pytest.raises(InputError):
        unscored.train()
    assert rlkit.load("out").status == "failed"
    trainer_of(tiny_llama, max_steps=1, save_strategy="no").train()
    with pytest.raises(InputError, match=r"Call `trainer.save_model\(\)`"):
        rlkit.load("out").export("model")


def test_a_resume_keeps_the_starting_score_unless_something_else_would_give_it(tiny_llama):
    trainer = trainer_of(tiny_llama, eval_on_start=True, eval_strategy="steps", eval_steps=2)
    trainer.train()
    first = rlkit.load("out").scores
    trainer_of(tiny_llama, eval_on_start=True, eval_strategy="steps", eval_steps=2, max_steps=4).train(True)
    assert rlkit.load("out").scores["before"] == first["before"] and "after" in rlkit.load("out").scores
    assert json.loads(Path("out/eval.earlier.json").read_text()) == first
    trainer_of(tiny_llama, eval_strategy="steps", eval_steps=2, max_steps=6, temperature=0.5).train(True)
    assert list(rlkit.load("out").scores) == ["after"]
    assert json.loads(Path("out/eval.earlier.json").read_text())["before"] == first["before"]


def test_runs_that_differ_in_a_column_are_not_pooled_and_no_other_start_is_taken(tiny_llama, tmp_path):
    for seed in (1, 2):
        trainer = trainer_of(tiny_llama, seed=seed, max_steps=1)
        trainer.train_dataset = trainer.train_dataset.add_column("bonus", [seed] * 10)
        trainer.train()
        Path("out").rename(f"out-{seed}")
    assert len(read_study([Path("out-1"), Path("out-2")]).arms) == 2
    keys = {"dataset_name": "test.jsonl", "reward_funcs": ["mine.py:digits"]}
    with pytest.raises(InputError, match="is not the model that"):
        rlkit.evaluate("out-1", model_name_or_path=save_tiny(tmp_path / "other", seed=3), **keys)
