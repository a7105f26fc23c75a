"""The training prompts, epoch after epoch, as one stream that every process reads alike."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import count, islice
from typing import Any

import torch
from datasets import Dataset, IterableDataset


@dataclass(frozen=True)
class Prompt:
    """A row of the data set. `position` counts the prompts drawn before it, and `index` is its place in the data."""

    position: int
    index: int
    example: dict[str, Any]


class PromptStream:
    """`position` is the whole state: set it, and the stream goes on from there."""

    def __init__(self, dataset: Dataset | IterableDataset, shuffle: bool, seed: int) -> None:
        self.dataset, self.shuffle, self.seed = dataset, shuffle, seed
        self.epoch_size = None if isinstance(dataset, IterableDataset) else len(dataset)
        self.position = 0
        self._source, self._source_position = self._epochs(), 0

    def take(self, number: int) -> list[Prompt]:
        if self.position < self._source_position:
            self._source, self._source_position = self._epochs(), 0
        skip = self.position - self._source_position
        prompts = [
            Prompt(position, index, self.dataset[index] if example is None else example)
            for position, (index, example) in enumerate(islice(self._source, skip, skip + number), self.position)
        ]
        self.position = self._source_position = self.position + number
        return prompts

    def _epochs(self) -> Iterator[tuple[int, dict[str, Any] | None]]:
        generator = torch.Generator().manual_seed(self.seed)  # the same orders as TRL's sampler
        for epoch in count():
            if self.epoch_size is None:
                yield from enumerate(self.dataset.shuffle(seed=self.seed + epoch) if self.shuffle else self.dataset)
            else:
                size = self.epoch_size
                order = torch.randperm(size, generator=generator).tolist() if self.shuffle else range(size)
                yield from ((index, None) for index in order)
