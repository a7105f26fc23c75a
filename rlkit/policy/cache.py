"""The decoder's key-value cache, and the two layouts that fill it and read it."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np
import torch
from torch import Tensor, nn

from rlkit.policy.attention import Options, Unpackable, additive_mask, dense_attention
from rlkit.policy.segments import Segments
from rlkit.policy.transfer import upload


@dataclass
class Cache:
    """A slot for each row, with a token's key and value at its position."""

    slots: int
    capacity: int
    stores: dict[nn.Module, tuple[Tensor, Tensor]] = field(default_factory=dict)  # (slots, capacity, heads, size)

    def of(self, layer: nn.Module, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor]:
        if layer not in self.stores:
            # Zeros, since attention multiplies the values that it masks by 0, and so needs them finite.
            keys, values = (like.new_zeros(self.slots, self.capacity, *like.shape[1:]) for like in (key, value))
            self.stores[layer] = keys, values
        return self.stores[layer]

    def reshaped(self, slots: int, capacity: int, kept: Sequence[int], device: torch.device) -> "Cache":
        """Another cache, whose first slots hold the `kept` ones. This one is emptied as it goes, layer by layer."""
        new, width = Cache(slots, capacity), min(capacity, self.capacity)
        self.slots, self.capacity = slots, capacity  # in case memory runs out: this is the size that did not fit
        if not kept:
            self.stores.clear()
            return new
        [source] = upload([np.array(kept)], device)
        for layer in list(self.stores):
            pair = self.stores.pop(layer)
            for old, store in zip(pair, new.of(layer, pair[0][0], pair[1][0]), strict=True):
                store[: len(kept), :width] = old[:, :width].index_select(0, source.to(old.device))
        return new

    def move(self, sources: Sequence[int], targets: Sequence[int], width: int, device: torch.device) -> None:
        """Copy the first `width` tokens of some slots to others, all at once."""
        source, target = upload([np.array(sources), np.array(targets)], device)
        for store in (store[:, :width] for pair in self.stores.values() for store in pair):
            store.index_put_((target.to(store.device),), store.index_select(0, source.to(store.device)))


@dataclass(frozen=True)
class Prefill:
    """New tokens in a packed row. Each is written to all the slots that share it, and attends to the cache."""

    cache: Cache
    segments: Segments  # whose keys are indices into the flattened cache
    sources: Tensor  # in the row
    targets: Tensor  # in the flattened cache
    filled: set[nn.Module] = field(default_factory=set)

    def attend(self, layer: nn.Module, query: Tensor, key: Tensor, value: Tensor, options: Options) -> Tensor:
        if layer in self.filled:
            raise Unpackable("a layer attends more than once in a pass, and the cache has one place for it")
        self.filled.add(layer)
        keys, values = (store.flatten(0, 1) for store in self.cache.of(layer, key, value))
        sources, targets = self.sources.to(key.device), self.targets.to(key.device)
        for store, new in ((keys, key), (values, value)):
            store.index_put_((targets,), new.index_select(0, sources))  # `index_copy_` is slow on Apple's GPUs
        return self.segments.attend(layer, query, keys, values, options)


@dataclass(frozen=True)
class Step:
    """One new token in each of the first slots. It looks at the first `width` positions, or at all."""

    cache: Cache
    positions: Tensor  # (rows, 1)
    width: int | None
    masks: dict[int | None, Tensor] = field(default_factory=dict)  # which all layers share

    def attend(self, layer: nn.Module, query: Tensor, key: Tensor, value: Tensor, options: Options) -> Tensor:
        rows, positions, past = len(query), self.positions.to(query.device), []
        slots = torch.arange(rows, device=query.device)
        for store, new in zip(self.cache.of(layer, key, value), (key, value), strict=True):
            store.index_put_((slots, positions[:, 0]), new)  # for a `scatter_`, the compiler copies the whole cache
            past.append(store[:rows, : self.width].transpose(1, 2))
        if options.window not in self.masks:
            columns = torch.arange(past[0].shape[2], device=positions.device)
            self.masks[options.window] = additive_mask(positions, columns, options.window, query.dtype)
        # The heads that share a key head go in as its queries, so that no key is repeated.
        grouped = query.unflatten(1, (key.shape[1], -1))
        mask = self.masks[options.window].to(query)
        return dense_attention(grouped, past[0], past[1], mask, options).flatten(1, 2)
