"""Write an unfinished rollout into a checkpoint, and read it back on any number of processes."""

from dataclasses import fields
from pathlib import Path
from typing import Any

import numpy as np
import torch

from rlkit.store.checkpoint_state import read_rollout_rows, write_rollout_rows
from rlkit.update.rollout import NOBODY, Experience, Rollout

SHARED = ("prompt_digests", "prompt_lengths", "lengths", "live_lengths", "holders")


def save_rollout(rollout: Rollout, folder: Path, process: int) -> dict[str, Any]:
    """Each process writes its own rows. Returns what they all know, for one of them to store."""
    columns = {}
    for name in (field.name for field in fields(Experience)):
        arrays = {row: array for row, own in rollout.own.items() if (array := getattr(own, name)) is not None}
        if arrays:
            values = torch.from_numpy(np.concatenate([*arrays.values()]))
            columns[name] = {"rows": list(arrays), "sizes": list(map(len, arrays.values())), "values": values}
    write_rollout_rows(folder, process, columns)
    return {"beta": rollout.beta, **{name: torch.tensor(getattr(rollout, name)) for name in SHARED}}


def load_rollout(shared: dict[str, Any], folder: Path, process: int, processes: int) -> Rollout:
    """`shared` is what `save_rollout` returned. The result must go through `distribute`."""
    digests, prompt_lengths, lengths, live_lengths, writers = (shared[name].numpy() for name in SHARED)
    holders = np.where(writers == NOBODY, NOBODY, writers % processes)
    arrays: dict[int, dict[str, np.ndarray]] = {row: {} for row in np.flatnonzero(holders == process).tolist()}
    for writer in set(writers[holders == process].tolist()):
        for name, column in read_rollout_rows(folder, writer).items():
            for row, values in zip(column["rows"], column["values"].split(column["sizes"]), strict=True):
                arrays[row][name] = values.numpy()
    own = {row: Experience(**named) for row, named in arrays.items()}
    return Rollout(digests, prompt_lengths, lengths, live_lengths, holders, own, shared["beta"])
