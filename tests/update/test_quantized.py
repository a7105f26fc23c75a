"""QLoRA, with the real bitsandbytes."""

import bitsandbytes
import pytest
import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, BitsAndBytesConfig

from tests.kit import oracle
from tests.kit.exactness import TOLERANCE
from tests.kit.models import relative_error, save_tiny, weights
from tests.kit.oracle import Spec
from tests.kit.scripted import Script, make_trainer


def adapter(model):
    return {name: value for name, value in weights(model).items() if "lora_" in name}


def four_bit(tmp_path, **settings):
    folder = save_tiny(tmp_path / "model", hidden_size=64, intermediate_size=64, head_dim=32, initializer_range=0.1)
    options = {
        "quantization_config": BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4"),
        "peft_config": LoraConfig(r=2, target_modules="all-linear", task_type="CAUSAL_LM"),
    }
    return folder, make_trainer(tmp_path / "run", folder, None, options, **settings)


@pytest.mark.parametrize("checkpointing", [False, True])
def test_the_update_is_that_of_the_dequantised_model(tmp_path, monkeypatch, checkpointing):
    monkeypatch.setattr(bitsandbytes.nn.modules, "has_avx512bf16", lambda: True)  # where it repacks in eval mode
    folder, trainer = four_bit(tmp_path, beta=0.1, activation_checkpointing=checkpointing)
    plain = AutoModelForCausalLM.from_pretrained(folder)
    plain = get_peft_model(plain, LoraConfig(r=2, target_modules="all-linear", task_type="CAUSAL_LM"))
    for name, weight in trainer.model.named_parameters():
        state = getattr(weight, "quant_state", None)
        values = bitsandbytes.functional.dequantize_4bit(weight.data, state) if state else weight.data
        plain.get_parameter(name).data.copy_(values)
    assert trainer.policy.supports_packing and any(weight.dtype == torch.uint8 for weight in trainer.model.parameters())
    trainer.train()
    expected, _ = oracle.train(Spec(beta=0.1), Script(), plain)
    assert relative_error(adapter(trainer.model), adapter(expected), adapter(plain)) < TOLERANCE


def test_in_bf16_the_adapter_stays_in_float32_and_takes_small_steps(tmp_path):
    _, trainer = four_bit(tmp_path, bf16=True, optim="adamw_torch", learning_rate=3e-5)
    assert {weight.dtype for weight in trainer.model.parameters() if weight.requires_grad} == {torch.float32}
    before = adapter(trainer.model)
    trainer.train()
    assert torch.cat([(value != before[name]).flatten() for name, value in adapter(trainer.model).items()]).all()
