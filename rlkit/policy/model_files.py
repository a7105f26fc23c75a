"""The files that a model's name stands for on this machine, and whether a loaded model still equals them."""

import os
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from transformers.utils import CONFIG_NAME, cached_file
from transformers.utils.peft_utils import ADAPTER_CONFIG_NAME

from rlkit.policy.adapters import adapter_base
from rlkit.store import fingerprints


def model_digest(name: str, revision: str | None = None) -> str | None:
    """An adapter's includes its base. None if the files are not on this machine."""
    if (folder := _local_folder(name, revision)) is None:
        return None
    base = adapter_base(str(folder))
    return fingerprints.of_model(folder, model_digest(base) if base else "")


def equals_its_files(model: Any) -> bool:
    """A model keeps its `name_or_path` when its weights are changed. This reads one tensor at a time."""
    folder = _local_folder(model.name_or_path) if model.name_or_path else None
    weights = {name.replace(".base_layer", ""): w for name, w in model.named_parameters() if _is_plain(w)}
    compared = False
    for file in folder.glob("*.safetensors") if folder else ():
        with safe_open(file, "pt") as stored:
            for name in weights.keys() & stored.keys():
                if not torch.equal(stored.get_tensor(name).to(weights[name].dtype), weights[name].detach().cpu()):
                    return False
                compared = True
    return compared


def _is_plain(weight: torch.Tensor) -> bool:
    """Neither quantised by bitsandbytes nor sharded by ZeRO-3."""
    return weight.is_floating_point() and not hasattr(weight, "quant_state") and not hasattr(weight, "ds_id")


def _local_folder(name: str, revision: str | None = None) -> Path | None:
    """A model from the Hub is looked for in the cache."""
    if os.path.isdir(name):
        return Path(name)
    for config in (CONFIG_NAME, ADAPTER_CONFIG_NAME):
        with suppress(OSError, ValueError):
            return Path(cached_file(name, config, revision=revision, local_files_only=True)).parent
    return None
