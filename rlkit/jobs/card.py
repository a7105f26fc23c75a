"""The model card of a run or of its export: the base model, the recipe, the data and the held-out scores."""

import os
import re
from dataclasses import MISSING
from pathlib import Path
from typing import Any

from huggingface_hub import ModelCardData
from jinja2 import Environment, PackageLoader, StrictUndefined

from rlkit.common import yaml_file
from rlkit.jobs.resume import FREE_KEYS
from rlkit.jobs.scores import score_rows
from rlkit.policy.adapters import adapter_base
from rlkit.recipe.key_types import FIELDS
from rlkit.store import checkpoints
from rlkit.store.relocation import PATH_KEYS
from rlkit.store.run_folder import RunFolder


def model_card(run: RunFolder, weights: Path, name: str) -> str:
    """`name` is what `from_pretrained` takes. The run's scores are given only for the weights that earned them."""
    saved, facts = run.settings(), run.facts()
    start = saved["model_name_or_path"]
    base = _public(adapter_base(start) or start)
    settings = {key: _public(value, key in PATH_KEYS) for key, value in saved.items() if _matters(key, value)}
    step = checkpoints.step_of(weights) if weights.name.startswith("checkpoint-") else None
    last_is_kept = not saved.get("load_best_model_at_end")
    is_final = weights == run.path or (last_is_kept and step == facts.get("steps", -1))
    evaluation = run.evaluation() if is_final and "after" in run.evaluation() else {}
    on_hub = {key: not os.path.isabs(saved.get(key) or "/") for key in ("model_name_or_path", "dataset_name")}
    header = ModelCardData(
        base_model=base if on_hub["model_name_or_path"] else None,
        datasets=[saved["dataset_name"]] if on_hub["dataset_name"] else None,
        library_name="transformers",
        pipeline_tag="text-generation",
        tags=["rlkit", "trl", "generated_from_trainer", saved.get("algorithm") or "grpo"],
    )
    recipe = yaml_file.dump(settings).rstrip()
    environment = Environment(loader=PackageLoader("rlkit.jobs", "."), undefined=StrictUndefined, trim_blocks=True)
    environment.filters["code"] = _code
    return environment.get_template("card.md.jinja").render(
        header=header.to_yaml(),
        name=name,
        base=base,
        algorithm=saved.get("algorithm") or "grpo",
        data=next((settings[key] for key in ("dataset_name", "task", "environment") if settings.get(key)), "unknown"),
        steps=step or (facts.get("steps") if is_final and last_is_kept else None),
        sides=[side for side in ("before", "after") if side in evaluation],
        prompts=evaluation and evaluation["after"]["n"],
        scores=evaluation and score_rows(evaluation),
        recipe=recipe,
        fence="`" * max([3, *(len(run) + 1 for run in re.findall("`+", recipe))]),
        versions=facts.get("versions", {}),
    )


def _matters(key: str, value: Any) -> bool:
    field = FIELDS.get(key)
    default = field.default_factory() if field and field.default_factory is not MISSING else field and field.default
    return key not in FREE_KEYS and value not in (None, default, [], {})


def _public(value: Any, is_path: bool = True) -> Any:
    """A card is published, so it gives a local file's name and not its path."""
    if isinstance(value, list):
        return [_public(item, is_path) for item in value]
    if isinstance(value, dict):
        return {key: _public(item, is_path) for key, item in value.items()}
    is_local = isinstance(value, str) and os.path.isabs(value) and (is_path or os.path.exists(value))
    return os.path.basename(value) if is_local else value


def _code(text: Any) -> str:
    """As Markdown that stays text, also in a table."""
    return "`" + " ".join(re.sub("[`|]", " ", str(text)).split()) + "`"
