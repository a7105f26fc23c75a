"""What trains is never rounded away, a checkpoint must be whole, and LoRA's settings act or are refused."""

import copy
import json

import pytest
import torch
import yaml
from peft import LoraConfig, get_peft_model
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM
from transformers import AutoModelForSequenceClassification as Classifier

from rlkit.common.errors import InputError
from rlkit.policy.weights import load_model
from tests.kit.commands import command, rlkit, run, write_recipe
from tests.kit.models import save_tiny, tiny, weights, with_lora
from tests.kit.scripted import logged, make_trainer

SMALL_STEPS = {"optim": "adamw_torch", "learning_rate": 1e-6, "max_steps": 4, "beta": 0.1, "bf16": False}
IDS = torch.tensor([[5, 6, 7, 8, 9, 20, 21]])
UP = "model.layers.1.mlp.up_proj.weight"


def trained(folder, model, options=None, resume=None, **settings):
    trainer = make_trainer(folder, model, None, options, **SMALL_STEPS | settings)
    trainer.train(resume)
    return trainer


def same(first, second):
    first, second = weights(first), weights(second)
    return first.keys() == second.keys() and all(torch.equal(first[name], second[name]) for name in first)


def learning(model):
    return {name: weight.detach().double().clone() for name, weight in model.named_parameters() if weight.requires_grad}


def share_moved(before, after):
    return float(torch.cat([(after[name] != value).flatten() for name, value in before.items()]).double().mean())


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize(
    "settings", [{}, {"algorithm": "ppo"}, {"sync_ref_model": True, "ref_model_sync_steps": 1}], ids=str
)
def test_a_16_bit_model_with_a_frozen_layer_follows_the_float32_run(tmp_path, dtype, settings):
    narrow = tiny().to(dtype)
    narrow.model.layers[0].requires_grad_(False)
    wide, start = copy.deepcopy(narrow).float(), learning(narrow)
    ours, expected = (trained(tmp_path, model, **settings) for model in (narrow, wide))
    for role in ("model", "ref_model", *(["value_model"] if "algorithm" in settings else [])):
        assert same(getattr(ours, role), getattr(expected, role))
    assert share_moved(start, weights(narrow)) > 0.9 and len(learning(narrow)) == len(start)


@pytest.mark.parametrize(("saved", "dtype"), [(torch.float32, "bfloat16"), (torch.bfloat16, "auto")])
def test_a_named_model_and_its_critic_follow_the_float32_run_also_when_resumed_and_saved(tmp_path, saved, dtype):
    name = save_tiny(tmp_path / "model")
    tiny().to(saved).save_pretrained(name)
    options, settings = {"value_model": name}, {"algorithm": "ppo", "save_strategy": "steps", "save_steps": 2}
    expected = trained(tmp_path / "wide", name, options, **settings)
    settings["model_init_kwargs"] = {"dtype": dtype}
    trained(tmp_path / "first", name, options, **settings)
    trained(tmp_path / "run", name, options, tmp_path / "first" / "checkpoint-2", **settings).save_model()
    assert same(AutoModelForCausalLM.from_pretrained(tmp_path / "run"), expected.model)
    assert same(Classifier.from_pretrained(tmp_path / "run" / "critic"), expected.value_model)


BESIDE_LORA = {"modules_to_save": ["lm_head", "embed_tokens", "norm"], "bias": "all"}


