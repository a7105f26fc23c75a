"""With every option of PEFT the reference is the starting policy: fresh, saved and continued, and resumed."""

import copy
import json

import pytest
import torch
from peft import IA3Config, LoftQConfig, LoraConfig, get_peft_model
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText

from rlkit.common.errors import InputError
from rlkit.policy import reference, start
from tests.kit import oracle
from tests.kit.commands import lines, rlkit, write_recipe
from tests.kit.exactness import TOLERANCE
from tests.kit.models import COMMON, VOCABULARY, relative_error, save_tiny, tiny, tokenizer, weights
from tests.kit.oracle import Spec
from tests.kit.scripted import Script, logged, make_trainer

IDS = torch.tensor([[5, 6, 7, 8, 9, 20, 21]])
OPTIONS = {
    **{str(name): {"init_lora_weights": name} for name in (True, "gaussian", "eva", "olora", "pissa")},
    **{name: {"init_lora_weights": name} for name in ("orthogonal", "mica", "nora")},
    "dora": {"use_dora": True},
    "all biases": {"bias": "all"},
    "lora's biases": {"bias": "lora_only"},
    "lora_bias": {"lora_bias": True},
    "embeddings": {"target_modules": ["q_proj", "embed_tokens"]},
    "tokens": {"trainable_token_indices": [5, 6, 20]},
    "modules_to_save": {"modules_to_save": ["lm_head", "embed_tokens"]},
}
SAVING = {"beta": 0.5, "save_strategy": "steps", "save_steps": 2}


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    """Qwen2 has biases."""
    return save_tiny(tmp_path_factory.mktemp("base"), "qwen2")


def lora(**options):
    return LoraConfig(**{"r": 2, "target_modules": ["q_proj", "v_proj"], "task_type": "CAUSAL_LM"} | options)


@torch.no_grad()
def logits(model):
    return copy.deepcopy(model).eval()(IDS).logits


def assert_trains_against(trainer, expected):
    """The policy starts at these logits, the reference keeps them, and the update is the float64 loop's."""
    torch.testing.assert_close(logits(trainer.model), expected, atol=1e-4, rtol=0)
    first = copy.deepcopy(trainer.model)
    trainer.train()
    assert logged(trainer, "kl")[0] == 0 < logged(trainer, "kl")[-1]
    with trainer.policy.using_reference() as model:
        torch.testing.assert_close(logits(model), expected, atol=1e-4, rtol=0)
    looped = oracle.train(Spec(beta=0.5), Script(), first)[0]
    assert relative_error(weights(trainer.model), weights(looped), weights(first)) < TOLERANCE


@pytest.mark.parametrize("name", OPTIONS)
def test_fresh_then_saved_and_continued_then_resumed(tmp_path, base, name):
    def fresh(folder):
        return make_trainer(tmp_path / folder, base, None, {"peft_config": lora(**OPTIONS[name])}, **SAVING)

    def continued(folder):
        return make_trainer(tmp_path / folder, str(tmp_path / "first"), **SAVING)

    first = fresh("first")
    assert_trains_against(first, logits(AutoModelForCausalLM.from_pretrained(base)))
    first.save_model()
    second = continued("second")
    assert_trains_against(second, logits(first.model))
    for build, whole in ((fresh, first), (continued, second)):
        resumed = build("resumed")
        resumed.train(f"{whole.args.output_dir}/checkpoint-2")
        assert torch.equal(logits(resumed.model), logits(whole.model))


@pytest.mark.parametrize("name", ["pissa", "olora", "mica", "dora", "all biases", "embeddings", "tokens"])
def test_a_critic_leaves_the_policy_alone_and_loads_again(tmp_path, base, name):
    trainer = make_trainer(tmp_path, base, None, {"peft_config": lora(**OPTIONS[name])}, algorithm="ppo")
    plain = AutoModelForCausalLM.from_pretrained(base)
    torch.testing.assert_close(logits(trainer.model), logits(plain), atol=1e-4, rtol=0)
    hidden = trainer.value_model.get_base_model().model.eval()(IDS).last_hidden_state
    torch.testing.assert_close(hidden, plain.model(IDS).last_hidden_state, atol=1e-4, rtol=0)
    trainer.train()
    trainer.save_model()
    again = make_trainer(tmp_path, str(tmp_path), None, {"value_model": str(tmp_path / "critic")}, algorithm="ppo")
    row = {"prompt_ids": [5, 6], "completion_ids": [7, 8], "live": [0, 1]}
    torch.testing.assert_close(*(oracle.values_of(each.value_model.eval(), row) for each in (again, trainer)))


