"""Faster linear layers for decoding. They work on copies, so the model's own weights never change."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from peft.tuners.lora import Linear as LoraLinear
from peft.tuners.tuners_utils import BaseTunerLayer
from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.pytorch_utils import Conv1D

from rlkit.policy.fused_lora import FusedLinear
from rlkit.policy.vision_tower import tower_of

# Layers of these names usually read one input. Where they do not, the result is still right, and only slower.
SIBLINGS = (("q_proj", "k_proj", "v_proj"), ("gate_proj", "up_proj"))
# oneDNN builds a kernel for each new number of rows, in half a millisecond. A smaller weight never repays that.
PACKED_FROM = 100_000
Weights = tuple[Tensor, Tensor | None]


def _effective_weight(layer: Any) -> Weights | None:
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
    packs = weight.device.type == "cpu" and dtype == torch.float32 and torch.backends.mkldnn.is_available()
    if packs and weight.numel() >= PACKED_FROM:
        # With few rows a product is mostly spent rearranging the weight, so oneDNN does that once, here.
        packed = torch.ops.mkldnn._reorder_linear_weight(weight, rows)
        return lambda x: torch.ops.mkldnn._linear_pointwise(x.to(dtype), packed, bias, "none", [], "").to(x.dtype)
    return lambda x: nn.functional.linear(x.to(dtype), weight, bias).to(x.dtype)


class _SharedProduct:
    """One product for several layers that read the same input. Each takes its own columns of the result."""

    def __init__(self, parts: Sequence[Weights], dtype: torch.dtype, rows: int) -> None:
        weights, biases = zip(*parts, strict=True)
        bias = None if biases[0] is None else torch.cat(biases)
        self.product, self.sizes = _product(torch.cat(weights), bias, dtype, rows), list(map(len, weights))
        self._input: Tensor | None = None
        self._unread: dict[int, Tensor] = {}

    def part(self, index: int, x: Tensor) -> Tensor:
        if x is not self._input or index not in self._unread:
            self._input, self._unread = x, dict(enumerate(self.product(x).split(self.sizes, dim=-1)))
        return self._unread.pop(index).contiguous()


def _faster_forwards(module: nn.Module, dtype: torch.dtype, rows: int) -> Iterator[tuple[nn.Module, Callable]]:
    children = dict(module.named_children())
    if isinstance(module, PreTrainedModel) and module.base_model is module:  # the tower's features serve the update too
        children = {name: child for name, child in children.items() if name not in tower_of(module)}
    linear = {name: found for name, child in children.items() if (found := _effective_weight(child))}
    for name in [name for name in children if name not in linear and not isinstance(children[name], BaseTunerLayer)]:
        yield from _faster_forwards(children[name], dtype, rows)
    for names in (names for names in SIBLINGS if linear.keys() >= {*names}):
        if len({(linear[name][0].shape[1], linear[name][1] is None) for name in names}) == 1:
            shared = _SharedProduct([linear.pop(name) for name in names], dtype, rows)
            yield from ((children[name], partial(shared.part, index)) for index, name in enumerate(names))
    yield from ((children[name], _product(*weights, dtype, rows)) for name, weights in linear.items())


@contextmanager
def merged_linears(model: nn.Module, dtype: torch.dtype, rows: int) -> Iterator[dict[nn.Module, Callable]]:
    """For a while, compute each linear layer and its LoRA as one product in `dtype`, tuned for `rows` rows."""
    with torch.no_grad(), torch.autocast(next(model.parameters()).device.type, enabled=False):
        forwards = dict(_faster_forwards(model, dtype, rows))
    _put_in(forwards)
    try:
        yield forwards
    finally:
        _take_out(forwards)


@contextmanager
def unmerged(forwards: dict[nn.Module, Callable]) -> Iterator[None]:
    """Inside `merged_linears`, which gives `forwards`: the model is itself again for a while."""
    _take_out(forwards)
    try:
        yield
    finally:
        _put_in(forwards)


def _put_in(forwards: dict[nn.Module, Callable]) -> None:
    for layer, forward in forwards.items():
        layer.forward = forward


def _take_out(forwards: dict[nn.Module, Callable]) -> None:
    for layer in forwards:
        del layer.forward
