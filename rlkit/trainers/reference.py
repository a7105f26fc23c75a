"""The frozen starting policy: a second model, or with LoRA the same model without what it has learnt."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from peft import PeftModel
from torch import nn
from trl.models import prepare_deepspeed
from trl.trainer.utils import use_adapter

from rlkit.policy.modes import clone, evaluating
from rlkit.policy.sharding import is_sharded
from rlkit.trainers.trl_base import TRLBase


def copy_if_in_memory(model: Any, peft_config: Any) -> nn.Module | None:
    """TRL loads the reference from the model's path, which misses whatever happened to the weights since."""
    if isinstance(model, str | PeftModel) or peft_config is not None or is_sharded(model):
        return None
    return clone(model).eval().requires_grad_(False)


def place(trainer: TRLBase, reference: nn.Module) -> nn.Module:
    """Give a reference the policy's device and precision."""
    if trainer.is_deepspeed_enabled:
        return prepare_deepspeed(reference, trainer.accelerator)
    return trainer.accelerator.prepare_model(reference, evaluation_mode=True)


@contextmanager
def reference_of(trainer: TRLBase) -> Iterator[nn.Module]:
    if trainer.ref_model is not None:
        yield trainer.ref_model
        return
    model = trainer.model
    with evaluating(model), use_adapter(model, "ref" if "ref" in model.peft_config else None):
        yield model