def test_an_adapter_that_is_not_lora(tmp_path, base):
    config = IA3Config(target_modules=["v_proj"], feedforward_modules=[], task_type="CAUSAL_LM")
    trainer = make_trainer(tmp_path, base, None, {"peft_config": config}, beta=0.5)
    assert_trains_against(trainer, logits(AutoModelForCausalLM.from_pretrained(base)))


@pytest.mark.parametrize("name", [False, "pissa_niter_4", "corda", "astra", "lora_ga", "loftq"])
def test_a_start_that_changes_the_policy_or_cannot_be_loaded_again_is_refused(tmp_path, base, name):
    config = lora(init_lora_weights=name, **({"loftq_config": LoftQConfig()} if name == "loftq" else {}))
    with pytest.raises(InputError, match=f"`init_lora_weights={name}` is not supported"):
        make_trainer(tmp_path, base, None, {"peft_config": config})


@pytest.mark.parametrize("name", ["pissa_niter_4", "corda", "astra", "lora_ga"])
def test_a_saved_start_that_cannot_be_repeated_is_refused(tmp_path, base, name, capsys):
    adapter = tmp_path / "adapter"
    get_peft_model(AutoModelForCausalLM.from_pretrained(base), lora()).save_pretrained(adapter)
    file = adapter / "adapter_config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | {"init_lora_weights": name}))
    with pytest.raises(InputError, match=f"`init_lora_weights={name}`.*`path_initial_model_for_weight_conversion`"):
        make_trainer(tmp_path, str(adapter))
    assert rlkit("check", write_recipe(tmp_path, str(adapter))) == 2
    assert f"`init_lora_weights={name}`" in capsys.readouterr().err


@pytest.mark.parametrize("name", [False, "pissa_niter_4"])
def test_a_saved_start_that_is_random_or_converted_loads(tmp_path, base, name):
    model = get_peft_model(AutoModelForCausalLM.from_pretrained(base), lora(init_lora_weights=name))
    expected, first = logits(model), str(tmp_path / "first")
    model.save_pretrained(first)
    model.save_pretrained(tmp_path / "saved", path_initial_model_for_weight_conversion=first if name else None)
    torch.testing.assert_close(logits(make_trainer(tmp_path, str(tmp_path / "saved")).model), expected)


def test_the_check_at_the_start_finds_a_moved_policy_and_a_wrong_reference(tmp_path, base, monkeypatch):
    config = IA3Config(target_modules=["v_proj"], feedforward_modules=[], init_ia3_weights=False)
    with pytest.raises(InputError, match="moved the policy's log-probs"):
        make_trainer(tmp_path, base, None, {"peft_config": config})
    monkeypatch.setattr(start.StartingAdapter, "of", lambda policy, is_new: reference.StartingAdapter(policy, None))
    with pytest.raises(InputError, match="The reference's log-probs differ"):
        make_trainer(tmp_path, base, None, {"peft_config": lora(init_lora_weights="pissa")}, beta=0.1)


@pytest.mark.parametrize("tied", [False, True])
@pytest.mark.parametrize("name", ["True", "embeddings", "modules_to_save", "tokens"])
def test_an_adapter_with_added_tokens_loads_again(tmp_path, name, tied):
    model = AutoModelForCausalLM.from_pretrained(save_tiny(tmp_path / "base", tie_word_embeddings=tied))
    words = tokenizer(merged=["<a>", "<b>"])
    model.resize_token_embeddings(len(words), mean_resizing=False)
    options = OPTIONS[name] | ({"trainable_token_indices": [5, VOCABULARY + 1]} if name == "tokens" else {})
    first = make_trainer(tmp_path / "first", model, None, {"peft_config": lora(**options), "processing_class": words})
    first.train()
    first.save_model()
    second = make_trainer(tmp_path / "second", str(tmp_path / "first"), None, {"processing_class": None}, beta=0.1)
    torch.testing.assert_close(logits(second.model), logits(first.model))
    assert len(second.processing_class) == VOCABULARY + 2
    assert rlkit("check", write_recipe(tmp_path, str(tmp_path / "first"))) == 0


