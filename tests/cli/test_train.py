"""`rlkit train` and the folder that it writes."""

import json
import sys
from pathlib import Path

import pytest
import torch
import yaml
from peft import AutoPeftModelForCausalLM
from transformers import AutoModelForCausalLM

from rlkit.trainers import recorder as recording
from tests.kit.commands import REWARDS, ROOT, command, largest_difference, lines, rlkit, run, write_recipe

LORA = {"use_peft": True, "lora_target_modules": "all-linear"}


def test_a_model_learns_and_its_folder_tells_how(tmp_path, tiny_llama, capsys):
    rewards = {"reward_funcs": ["mine.py:digits", "accuracy", "format"], "num_generations_eval": 8}
    assert rlkit("train", write_recipe(tmp_path, tiny_llama, algorithm="grpo", max_steps=25, **rewards)) == 0
    folder, printed = tmp_path / "run", capsys.readouterr().out

    facts = json.loads((folder / "run.json").read_text())
    assert (facts["format_version"], facts["status"], facts["num_processes"]) == (3, "finished", 1)
    assert facts["versions"]["torch"] == torch.__version__
    metrics = lines(folder / "metrics.jsonl")
    assert [record["step"] for record in metrics] == list(range(1, 26))
    assert {"rewards/format/mean", "kl", "entropy", "groups/all_wrong", "time/sample"} <= metrics[0].keys()
    for row in lines(folder / "rollouts.jsonl"):
        assert row["rewards"]["digits"] == (sum(character.isdigit() for character in row["completion"]) > 1)
    scores = json.loads((folder / "eval.json").read_text())
    assert scores["before"]["n"] == 6 and 0 <= scores["after"]["accuracy"] <= 1
    assert scores["after"]["reward"] > scores["before"]["reward"] + 0.3
    assert AutoModelForCausalLM.from_pretrained(folder).config.model_type == "llama"
    assert "{" not in printed and "step 25/25" in printed and f"The model is in {folder}" in printed


def test_the_saved_recipe_repeats_the_run_and_plain_peft_loads_the_adapter(tmp_path, tiny_llama):
    assert rlkit("train", write_recipe(tmp_path, tiny_llama, algorithm="dapo", num_generations=8, **LORA)) == 0
    assert rlkit("train", tmp_path / "run" / "recipe.yaml", "--output_dir", tmp_path / "again") == 0
    assert largest_difference(tmp_path / "run", tmp_path / "again") == 0
    model = AutoPeftModelForCausalLM.from_pretrained(tmp_path / "run")
    assert any(parameter.abs().max() > 0 for name, parameter in model.named_parameters() if "lora_B" in name)


def test_training_goes_on_from_a_saved_adapter_with_a_first_kl_of_zero(tmp_path, tiny_llama):
    recipe = write_recipe(tmp_path, tiny_llama, beta=0.1, **LORA)
    assert rlkit("train", recipe) == 0
    assert rlkit("train", recipe, "--model_name_or_path", tmp_path / "run", "--output_dir", tmp_path / "on") == 0
    kl = [record["kl"] for record in lines(tmp_path / "on" / "metrics.jsonl")]
    assert kl[0] == 0 < kl[-1]
    first, second = (json.loads((tmp_path / name / "eval.json").read_text()) for name in ("run", "on"))
    assert second["before"] == first["after"]


OPEN_R1 = """
model_name_or_path: Qwen/Qwen2.5-1.5B-Instruct
model_revision: main
torch_dtype: bfloat16
attn_implementation: flash_attention_2
dataset_name: open-r1/OpenR1-Math-220k
dataset_configs: [default]
system_prompt: "think first"
bf16: true
use_vllm: false
vllm_device: auto
vllm_gpu_memory_utilization: 0.7
do_eval: false
gradient_accumulation_steps: 2
gradient_checkpointing: true
gradient_checkpointing_kwargs:
  use_reentrant: false
hub_strategy: every_save
learning_rate: 2.0e-05
log_completions: true
logging_first_step: true
logging_steps: 3
lr_scheduler_type: cosine_with_min_lr
lr_scheduler_kwargs:
  min_lr_rate: 0.1
max_prompt_length: 512
max_completion_length: 16
max_steps: -1
num_generations: 4
num_train_epochs: 1
overwrite_output_dir: true
per_device_train_batch_size: 4
report_to: []
reward_funcs: [accuracy, format, tag_count]
reward_weights: [1.0, 1.0, 1.0]
save_strategy: "epoch"
warmup_ratio: 0.1
"""
TRL_CLI = """
model_name_or_path: Qwen/Qwen2.5-0.5B
datasets:
  - path: trl-lib/DeepMath-103K
reward_funcs: [accuracy_reward, think_format_reward]
loss_type: dr_grpo
scale_rewards: none
use_peft: true
lora_target_modules: all-linear
generation_batch_size: 16
max_completion_length: 16
dataloader_num_workers: 2
num_train_epochs: 1
logging_steps: 4
"""