@pytest.mark.parametrize("bf16", [False, True])
@pytest.mark.parametrize("algorithm", ["grpo", "ppo"])
def test_all_that_trains_with_an_adapter_takes_small_steps_and_the_rest_stays_in_16_bits(tmp_path, algorithm, bf16):
    base = save_tiny(tmp_path / "base", "qwen2")
    options = {"rollout_func": None, "reward_funcs": lambda completions, **_: list(map(len, completions))}
    settings = {"algorithm": algorithm, "bf16": bf16, "activation_checkpointing": bf16, "use_cpu": True}
    model = with_lora(AutoModelForCausalLM.from_pretrained(base), **BESIDE_LORA).bfloat16()
    first = make_trainer(tmp_path / "first", model, None, options, **SMALL_STEPS | settings)
    starts = [learning(each) for each in first.trained_models()]
    first.train()
    for start, each in zip(starts, first.trained_models(), strict=True):
        assert {weight.dtype for weight in each.parameters() if weight.requires_grad} == {torch.float32}
        assert each.get_base_model().model.layers[0].mlp.up_proj.weight.dtype == torch.bfloat16
        assert all(share_moved({name: start[name]}, weights(each)) > 0.2 for name in start if "k_proj" not in name)
    assert logged(first, "kl")[0] == 0

    first.save_model()
    options |= {"value_model": str(tmp_path / "first" / "critic")} if algorithm == "ppo" else {}
    settings["model_init_kwargs"] = {"dtype": "bfloat16"}
    second = make_trainer(tmp_path / "second", str(tmp_path / "first"), None, options, **SMALL_STEPS | settings)
    for ours, theirs in zip(second.trained_models(), first.trained_models(), strict=True):
        assert share_moved(learning(theirs), weights(ours)) == 0
    assert first.model.float()(IDS).logits.dtype == torch.float32


def test_a_new_adapters_modules_to_save_take_small_steps(tmp_path):
    model, head = tiny().bfloat16(), tiny().lm_head.weight.bfloat16()
    trained(tmp_path, model, {"peft_config": LoraConfig(modules_to_save=["lm_head"])})
    assert (model.lm_head.weight != head).double().mean() > 0.99
    assert model.lm_head.original_module.weight.dtype == torch.bfloat16


@pytest.mark.parametrize("config", ["zero2", "zero3"])
def test_deepspeed_in_bf16_starts_from_the_float32_weights_and_saves_its_masters(tmp_path, config):
    name, adapter = save_tiny(tmp_path / "model"), str(tmp_path / "adapter")
    with_lora(AutoModelForCausalLM.from_pretrained(name)).save_pretrained(adapter)
    settings = SMALL_STEPS | {"bf16": True, "use_cpu": True, "per_device_train_batch_size": 3, "algorithm": "ppo"}
    settings |= {"save_strategy": "steps", "save_steps": 2}
    job = {"script": {}, "options": {}, "settings": settings, "model": name, "in_memory": True}
    jobs = [
        job | {"folder": str(tmp_path / "whole")},
        job | {"folder": str(tmp_path / "resumed"), "resume": str(tmp_path / "whole" / "checkpoint-2")},
        job | {"folder": str(tmp_path / "lora"), "model": adapter, "in_memory": False},
    ]
    (tmp_path / "jobs.json").write_text(json.dumps(jobs))
    run(command(tmp_path / "jobs.json", config=config, module="tests.kit.launched"))
    whole = AutoModelForCausalLM.from_pretrained(tmp_path / "whole")
    critic = Classifier.from_pretrained(tmp_path / "whole" / "critic")
    assert same(whole, AutoModelForCausalLM.from_pretrained(tmp_path / "resumed"))
    lora = [load_file(f"{folder}/adapter_model.safetensors") for folder in (adapter, tmp_path / "lora")]
    for before, after in (lora, *((weights(tiny().model), weights(each.model)) for each in (whole, critic))):
        assert share_moved(before, after) > 0.8
        assert max((after[key] - value).abs().max() for key, value in before.items()) < 1e-5  # 4 steps of 1e-6


def damage(file, key, how):
    values = load_file(file)
    key = next(name for name in values if key in name)
    weight = values.pop(key)
    values |= {"renamed": {f"{key}_old": weight}, "cut": {key: weight[1:].clone()}, "gone": {}}[how]
    save_file(values, file, {"format": "pt"})


