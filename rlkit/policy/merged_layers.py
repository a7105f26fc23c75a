"""Faster linear layers for decoding. They work on copies, so the model's own weights never change."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from peft.tuners.lora import Linear as LoraLinear
from peft.tuners.tuners_utils import BaseTunerLayer
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from rlkit.policy.fused_lora import FusedLinear


def _effective_weight(layer: Any) -> tuple[Tensor, Tensor | None] | None:
    """The (outputs, inputs) weight and the bias that the layer computes with; None unless it is plainly linear."""
    if "forward" in vars(layer):
        return None
    if type(layer) is nn.Linear:
        return layer.weight, layer.bias
    if type(layer) is Conv1D:
        return layer.weight.T, layer.bias
    if type(layer) not in (LoraLinear, FusedLinear) or layer.lora_variant or layer.merged or layer.disable_adapters:
        return None
    base = _effective_weight(layer.base_layer)
    names = [name for name in layer.active_adapters if name in layer.lora_A]
    if base is None or any(layer.lora_B[name].bias is not None for name in names):
        return None
    weight = base[0].float()
    for name in names:
        up, down = layer.lora_B[name].weight.float(), layer.lora_A[name].weight.float()
        weight = torch.addmm(weight, up, down, alpha=layer.scaling[name])
    return weight, base[1]


def _product(weight: Tensor, bias: Tensor | None, dtype: torch.dtype, rows: int) -> Callable[[Tensor], Tensor]:
    weight, bias = weight.detach().to(dtype).contiguous(), None if bias is None else bias.detach().to(dtype)
    if weight.device.type == "cpu" and dtype == torch.float32 and torch.backends.mkldnn.is_available():
        # With few rows a product is mostly spent rearranging the weight, so oneDNN does that once, here.
        packed = torch.ops.mkldnn._reorder_linear_weight(weight, rows)
        return lambda x: torch.ops.mkldnn._linear_pointwise(x.to(dtype), packed, bias, "none", [], "").to(x.dtype)
    return lambda x: nn.functional.linear(x.to(dtype), weight, bias).to(x.dtype)


def _linear_layers(module: nn.Module) -> Iterator[tuple[nn.Module, Tensor, Tensor | None]]:
    for child in module.children():
        if found := _effective_weight(child):
            yield child, *found
        elif not isinstance(child, BaseTunerLayer):
            yield from _linear_layers(child)


@contextmanager
def merged_linears(model: nn.Module, dtype: torch.dtype, rows: int) -> Iterator[None]:
    """For a while, compute each linear layer and its LoRA as one product in `dtype`, tuned for `rows` rows."""
    swapped = []
    try:
        with torch.no_grad(), torch.autocast(next(model.parameters()).device.type, enabled=False):
            for layer, weight, bias in _linear_layers(model):
                layer.forward = _product(weight, bias, dtype, rows)
                swapped.append(layer)
        yield
    finally:
        for layer in swapped:
            del layer.forward
