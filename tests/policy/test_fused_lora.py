"""rlkit's LoRA layer against PEFT's own."""

from copy import deepcopy

import pytest
import torch

from rlkit.policy.fused_lora import fuse_adapters
from tests.kit.models import tiny, with_lora


@pytest.mark.parametrize(
    ("kind", "options", "dtype", "autocast"),
    [
        ("llama", {"use_rslora": True, "lora_dropout": 0.3}, torch.float32, False),
        ("gpt2", {"fan_in_fan_out": True}, torch.float32, False),
        ("qwen2", {"lora_bias": True}, torch.float32, False),
        ("llama", {"use_dora": True}, torch.float32, False),
        ("llama", {}, torch.bfloat16, False),
        ("llama", {}, torch.bfloat16, True),
    ],
)
def test_it_gives_pefts_logits_and_gradients(kind, options, dtype, autocast):
    def results(model):
        torch.manual_seed(0)
        with torch.autocast("cpu", torch.bfloat16, autocast):
            logits = model(torch.arange(4, 20).view(2, 8)).logits
        gradients = torch.autograd.grad(
            logits.float().square().sum(), [p for p in model.parameters() if p.requires_grad]
        )
        return logits.float().detach(), torch.cat([gradient.flatten() for gradient in gradients])

    plain = with_lora(tiny(kind).to(dtype), **options).train()
    fuse_adapters(fused := deepcopy(plain))
    for ours, theirs in zip(results(fused), results(plain), strict=True):
        assert (ours - theirs).norm() <= (0.1 if autocast else 1e-5) * theirs.norm()
    assert fused.state_dict().keys() == plain.state_dict().keys()