@pytest.mark.parametrize("how", ["renamed", "cut"])
@pytest.mark.parametrize("role", ["policy", "under lora", "reference", "critic"])
def test_a_weight_that_is_missing_or_of_another_shape_is_refused_by_name(tmp_path, tiny_llama, role, how):
    broken = save_tiny(tmp_path / "broken")
    damage(f"{broken}/model.safetensors", UP, how)
    model, options, settings = {
        "policy": (broken, {}, {}),
        "under lora": (broken, {"peft_config": LoraConfig()}, {}),
        "reference": (tiny_llama, {}, {"beta": 0.1, "ref_model_name_or_path": broken}),
        "critic": (tiny_llama, {"value_model": broken}, {"algorithm": "ppo"}),
    }[role]
    with pytest.raises(InputError, match=f"broken.*`{UP}`"):
        make_trainer(tmp_path, model, None, options, **settings)


@pytest.mark.parametrize("key", [UP, "score.weight"])
def test_a_reward_model_must_be_whole(tmp_path, key):
    name = save_tiny(tmp_path / "reward", auto=Classifier, num_labels=1)
    damage(f"{name}/model.safetensors", key, "renamed")
    with pytest.raises(InputError, match=f"lacks `{key}`"):
        make_trainer(tmp_path, tiny(), None, {"reward_funcs": name})


def test_a_critic_that_should_have_a_head_needs_it(tmp_path, tiny_llama):
    critic = save_tiny(tmp_path / "critic", auto=Classifier, num_labels=1)
    damage(f"{critic}/model.safetensors", "score", "gone")
    with pytest.raises(InputError, match=r"lacks `score\.weight`"):
        make_trainer(tmp_path, tiny_llama, None, {"value_model": critic}, algorithm="ppo")


def test_train_names_a_missing_weight(tmp_path, capsys):
    damage(f"{save_tiny(tmp_path / 'broken')}/model.safetensors", UP, "renamed")
    assert rlkit("train", write_recipe(tmp_path, str(tmp_path / "broken"))) == 2
    assert UP in capsys.readouterr().err


@pytest.mark.parametrize("part", ["up_proj", "down_proj"])
def test_a_missing_expert_is_refused(tmp_path, part):
    name = save_tiny(tmp_path, "qwen3_moe")
    damage(f"{name}/model.safetensors", f"layers.1.mlp.experts.2.{part}", "gone")
    with pytest.raises(InputError, match=rf"layers\.1\.mlp\.experts\.\w*{part}"):
        load_model(name, device_map=None)


@pytest.mark.parametrize("how", ["renamed", "gone", "cut"])
@pytest.mark.parametrize("key", ["layers.1.mlp.up_proj.lora_B", "lm_head"])
def test_a_saved_adapter_must_be_whole(tmp_path, tiny_llama, key, how):
    with_lora(AutoModelForCausalLM.from_pretrained(tiny_llama), modules_to_save=["lm_head"]).save_pretrained(tmp_path)
    damage(tmp_path / "adapter_model.safetensors", key, how)
    with pytest.raises(InputError, match=key):
        make_trainer(tmp_path / "run", str(tmp_path))


def test_tied_weights_and_buffers_that_the_config_gives_may_be_absent(tmp_path):
    name = save_tiny(tmp_path, tie_word_embeddings=True)
    assert "lm_head.weight" not in load_file(f"{name}/model.safetensors")

    class WithMask(type(tiny())):
        def __init__(self, config):
            super().__init__(config)
            self.register_buffer("mask", torch.ones(2, dtype=torch.bool))

    assert same(load_model(name, WithMask.from_pretrained), tiny(tie_word_embeddings=True))


@pytest.mark.parametrize(
    ("key", "names", "meant"),
    [
        ("target_modules", ["q_proj", "v_prj"], "v_proj"),
        ("target_parameters", ["mlp.up_proj.weight", "mlp.down_prj.weight"], "mlp.down_proj.weight"),
        ("modules_to_save", ["norm", "lm_haed"], "lm_head"),
    ],
)
def test_a_name_that_matches_nothing_is_refused(tmp_path, tiny_llama, capsys, key, names, meant):
    message = f"`lora_{key}` has `{names[1]}`, which this model does not have. Did you mean `{meant}`?"
    with pytest.raises(InputError) as error:
        make_trainer(tmp_path, tiny(), None, {"peft_config": LoraConfig(**{key: names})})
    assert message in str(error.value)
    assert rlkit("check", write_recipe(tmp_path, tiny_llama, use_peft=True, **{f"lora_{key}": names})) == 2
    assert message in " ".join(capsys.readouterr().err.split())


