"""A run's metrics so far, and how each has moved since the start."""

import math
from collections import defaultdict
from dataclasses import dataclass
from statistics import fmean, variance
from typing import Any


@dataclass(frozen=True)
class Trend:
    """A metric's mean over its first values and over its latest, with the standard error of their difference."""

    start: float
    now: float
    error: float

    @property
    def rose(self) -> bool:
        return self.now - self.start > 3 * self.error + 1e-9

    @property
    def fell(self) -> bool:
        return self.start - self.now > 3 * self.error + 1e-9

    def __str__(self) -> str:
        return f"from {self.start:.3g} to {self.now:.3g}"


class History:
    """Reads only the ends of each series, so a check costs the same at any step."""

    def __init__(self, rows: int, group_size: int, sequence_ratio: bool = False) -> None:
        self.rows, self.group_size, self.sequence_ratio = rows, group_size, sequence_ratio
        self.series: dict[str, list[float]] = defaultdict(list)

    def add(self, metrics: dict[str, Any]) -> None:
        for name, value in metrics.items():
            if isinstance(value, int | float) and math.isfinite(value):
                self.series[name].append(value)

    def recent(self, name: str, window: int) -> float | None:
        values = self.series[name]
        return fmean(values[-window:]) if len(values) >= window else None

    def trend(self, name: str, window: int = 3) -> Trend | None:
        values = self.series[name]
        if len(values) < 2 * window:
            return None
        first, last = values[:window], values[-window:]
        return Trend(fmean(first), fmean(last), math.sqrt((variance(first) + variance(last)) / window))
