"""Cut a rollout into optimizer steps, and a step into each process's micro-batches."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from rlkit.objective.averaging import token_weights
from rlkit.policy.batch import Batch, distinct
from rlkit.trainers.config import GRPOConfig
from rlkit.trainers.rollout import Rollout


@dataclass(frozen=True)
class MicroBatch:
    """Some rows of a rollout. With no rows it is a filler: one token of weight 0, so that a process keeps in step."""

    rollout: Rollout
    rows: list[int]
    batch: Batch
    weights: Tensor

    @property
    def counted(self) -> Tensor:
        """The tokens that metrics count."""
        return self.batch.live & bool(self.rows)

    def take(self, values: Tensor) -> Tensor:
        """This micro-batch's piece of one of the rollout's tensors."""
        if not self.rows:
            return torch.zeros_like(self.weights)
        return values[self.rows, : self.weights.shape[1]].to(self.weights.dtype).to(self.weights.device)


def micro_batches(rollout: Rollout, part: int, args: GRPOConfig, share_prompts: bool) -> list[MicroBatch]:
    """This process's share of one optimizer step. Every process gets equally many, and at least one."""
    rows = torch.arange(len(rollout.live)).tensor_split(args.parts)[part]
    # Weights are fixed here, over the whole step, so nothing below can change the update.
    weights = torch.zeros(rollout.live.shape)
    weights[rows] = token_weights(rollout.live[rows], args.loss_aggregation, args.max_completion_length).float()

    needed = rows[rollout.needed[rows]].tolist()
    passes = max(1, math.ceil(len(needed) / (args.per_device_train_batch_size * args.world_size)))
    chunks = _least_padding(rollout, needed, passes * args.world_size, share_prompts)
    turns = [chunks[start : start + args.world_size] for start in range(0, len(chunks), args.world_size)]
    return [_build(rollout, turn[args.process_index], weights, _can_share(rollout, turn), args) for turn in turns]


def _can_share(rollout: Rollout, chunks: list[list[int]]) -> bool:
    """Whether to share prompts in the chunks that the processes compute side by side.

    They must all decide alike. Sharing changes the order in which gradients arrive, and ZeRO-2 adds them up by order.
    """
    prompts = [[rollout.prompts[row] for row in chunk] for chunk in chunks]
    repeated = any(len(distinct(own)[0]) < len(own) for own in prompts)
    return repeated and all(len(prompt) > 1 for own in prompts for prompt in own)


def _least_padding(rollout: Rollout, rows: list[int], count: int, share_prompts: bool) -> list[list[int]]:
    """Cut rows into near-equal chunks: by prompt, by completion length or by full length, whichever computes less."""
    prompts, completions = rollout.prompts, rollout.completions

    def cost(chunk: Sequence[int]) -> int:
        different = distinct([prompts[row] for row in chunk])[0]
        if share_prompts and len(different) < len(chunk):
            return len(different) * max(map(len, different)) + len(chunk) * max(len(completions[row]) for row in chunk)
        return len(chunk) * max((len(prompts[row]) + len(completions[row]) for row in chunk), default=0)

    orders = [
        sorted(rows, key=lambda row: (len(prompts[row]), prompts[row], len(completions[row]))),
        sorted(rows, key=lambda row: len(completions[row])),
        sorted(rows, key=lambda row: len(prompts[row]) + len(completions[row])),
    ]
    plans = [[chunk.tolist() for chunk in torch.tensor(order).tensor_split(count)] for order in orders]
    return min(plans, key=lambda plan: sum(map(cost, plan)))


def _build(rollout: Rollout, rows: list[int], weights: Tensor, share: bool, args: GRPOConfig) -> MicroBatch:
    device = args.device
    if not rows:
        one = torch.ones(1, 1, dtype=torch.bool, device=device)
        return MicroBatch(rollout, rows, Batch([[0, 0]], [[0]], one, share), torch.zeros(1, 1, device=device))
    completions = [rollout.completions[row] for row in rows]
    width = max(map(len, completions))
    prompts, live = [rollout.prompts[row] for row in rows], rollout.live[rows, :width].to(device)
    batch = Batch(prompts, completions, live, share, args.pad_to_multiple_of)
    return MicroBatch(rollout, rows, batch, weights[rows, :width].to(device))
