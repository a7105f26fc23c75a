"""What an earlier rlkit stored, in today's terms: the defaults that a run had, and the formulas corrected since.

rlkit 0.1.0 and 0.2.0 both gave their runs format 1. Only 0.2.0 saved the key `legacy_data`.
"""

import math
import os
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import fields
from statistics import fmean
from typing import Any, NamedTuple

from rlkit.common.errors import InputError
from rlkit.data import columns
from rlkit.data.chat import read_prompt
from rlkit.data.data_settings import ALLOWANCES, AUTO, DataSettings
from rlkit.data.rows import header_names
from rlkit.data.sources import read_tables
from rlkit.data.table import Table, as_text

Settings = dict[str, Any]

# The keys that 0.1.0 does not save and that change a run on their own, each with the value that it had there.
_BEFORE_0_2 = {
    **dict.fromkeys(["environment", "tools", "max_turns", "max_turn_length", "max_tool_calling_iterations"]),
    **dict.fromkeys(["skip_solved", "success_reward", "off_policy_mask_threshold", "ref_model_name_or_path"]),
    **{"sync_ref_model": False, "eval_on_spare": False, "multi_objective_aggregation": "sum_then_normalize"},
    "legacy_data": True,
}
# These say how a file becomes prompts and answers. Two runs with the same prompts and answers may differ in them.
READING_KEYS = frozenset(
    """legacy_data use_chat_template dataset_answer_column dataset_decimal_comma dataset_train_split
    dataset_test_split dataset_allow dataset_plain_messages dataset_infer_types dataset_encoding
    eval_dataset_encoding""".split()
)


def with_later_keys(saved: Settings) -> Settings:
    """The settings of 0.1.0 as 0.2.0 would have saved them. Any others stay as they are."""
    if "legacy_data" in saved:
        return saved
    was_default = saved.get("dataset_answer_column") == "solution"
    return _BEFORE_0_2 | saved | ({"dataset_answer_column": AUTO} if was_default else {})


def old_defaults(saved: Settings) -> Settings:
    """What a run of format 1 did where its recipe said nothing."""
    # The keys of an adapter, a critic or a 4-bit model were ignored unless that part was turned on.
    defaults: Settings = {key: False for key in ("use_peft", "load_in_4bit") if not saved.get(key)}
    defaults |= {} if saved.get("algorithm") else {"algorithm": None}
    defaults |= {"max_concurrent_calls": 64} if saved.get("max_concurrent_calls") == 64 else {}
    if not saved.get("legacy_data"):  # which implies these
        defaults |= _lenient_reading(saved)
    with suppress(InputError):  # data that cannot be read is reported where it is needed
        table = _training_table(saved, defaults)
        if saved.get("dataset_answer_column") == AUTO and not saved.get("legacy_data"):
            defaults |= _shortest_answer(table)
        if _sent_bare_text(saved, table):
            defaults["use_chat_template"] = False
    return defaults


def _lenient_reading(saved: Settings) -> Settings:
    """0.2.0 took the data that is refused or corrected today, and read a file whole whatever the splits said."""
    reading = {"dataset_allow": list(ALLOWANCES), "dataset_plain_messages": True, "dataset_infer_types": True}
    reading |= {"dataset_decimal_comma": False} if saved.get("dataset_decimal_comma") is None else {}
    held_out = None if saved.get("test_split_size") else saved.get("eval_dataset_name") or saved.get("dataset_name")
    for key, name in (("dataset_train_split", saved.get("dataset_name")), ("dataset_test_split", held_out)):
        if (not name or os.path.isfile(name)) and saved.get(key) != getattr(DataSettings, key):
            reading[key] = getattr(DataSettings, key)
    return reading


def _training_table(saved: Settings, defaults: Settings) -> Table:
    """Adds to `defaults` the encoding of each file that is not Unicode, which was taken for Windows-1252."""
    known = saved | defaults
    settings = DataSettings(**{item.name: known[item.name] for item in fields(DataSettings) if item.name in known})
    settings.check()
    try:
        return read_tables(settings, header_names(settings))[0]
    except InputError as error:
        key = "eval_dataset_encoding" if "`eval_dataset_encoding" in str(error) else "dataset_encoding"
        if "not valid UTF-8" not in str(error) or key in defaults:
            raise
        defaults[key] = "cp1252"
        return _training_table(saved, defaults)


