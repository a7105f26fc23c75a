"""From settings to training and held-out prompts."""

import json
import math
from collections.abc import Callable, Hashable, Iterable, Iterator
from dataclasses import dataclass
from fractions import Fraction
from random import Random

from datasets import Dataset

from rlkit.common.errors import InputError
from rlkit.data.chat import Text, split_reply
from rlkit.data.data_settings import DataSettings
from rlkit.data.rows import Rows, Use, header_names, make_rows, report, why_mixed
from rlkit.data.sources import read_tables
from rlkit.data.tasks import TRAIN_ROWS

__all__ = ["Prompts", "Text", "Use", "load_prompts"]

LengthCheck = Callable[..., list[bool]]  # of prompts, and of their `tools` if the data has that column
LENGTH_BATCH = 1000


@dataclass(frozen=True)
class Prompts:
    """Rows hold `prompt`, `solution` if there are answers, and the other columns by name."""

    train: Dataset
    heldout: Dataset | None  # At most `max_eval_samples` rows, whatever the run's seed.
    spare: Dataset | None  # As many further held-out rows, for choices that must not see `heldout`.
    notes: list[str]  # One line each, for the user.
    overlap: int  # Held-out rows left out because training has their prompt.
    too_long: int  # Rows left out for their length, on both sides.


def load_prompts(
    settings: DataSettings,
    too_long: LengthCheck | None = None,
    continued: bool = False,
    blank: Text | None = None,
    use: Use | None = None,
) -> Prompts:
    """Read the data. `too_long` marks, a batch at a time, the prompts that the model cannot take.

    With `continued`, a chat keeps its final assistant turn, for the model to go on with. A run with an environment
    gives its `blank` prompt. Its `reset` reads a whole row, so there all columns tell one problem from another.
    """
    settings.check()
    use = use or Use()
    notes: list[str] = []
    train_table, heldout_table = read_tables(settings, header_names(settings))
    train = make_rows(train_table, settings, notes, continued, blank, use)
    identities = _by_prompt if blank is None else _by_all_columns
    held = train.only([])
    if heldout_table is not None:
        held = make_rows(heldout_table, settings, notes, continued, blank, use)
        _check_alike(train, held, use)
    elif settings.test_split_size is not None:
        train, held = _split(train, settings.test_split_size, identities(train))
    if settings.max_eval_samples == 0:
        held = held.only([])
    had_heldout = bool(held.kept)

    held, overlap = _unseen(held, train, identities, notes)
    before = len(train.kept) + len(held.kept)
    if too_long is not None:
        train, held = _fitting(train, too_long, notes), _fitting(held, too_long, notes)
    if not train.kept:
        raise InputError(
            f"{train.table.name}: every prompt is too long for the model. "
            "Shorten them, lower `max_completion_length`, or choose a model with a longer context."
        )
    if had_heldout and not held.kept:
        notes.append("No held-out prompt is left, so nothing is scored. Name other rows in `eval_dataset_name`.")

    # A sample, not the first rows: test sets are often sorted by subject or difficulty.
    order, size = _shuffled(held.kept), settings.max_eval_samples
    heldout, spare = (
        held.only(sorted(rows)).dataset() if rows else None for rows in (order[:size], order[size:][:size])
    )
    left_out = before - len(train.kept) - len(held.kept)
    return Prompts(train.dataset(), heldout, spare, list(dict.fromkeys(notes)), overlap, left_out)


def blank_prompt(as_chat: bool, system: str | None = None) -> Text:
    """What an environment's `reset` adds its text to, where the data has no prompts."""
    before = [{"role": "system", "content": system}] if system else []
    return [*before, {"role": "user", "content": ""}] if as_chat or system else ""


def blank_prompts(settings: DataSettings, prompt: Text) -> Prompts:
    """For an environment that makes up its own problems. The rows differ only in their number, `episode`."""
    keys = ["eval_dataset_name", "test_split_size", "prompt_template", "dataset_train_split", "dataset_test_split"]
    idle = [key for key in keys if getattr(settings, key) not in (getattr(DataSettings, key), "")]
    if idle:
        raise InputError(f"`{idle[0]}` needs `dataset_name` or `task`. Without them the environment makes the prompts.")

    def rows(start: int, count: int) -> Dataset | None:
        numbers = range(start, start + count)
        return Dataset.from_dict({"prompt": [prompt] * count, "episode": numbers}) if count else None

    size = settings.max_eval_samples
    return Prompts(rows(0, TRAIN_ROWS), rows(TRAIN_ROWS, size), rows(TRAIN_ROWS + size, size), [], 0, 0)


