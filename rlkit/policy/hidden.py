"""Two ways to the hidden states that predict a batch's live tokens. Both return (live tokens, width)."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from rlkit.policy.batch import Batch, distinct, padded, positions


def whole_rows(model: Callable[..., Any], batch: Batch, output: str = "last_hidden_state") -> Tensor:
    """Run every row in full. Padding is on the right, where no causal model can see it."""
    rows = [[*prompt, *completion[:-1]] for prompt, completion in zip(batch.prompts, batch.completions, strict=True)]
    ids, mask = padded(rows, "right", batch.live.device, batch.pad_multiple)
    states = getattr(model(input_ids=ids, attention_mask=mask, use_cache=False), output)
    row, token = batch.live.nonzero(as_tuple=True)
    starts = torch.tensor([len(prompt) - 1 for prompt in batch.prompts], device=row.device)
    return states[row.to(states.device), (starts[row] + token).to(states.device)]


def shared_prompts(backbone: nn.Module, batch: Batch) -> Tensor:
    """Run each different prompt once, and its completions on its key-value cache. Gradients flow through the cache.

    Every prompt needs two tokens or more.
    """
    prompts, owners = distinct(batch.prompts)
    device = batch.live.device
    owner = torch.tensor(owners, device=device)

    # The last prompt token predicts the first completion token, so it goes with the completion.
    head, head_mask = padded([prompt[:-1] for prompt in prompts], "left", device, batch.pad_multiple)
    cache = backbone(input_ids=head, attention_mask=head_mask, position_ids=positions(head_mask), use_cache=True).cache
    cache.reorder_cache(owner)

    tails = [[prompt[-1], *tokens[:-1]] for prompt, tokens in zip(batch.prompts, batch.completions, strict=True)]
    tail, tail_mask = padded(tails, "right", device, batch.pad_multiple)
    mask = torch.cat([head_mask[owner], tail_mask], dim=1)
    places = positions(mask)[:, head.shape[1] :]
    states = backbone(input_ids=tail, attention_mask=mask, position_ids=places, cache=cache, use_cache=True)
    hidden = states.last_hidden_state
    return hidden[:, : batch.live.shape[1]][batch.live.to(hidden.device)]