@pytest.mark.parametrize("kind", ["llama", "gpt2"])
@pytest.mark.parametrize("peft_config", [None, LoraConfig()], ids=["whole", "lora"])
def test_a_float32_head_on_tied_embeddings(tmp_path, kind, peft_config):
    model, options = tiny(kind, tie_word_embeddings=True).bfloat16(), {"peft_config": peft_config, "rollout_func": None}
    options["reward_funcs"] = lambda completions, **_: list(map(len, completions))
    trainer = make_trainer(tmp_path, model, None, options, cast_lm_head_to_fp32=True, beta=0.1)
    trainer.train()
    assert logits(trainer.model).dtype == torch.float32
    assert model.base_model(IDS)[0].dtype == (torch.bfloat16 if peft_config else torch.float32)
    assert logged(trainer, "kl")[0] == 0 < min(logged(trainer, "grad_norm"))


def test_a_float32_head_with_trainable_tokens_on_tied_embeddings(tmp_path):
    model = save_tiny(tmp_path / "base", tie_word_embeddings=True)
    options = {"rollout_func": None, "reward_funcs": lambda completions, **_: list(map(len, completions))}
    settings = {"cast_lm_head_to_fp32": True, "beta": 0.1, "model_init_kwargs": {"dtype": "bfloat16"}}
    for folder, config in (("fresh", lora(**OPTIONS["tokens"])), ("continued", None)):
        trainer = make_trainer(tmp_path / folder, model, None, options | {"peft_config": config}, **settings)
        trainer.train()
        trainer.save_model()
        assert logits(trainer.model).dtype == torch.float32
        assert trainer.model.get_base_model().model(IDS)[0].dtype == torch.bfloat16
        assert logged(trainer, "kl")[0] == 0 < min(logged(trainer, "grad_norm"))
        model = str(tmp_path / folder)


EXPERTS = {"num_experts": 3, "num_experts_per_tok": 2, "moe_intermediate_size": 8, "shared_expert_intermediate_size": 8}
LINEAR = {"layer_types": ["linear_attention", "full_attention"], "linear_key_head_dim": 8, "linear_value_head_dim": 8}
LINEAR |= {"linear_num_key_heads": 1, "linear_num_value_heads": 2}
TEXT = COMMON | {"vocab_size": VOCABULARY, "eos_token_id": 2, "pad_token_id": 0}
VISION = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
WITH_IMAGES = {
    "mistral3": {"text_config": TEXT | {"model_type": "mistral"}, "vision_config": VISION | {"head_dim": 8}},
    "qwen3_5": {"text_config": TEXT | LINEAR, "vision_config": {"depth": 1, "hidden_size": 16, "num_heads": 2}},
}


@pytest.mark.parametrize("kind", ["qwen3_moe", "qwen3_next", *WITH_IMAGES])
def test_what_check_accepts_trains_and_goes_on_from_what_it_saved(tmp_path, kind):
    if kind in WITH_IMAGES:
        model = AutoModelForImageTextToText.from_config(AutoConfig.for_model(kind, **WITH_IMAGES[kind]))
    else:
        model = tiny(kind, **(EXPERTS | LINEAR if kind == "qwen3_next" else {}))
    model.save_pretrained(tmp_path / "model")
    tokenizer().save_pretrained(tmp_path / "model")
    targets = r".*language_model.*\.q_proj" if kind in WITH_IMAGES else "all-linear"
    settings = {"use_peft": True, "lora_target_modules": targets, "beta": 0.1, "max_steps": 2, "max_eval_samples": 2}
    recipe, run = write_recipe(tmp_path, str(tmp_path / "model"), **settings), tmp_path / "run"
    assert rlkit("check", recipe) == rlkit("train", recipe) == rlkit("eval", run, "--k", 1) == 0
    assert rlkit("train", recipe, "--max_steps", 3) == 0
    assert rlkit("train", recipe, "--model_name_or_path", run, "--output_dir", tmp_path / "on") == 0
    before, after = (json.loads((folder / "eval.json").read_text()) for folder in (run, tmp_path / "on"))
    assert after["before"] == before["after"] and lines(tmp_path / "on" / "metrics.jsonl")[0]["kl"] == 0


def test_an_error_from_peft_gives_its_real_cause(tmp_path, capsys):
    settings = {"use_peft": True, "lora_target_modules": "all-linear", "disable_dropout": False}
    assert rlkit("check", write_recipe(tmp_path, save_tiny(tmp_path / "model", "qwen3_moe"), **settings)) == 2
    printed = capsys.readouterr().err
    assert "Set `lora_dropout: 0`" in printed and "Use `all-linear`" not in printed
