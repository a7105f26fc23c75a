"""Decide what a command means for a folder that may already hold a run."""

import os
import shlex
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import zip_longest
from pathlib import Path
from typing import Any

from rlkit.common.errors import InputError
from rlkit.common.lists import as_list
from rlkit.common.yaml_file import Layer, dump
from rlkit.data.survey import survey
from rlkit.recipe.identity import is_model_entry, source_digest
from rlkit.recipe.inputs import Prepared, prepare
from rlkit.recipe.key_sets import FREE_KEYS, LAYOUT_KEYS, LENGTH_KEYS, PATH_KEYS
from rlkit.recipe.recipe import Recipe, Source, load_recipe, peek
from rlkit.store import checkpoints
from rlkit.store.migrations import READING_KEYS
from rlkit.store.record import Record
from rlkit.store.run_folder import DISCARDED, RunFolder

FIX = "Pass another `--output_dir`, or `--overwrite` to replace it."


@dataclass(frozen=True)
class Standing:
    """`holds_run` is false for a folder with nothing to keep, and `finished` true if there is nothing left to do."""

    holds_run: bool = False
    finished: bool = False


def load_to_resume(source: Source, layers: Sequence[Layer], processes: int = 1) -> Recipe:
    """The recipe, with the defaults that the run in its `output_dir` had, if an earlier rlkit began that."""
    folder = RunFolder(Path(peek(source, layers, "output_dir")["output_dir"]).expanduser())
    recipe = load_recipe(source, layers, processes, defaults := defaults_of(folder))
    recipe.notes += notes_on(defaults, recipe, folder.path)
    return recipe


def prepare_to_resume(recipe: Recipe) -> Prepared:
    """As `prepare`. If that refuses what the run in `output_dir` began with, the message also gives a way on."""
    try:
        return prepare(recipe)
    except InputError as error:
        folder = RunFolder(Path(recipe.args.output_dir))
        if not folder.record().awaits_upgrade:
            raise
        began = f"An earlier rlkit started the run in {folder.path}, which cannot go on until that is solved."
        raise InputError(f"{error} {began} {from_its_weights(folder)}".strip()) from error


def defaults_of(folder: RunFolder) -> dict[str, Any]:
    """Empty unless the folder holds a run that needs other defaults than today's."""
    with suppress(InputError):  # a damaged run is for `standing` to report
        if os.path.isfile(folder.facts_file) and not _never_began(folder, folder.facts()):
            return folder.old_defaults(survey)
    return {}


def notes_on(defaults: dict[str, Any], recipe: Recipe, path: Path) -> list[str]:
    """Names the defaults that a user would notice. All of them go into the run's recipe.yaml."""
    kept = {key: value for key, value in defaults.items() if key in READING_KEYS and key not in recipe.places}
    named = ", ".join(f"`{key}: {value}`" for key, value in _noticeable(kept).items())
    how = f", with {named}" if named else ""
    return [f"An earlier rlkit started {path}, so its data is read as it was then{how}."] if kept else []


def _noticeable(defaults: dict[str, Any]) -> dict[str, str]:
    """Those that change the text of prompts or answers, with their values as a recipe spells them."""
    keys = ("use_chat_template", "dataset_answer_column", "dataset_encoding", "eval_dataset_encoding")
    return {key: dump({key: defaults[key]}).partition(": ")[2].strip() for key in keys if key in defaults}


def from_its_weights(folder: RunFolder) -> str:
    """How to start a new run where this one is, with a space after it. Empty if the run has saved nothing."""
    whole = folder.path if any(folder.path.glob("*.safetensors")) else None
    weights = whole if folder.facts().get("status") == "finished" else checkpoints.newest_complete(folder.path)
    if not (weights := weights or whole):
        return ""
    flags = " ".join(f"--{key} {shlex.quote(value)}" for key, value in _noticeable(defaults_of(folder)).items())
    reading = f"Add `{flags}` to keep its prompts and answers. " if flags else ""
    return f"To go on from its weights, pass `--model_name_or_path {weights}` and a new `--output_dir`. {reading}"


def _refusal(folder: RunFolder, what: str, fix: str) -> InputError:
    return InputError(f"{folder.path} holds a run {what}. {fix} {from_its_weights(folder)}".strip())


def _never_began(folder: RunFolder, facts: dict[str, Any]) -> bool:
    """Whether the run failed before its first step, or a sweep saw it die before it had saved its settings."""
    gave_up = facts.get("status") == "failed" or (facts.get("error") and "recipe_processes" not in facts)
    return bool(gave_up) and not folder.ledger.owned("checkpoint-*") and not folder.log("metrics")


