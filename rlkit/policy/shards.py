"""Reach the weights of a model that ZeRO-3 has split across processes."""

from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from typing import Any

from torch import nn
from transformers.integrations import deepspeed as integration
from transformers.modeling_layers import GradientCheckpointingLayer


def is_sharded(module: nn.Module) -> bool:
    return any(hasattr(parameter, "ds_id") for parameter in module.parameters())


def gathered(weights: nn.Module | Iterable[Any], to_modify: bool = False) -> AbstractContextManager:
    """Make weights whole for a while. Every process must enter. Does nothing without ZeRO-3."""
    parameters: Iterable[Any] = weights.parameters() if isinstance(weights, nn.Module) else weights
    # A weight that is whole already has a shard too, which a change must reach.
    missing = [p for p in parameters if hasattr(p, "ds_id") and (to_modify or p.ds_status.name != "AVAILABLE")]
    if not missing:
        return nullcontext()
    import deepspeed

    return deepspeed.zero.GatheredParameters(missing, modifier_rank=0 if to_modify else None)


@contextmanager
def fetching(model: nn.Module) -> Iterator[None]:
    """Let a sharded model that has no engine yet run without gradients, with one layer whole at a time."""
    held: dict[nn.Module, ExitStack] = {}

    def fetch(module: nn.Module, _: Any) -> None:
        held[module] = ExitStack()
        held[module].enter_context(gathered([*module.parameters(isinstance(module, GradientCheckpointingLayer))]))

    with ExitStack() as hooks:
        for module in model.modules() if is_sharded(model) else ():
            hooks.enter_context(module.register_forward_pre_hook(fetch, prepend=True))
            hooks.enter_context(module.register_forward_hook(lambda done, *_: held.pop(done).close(), always_call=True))
        yield


@contextmanager
def unsharded_loading() -> Iterator[None]:
    """Load models whole, although under ZeRO-3 `from_pretrained` shards every model unasked."""
    reference = integration._hf_deepspeed_config_weak_ref
    integration.unset_hf_deepspeed_config()
    try:
        yield
    finally:
        integration._hf_deepspeed_config_weak_ref = reference