@pytest.mark.parametrize(("text", "steps"), [(OPEN_R1, [1, 3, 5]), (TRL_CLI, [4, 8, 10])], ids=["open-r1", "trl"])
def test_recipes_of_other_tools_run_on_another_model_and_data(tmp_path, tiny_llama, text, steps):
    write_recipe(tmp_path, tiny_llama).write_text(text)
    flags = ["--model_name_or_path", tiny_llama, "--dataset_name", "train.jsonl", "--output_dir", tmp_path / "run"]
    assert rlkit("train", tmp_path / "recipe.yaml", *flags) == 0
    assert [line["step"] for line in lines(tmp_path / "run" / "metrics.jsonl")] == steps


def test_rewards_without_signal_get_one_warning(tmp_path, tiny_llama, capsys):
    assert rlkit("train", write_recipe(tmp_path, tiny_llama, reward_funcs=["format"], eval_dataset_name=None)) == 0
    assert capsys.readouterr().err.count("no signal") == 1


def test_text_cannot_command_the_terminal(tmp_path, tiny_llama, capsys):
    recipe = write_recipe(tmp_path, tiny_llama, prompt_template="[/bold]\x1b[2J{prompt}", max_steps=1)
    assert rlkit("train", recipe) == 0
    printed = capsys.readouterr().out
    assert "[/bold]\\x1b[2J" in printed and "\x1b" not in printed


def test_no_secret_reaches_the_folder(tmp_path, tiny_llama, monkeypatch):
    monkeypatch.setenv("SOME_KEY", "")
    secrets = {
        "hub_token": "hf_sEcReT",
        "model_init_kwargs": {"token": "hf_sEcReT"},
        "vllm_server_base_url": "http://me:sEcReT@localhost:1",
        "env": {"SOME_KEY": "sEcReT"},
    }
    assert rlkit("train", write_recipe(tmp_path, tiny_llama, max_steps=1, **secrets)) == 0
    files = [path for path in (tmp_path / "run").rglob("*") if path.is_file()]
    assert len(files) > 10 and [path for path in files if b"sEcReT" in path.read_bytes()] == []


def test_the_file_of_rollouts_stays_bounded(tmp_path, tiny_llama, monkeypatch):
    monkeypatch.setattr(recording, "MAX_ROLLOUT_BYTES", 5000)
    assert rlkit("train", write_recipe(tmp_path, tiny_llama, max_steps=15)) == 0
    assert (tmp_path / "run" / "rollouts.jsonl").stat().st_size <= 5000
    assert lines(tmp_path / "run" / "rollouts.jsonl")[-1]["step"] >= 14


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (["--zero_varience", "drop"], ["command line", "`zero_variance`"]),
        (["--dataset_name", "missing.csv"], ["missing.csv"]),
        (["--dataset_prompt_column", "question"], ["question", "prompt", "solution"]),
        (["--dataset_answer_column", "null", "--reward_funcs", "mine.py:needs_topic"], ["`topic`"]),
        (["--model_name_or_path", "./no/such/model"], ["model_name_or_path", "no/such/model"]),
        (["--per_device_train_batch_size", "6"], ["line 7", "4 or 8"]),
        (["--per_device_train_batch_size", "80"], ["too few prompts"]),
        (["--max_completion_length", "256"], ["no room for a prompt"]),
        (["--use_peft", "--lora_target_modules", "query"], ["lora_target_modules", "q_proj"]),
        (["--use_peft", "--lora_target_modules", "q_proj", "lm_head"], ["lora_modules_to_save"]),
        (["--reward_weights", "1", "2"], ["reward_weights"]),
        (["--report_to", "wand"], ["`wandb`"]),
    ],
    ids=lambda value: value[0],
)
def test_bad_input_is_one_message_before_any_weights_load(tmp_path, tiny_llama, capsys, flags, words):
    model = tmp_path / "model"
    model.mkdir()
    for path in Path(tiny_llama).iterdir():  # loading these weights would crash
        (model / path.name).write_bytes(b"broken" if path.suffix == ".safetensors" else path.read_bytes())
    recipe = write_recipe(tmp_path, str(model), REWARDS + "def needs_topic(topic, **_): ...")
    assert rlkit("train", recipe, *flags) == 2
    [message] = [line for line in capsys.readouterr().err.splitlines() if line.startswith("Error")]
    assert all(word in message for word in words), message
    assert not (tmp_path / "run" / "run.json").exists()