def standing(folder: RunFolder, recipe: Recipe, data: dict[str, Any], fix: str = FIX) -> Standing:
    """Raises if the folder holds another run. Keeps the run's global batch if the number of processes has changed."""
    facts = folder.facts()
    if not facts:
        if folder.wrote_facts():
            raise InputError(f"{folder.facts_file} is damaged. Restore it from a copy. Or: {fix}")
        if folder.has_weights():
            raise InputError(f"{folder.path} holds a model or checkpoints that are not an rlkit run's. {fix}")
        return Standing()
    if facts.get("status") == DISCARDED or _never_began(folder, facts):
        return Standing()

    record = Record(facts, folder.settings())
    saved, now = record.settings, recipe.settings
    if lost := [key for key in (*LAYOUT_KEYS, *LENGTH_KEYS, "model_name_or_path") if key not in saved]:
        raise InputError(
            f"{folder.path / 'recipe.yaml'} is damaged: it lacks `{lost[0]}`. Restore it from a copy. Or: {fix}"
        )
    ignored = {*FREE_KEYS, *LAYOUT_KEYS, *LENGTH_KEYS, *PATH_KEYS}
    data_change = record.forbidden_change(data)
    if not data_change or record.awaits_upgrade:
        ignored |= READING_KEYS  # the prompts and answers themselves decide
    differing = _fit_batch(saved, facts["recipe_processes"], recipe)
    differing += [key for key in saved if key in now and key not in ignored and saved[key] != now[key]]
    longer = _length(now, facts) > _length(saved, facts)
    if not longer and _length(now, facts) != _length(saved, facts):
        differing += [key for key in LENGTH_KEYS if saved[key] != now[key]]
    if differing:
        changes = "; ".join(f"`{key}` was {saved[key]}, is {now[key]}" for key in differing)
        raise _refusal(folder, f"with other settings: {changes}", fix)
    if data_change:
        if record.awaits_upgrade:
            saved_recipe = f"`rlkit train {folder.path / 'recipe.yaml'}` has the settings that it read its data with"
            fix = f"An earlier rlkit started it: {saved_recipe}. Or: {fix}"
        raise _refusal(folder, f"whose {data_change}", fix)
    return Standing(holds_run=True, finished=facts["status"] == "finished" and not longer)


def _length(settings: dict[str, Any], facts: dict[str, Any]) -> float:
    """In optimizer steps."""
    return settings["max_steps"] if settings["max_steps"] > 0 else settings["num_train_epochs"] * facts["epoch_steps"]


def check_sources(folder: RunFolder, recipe: Recipe, sources: dict[str, list[str | None]], fix: str = FIX) -> None:
    """Raises if the run had other models or functions. `sources` has the digests of today's."""
    record = folder.record()
    for key, digests in sources.items():
        saved, wanted = record.settings.get(key), recipe.settings[key]
        entries = zip_longest(as_list(saved), as_list(wanted), record.source_digests(key, source_digest), digests)
        for saved_name, name, saved_digest, digest in entries:
            if saved_name and name and saved_digest and saved_digest == digest:
                continue
            if not (saved_name and name and record.names_the_same(saved_name, name)):
                raise _refusal(folder, f"with other settings: `{key}` was {saved}, is {wanted}", fix)
            if saved_digest and digest and is_model_entry(key, name):  # a function may be edited, and that is recorded
                raise _refusal(folder, f"whose `{key}`, {name}, had other files", fix)


def _fit_batch(saved: dict[str, Any], processes: int, recipe: Recipe) -> list[str]:
    """The batch keys that make the global batch differ from the saved run's."""
    args = recipe.args
    size, accumulation = saved["per_device_train_batch_size"], saved["gradient_accumulation_steps"]
    rows, parts = size * accumulation * processes, saved["steps_per_generation"] // accumulation
    unchanged = (args.per_device_train_batch_size, args.gradient_accumulation_steps) == (size, accumulation)
    if unchanged and args.world_size != processes:
        share, left = divmod(rows, args.world_size)
        if left:
            raise InputError(
                f"This run takes {rows} completions a step. Launch a number of processes that divides that."
            )
        args.per_device_train_batch_size = max(n for n in range(1, size + 1) if share % n == 0)
        args.gradient_accumulation_steps = share // args.per_device_train_batch_size
        args.steps_per_generation, args.generation_batch_size = parts * args.gradient_accumulation_steps, parts * rows
        if not recipe.given.get("kl_horizon"):  # its default follows the batch
            args.kl_horizon = recipe.settings["kl_horizon"] = saved["kl_horizon"]
    if (args.generation_batch_size, args.parts) == (rows * parts, parts):
        return []
    return [key for key in LAYOUT_KEYS if saved[key] != recipe.settings[key]]
