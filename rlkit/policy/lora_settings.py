"""Check an adapter's settings against the model, or against the saved adapter that is to be trained further."""

import re
from copy import deepcopy
from dataclasses import fields
from typing import Any

import torch
from peft import PeftConfig, get_peft_model
from peft.utils.transformers_weight_conversion import convert_peft_config_for_transformers
from transformers import PreTrainedModel

from rlkit.common.errors import InputError, nearest
from rlkit.policy.shards import unsharded_loading

# PEFT's name for each setting that a recipe has, and the recipe's.
RECIPE_KEYS = {
    "r": "lora_r",
    "target_modules": "lora_target_modules",
    "target_parameters": "lora_target_parameters",
    "modules_to_save": "lora_modules_to_save",
    **{key: key for key in ("lora_alpha", "lora_dropout", "use_rslora", "use_dora")},
}
_PLACES = ("target_modules", "target_parameters", "modules_to_save", "exclude_modules")
# These have no bearing on an adapter that has its weights already.
_SPENT = ("task_type", "inference_mode", "base_model_name_or_path", "revision", "peft_version", "init_lora_weights")


def unmatched_names(model: PreTrainedModel, config: PeftConfig) -> dict[str, list[str]]:
    """For each setting that names layers or weights, those that the model lacks. PEFT is content if one is there."""
    # PEFT reads the names of a mixture's layers, such as `up_proj`, as those of its fused experts' weights.
    converted = deepcopy(config)
    convert_peft_config_for_transformers(converted, model, None)
    found = {}
    for key in _PLACES[:3]:  # to exclude a layer that is not there does no harm
        given, known = getattr(converted if key == "target_modules" else config, key, None) or [], _names(model, key)
        if isinstance(given, str):
            lacking = [] if given.lower() == "all-linear" or any(re.fullmatch(given, n) for n in known) else [given]
        else:
            lacking = [name for name in given if not any(f".{n}".endswith(f".{name}") for n in known)]
        found[key] = sorted(lacking)
    return {key: names for key, names in found.items() if names}


def check_names(model: PreTrainedModel, config: PeftConfig) -> None:
    for key, names in unmatched_names(model, config).items():
        depth = names[0].count(".") + 1
        known = {".".join(name.split(".")[-depth:]) for name in _names(model, key)}
        linear = f" Use `all-linear`, or some of: {', '.join(linear_layers(model))}." if key == _PLACES[0] else ""
        raise InputError(
            f"`{RECIPE_KEYS.get(key, key)}` has `{'`, `'.join(names)}`, which this model does not have."
            f"{nearest(names[0], known)}{linear or ' Correct that, or leave it out.'}"
        )


def linear_layers(model: PreTrainedModel) -> list[str]:
    modules = model.base_model.named_modules()
    linear = (name for name, m in modules if isinstance(m, torch.nn.Linear) or type(m).__name__ == "Conv1D")
    return sorted({name.split(".")[-1] for name in linear})


def _names(model: PreTrainedModel, key: str) -> list[str]:
    named = model.named_parameters if key == "target_parameters" else model.named_modules
    return [name for name, _ in named(remove_duplicate=False)]


def chosen_in(config: PeftConfig) -> dict[str, Any]:
    """What a config asks for: its kind, its rank and scale, and whatever else is not PEFT's default."""
    plain, always = type(config)(), ("peft_type", "r", "lora_alpha")
    values = {field.name: getattr(config, field.name) for field in fields(config) if field.name not in _SPENT}
    return {key: value for key, value in values.items() if key in always or value != getattr(plain, key)}


def check_agrees(model: PreTrainedModel, name: str, chosen: dict[str, Any], dropout: bool) -> None:
    """`name` is an adapter for `model`, and `chosen` are settings of a PEFT config."""
    saved = PeftConfig.from_pretrained(name)
    for key, value in chosen.items():
        theirs = getattr(saved, key, None)
        if value == theirs or (key == "lora_dropout" and not dropout):
            continue
        if key in _PLACES and _adapted(model, saved, {key: value}) == _adapted(model, saved, {}):
            continue  # other words for the same layers, such as `all-linear`
        shown = [sorted(each) if isinstance(each, set) else each for each in (value, theirs)]
        raise InputError(
            f"`{RECIPE_KEYS.get(key, key)}` is {shown[0]}, but {name} is a saved adapter, which has {shown[1]}. To "
            "train it further, leave the setting out, and in Python all of `peft_config`. For a new adapter, merge "
            "this one first, as `rlkit export` does."
        )


def _adapted(model: PreTrainedModel, saved: PeftConfig, changes: dict[str, Any]) -> set[str]:
    """The weights that would train. They are worked out on a model without values."""
    config = deepcopy(saved)
    vars(config).update(changes, inference_mode=False, init_lora_weights=True, lora_dropout=0.0)
    with torch.device("meta"), unsharded_loading():
        empty = type(model)(deepcopy(model.config))
        if changes:
            check_names(empty, type(saved)(**changes))
        return {key for key, weight in get_peft_model(empty, config).named_parameters() if weight.requires_grad}
