"""Keep the weights that train in float32. In 16 bits, a step of 1e-6 rounds away for nearly every weight."""

from collections.abc import Iterator
from contextlib import contextmanager
from copy import deepcopy
from functools import partial
from pathlib import Path
from typing import Any

import torch
from peft import PeftModel
from peft.tuners.tuners_utils import BaseTunerLayer
from torch import Tensor, nn

from rlkit.policy.adapters import base_of
from rlkit.policy.shards import is_sharded

NARROW = (torch.bfloat16, torch.float16)


def widen_trained(model: nn.Module) -> None:
    """Make what trains float32, in place. Under an adapter the frozen weights stay as they are; else they follow.

    A model that ZeRO-3 has sharded is left alone, since DeepSpeed steps float32 copies of its weights.
    """
    if is_sharded(model):
        return
    # An `original_module` is dropped when the adapter is merged.
    weights = (weight for name, weight in model.named_parameters() if "original_module" not in name)
    frozen = next((weight for weight in weights if weight.dtype in NARROW and not weight.requires_grad), None)
    if frozen is not None and any(isinstance(layer, BaseTunerLayer) for layer in model.modules()):
        _compute_like(frozen, model)
        tensors: list[Tensor] = [weight for weight in model.parameters() if weight.requires_grad]
    else:
        tensors = [*model.parameters(), *model.buffers()]
    for tensor in tensors:
        if tensor.dtype in NARROW:
            tensor.data, tensor.grad = tensor.data.float(), None


def _compute_like(frozen: Tensor, model: nn.Module) -> None:
    """Have the layers that train, such as `modules_to_save`, go on computing in the precision of their neighbours."""
    tuners = [layer for layer in model.modules() if isinstance(layer, BaseTunerLayer)]
    adapters = {module for layer in tuners for module in layer.modules() if module is not layer.get_base_layer()}
    for module in model.modules():
        weights = module.named_parameters(recurse=False)
        names = [name for name, weight in weights if weight.requires_grad and weight.dtype in NARROW]
        if names and module not in adapters:  # PEFT casts an adapter's inputs and outputs itself
            module.register_forward_pre_hook(partial(_show_rounded, names, frozen))
            module.register_forward_hook(partial(_show_exact, names), always_call=True)


def _show_rounded(names: list[str], like: Tensor, module: nn.Module, _: Any) -> None:
    """A plain attribute hides the parameter of its name. The gradient reaches that parameter through the cast."""
    vars(module).update({name: getattr(module, name).to(like.dtype) for name in names})


def _show_exact(names: list[str], module: nn.Module, *_: Any) -> None:
    for name in names:
        vars(module).pop(name, None)


@contextmanager
def keeping_precision(model: Any) -> Iterator[None]:
    """Undo TRL's cast of a quantised model's adapter to bfloat16."""
    quantized = isinstance(model, PeftModel) and getattr(base_of(model), "is_quantized", False)
    before = [(weight, weight.data) for weight in model.parameters() if weight.requires_grad] if quantized else []
    yield
    for weight, values in before:
        weight.data = values.to(weight.device)


@contextmanager
def seeding_masters(model: nn.Module, mixed_precision: str) -> Iterator[None]:
    """Around the start of a DeepSpeed engine, which rounds the weights before it takes its float32 copies of them."""
    from deepspeed.utils import safe_set_full_fp32_param

    dtype = {"bf16": torch.bfloat16, "fp16": torch.float16}.get(mixed_precision, torch.float32)
    trained = [weight for weight in model.parameters() if weight.requires_grad and not hasattr(weight, "ds_id")]
    exact = [(weight, weight.detach().cpu()) for weight in trained if (weight != weight.to(dtype)).any()]
    yield
    for weight, values in exact:
        safe_set_full_fp32_param(weight, values.to(weight.device))


def masters(model: nn.Module, keep: bool) -> dict[str, Tensor]:
    """A DeepSpeed engine's float32 copies of the 16-bit weights that train, if `keep`. Every process must call this."""
    from deepspeed.utils import safe_get_full_fp32_param

    copies = {}
    for weight in model.parameters():
        if weight.requires_grad and weight.dtype in NARROW:
            whole = safe_get_full_fp32_param(weight)
            if keep:
                copies[weight] = whole.cpu()
    return {name: copies[weight] for name, weight in model.named_parameters(remove_duplicate=False) if weight in copies}


def record_float32(model: Any, folder: Path) -> None:
    """`save_pretrained` writes down the precision that the model computes in, and loading would round to that."""
    if not isinstance(model, PeftModel):
        config = deepcopy(model.config)
        config.dtype = torch.float32
        config.save_pretrained(folder)


def computes_narrowly(model: Any) -> bool:
    """Whether a pass that is made now may round more than float32 does."""
    return model.dtype != torch.float32 or torch.is_autocast_enabled(model.device.type)
