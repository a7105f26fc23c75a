"""Decide what a command means for a folder that may already hold a run."""

import hashlib
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from datasets import Dataset

from rlkit.errors import InputError
from rlkit.runs.folder import RunFolder
from rlkit.runs.recipe import PATH_KEYS, Recipe

LAYOUT_KEYS = ("per_device_train_batch_size", "gradient_accumulation_steps", "steps_per_generation")
FIX = "Pass another `--output_dir`, or `--overwrite` to replace it."
LENGTH_KEYS = ("max_steps", "num_train_epochs")
# These say where and how a run is carried out and recorded, and not what it learns.
FREE_KEYS = frozenset(
    """output_dir run_name report_to project disable_tqdm log_level log_completions num_completions_to_print
    save_strategy save_steps save_total_limit push_to_hub hub_model_id use_cpu dataloader_pin_memory ddp_timeout
    per_device_eval_batch_size activation_checkpointing activation_checkpointing_kwargs fast_path pad_to_multiple_of
    vllm_server_base_url vllm_server_host vllm_server_port vllm_gpu_memory_utilization monitors stop_on_alarm
    vllm_group_port vllm_server_timeout logging_steps logging_strategy logging_first_step
    """.split()  # noqa: SIM905
)


@dataclass(frozen=True)
class Standing:
    """`holds_run` is false for a folder with nothing to keep, and `finished` true if there is nothing left to do."""

    holds_run: bool = False
    finished: bool = False


def fingerprint(dataset: Dataset) -> str:
    digest = hashlib.sha256()
    for batch in dataset.iter(1000):
        digest.update(ascii([batch["prompt"], batch.get("solution")]).encode())
    return digest.hexdigest()[:16]


def code_fingerprints(recipe: Recipe) -> dict[str, str]:
    """Of the Python files that the recipe names. They may change under a run, but a comparison must know."""
    run = recipe.run
    names = [*(run.reward_funcs or []), *(run.step_reward_funcs or []), run.rollout_func or ""]
    files = {Path(name.rpartition(":")[0]) for name in names if ".py:" in name}
    return {file.name: hashlib.sha256(file.read_bytes()).hexdigest()[:16] for file in sorted(files)}


def standing(folder: RunFolder, recipe: Recipe, data: str, fix: str = FIX) -> Standing:
    """Raises if the folder holds another run. Keeps the run's global batch if the number of processes has changed."""
    facts = folder.facts()
    if not facts:
        if folder.has_weights():
            raise InputError(f"{folder.path} holds a model or checkpoints that are not an rlkit run's. {fix}")
        return Standing()
    if facts["status"] == "failed" and not folder.has_weights() and not folder.log("metrics"):
        return Standing()

    saved, now = folder.settings(), recipe.settings
    ignored = {*FREE_KEYS, *LAYOUT_KEYS, *LENGTH_KEYS}
    differing = _fit_batch(saved, facts["recipe_processes"], recipe)
    differing += [key for key in saved if key in now and key not in ignored and not _same(key, saved[key], now[key])]
    longer = _length(now, facts) > _length(saved, facts)
    if not longer and _length(now, facts) != _length(saved, facts):
        differing += [key for key in LENGTH_KEYS if saved[key] != now[key]]
    if differing:
        changes = "; ".join(f"`{key}` was {saved[key]}, is {now[key]}" for key in differing)
        raise InputError(f"{folder.path} holds a run with other settings: {changes}. {fix}")
    if facts["data_fingerprint"] != data:
        raise InputError(f"{folder.path} holds a run whose `dataset_name` had other prompts or answers. {fix}")
    return Standing(holds_run=True, finished=facts["status"] == "finished" and not longer)


def _length(settings: dict[str, Any], facts: dict[str, Any]) -> float:
    """In optimizer steps."""
    return settings["max_steps"] if settings["max_steps"] > 0 else settings["num_train_epochs"] * facts["epoch_steps"]


def _same(key: str, saved: Any, now: Any) -> bool:
    """A file that has moved with its project is still the same file."""
    if key not in PATH_KEYS or not saved or not now or saved == now:
        return saved == now
    if isinstance(saved, list):
        return len(saved) == len(now) and all(_same(key, *pair) for pair in zip(saved, now, strict=True))
    if os.path.abspath(saved) == now:
        return True
    gone = os.path.isabs(saved) and not os.path.exists(saved.split(".py:")[0] + ".py" * (".py:" in saved))
    return gone and Path(saved).name == Path(now).name


def _fit_batch(saved: dict[str, Any], processes: int, recipe: Recipe) -> list[str]:
    """The batch keys that make the global batch differ from the saved run's."""
    args = recipe.args
    size, accumulation, steps = (saved[key] for key in LAYOUT_KEYS)
    rows, parts = size * accumulation * processes, steps // accumulation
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
