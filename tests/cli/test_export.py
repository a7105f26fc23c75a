"""`rlkit export`, against the trained model as its own libraries load it."""

import json
import re
import shutil
import subprocess
from pathlib import Path

import pytest
import torch
from huggingface_hub import ModelCard
from peft import PeftModel
from transformers import AutoModelForCausalLM, AutoTokenizer, BitsAndBytesConfig

from rlkit.policy.model_setup import keep_quantized_layers_trainable
from rlkit.store.ledger import Ledger
from tests.kit.commands import command, environment, largest_difference, rlkit, write_recipe
from tests.kit.models import save_tiny, tokenizer, weights

IDS = torch.arange(4, 40)[None]
LORA = {"use_peft": True, "lora_target_modules": "all-linear"}
WIDE = {"hidden_size": 64, "intermediate_size": 64, "head_dim": 32}


@pytest.mark.parametrize(
    ("shape", "settings", "part"),
    [
        ({}, {}, ""),
        ({}, LORA | {"algorithm": "ppo", "save_steps": 2}, "checkpoint-2"),
        ({"tie_word_embeddings": True}, {"use_peft": True, "lora_target_modules": ["q_proj", "embed_tokens"]}, ""),
        ({"tie_word_embeddings": True}, LORA | {"use_dora": True, "lora_modules_to_save": ["lm_head"]}, ""),
        (WIDE, LORA | {"load_in_4bit": True}, ""),
    ],
    ids=["full", "a checkpoint of ppo", "tied embedding", "dora and a head", "qlora"],
)
def test_plain_transformers_loads_the_trained_model(tmp_path, shape, settings, part):
    base, template = save_tiny(tmp_path / "base", **shape), "{{ messages[0].content }}="
    assert rlkit("train", write_recipe(tmp_path, base, chat_template=template, stop_token_id=9, **settings)) == 0
    source, folder = tmp_path / "run" / part, tmp_path / "merged"
    assert rlkit("export", source, folder) == 0

    quantized = {"quantization_config": BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4")}
    start = AutoModelForCausalLM.from_pretrained(base, **quantized if "load_in_4bit" in settings else {})
    keep_quantized_layers_trainable(start)  # or on some CPUs they compute in bfloat16
    before = start(IDS).logits
    trained = PeftModel.from_pretrained(start, source) if settings else AutoModelForCausalLM.from_pretrained(source)
    merged = AutoModelForCausalLM.from_pretrained(folder)
    assert (merged(IDS).logits - trained(IDS).logits).abs().max() < 1e-3 * (trained(IDS).logits - before).abs().max()
    assert merged.dtype == torch.float32 and not list(folder.glob("adapter*"))
    assert "quantization_config" not in json.loads((folder / "config.json").read_text())
    assert merged.generation_config.eos_token_id == [2, 9]
    assert AutoTokenizer.from_pretrained(folder).chat_template == template
    assert ("have not been scored" in (folder / "README.md").read_text()) == bool(part)


def test_a_narrower_precision_says_how_much_of_the_update_survives(tmp_path, capsys):
    base = tmp_path / "base"
    AutoModelForCausalLM.from_pretrained(save_tiny(base), dtype=torch.bfloat16).save_pretrained(base)
    assert rlkit("train", write_recipe(tmp_path, str(base), learning_rate=1e-4, **LORA)) == 0
    assert [
        rlkit("export", tmp_path / "run", tmp_path / name, "--dtype", name) for name in ("float32", "bfloat16")
    ] == [0, 0]
    start, whole, narrow = (
        torch.cat([*map(torch.flatten, weights(AutoModelForCausalLM.from_pretrained(tmp_path / name)).values())])
        for name in ("base", "float32", "bfloat16")
    )
    share = float(1 - (narrow - whole).square().sum() / (whole - start).square().sum())
    printed = capsys.readouterr()
    assert (
        0 < share < 0.8 and f"{share:.0%} of the update survives" in printed.out and "rounding has cost" in printed.err
    )


def test_the_cards_name_the_base_the_recipe_the_data_and_the_scores(tmp_path, tiny_llama, capsys):
    assert rlkit("train", write_recipe(tmp_path, tiny_llama, beta=0.25, **LORA)) == 0
    assert rlkit("export", tmp_path / "run", tmp_path / "merged") == 0
    scores = json.loads((tmp_path / "run" / "eval.json").read_text())
    for name in ("run", "merged"):
        text = ModelCard.load(tmp_path / name / "README.md").text
        assert all(
            part in text
            for part in (f"from_pretrained('{name}')", "`llama`", "`train.jsonl`", "beta: 0.25", "for 4 steps")
        )
        assert f"| {scores['before']['reward']:.3f} | {scores['after']['reward']:.3f} |" in text
        assert str(tmp_path) not in text and not re.search(r"\bNone\b", text)

    assert rlkit("train", write_recipe(tmp_path / "on", str(tmp_path / "run"), max_steps=1)) == 0
    assert "(its adapter)" in capsys.readouterr().out
    assert rlkit("export", tmp_path / "on" / "run", tmp_path / "on" / "merged", "--dtype", "float16") == 0


def test_an_export_replaces_its_own_files_alone(tmp_path, tiny_llama, capsys):
    assert rlkit("train", write_recipe(tmp_path, tiny_llama, max_steps=1)) == 0
    run, folder = tmp_path / "run", tmp_path / "merged"
    assert [rlkit("export", run, folder), rlkit("export", run, folder, "--overwrite")] == [0, 0]
    (folder / "config.json").write_text("mine")
    for arguments, message in [
        ((run, folder, "--overwrite"), "config.json"),
        ((run, run), "holds a run"),
        ((run, save_tiny(tmp_path / "mine")), "model.safetensors"),
        ((tiny_llama, folder), "is no run"),
    ]:
        assert rlkit("export", *arguments) == 2 and message in capsys.readouterr().err
    assert (folder / "config.json").read_text() == "mine"


def test_an_earlier_export_is_replaced_only_when_asked_and_then_whole(tmp_path, capsys):
    folder = tmp_path / "model"
    for name in ("chat", "bare"):
        base = save_tiny(tmp_path / name / "base", seed=int(name == "bare"))
        if name == "bare":
            (tmp_path / name / "base" / "chat_template.jinja").unlink()
        assert rlkit("train", write_recipe(tmp_path / name, base, max_steps=1)) == 0
    assert rlkit("export", tmp_path / "chat" / "run", folder) == 0 and (folder / "chat_template.jinja").exists()

    second = ("export", tmp_path / "bare" / "run", folder)
    assert rlkit(*second) == 2 and "holds an earlier export" in capsys.readouterr().err
    with Ledger(folder).locked():
        assert rlkit(*second, "--overwrite") == 2 and "Another job is writing" in capsys.readouterr().err
    assert largest_difference(folder, tmp_path / "chat" / "run") == 0
    assert rlkit(*second, "--overwrite") == 0 and not (folder / "chat_template.jinja").exists()
    assert largest_difference(folder, tmp_path / "bare" / "run") == 0


def test_of_two_exports_at_once_one_works_and_the_other_is_refused(tmp_path):
    for seed in (0, 1):
        base = save_tiny(tmp_path / str(seed) / "base", seed=seed)
        assert rlkit("train", write_recipe(tmp_path / str(seed), base, max_steps=1, eval_dataset_name=None)) == 0
    runs, folder = [tmp_path / seed / "run" for seed in "01"], tmp_path / "model"
    jobs = [subprocess.Popen(command("export", run, folder), env=environment()) for run in runs]
    statuses = [job.wait() for job in jobs]
    assert sorted(statuses) == [0, 2] and largest_difference(folder, runs[statuses.index(0)]) == 0


def test_a_kill_at_any_point_leaves_one_whole_export_or_none_and_never_parts_of_two(tmp_path, monkeypatch):
    def files(folder):
        return {path.name: path.read_bytes() for path in folder.iterdir() if path.is_file()}

    for name, words in (("old", tokenizer()), ("new", tokenizer(adds_bos=True, chat=None))):
        base = save_tiny(
            tmp_path / name / "base", words=words, seed=int(name == "new"), rms_norm_eps=ord(name[0]) / 1e7
        )
        assert rlkit("train", write_recipe(tmp_path / name, base, max_steps=1, eval_dataset_name=None)) == 0
    folder, killed = tmp_path / "model", []
    assert rlkit("export", tmp_path / "old" / "run", folder) == 0
    old = files(folder)

    def copying_first(change):
        def changed(path, *arguments, **options):
            if path.is_relative_to(folder):  # a kill would leave the folder as it is now
                killed.append(shutil.copytree(folder, tmp_path / f"killed-{len(killed)}"))
            return change(path, *arguments, **options)

        return changed

    with monkeypatch.context() as patch:
        for name in ("unlink", "replace"):
            patch.setattr(Path, name, copying_first(getattr(Path, name)))
        assert rlkit("export", tmp_path / "new" / "run", folder, "--overwrite") == 0
    new = files(folder)
    assert len(killed) >= len(old) + len(new)
    for left in map(files, killed):
        assert (
            left in (old, new) if "config.json" in left else left.items() <= old.items() or left.items() <= new.items()
        )
    for half_done in (killed[len(old) // 2], killed[-1]):
        assert rlkit("export", tmp_path / "new" / "run", half_done) == 0
        assert files(half_done) | {"README.md": new["README.md"]} == new


@pytest.mark.parametrize("settings", [{}, LORA], ids=["full", "lora"])
def test_a_greedy_model_with_sampling_settings_is_saved_and_stays_greedy(tmp_path, settings):
    base = save_tiny(tmp_path / "base")
    shipped = {"do_sample": False, "temperature": 0.6, "top_p": 0.9, "length_penalty": 2.0, "repetition_penalty": 1.1}
    (tmp_path / "base" / "generation_config.json").write_text(json.dumps(shipped))
    assert rlkit("train", write_recipe(tmp_path, base, max_steps=1, **settings)) == 0
    assert rlkit("export", tmp_path / "run", tmp_path / "model") == 0
    config = AutoModelForCausalLM.from_pretrained(tmp_path / "model").generation_config
    assert (config.do_sample, config.repetition_penalty) == (False, 1.1)


def test_an_export_never_replaces_what_a_run_stands_on_and_needs_no_more_than_it_must(tmp_path, capsys):
    base = save_tiny(tmp_path / "base")
    assert rlkit("train", write_recipe(tmp_path, str(base), learning_rate=1e-7, save_steps=2)) == 0
    assert rlkit("export", tmp_path / "run", tmp_path / "first") == 0
    (tmp_path / "next").mkdir()
    assert rlkit("train", write_recipe(tmp_path / "next", str(tmp_path / "first"), **LORA)) == 0
    before = {path: path.read_bytes() for path in tmp_path.rglob("*.safetensors")}
    for source, target in [("next/run", "first"), ("run", "run/checkpoint-2"), ("next/run", "run/checkpoint-4")]:
        assert rlkit("export", tmp_path / source, tmp_path / target) != 0
        assert "a folder of its own" in capsys.readouterr().err
    assert before == {path: path.read_bytes() for path in tmp_path.rglob("*.safetensors")}

    # Rounding a float32 start does more than so small an update did.
    assert rlkit("export", tmp_path / "run", tmp_path / "narrow", "--dtype", "bfloat16") == 0
    assert "\n0% of the update survives" in capsys.readouterr().out
    for name in ("base", "first"):
        (tmp_path / name).rename(tmp_path / f"moved-{name}")
    assert rlkit("export", tmp_path / "run", tmp_path / "alone", "--dtype", "bfloat16") == 0
    assert rlkit("export", tmp_path / "next" / "run", tmp_path / "orphan") != 0
    assert "Put it back" in capsys.readouterr().err


@pytest.mark.parametrize(("as_chat", "stops"), [(None, [2]), (True, [2, 3])])
def test_the_templates_end_of_turn_is_a_stop_token_only_after_training_on_chats(tmp_path, as_chat, stops):
    words = tokenizer(chat="{% for m in messages %}{{ m.content }}<unk>{% endfor %}")
    recipe = write_recipe(tmp_path, save_tiny(tmp_path / "base", words=words), use_chat_template=as_chat, use_peft=True)
    assert [rlkit("train", recipe), rlkit("export", tmp_path / "run", tmp_path / "merged")] == [0, 0]
    assert AutoModelForCausalLM.from_pretrained(tmp_path / "merged").generation_config.eos_token_id == stops
