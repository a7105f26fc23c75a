"""Decide which column is the prompt, which is the answer, and what the others are called."""

from collections.abc import Sequence

import pyarrow as pa

from rlkit.data.table import Table, fold
from rlkit.errors import InputError, nearest

USUAL_PROMPTS = ("question", "problem", "query", "messages")
USUAL_ANSWERS = ("answer", "final_answer", "ground_truth", "reward_model.ground_truth")
# Reward functions are already called with these keywords.
RESERVED = ("prompt", "solution", "prompts", "completions", "completion_ids", "trainer_state")


def find_column(table: Table, wanted: str) -> str | None:
    """The table's own spelling of `wanted`, which may be a dotted field such as `reward_model.ground_truth`."""
    if wanted in table.columns:
        return wanted
    matches = [name for name in table.columns if fold(name) == fold(wanted)]
    if not matches and "." in wanted and (parent := find_column(table, wanted.rpartition(".")[0])) in table.columns:
        matches = [name for name in table.fields(str(parent)) if fold(name) == fold(wanted)]
    if len(matches) > 1:
        raise InputError(f"{table.name}: {_listed(matches)} could each be the column `{wanted}`. Rename all but one.")
    return matches[0] if matches else None


def guess_column(table: Table, usual: Sequence[str], role: str, notes: list[str]) -> str | None:
    """The one column with a usual name for `role`, which is "prompt" or "answer"."""
    found = [name for wanted in usual if (name := find_column(table, wanted))]
    # Many sets carry a `messages` copy of their plain prompts, for supervised training.
    found = [name for name in found if fold(name) != "messages"] or found
    if len(found) > 1:
        raise InputError(f"{table.name}: {_listed(found)} could each be the {role}. Set `dataset_{role}_column`.")
    if found:
        notes.append(f"{table.name}: took `{found[0]}` as the {role}. Set `dataset_{role}_column` to choose another.")
    return found[0] if found else None


def missing_column(table: Table, wanted: str, fix: str) -> InputError:
    return InputError(
        f"{table.name} has no column `{wanted}`.{nearest(wanted, table.columns)} "
        f"Its columns are {_listed(list(table.columns))}. {fix}"
    )


def refuse_images(table: Table) -> None:
    for name, column in table.columns.items():
        # TRL goes by the name; `datasets` stores any picture or sound as its bytes and a path.
        stored = isinstance(column, pa.ChunkedArray) and "struct<bytes: binary, path: string>" in str(column.type)
        if stored or fold(name) in ("image", "images"):
            raise InputError(
                f"{table.name}: the column `{name}` is for images or other media, and rlkit trains on text only. "
                "Remove the column, or rename it if it holds text."
            )


def other_columns(table: Table, used: Sequence[str | None], answered: bool, notes: list[str]) -> dict[str, str]:
    """Map the name that reward functions get to the table's name, for each column not in `used`."""
    names = {}
    for name in table.columns:
        if name in used:
            continue
        passed = name
        if name in RESERVED and (answered or name != "solution"):
            while passed in table.columns:
                passed = f"original_{passed}"
            notes.append(f"{table.name}: reward functions get the column `{name}` as `{passed}`; its name is taken.")
        names[passed] = name
    return names


def _listed(names: list[str]) -> str:
    return ", ".join(f"`{name[:60]}`" for name in names[:50]) + (", ..." if len(names) > 50 else "")
