"""Call an advantage or a surrogate with what it names, and check what a user's own returns."""

from collections.abc import Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor

from rlkit.common.errors import InputError, NonFiniteError
from rlkit.common.secrets import reveal
from rlkit.config.specs import AdvantageSpec, LossSpec
from rlkit.objective.surrogates import Surrogate
from rlkit.usercode.methods import Method, call_by_name, call_method, named_by


def own_advantages(spec: AdvantageSpec, offered: Mapping[str, Any]) -> Tensor:
    """(groups, members), with 0 for a row that is not scored."""
    scored = ~offered["rewards"].isnan()
    result = call_method("advantage", spec.advantage, {**offered, **reveal(spec.advantage_kwargs or {})})
    return _checked("advantage", spec.advantage, result, scored, "(groups, members)").detach().double()


def token_loss(spec: LossSpec, offered: Mapping[str, Tensor]) -> Tensor | Surrogate:
    """(rows, tokens)."""
    settings = spec.surrogate_settings
    if not isinstance(spec.surrogate, Method):
        return call_by_name(spec.surrogate_function, {**offered, **settings})
    inputs = {name: value.clone() for name, value in offered.items()}
    for value in (inputs[name] for name in named_by(spec.surrogate.function) if name in inputs):
        if value.requires_grad and not spec.fp16:  # there the loss scaler overflows on purpose
            value.register_hook(partial(_checked_gradient, spec.surrogate, offered["live"]))
    result = call_method("surrogate", spec.surrogate, {**inputs, **settings, **reveal(spec.surrogate_kwargs or {})})
    loss = result.loss if isinstance(result, Surrogate) else result  # from a built-in one that it has called
    loss = _checked("surrogate", spec.surrogate, loss, offered["live"], "(rows, tokens)")
    if not loss.requires_grad:
        raise InputError(
            f"`surrogate`: the loss of {spec.surrogate} has no gradient. Compute it from `new`, `ratio` or `entropy`, "
            "without `detach`."
        )
    return loss


def _checked_gradient(method: str, live: Tensor, gradient: Tensor) -> Tensor:
    gradient = gradient.where(live, 0)
    if not gradient.isfinite().all():
        raise NonFiniteError(
            f"`surrogate`: the gradient of {method} is not finite. Look for a root or a norm at 0, and for a `where` "
            "whose other branch is not finite. The weights were not changed."
        )
    return gradient


def _checked(key: str, method: str, result: Any, counted: Tensor, dimensions: str) -> Tensor:
    """Only the entries that count need to be finite. The others become 0."""
    if not isinstance(result, Tensor) or result.shape != counted.shape:
        found = f"the shape {tuple(result.shape)}" if isinstance(result, Tensor) else f"a {type(result).__name__}"
        raise InputError(
            f"`{key}`: {method} returned {found}. Return a tensor of {dimensions}, which here is "
            f"{tuple(counted.shape)}. rlkit does the averaging."
        )
    result = result.where(counted, torch.zeros((), dtype=result.dtype))
    if not result.isfinite().all():
        hint = " An unscored reward is NaN: use `nanmean` and the like." if key == "advantage" else ""
        raise InputError(f"`{key}`: {method} returned a value that is not finite. Look for a 0/0 or a log of 0.{hint}")
    return result
