"""Copy the weights that train, and give a model such a copy for a while. Every process must make each call."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from rlkit.policy.shards import gathered, is_sharded


def copy_of_trained(model: nn.Module, keep: bool = True) -> dict[str, Tensor]:
    """On the host. A process that does not `keep` one only helps to gather them."""
    trainable = {name: weight for name, weight in model.named_parameters() if weight.requires_grad}
    with gathered(trainable.values()):
        return {name: weight.detach().to("cpu", copy=True) for name, weight in trainable.items() if keep}


@contextmanager
def holding(model: nn.Module, values: dict[str, Tensor], engine: Any) -> Iterator[None]:
    """`engine` is what wraps the model, if anything does."""
    own = _swap(model, values, engine)
    try:
        yield
    finally:
        _swap(model, own, engine)


@torch.no_grad()
def _swap(model: nn.Module, values: dict[str, Tensor], engine: Any) -> dict[str, Tensor]:
    if engine is not None and is_sharded(model):
        engine.empty_partition_cache()  # ZeRO-3 may be fetching the weights ahead of a pass
    weights = {name: model.get_parameter(name) for name in values}
    with gathered(weights.values(), to_modify=True):
        before = {name: weight.detach().clone() for name, weight in weights.items()}
        for name, weight in weights.items():
            weight.copy_(values[name])
    return before
