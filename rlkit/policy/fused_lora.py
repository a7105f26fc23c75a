"""PEFT's plain LoRA layer with fewer passes over its wide input and output."""

from typing import Any

import torch
from peft.tuners.lora import Linear
from torch import Tensor, nn


class FusedLinear(Linear):
    """One `addmm` does the adapter's second product, its scaling and the sum. Other cases go to PEFT."""

    def forward(self, x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        names = self.active_adapters
        is_plain = not (args or kwargs or self.disable_adapters or self.merged or self.lora_variant)
        if not is_plain or len(names) != 1 or names[0] not in self.lora_A:
            return super().forward(x, *args, **kwargs)
        down, up = self.lora_A[names[0]], self.lora_B[names[0]]
        # Under autocast, PEFT would widen the input only for the product to narrow it again.
        if up.bias is not None or not (torch.is_autocast_enabled(x.device.type) or x.dtype == down.weight.dtype):
            return super().forward(x)
        result, low = self.base_layer(x), down(self.lora_dropout[names[0]](x))
        summed = torch.addmm(result.flatten(0, -2), low.flatten(0, -2), up.weight.T, alpha=self.scaling[names[0]])
        return summed.view(result.shape)


def fuse_adapters(model: nn.Module) -> None:
    """Not for sharded weights, which are fetched only when their own module is called."""
    for module in model.modules():
        if type(module) is Linear:
            module.__class__ = FusedLinear