def _shuffled(rows: list[int]) -> list[int]:
    return Random(0).sample(rows, len(rows))


def _split(rows: Rows, size: float, identities: Iterable[Hashable]) -> tuple[Rows, Rows]:
    """The copies of a prompt stay on one side, where the first of them falls."""
    first: dict[Hashable, int] = {}
    originals = [first.setdefault(identity, row) for identity, row in zip(identities, rows.kept, strict=True)]
    distinct = list(first.values())
    # As a fraction, because 0.07 * 100 is above 7 in floating point.
    count = int(size) if size >= 1 else math.ceil(Fraction(str(size)) * len(distinct))
    if count >= len(distinct):
        what = "usable rows" if len(distinct) == len(rows.kept) else "distinct prompts"
        raise InputError(
            f"`test_split_size: {size:g}` holds out all {len(distinct):,} {what} of {rows.table.name}. Lower it."
        )
    chosen = set(_shuffled(distinct)[:count])
    train: list[int] = []
    held: list[int] = []
    for row, original in zip(rows.kept, originals, strict=True):
        (held if original in chosen else train).append(row)
    return rows.only(train), rows.only(held)


def _check_alike(train: Rows, held: Rows, use: Use) -> None:
    if train.is_chat != held.is_chat:
        chat, text = (train, held) if train.is_chat else (held, train)
        cause = why_mixed(text.prompts[text.kept[0]], chat.prompts[chat.kept[0]], use)
        raise InputError(f"{chat.table.name} has chat prompts, but {text.table.name} has text: {cause}")
    if train.solutions is not None and held.solutions is None:
        raise InputError(
            f"{train.table.name} has answers, but {held.table.name} has no answer column. "
            "Add one, or hold out training rows with `test_split_size` instead."
        )


def _identity(prompt: Text) -> Hashable:
    """What makes two prompts the same question: their words, whatever the spacing."""
    if isinstance(prompt, str):
        return " ".join(prompt.split())
    return tuple((message["role"], _identity(message["content"])) for message in split_reply(prompt)[0])


def _by_prompt(rows: Rows) -> Iterator[Hashable]:
    return (_identity(rows.prompts[row]) for row in rows.kept)


def _by_all_columns(rows: Rows) -> Iterator[Hashable]:
    return ((_identity(row.pop("prompt")), json.dumps(row, sort_keys=True, default=repr)) for row in rows.dataset())


def _unseen(
    held: Rows, train: Rows, identities: Callable[[Rows], Iterator[Hashable]], notes: list[str]
) -> tuple[Rows, int]:
    """The held-out rows that are new, each prompt once, and the number that training has too."""
    if not held.kept:
        return held, 0
    trained = set(identities(train))
    first: dict[Hashable, int] = {}
    overlap, repeated = [], []
    for row, identity in zip(held.kept, identities(held), strict=True):
        if identity in trained:
            overlap.append(row)
        elif first.setdefault(identity, row) != row:
            repeated.append(row)
    if overlap:
        notes.append(report(held.table, "Held-out data: left out {} whose prompt is also in training", overlap))
    if repeated:
        notes.append(report(held.table, "Held-out data: left out {} with a repeated prompt", repeated))
    return held.only(list(first.values())), len(overlap)


def _fitting(rows: Rows, too_long: LengthCheck, notes: list[str]) -> Rows:
    fitting: list[int] = []
    long: list[int] = []
    columns = [rows.prompts, *([rows.table.values(rows.others["tools"])] if "tools" in rows.others else [])]
    for start in range(0, len(rows.kept), LENGTH_BATCH):
        batch = rows.kept[start : start + LENGTH_BATCH]
        for row, is_long in zip(batch, too_long(*([cells[row] for row in batch] for cells in columns)), strict=True):
            (long if is_long else fitting).append(row)
    if long:
        notes.append(report(rows.table, "Left out {} with a prompt too long for the model", long))
    return rows.only(fitting)
