"""The processes of a job. Every collective call is made here, and every process must make each of them."""

import pickle
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from datetime import timedelta
from functools import cache
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from accelerate import PartialState
from torch import Tensor

from rlkit.common.errors import InputError, RunError

T = TypeVar("T")


@cache
def _second_group(default: Any) -> Any:
    """Over gloo, since two threads that use NCCL at once can block each other."""
    return dist.new_group(backend="gloo", timeout=timedelta(days=1))  # it waits for the slowest process's rewards


@dataclass(frozen=True)
class World:
    """`World()` is one process on the CPU. It talks to nobody."""

    index: int = 0
    size: int = 1
    device: torch.device = torch.device("cpu")  # noqa: RUF009
    group: Any = None  # torch's, if it is not the default one

    @classmethod
    def current(cls) -> "World":
        """The one that the launcher has set up."""
        if not (dist.is_available() and dist.is_initialized()):
            return cls()
        return cls(dist.get_rank(), dist.get_world_size(), PartialState().device)

    @property
    def is_main(self) -> bool:
        return self.index == 0

    def aside(self) -> "World":
        """The same processes, for another thread, whose calls of `all_gather` and `exchange` may come at any time."""
        return self if self.size == 1 else replace(self, group=_second_group(dist.group.WORLD))

    def all_gather(self, value: T) -> list[T]:
        """Every process's value, in the order of the processes. It is for a few numbers a row, never for tokens."""
        values = [value] * self.size
        if self.size > 1:
            dist.all_gather_object(values, value, self.group)
        return values

    def exchange(self, parcels: Sequence[T]) -> list[T]:
        """Send `parcels[p]` to process p alone, and return what each process has sent to this one."""
        if self.size == 1:
            return list(parcels)
        device = torch.device("cpu") if dist.get_backend(self.group) == "gloo" else self.device
        pickled = [pickle.dumps(parcel) for parcel in parcels]
        sizes_out = list(map(len, pickled))
        sizes_in = [sizes[self.index] for sizes in self.all_gather(sizes_out)]
        outgoing = torch.frombuffer(bytearray().join(pickled), dtype=torch.uint8).to(device)
        del pickled
        incoming = outgoing.new_empty(sum(sizes_in))
        dist.all_to_all_single(incoming, outgoing, sizes_in, sizes_out, self.group)
        return [pickle.loads(piece.numpy()) for piece in incoming.cpu().split(sizes_in)]

    def on_main(self, action: Callable[[], T]) -> T:
        """Act on the main process alone. Every process gets the result, or the error."""
        outcome: tuple[Any, Exception | None] = (None, None)
        if self.is_main:
            try:
                outcome = (action(), None)
            except (InputError, RunError) as error:
                outcome = (None, error)
        result, failure = self.all_gather(outcome)[0]
        if failure:
            raise failure
        return result

    def copy_from_main(self, tensor: Tensor) -> None:
        if self.size > 1:
            dist.broadcast(tensor, src=0)

    def add_up(self, tensor: Tensor) -> None:
        """In place."""
        if self.size > 1:
            dist.all_reduce(tensor)

    def wait(self) -> None:
        """Until every process has come here."""
        if self.size > 1:
            PartialState().wait_for_everyone()

    @staticmethod
    def leave() -> None:
        """End the backend's threads. One that still holds a tensor when Python shuts down aborts the process."""
        if dist.is_available() and dist.is_initialized():
            dist.destroy_process_group()
