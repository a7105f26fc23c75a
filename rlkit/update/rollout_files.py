"""Write an unfinished rollout into a checkpoint, and read it back on any number of processes."""

from dataclasses import fields
from pathlib import Path
from typing import Any

import numpy as np
import torch

from rlkit.rollouts.types import digest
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
    torch.save(columns, folder / f"rollout_{process}.pt")
    return {"beta": rollout.beta, **{name: torch.tensor(getattr(rollout, name)) for name in SHARED}}


def load_rollout(shared: dict[str, Any], folder: Path, process: int, processes: int) -> Rollout:
    """`shared` is what `save_rollout` returned. The result must go through `distribute`."""
    if "completions" in shared:
        return _from_format_1(shared, process, processes)
    digests, prompt_lengths, lengths, live_lengths, writers = (shared[name].numpy() for name in SHARED)
    holders = np.where(writers == NOBODY, NOBODY, writers % processes)
    arrays: dict[int, dict[str, np.ndarray]] = {row: {} for row in np.flatnonzero(holders == process).tolist()}
    for writer in set(writers[holders == process].tolist()):
        for name, column in torch.load(folder / f"rollout_{writer}.pt", weights_only=True).items():
            for row, values in zip(column["rows"], column["values"].split(column["sizes"]), strict=True):
                arrays[row][name] = values.numpy()
    own = {row: Experience(**named) for row, named in arrays.items()}
    return Rollout(digests, prompt_lengths, lengths, live_lengths, holders, own, shared["beta"])


def _from_format_1(saved: dict[str, Any], process: int, processes: int) -> Rollout:
    """Format 1 holds every row, as lists of ids and padded float64 tables."""
    prompts, completions = ([np.array(ids, np.int32) for ids in saved[name]] for name in ("prompts", "completions"))
    holders = np.where(saved["needed"].numpy(), np.arange(len(prompts)) % processes, NOBODY)
    tables = {name: saved[name] for name in ("old", "ref", "values", "advantages", "returns")}
    tables = {name: table for name, table in (tables | {"sampler_logp": saved["sampled"]}).items() if table is not None}
    own = {}
    for row in np.flatnonzero(holders == process).tolist():
        length = len(completions[row])
        arrays = {name: table[row, :length].float().numpy() for name, table in tables.items()}
        own[row] = Experience(prompts[row], completions[row], saved["live"][row, :length].numpy(), **arrays)
    columns = zip(prompts, completions, saved["live"].sum(dim=1).tolist(), holders.tolist(), strict=True)
    rows = [(digest(prompt), len(prompt), len(tokens), live, holder) for prompt, tokens, live, holder in columns]
    return Rollout.from_rows(rows, own, saved["beta"])
