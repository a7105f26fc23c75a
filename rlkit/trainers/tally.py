"""Metrics of one optimizer step, added up token by token so that they do not depend on the batch layout."""

import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch
from accelerate.utils import gather_object
from torch import Tensor

from rlkit.errors import RunError, is_out_of_memory

MICRO_BATCH = "Lower `per_device_train_batch_size`, and raise `gradient_accumulation_steps` by the same factor"
MEMORY_ADVICE = {
    "sample": "while sampling. Lower `steps_per_generation`, `gradient_accumulation_steps`, `max_completion_length` "
    "or, for held-out prompts, `per_device_eval_batch_size`",
    "reward": f"in a reward. {MICRO_BATCH}",
    "score": f"while scoring. {MICRO_BATCH}",
    "update": f"in the update. {MICRO_BATCH}; or set `activation_checkpointing` or `use_peft`, or shard with ZeRO",
}

Extreme = Callable[..., float]


def _mean(total: float, count: float) -> float:
    return total / count


def _effective_share(total: float, count: float, squares: float) -> float:
    return total**2 / (count * squares) if squares else 0.0


class Tally:
    def __init__(self) -> None:
        # name -> (how to finish the sums, or min or max; the value if no token counted; one entry per micro-batch)
        self._entries: dict[str, tuple[Callable[..., float], float, list[list[float]]]] = {}
        self.seconds: dict[str, float] = defaultdict(float)

    def _add(self, name: str, finish: Callable[..., float], empty: float, entry: list[Tensor | int] | None) -> None:
        entries = self._entries.setdefault(name, (finish, empty, []))[2]
        if entry:
            entries.append([float(number) for number in entry])

    def mean(self, name: str, values: Tensor, mask: Tensor, empty: float = 0.0) -> None:
        chosen = values.detach()[mask]
        self._add(name, _mean, empty, [chosen.sum(), len(chosen)] if len(chosen) else None)

    def extreme(self, name: str, values: Tensor, mask: Tensor, which: Extreme, empty: float = 0.0) -> None:
        chosen = values.detach()[mask]
        self._add(name, which, empty, [chosen.min() if which is min else chosen.max()] if len(chosen) else None)

    def summary(self, name: str, values: Tensor, mask: Tensor, empty: float) -> None:
        self.mean(f"{name}/mean", values, mask, empty)
        self.extreme(f"{name}/min", values, mask, min, empty)
        self.extreme(f"{name}/max", values, mask, max, empty)

    def effective_share(self, name: str, weights: Tensor, mask: Tensor) -> None:
        """The effective sample size of importance weights, as a share of the tokens."""
        chosen = weights.detach()[mask]
        entry: list[Tensor | int] = [chosen.sum(), len(chosen), chosen.square().sum()]
        self._add(name, _effective_share, 1.0, entry if len(chosen) else None)

    @contextmanager
    def timing(self, phase: str) -> Iterator[None]:
        start = time.perf_counter()
        try:
            yield
        except Exception as error:
            if is_out_of_memory(error):
                raise RunError(f"Out of memory {MEMORY_ADVICE[phase]}. `rlkit plan` estimates what fits.") from error
            raise
        if torch.cuda.is_initialized():
            torch.cuda.synchronize()
        self.seconds[phase] += time.perf_counter() - start

    def finish(self) -> dict[str, float]:
        """The values over all processes. Every process must call this."""
        merged: dict[str, list[list[float]]] = defaultdict(list)
        for process in gather_object([{name: entry[2] for name, entry in self._entries.items()}]):
            for name, entries in process.items():
                merged[name] += entries
        metrics = {f"time/{phase}": self.seconds[phase] for phase in ("sample", "reward", "score", "update")}
        metrics["step_time"] = sum(metrics.values())
        for name, (finish, empty, _) in self._entries.items():
            columns = list(zip(*merged[name], strict=True))
            if not columns:
                metrics[name] = empty
            else:
                metrics[name] = finish(columns[0]) if finish in (min, max) else finish(*map(sum, columns))
        return metrics
