"""A key-value cache for decoding that appends in place."""

from typing import Any

from torch import Tensor
from transformers import Cache
from transformers.cache_utils import DynamicLayer

GROWTH = 64


class AppendingLayer(DynamicLayer):
    """transformers' layer copies all its keys and values at every token; this one once in `GROWTH` tokens."""

    def __init__(self, layer: DynamicLayer) -> None:
        self.__dict__.update(vars(layer))
        self._stores = [layer.keys, layer.values]

    def update(self, key_states: Tensor, value_states: Tensor, *args: Any, **kwargs: Any) -> tuple[Tensor, Tensor]:
        start = self.get_seq_length()
        end = start + key_states.shape[2]
        if end > self._stores[0].shape[2]:
            self._stores = [_with_room(store[:, :, :start], end + GROWTH) for store in self._stores]
        for store, states in zip(self._stores, (key_states, value_states), strict=True):
            store[:, :, start:end] = states
        self._show(end)
        return self.keys, self.values

    def reorder_cache(self, beam_idx: Tensor) -> None:
        self._stores = [store.index_select(0, beam_idx.to(store.device)) for store in self._stores]
        self._show(self.get_seq_length())

    def _show(self, length: int) -> None:
        self.keys, self.values = (store[:, :, :length] for store in self._stores)


def _with_room(states: Tensor, length: int) -> Tensor:
    store = states.new_empty(*states.shape[:2], length, states.shape[3])
    store[:, :, : states.shape[2]] = states
    return store


def append_in_place(cache: Cache) -> None:
    """Swap the full-attention layers of a filled cache. Sliding and recurrent layers are small already."""
    cache.layers = [AppendingLayer(layer) if type(layer) is DynamicLayer else layer for layer in cache.layers]
