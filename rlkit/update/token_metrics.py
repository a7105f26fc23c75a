"""Metrics of one optimizer step, added up token by token so that they do not depend on the batch layout."""

from collections import defaultdict
from collections.abc import Callable
from itertools import chain, islice

import torch
from torch import Tensor

from rlkit.common.world import World
from rlkit.objective.correction import Correction
from rlkit.objective.surrogates import Surrogate

# Each turns the micro-batches' entries into the step's value. An argument is a column, and the first counts tokens.
REDUCTIONS: dict[str, Callable[..., float]] = {
    "mean": lambda counts, totals: sum(totals) / sum(counts),
    "min": lambda _, values: min(values),
    "max": lambda _, values: max(values),
    "effective_share": lambda counts, totals, squares: sum(totals) ** 2 / (sum(counts) * sum(squares) or 1),
}


class TokenMetrics:
    """The sums stay on the device until the step ends. A metric for which no token was counted is left out."""

    def __init__(self) -> None:
        self._entries: list[tuple[str, str, Tensor]] = []

    def _add(self, name: str, kind: str, mask: Tensor, *numbers: Tensor) -> None:
        self._entries.append((name, kind, torch.stack([mask.sum(dtype=torch.float32), *numbers]).detach()))

    def mean(self, name: str, values: Tensor, mask: Tensor) -> None:
        self._add(name, "mean", mask, values.detach().float().where(mask, 0).sum())

    def extreme(self, name: str, values: Tensor, mask: Tensor, which: str) -> None:
        values = values.detach().float().where(mask, torch.inf if which == "min" else -torch.inf)
        self._add(name, which, mask, values.min() if which == "min" else values.max())

    def summary(self, name: str, values: Tensor, mask: Tensor) -> None:
        self.mean(f"{name}/mean", values, mask)
        self.extreme(f"{name}/min", values, mask, "min")
        self.extreme(f"{name}/max", values, mask, "max")

    def effective_share(self, name: str, weights: Tensor, mask: Tensor) -> None:
        """The effective sample size of importance weights, as a share of the tokens."""
        chosen = weights.detach().float().where(mask, 0)
        self._add(name, "effective_share", mask, chosen.sum(), chosen.square().sum())

    def finish(self, world: World) -> dict[str, float]:
        """The values over all processes. Every process must call this."""
        numbers = iter(torch.cat([entry for *_, entry in self._entries]).tolist() if self._entries else [])
        own = [(name, kind, list(islice(numbers, len(entry)))) for name, kind, entry in self._entries]
        merged: dict[tuple[str, str], list[list[float]]] = defaultdict(list)
        for name, kind, entry in chain.from_iterable(world.all_gather(own)):
            if entry[0]:
                merged[name, kind].append(entry)
        return {name: REDUCTIONS[kind](*zip(*entries, strict=True)) for (name, kind), entries in merged.items()}


def measure_clipping(metrics: TokenMetrics, surrogate: Surrogate, counted: Tensor, kind: str) -> None:
    low, high = surrogate.clipped_low, surrogate.clipped_high
    metrics.mean("clip_ratio/low_mean", low, counted)
    metrics.mean("clip_ratio/high_mean", high, counted)
    metrics.mean("clip_ratio/region_mean", low | high, counted)
    lengths = counted.sum(dim=1)
    metrics.extreme("clip_ratio/low_min", (low & counted).sum(dim=1) / lengths, lengths > 0, "min")
    metrics.extreme("clip_ratio/high_max", (high & counted).sum(dim=1) / lengths, lengths > 0, "max")
    if kind == "cispo":
        metrics.mean("cispo_clip_ratio", high, counted)


def measure_sampler(metrics: TokenMetrics, gap: Tensor, correction: Correction, counted: Tensor) -> None:
    metrics.mean("sampling/sampling_logp_difference/mean", gap.abs(), counted)
    metrics.extreme("sampling/sampling_logp_difference/max", gap.abs(), counted, "max")
    metrics.summary("sampling/importance_sampling_ratio", correction.weights, counted)
    metrics.mean("sampling/frac_modified_importance_sampling_ratio", correction.out_of_bounds, counted)
    metrics.effective_share("sampling/effective_sample_size", correction.weights, counted)
