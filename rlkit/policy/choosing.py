"""Turn logits into tokens, with random numbers that belong to the completion and not to the batch."""

from collections.abc import Sequence
from dataclasses import dataclass
from math import isqrt

import numpy as np
import torch
from torch import Tensor
from transformers import LogitsProcessorList, MinPLogitsWarper, TopKLogitsWarper, TopPLogitsWarper

# Whole numbers that seed one completion: the run's seed, the prompt's position, the place in the group.
# A completion whose key is None is greedy.
Key = tuple[int, ...] | None


@dataclass(frozen=True)
class Sampling:
    max_new_tokens: int
    stop_ids: tuple[int, ...]
    temperature: float = 1.0
    top_k: int = 0
    top_p: float = 1.0
    min_p: float | None = None
    repetition_penalty: float = 1.0


@dataclass
class Sample:
    """One completion. `logp` and `entropy` are over the whole vocabulary, at the temperature, before any cut."""

    ids: list[int]
    logp: list[float]
    entropy: list[float]


class Chooser:
    """Draws the tokens of a set of completions, and keeps them in `samples`."""

    def __init__(self, prompts: Sequence[Sequence[int]], keys: Sequence[Key], settings: Sampling) -> None:
        self.prompts, self.keys = prompts, keys
        self.settings = settings
        self.samples = [Sample([], [], []) for _ in keys]
        self._generators = [np.random.default_rng(key or 0) for key in keys]
        self._cuts = LogitsProcessorList()
        if settings.top_k > 0:
            self._cuts.append(TopKLogitsWarper(settings.top_k))
        if settings.top_p < 1:
            self._cuts.append(TopPLogitsWarper(settings.top_p))
        if settings.min_p:
            self._cuts.append(MinPLogitsWarper(settings.min_p))

    def finished(self, row: int) -> bool:
        ids = self.samples[row].ids
        return len(ids) == self.settings.max_new_tokens or (bool(ids) and ids[-1] in self.settings.stop_ids)

    def choose(self, logits: Tensor, rows: Sequence[int]) -> Tensor:
        """Extend each of `rows` by one token, unless it has finished. `logits` is (len(rows), vocabulary)."""
        logp = (logits.float() / self.settings.temperature).log_softmax(dim=-1)
        probabilities = logp.exp()
        weights = probabilities
        if self._cuts or self.settings.repetition_penalty != 1:
            weights = self._cuts(None, self._penalised(logits, rows) / self.settings.temperature).softmax(dim=-1)
        tokens = self._draw(weights, rows)
        if greedy := [index for index, row in enumerate(rows) if self.keys[row] is None]:
            tokens[greedy] = weights[greedy].argmax(dim=-1)

        chosen = logp.gather(1, tokens[:, None]).squeeze(1).tolist()
        entropy = (probabilities * logp).nansum(dim=-1).neg().tolist()
        for index, (row, token) in enumerate(zip(rows, tokens.tolist(), strict=True)):
            if not self.finished(row):
                sample = self.samples[row]
                sample.ids.append(token)
                sample.logp.append(chosen[index])
                sample.entropy.append(entropy[index])
        return tokens

    def _penalised(self, logits: Tensor, rows: Sequence[int]) -> Tensor:
        """The repetition penalty, row by row: on a padded batch it would count the padding as seen."""
        penalty = self.settings.repetition_penalty
        logits = logits.to(torch.float32, copy=True)
        for scores, row in zip(logits, rows if penalty != 1 else (), strict=False):
            seen = torch.tensor([*self.prompts[row], *self.samples[row].ids], device=logits.device).unique()
            scores[seen] = torch.where(scores[seen] < 0, scores[seen] * penalty, scores[seen] / penalty)
        return logits

    def _draw(self, weights: Tensor, rows: Sequence[int]) -> Tensor:
        """Race exponential clocks: first between blocks of the vocabulary, then inside the winning block.

        A race rarely changes its winner when the probabilities change by rounding, where a search of the cumulative sum
        often would. Two levels need 2 * sqrt(vocabulary) random numbers, few enough for a generator per completion.
        """
        side = isqrt(weights.shape[1] - 1) + 1
        blocks = torch.nn.functional.pad(weights, (0, side * side - weights.shape[1])).view(-1, side, side)
        noise = np.stack([self._generators[row].standard_exponential((2, side)) for row in rows])
        clocks = torch.from_numpy(noise).to(weights.dtype).to(weights.device).clamp(min=1e-30)
        block = (blocks.sum(dim=-1) / clocks[:, 0]).argmax(dim=-1)
        inside = blocks[torch.arange(len(block), device=block.device), block]
        return block * side + (inside / clocks[:, 1]).argmax(dim=-1)
