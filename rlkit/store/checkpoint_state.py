"""What rlkit adds to transformers' checkpoint: the run's progress, and the rows of a rollout that is not used up.

This is the only module in `store` that imports torch.
"""

from pathlib import Path
from typing import Any

import torch

PROGRESS_FILE = "rlkit_state.pt"

# For each array of a row: the `rows` that have it, their `sizes`, and all their `values` joined into one tensor.
Columns = dict[str, dict[str, Any]]


def write_progress(checkpoint: Path, progress: dict[str, Any]) -> None:
    torch.save(progress, checkpoint / PROGRESS_FILE)


def read_progress(checkpoint: Path) -> dict[str, Any]:
    """In the newest format, with every key."""
    saved = torch.load(checkpoint / PROGRESS_FILE, weights_only=True)
    # Format 1 has none of these, and format 2 only the first three.
    progress = {
        "drawn": saved["position"],
        "solved": [],
        "logs": None,
        "unscored_prompts": None,
        "working_tools": [],
        "evaluation_due": False,
        "sampled_prompts": saved.get("drawn", saved["position"]),
        "live_share": 0.5,
        "newly_solved": [],
        "waiting": None,
        "to_redo": None,
        "compiled": None,
    } | saved
    if saved["rollout"] and "completions" in saved["rollout"]:
        progress["rollout"] = _sizes_from_format_1(saved["rollout"])
    return progress


def write_rollout_rows(checkpoint: Path, process: int, columns: Columns) -> None:
    torch.save(columns, checkpoint / f"rollout_{process}.pt")


def read_rollout_rows(checkpoint: Path, process: int) -> Columns:
    """The rows that one process saved, in the newest format."""
    if (file := checkpoint / f"rollout_{process}.pt").exists():
        return torch.load(file, weights_only=True)
    return _rows_from_format_1(torch.load(checkpoint / PROGRESS_FILE, weights_only=True)["rollout"])


# Format 1 keeps the whole rollout in the progress file, as lists of ids and padded float64 tables.
# It is read as if process 0 had saved every row.


def _sizes_from_format_1(rollout: dict[str, Any]) -> dict[str, Any]:
    prompts = [tuple(ids) for ids in rollout["prompts"]]
    numbers = {prompt: number for number, prompt in enumerate(prompts)}  # a digest only has to tell prompts apart
    return {
        "beta": rollout["beta"],
        "prompt_digests": torch.tensor([numbers[prompt] for prompt in prompts]),
        "prompt_lengths": torch.tensor([len(prompt) for prompt in prompts]),
        "lengths": torch.tensor([len(ids) for ids in rollout["completions"]]),
        "live_lengths": rollout["live"].sum(dim=1),
        "holders": torch.where(rollout["needed"], 0, -1),
    }


def _rows_from_format_1(rollout: dict[str, Any]) -> Columns:
    rows = rollout["needed"].nonzero().flatten().tolist()
    arrays = {
        name: [torch.tensor(rollout[old_name][row], dtype=torch.int32) for row in rows]
        for name, old_name in (("prompt_ids", "prompts"), ("tokens", "completions"))
    }
    tables = {name: rollout[name] for name in ("live", "old", "ref", "values", "advantages", "returns")}
    for name, table in (tables | {"sampler_logp": rollout["sampled"]}).items():
        if table is not None:
            typed = table if name == "live" else table.float()
            arrays[name] = [typed[row, : len(rollout["completions"][row])] for row in rows]
    return {
        name: {"rows": rows, "sizes": [len(part) for part in parts], "values": torch.cat(parts)}
        for name, parts in arrays.items()
    }
