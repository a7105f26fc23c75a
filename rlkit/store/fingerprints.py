"""What decides a run's result, by content and not by path: its data, its models and its code."""

import hashlib
import os
import sys
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from datasets import Dataset
from transformers.utils import cached_file

from rlkit.policy.adapters import adapter_base
from rlkit.recipe.inputs import Prepared
from rlkit.recipe.recipe import Recipe
from rlkit.rewards.registry import names_a_model
from rlkit.rollouts.reward_set import as_list
from rlkit.store.atomic import digest
from rlkit.store.file_names import ADAPTER, TOKENIZER, WHOLE_MODEL
from rlkit.store.relocation import CODE_KEYS, MODEL_KEYS

INSTALLED = ("site-packages", "dist-packages")


def fingerprint(dataset: Dataset) -> str:
    """Of the prompts and answers."""
    hasher = hashlib.sha256()
    for batch in dataset.iter(1000):
        hasher.update(ascii([batch["prompt"], batch.get("solution")]).encode())
    return hasher.hexdigest()[:16]


def data_facts(prepared: Prepared) -> dict[str, Any]:
    """The entries of run.json that say which data a run has."""
    prompts = prepared.prompts
    sets = {"train": prompts.train, "held_out": prompts.heldout}
    sets["spare"] = prompts.spare if prepared.recipe.run.keep_best else None
    return {
        "data_fingerprint": fingerprint(prompts.train),
        "held_out_fingerprint": prompts.heldout and fingerprint(prompts.heldout),
        "column_fingerprints": {name: _columns(rows) for name, rows in sets.items() if rows},
    }


def _columns(dataset: Dataset) -> dict[str, str]:
    """Every column counts, since a reward function can read any of them."""
    hashers = {name: hashlib.sha256() for name in dataset.column_names}
    for batch in dataset.iter(1000):
        for name, values in batch.items():
            hashers[name].update(ascii(values).encode())
    return {name: hasher.hexdigest()[:16] for name, hasher in hashers.items()}


def is_model_entry(key: str, name: str) -> bool:
    return key in MODEL_KEYS or names_a_model(name)


def source_digest(key: str, name: str, revision: str | None = None) -> str | None:
    """Of the files of a model or a function. None if they are not at hand. `revision` is the policy's."""
    if is_model_entry(key, name):
        return _model_digest(name, revision if key == "model_name_or_path" else None)
    function, found = name.replace(":", ".").rpartition(".")[2], _file_of(name)
    return _combined([function, digest(found[0])] if found else [function])


def source_facts(recipe: Recipe) -> dict[str, list[str | None]]:
    """The digest of each model and function that the recipe names."""
    return {
        key: [source_digest(key, name, recipe.model.model_revision) for name in as_list(recipe.settings[key])]
        for key in (*MODEL_KEYS, *CODE_KEYS)
    }


def code_fingerprints(recipe: Recipe) -> dict[str, str]:
    """Of the user's Python files, by name. They may change under a run, but a comparison must know."""
    names = [name for key in CODE_KEYS for name in as_list(recipe.settings[key]) if not names_a_model(name)]
    result: dict[str, str] = {}
    for file in dict.fromkeys(file for name in names for file in _code_files(name)):
        label = file.name if file.name not in result else f"{file.parent.name}/{file.name}"
        result[label] = hashlib.sha256(file.read_bytes()).hexdigest()[:16]
    return result


def _file_of(name: str) -> tuple[Path, int] | None:
    """A function's file, and how many packages deep it lies. A built-in reward has none."""
    if ".py:" in name:
        return Path(name.rpartition(":")[0]), 0
    if source := getattr(sys.modules.get(name.rpartition(".")[0]), "__file__", None):
        return Path(source), name.count(".") - (Path(source).name != "__init__.py")
    return None


def _code_files(name: str) -> list[Path]:
    """A function's file, and the files beside it that have been imported."""
    if not (found := _file_of(name)):
        return []
    file, depth = found
    root = file.resolve().parents[depth]
    folder, neighbours = os.path.join(root, ""), set()
    for module_name, module in list(sys.modules.items()) if root.name not in INSTALLED else ():
        source = getattr(module, "__dict__", {}).get("__file__", "")
        if str(source).startswith(folder) and not module_name.startswith(("rlkit", "__main__")):
            place = folder + module_name.replace(".", os.sep)
            if source in (f"{place}.py", f"{place}{os.sep}__init__.py"):
                neighbours.add(Path(source))
    return [file, *sorted(neighbours - {file.resolve()})]


def _model_digest(name: str, revision: str | None) -> str | None:
    """A model from the Hub is read from the cache."""
    folder = Path(name) if os.path.isdir(name) else None
    for config in () if folder else (WHOLE_MODEL[0], ADAPTER[0]):
        with suppress(OSError, ValueError):
            folder = folder or Path(cached_file(name, config, revision=revision, local_files_only=True)).parent
    if folder is None:
        return None
    weights = sorted(folder.glob("*model*.safetensors")) or sorted(folder.glob("*model*.bin"))
    others = (*WHOLE_MODEL[:2], ADAPTER[0], *TOKENIZER[:3])
    digests = [digest(file) for file in (*weights, *(folder / name for name in others)) if file.is_file()]
    base = adapter_base(str(folder))
    return _combined([*digests, _model_digest(base, None) if base else ""]) if weights else None


def _combined(parts: Sequence[str | None]) -> str | None:
    return None if None in parts else hashlib.sha256(ascii(parts).encode()).hexdigest()[:16]
