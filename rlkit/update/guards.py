"""Keep NaN and infinity away from the weights, and let a step with nothing to learn from still be a step."""

from typing import Any

import torch
from torch import Tensor

from rlkit.common.errors import NonFiniteError

ADVICE = "The weights were not changed. Lower `learning_rate`, or check the scale of the rewards and the precision."


def check_loss(loss: Tensor, owner: str, step: int) -> None:
    if not loss.isfinite():
        raise NonFiniteError(f"The {owner}'s loss is {loss.item()} in step {step}. {ADVICE}")


def zero_loss(optimizer: torch.optim.Optimizer) -> Tensor:
    """A loss whose gradient is 0, and not None, so that momentum and weight decay still act. It takes no pass."""
    weights = [weight for group in optimizer.param_groups for weight in group["params"] if weight.requires_grad]
    # A weight that no earlier step has reached, such as a vision tower's, is left alone.
    weights = [weight for weight in weights if optimizer.state.get(weight)] or weights
    return torch.stack([weight.flatten()[:0].sum().float().to(weights[0].device) for weight in weights]).sum()


def check_engine_stepped(engine: Any, owner: str) -> None:
    """DeepSpeed skips a step whose gradient it finds not finite, and says nothing."""
    if not engine.was_step_applied():
        raise NonFiniteError(f"The {owner}'s gradient is not finite. {ADVICE}")


def guard_gradients(optimizer: Any, owner: str) -> None:
    """Check the gradient inside the optimizer's step, where DeepSpeed's own check may have let it through."""
    while not isinstance(optimizer, torch.optim.Optimizer) or hasattr(optimizer, "optimizer"):
        optimizer = optimizer.optimizer

    def check(optimizer: torch.optim.Optimizer, *_: Any) -> None:
        gradients = [p.grad for group in optimizer.param_groups for p in group["params"] if p.grad is not None]
        if not torch.nn.utils.get_total_norm(gradients).isfinite():
            raise NonFiniteError(f"The {owner}'s gradient is not finite. {ADVICE}")

    optimizer.register_step_pre_hook(check)
