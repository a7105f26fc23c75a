"""Put a model in the state that a pass needs."""

from collections.abc import Iterator
from contextlib import contextmanager
from copy import deepcopy

from torch import nn
from transformers.modeling_layers import GradientCheckpointingLayer


@contextmanager
def evaluating(model: nn.Module) -> Iterator[None]:
    """Eval mode for a while."""
    modes = [(module, module.training) for module in model.modules()]
    model.eval()
    try:
        yield
    finally:
        for module, training in modes:
            module.training = training


def train_without_dropout(model: nn.Module) -> None:
    """Eval mode everywhere, except in the layers that checkpoint their activations only in train mode.

    Eval mode also reaches the dropout that attention applies as a function, which no `nn.Dropout` module shows.
    """
    for module in model.modules():
        checkpoints = isinstance(module, GradientCheckpointingLayer) and module.gradient_checkpointing
        module.training = checkpoints or module is model
        if checkpoints:
            for name, value in vars(module).items():
                if "drop" in name and isinstance(value, float):
                    setattr(module, name, 0.0)


def set_training_mode(model: nn.Module, disable_dropout: bool) -> None:
    train_without_dropout(model) if disable_dropout else model.train()


def clone(model: nn.Module, share_frozen: bool = False) -> nn.Module:
    """A copy with the `forward` of its class. With `share_frozen`, weights that do not train are not copied."""
    shared = {id(p): p for p in model.parameters() if share_frozen and not p.requires_grad}
    twin = deepcopy(model, shared)
    for module in twin.modules():
        # What a trainer patched in still calls the original. Accelerate's placement hooks are copied whole.
        if not hasattr(module, "_hf_hook"):
            vars(module).pop("forward", None)
            vars(module).pop("_original_forward", None)
    return twin