def _shortest_answer(table: Table) -> Settings:
    """Of `solution` and the answer columns beside it, 0.2.0 took the one with the shortest cells."""

    def present(names: Iterable[str]) -> list[str]:
        return [name for wanted in names if (name := columns.find_column(table, wanted))]

    def mean_length(name: str) -> float:
        texts = (as_text(columns.unwrapped(cell)).strip() for cell in table.values(name))
        return fmean([len(text) for text in texts if text] or [math.inf])

    solution, rivals = present(["solution"]), present(columns.USUAL_ANSWERS) or present(columns.RARER_ANSWERS)
    return {"dataset_answer_column": min(solution + rivals, key=mean_length)} if solution and rivals else {}


def _sent_bare_text(saved: Settings, table: Table) -> bool:
    """An environment may bring tools or prompts of its own, so such a run relies on `dataset_allow` alone."""
    if saved.get("use_chat_template") is not None or any(map(saved.get, ("system_prompt", "tools", "environment"))):
        return False
    names = (saved.get("dataset_prompt_column", "prompt"), *columns.USUAL_PROMPTS, *columns.RARER_PROMPTS)
    column = next(filter(None, (columns.find_column(table, name) for name in names)), None)
    prompts = (read_prompt(cell, saved["legacy_data"], True) for cell in table.values(column)) if column else ()
    return isinstance(next(filter(None, prompts), ""), str)


class Correction(NamedTuple):
    meaning: str
    applies: Callable[[Settings], Any]
    changes_scores: bool = False  # whether the same weights can get another held-out score


def _scaled_its_kl(saved: Settings) -> bool:
    """Subtracting a built-in baseline is linear, so without a scale the two formulas agree."""
    if not saved.get("beta") or saved.get("kl_placement") != "reward" or saved.get("advantage") in ("batch", "gae"):
        return False
    return saved.get("scale_rewards") != "none" or saved.get("advantage") not in ("group", "leave_one_out")


def _trained_in_16_bits(saved: Settings) -> bool:
    dtype = (saved.get("model_init_kwargs") or {}).get("dtype", saved.get("dtype"))
    return dtype in ("bfloat16", "float16", "auto") and not saved.get("use_peft")


CORRECTIONS = {
    "kl_in_reward": Correction("the KL in the reward is not scaled with the reward", _scaled_its_kl),
    "refill": Correction(
        "refill passes over no prompt, and its metrics describe the first draw",
        lambda saved: saved.get("zero_variance") == "refill",
    ),
    "turns": Correction(
        "an episode's turns are read and closed as the template has them, and one that is cut off is answered",
        lambda saved: saved.get("environment") or saved.get("tools"),
        changes_scores=True,
    ),
    "tools_column": Correction(
        "the model sees the schemas in the `tools` column",
        lambda saved: "tools" in saved.get("columns", ()),
        changes_scores=True,
    ),
    "checker": Correction(
        "the `accuracy` reward pays fewer wrong answers, and scores words",
        lambda saved: "accuracy" in (saved.get("reward_funcs") or ()),
        changes_scores=True,
    ),
    "precision": Correction("weights that train are kept in float32", _trained_in_16_bits),
}


def corrections_for(saved: Settings, facts: dict[str, Any]) -> list[str]:
    """The names of those that apply to a run of format 1, with these settings and this run.json."""
    known = saved | {"columns": facts.get("column_fingerprints", {}).get("train", {})}
    return [name for name, correction in CORRECTIONS.items() if correction.applies(known)]


def in_words(names: Iterable[str]) -> str:
    return "; ".join(CORRECTIONS[name].meaning for name in names)


def changes_scores(names: Iterable[str]) -> bool:
    return any(CORRECTIONS[name].changes_scores for name in names)
