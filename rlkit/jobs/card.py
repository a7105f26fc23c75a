"""The model card of a run or of its export: the base model, the recipe, the data and the held-out scores."""

import math
import os
import re
from dataclasses import MISSING
from functools import cache
from pathlib import Path
from typing import Any

from huggingface_hub import ModelCardData
from jinja2 import Environment, PackageLoader, StrictUndefined, Template

from rlkit.common import yaml_file
from rlkit.common.python_objects import is_object_name
from rlkit.data.survey import survey
from rlkit.jobs.snippet import snippet
from rlkit.policy.adapters import adapter_base
from rlkit.recipe.key_sets import FIELDS, FREE_KEYS
from rlkit.store import checkpoints
from rlkit.store.atomic import read_json
from rlkit.store.public import public_settings, public_value
from rlkit.store.relocation import data_names
from rlkit.store.run_folder import RunFolder

SCORES = (
    ("accuracy", "greedy accuracy", "{:.1%}"),
    ("reward", "reward of samples", "{:.3f}"),
    ("loss", "loss on completions", "{:.3f}"),
    ("teacher_kl", "KL to the teacher", "{:.3f}"),
    ("length", "length in tokens", "{:.1f}"),
)


def model_card(run: RunFolder, weights: Path, name: str) -> str:
    """`name` is what `from_pretrained` takes. The run's scores are given only for the weights that earned them."""
    saved, facts = run.settings(), run.facts()
    if is_object_name(saved.get("dataset_name")):
        del saved["dataset_name"]
    start = saved["model_name_or_path"]
    base = public_value(adapter_base(start) or start) if start else "a model that was given in Python"
    settings = public_settings({key: value for key, value in saved.items() if _matters(key, value)})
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
    is_bare = not facts.get("chat_prompts") or (saved | run.old_defaults(survey)).get("use_chat_template") is False
    code = snippet(name, public_settings(saved), not is_bare, public_value(facts.get("prompt_form", {}), False))
    return _template().render(
        header=header.to_yaml(),
        name=name,
        base=base,
        algorithm=saved.get("algorithm") or "grpo",
        data=data_names(settings) or settings.get("environment") or settings.get("agent") or "unknown",
        steps=step
        or read_json(weights / "best.json").get("step")
        or (facts.get("steps") if is_final and last_is_kept else None),
        begun_from=facts.get("begun_from"),
        sides=list(sides_of(evaluation)),
        prompts=evaluation and evaluation["after"]["n"],
        scores=evaluation and score_rows(evaluation),
        snippet=code,
        recipe=recipe,
        fence="`" * max([3, *(len(run) + 1 for run in re.findall("`+", recipe + code))]),
        versions=facts.get("versions", {}),
    )


@cache  # every checkpoint has a card
def _template() -> Template:
    environment = Environment(loader=PackageLoader("rlkit.jobs", "."), undefined=StrictUndefined, trim_blocks=True)
    environment.filters["code"] = _code
    return environment.get_template("card.md.jinja")


def sides_of(evaluation: dict[str, Any]) -> dict[str, dict[str, Any]]:
    return {name: evaluation[name] for name in ("before", "after", "teacher") if name in evaluation}


def score_rows(evaluation: dict[str, Any]) -> list[list[str]]:
    """Each has a title, and the score of each of the sides."""
    sides, last = sides_of(evaluation).values(), evaluation["after"]

    def row(title: str, form: str, *path: str) -> list[str]:
        values: list[Any] = list(sides)
        for name in path:
            values = [(part or {}).get(name) for part in values]
        return [title, *("-" if value is None or math.isnan(value) else form.format(value) for value in values)]

    rows = []
    for name, title, form in SCORES:
        if name in last and (name != "reward" or last["rewards"]):
            rows.append(row(title, form, name))
            rewards = last["rewards"] if name == "reward" and len(last["rewards"]) > 1 else ()
            rows += [row(f"  {reward}", form, "rewards", reward) for reward in rewards]
            sources = last.get("by_source", {}) if name != "length" else {}
            rows += [
                row(f"  on {source} ({own['n']})", form, "by_source", source, name) for source, own in sources.items()
            ]
    return rows


def _matters(key: str, value: Any) -> bool:
    field = FIELDS.get(key)
    default = field.default_factory() if field and field.default_factory is not MISSING else field and field.default
    return key not in FREE_KEYS and value not in (None, default, [], {})


def _code(text: Any) -> str:
    """As Markdown that stays text, also in a table."""
    return "`" + " ".join(re.sub("[`|]", " ", str(text)).split()) + "`"
