"""What the processes of a job send each other. Every process must make each of these calls."""

import pickle
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from accelerate.utils import gather_object

from rlkit.common.errors import InputError, RunError
from rlkit.common.terminal import is_main_process

T = TypeVar("T")


def all_gather(value: T) -> list[T]:
    """Every process's value, in the order of the processes. It is for a few numbers a row, and never for tokens."""
    return gather_object([value])


def exchange(parcels: Sequence[T], device: torch.device) -> list[T]:
    """Send `parcels[p]` to process p alone, and return what each process has sent to this one."""
    if len(parcels) == 1:
        return list(parcels)
    device = torch.device("cpu") if dist.get_backend() == "gloo" else device
    pickled = [pickle.dumps(parcel) for parcel in parcels]
    sizes_out = list(map(len, pickled))
    sizes_in = [sizes[dist.get_rank()] for sizes in all_gather(sizes_out)]
    outgoing = torch.frombuffer(bytearray().join(pickled), dtype=torch.uint8).to(device)
    del pickled
    incoming = outgoing.new_empty(sum(sizes_in))
    dist.all_to_all_single(incoming, outgoing, sizes_in, sizes_out)
    return [pickle.loads(piece.numpy()) for piece in incoming.cpu().split(sizes_in)]


def on_main(action: Callable[[], T]) -> T:
    """Act on the main process alone. Every process gets the result, or the error."""
    outcome: tuple[Any, Exception | None] = (None, None)
    if is_main_process():
        try:
            outcome = (action(), None)
        except (InputError, RunError) as error:
            outcome = (None, error)
    result, failure = all_gather(outcome)[0]
    if failure:
        raise failure
    return result


def leave() -> None:
    """End the backend's threads. One that still holds a tensor when Python shuts down aborts the process."""
    if dist.is_available() and dist.is_initialized():
        dist.destroy_process_group()