def test_the_names_of_fused_experts_are_found(tmp_path):
    def build(*names):
        config = LoraConfig(target_modules=["q_proj", "gate_proj", "up_proj", *names])
        return make_trainer(tmp_path, tiny("qwen3_moe"), None, {"peft_config": config}).model

    assert any("experts" in name for name in learning(build("down_proj")))
    with pytest.raises(InputError, match="`down_prj`"):
        build("down_prj")


@pytest.fixture(scope="module")
def adapter(tmp_path_factory, tiny_llama):
    config = LoraConfig(r=4, lora_alpha=12, target_modules="all-linear", task_type="CAUSAL_LM")
    folder = tmp_path_factory.mktemp("adapter")
    get_peft_model(AutoModelForCausalLM.from_pretrained(tiny_llama), config).save_pretrained(folder)
    return str(folder)


@pytest.mark.parametrize(
    ("key", "value"),
    [
        *[("lora_r", 64), ("lora_r", 16), ("lora_r", 8), ("lora_alpha", 32), ("use_dora", True)],
        *[("lora_target_modules", ["q_proj", "v_proj"]), ("lora_modules_to_save", ["lm_head"])],
    ],
)
def test_a_setting_that_disagrees_with_a_saved_adapter_is_refused(tmp_path, adapter, capsys, key, value):
    config = LoraConfig(**{"r": 4, "lora_alpha": 12, key if key == "lora_alpha" else key.removeprefix("lora_"): value})
    with pytest.raises(InputError, match=f"`{key}` is .*saved adapter"):
        make_trainer(tmp_path, adapter, None, {"peft_config": config})
    assert rlkit("check", write_recipe(tmp_path, adapter, use_peft=True, **{key: value})) == 2
    assert f"`{key}` is" in capsys.readouterr().err


def test_settings_that_agree_with_a_saved_adapter_or_are_left_out_are_fine(tmp_path, adapter):
    config = LoraConfig(r=4, lora_alpha=12, target_modules="all-linear", lora_dropout=0.1)
    assert make_trainer(tmp_path, adapter, None, {"peft_config": config}).model.active_peft_config.r == 4
    recipe = write_recipe(tmp_path, adapter, use_peft=True, lora_alpha=12, lora_target_modules="all-linear")
    assert rlkit("train", recipe) == 0
    assert json.loads((tmp_path / "run" / "adapter_config.json").read_text())["r"] == 4


@pytest.mark.parametrize("saved", [False, True])
def test_a_stored_run_with_lora_settings_that_had_no_effect_resumes_and_is_scored(tmp_path, tiny_llama, adapter, saved):
    good, idle = ({}, {"lora_r": 64}) if saved else ({"lora_target_modules": ["q_proj", "k_proj"]}, {})
    idle = idle or {"lora_target_modules": ["q_proj", "k_proj", "v_prj"]}
    model, stored = adapter if saved else tiny_llama, tmp_path / "run" / "recipe.yaml"
    assert rlkit("train", write_recipe(tmp_path, model, use_peft=True, **good)) == 0
    stored.write_text(yaml.safe_dump(yaml.safe_load(stored.read_text()) | idle))
    assert rlkit("eval", tmp_path / "run", "--k", 1) == 0
    recipe = write_recipe(tmp_path, model, use_peft=True, **idle)
    assert rlkit("train", recipe, "--max_steps", 5) == 0
    assert rlkit("train", recipe, "--output_dir", tmp_path / "new") == 2


def test_a_model_that_is_cast_after_the_trainer_is_built_still_trains_in_float32(tmp_path):
    trainer = make_trainer(tmp_path, tiny(), learning_rate=1e-6, optim="adamw_torch", max_steps=1)
    before = weights(trainer.model.to(torch.bfloat16))["lm_head.weight"]
    trainer.train()
    assert (weights(trainer.model)["lm_head.weight"] != before).float().mean() > 0.9