def test_check_prints_the_settings_and_every_row(tmp_path, tiny_llama, capsys):
    assert rlkit("check", write_recipe(tmp_path, tiny_llama, algorithm="rloo"), "--json") == 0
    report = json.loads(capsys.readouterr().out)
    assert report["settings"]["advantage"] == "leave_one_out"
    assert report["train"] == lines(tmp_path / "train.jsonl")
    assert rlkit("check", tmp_path / "recipe.yaml", "--use_chat_template") == 0
    assert "<s>user:0+1=\\nassistant:" in capsys.readouterr().out


def test_prompts_too_long_are_left_out_and_counted(tmp_path, tiny_llama, capsys):
    assert rlkit("check", write_recipe(tmp_path, tiny_llama, max_prompt_length=4), "--json") == 0
    printed = capsys.readouterr()
    assert json.loads(printed.out)["eval"] == [] and "6 rows" in printed.err


def test_help_and_recipes_do_not_import_torch(tmp_path):
    script = "import sys; from rlkit.cli.main import main; main(sys.argv[1:]); sys.exit('torch' in sys.modules)"
    assert "quickstart" in run([sys.executable, "-c", script, "recipes"]).stdout
    run([sys.executable, "-c", script, "recipes", "keywords", str(tmp_path / "my.yaml")])
    assert yaml.safe_load((tmp_path / "my.yaml").read_text())["task"] == "keywords"
    assert (tmp_path / "keywords.py").exists()
    assert rlkit("recipes", "quickstart", tmp_path / "my.yaml") == 2


def test_a_wheel_runs_a_bundled_recipe_outside_the_checkout(tmp_path, tiny_llama):
    run([sys.executable, "-m", "build", "--wheel", "--no-isolation", "--outdir", str(tmp_path), str(ROOT)])
    [wheel] = tmp_path.glob("rlkit_trl-*.whl")
    run([sys.executable, "-m", "pip", "install", "--no-deps", "--no-index", "-t", str(tmp_path / "site"), str(wheel)])
    flags = ["--model_name_or_path", tiny_llama, "--max_steps", 1, "--max_eval_samples", 4]
    run(
        command("train", "keywords", *flags, config="single_gpu", cold=True),
        cwd=tmp_path,
        PYTHONPATH=str(tmp_path / "site"),
    )
    saved = yaml.safe_load((tmp_path / "outputs" / "keywords" / "recipe.yaml").read_text())
    assert saved["reward_funcs"][0].startswith(str(tmp_path / "site"))


COUNTING = """
def digits(completions, solution, **_):
    with open(__file__ + ".calls", "a") as file:
        file.write("held out\\n" * (int(solution[0]) > 20))
    return [float(sum(map(str.isdigit, text))) for text in completions]
"""


def test_the_finished_model_is_scored_once(tmp_path, tiny_llama):
    assert rlkit("train", write_recipe(tmp_path, tiny_llama, COUNTING, eval_steps=2)) == 0
    assert (tmp_path / "mine.py.calls").read_text().count("held out") == len(["before", "step 2", "step 4"])
    after = json.loads((tmp_path / "run" / "eval.json").read_text())["after"]
    assert rlkit("train", write_recipe(tmp_path / "plain", tiny_llama, COUNTING)) == 0
    assert after == json.loads((tmp_path / "plain" / "run" / "eval.json").read_text())["after"]
