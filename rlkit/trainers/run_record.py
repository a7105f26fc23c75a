"""run.json and recipe.yaml of a trainer that the user has built in Python. A recipe's run writes its own."""

import logging
import os
import platform
from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from functools import cache
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path
from typing import Any

import torch
import xxhash
from datasets import Dataset
from peft import PeftModel
from torch import nn

from rlkit.common.declarations import Is, Key
from rlkit.common.lists import as_list
from rlkit.common.python_objects import MODULE, name_for
from rlkit.common.secrets import reveal
from rlkit.config.grpo import GRPOConfig
from rlkit.config.key_lookup import keys_of, library_class
from rlkit.config.launch import zero_stage
from rlkit.config.saved_settings import plain, saved_settings
from rlkit.data.prompts import blank_prompt
from rlkit.policy.adapters import base_of
from rlkit.policy.model_files import equals_its_files, model_digest
from rlkit.rollouts.chat_tokenizer import ChatTokenizer
from rlkit.rollouts.prompt_form import prompt_form
from rlkit.store import checkpoints
from rlkit.store.file_names import RUN_FILES, earlier_name
from rlkit.store.fingerprints import fingerprint, of_code, of_columns
from rlkit.store.ledger import Busy, Occupied
from rlkit.store.relocation import CODE_KEYS, split_function
from rlkit.store.run_folder import RunFolder, code_history, edited_files
from rlkit.usercode.methods import Method

PACKAGES = "rlkit-trl torch transformers trl accelerate peft datasets deepspeed vllm bitsandbytes".split()
logger = logging.getLogger("rlkit")


@cache
def _versions() -> dict[str, str]:
    versions = {"python": platform.python_version()}
    for package in PACKAGES:
        with suppress(PackageNotFoundError):
            versions[package] = version(package)
    return versions


def machine_facts(args: GRPOConfig) -> dict[str, Any]:
    gpu = torch.cuda.get_device_name(args.device) if args.device.type == "cuda" else None
    return {
        "num_processes": args.world_size,
        "zero_stage": zero_stage(args),
        "versions": _versions(),
        "hardware": {"device": args.device.type, "gpu": gpu, "cpus": os.cpu_count(), "system": platform.platform()},
    }


@contextmanager
def recorded_run(trainer: Any, checkpoint: str | None) -> Iterator[RunFolder | None]:
    """Around `train()`, on the main process. None if the folder is taken: as in TRL, training still goes ahead."""
    folder = RunFolder(Path(trainer.args.output_dir))
    with ExitStack() as stack:
        try:
            folder.ledger.require_free([*RUN_FILES, *map(earlier_name, RUN_FILES)], "or choose another `output_dir`")
            stack.enter_context(folder.locked())
        except (Busy, Occupied) as error:
            logger.warning("This run is not recorded, so it cannot be reported, scored or exported. %s", error)
            is_free = False
        else:
            is_free = True
        if not is_free:
            yield None
            return
        _begin(folder, trainer, Path(checkpoint) if checkpoint else None)
        try:
            yield folder
        except BaseException as error:
            status = "interrupted" if isinstance(error, KeyboardInterrupt) else "failed"
            folder.record_failure(status, f"{type(error).__name__}: {error}")
            raise
        folder.update(status="finished", steps=trainer.state.global_step)


def note_saved(folder: RunFolder, name: str, by_this_run: bool) -> None:
    """The folder may also hold other runs' models and checkpoints, so run.json lists its own, newest last."""
    if folder.wrote_facts() and (saved := folder.facts().get("saved")) is not None:
        others = [known for known in saved if known != name and (folder.path / known).is_dir()]
        folder.update(saved=[*others, name] if by_this_run else others)


def _begin(folder: RunFolder, trainer: Any, checkpoint: Path | None) -> None:
    """Resuming a checkpoint of this folder continues its logs. Otherwise they are moved aside."""
    goes_on = checkpoint is not None and checkpoint.resolve().parent == folder.path.resolve()
    step = checkpoints.step_of(checkpoint) if checkpoint and goes_on else 0
    earlier, settings = folder.facts(), _settings(trainer)
    functions = [name for key in CODE_KEYS for name in as_list(settings.get(key))]
    code = of_code(name for name in functions if ".py:" not in name or os.path.isabs(name))
    sets = {"train": trainer.train_dataset, "held_out": trainer.eval_dataset}
    facts = {
        "status": "running",
        "error": None,
        "from_python": True,
        "saved": [name for name in earlier.get("saved", []) if name != "." and int(name.rpartition("-")[2]) <= step],
        "adapter_given": trainer.given["adapter_given"],
        "folder": os.path.abspath(folder.path),
        "chat_prompts": trainer.given["chat_prompts"],
        "prompt_form": _prompt_form(trainer),
        "source_fingerprints": {"model_name_or_path": [_start_digest(trainer.model, settings)]},
        "trained_start": earlier.get("trained_start") if goes_on else _trained_start(trainer),
        "data_fingerprint": _fingerprint(trainer.train_dataset),
        "held_out_fingerprint": _fingerprint(trainer.eval_dataset),
        "column_fingerprints": {name: of_columns(rows) for name, rows in sets.items() if _is_stored(rows)},
        "begun_from": earlier.get("begun_from") if goes_on else checkpoint and checkpoints.origin(checkpoint),
        **code_history(earlier, code, step),
    }
    is_same_run = bool(
        goes_on
        and earlier.get("from_python")
        and not edited_files(earlier, code)
        and earlier.get("column_fingerprints") == facts["column_fingerprints"]
        and _has_the_same(folder.settings(), settings, keys_of(library_class(trainer.args)))
    )
    folder.forget_failure()
    if earlier and not is_same_run:
        folder.keep_description()
    folder.rewind(step, keeps_before=is_same_run)
    folder.save_settings(settings)
    folder.forget_results()
    folder.update(**facts, **machine_facts(trainer.args))


def _has_the_same(saved: dict[str, Any], now: dict[str, Any], keys: Mapping[str, Key]) -> bool:
    """Whether two sets of settings differ only in what a recipe's run may change on a resume."""
    free = Is.FREE_ON_RESUME | Is.LENGTH | Is.LAYOUT | Is.MODEL
    return all(saved.get(name) == now[name] for name in now if not keys.get(name, Key()).traits & free)


def _is_stored(data: Any) -> bool:
    """Only such data is read here. Reading a stream or a transform could use it up, or draw random numbers."""
    return isinstance(data, Dataset) and data.format["type"] is None and "prompt" in data.column_names


def _prompt_form(trainer: Any) -> dict[str, Any]:
    if not _is_stored(trainer.train_dataset):
        return {}
    chat = ChatTokenizer(trainer.processing_class, reveal(trainer.args.chat_template_kwargs or {}))
    return prompt_form(trainer.train_dataset, chat, trainer.task.environments)


def _fingerprint(data: Any) -> str | None:
    return fingerprint(data) if _is_stored(data) else None


def _settings(trainer: Any) -> dict[str, Any]:
    """A recipe, with names in place of the objects."""
    data, is_chat = trainer.train_dataset, trainer.task.has_chat_prompts
    is_blank = _is_stored(data) and data[0] == {"prompt": blank_prompt(is_chat)}  # an environment makes the prompts
    settings = _model_settings(trainer) | {"dataset_name": None if is_blank else f"{MODULE}.train_dataset"}
    # A trainer takes its prompts as they are, where a recipe would give a chat model's text the template.
    settings["use_chat_template"] = is_chat
    settings |= {key: _names(value) for key, value in trainer.given.items() if key in CODE_KEYS and value}
    settings |= {key: as_list(settings[key]) for key in ("reward_funcs", "step_reward_funcs") if key in settings}
    settings |= saved_settings(trainer.args)
    for key in ("advantage", "surrogate"):
        if isinstance(method := getattr(trainer.args, key), Method):
            file, function = split_function(method)
            settings[key] = _place(file) + function if function else name_for(method.function)
    return settings | {"output_dir": os.path.abspath(trainer.args.output_dir)}


def _names(given: Any) -> Any:
    if isinstance(given, list | tuple):
        return [_names(item) for item in given]
    return _place(given) if isinstance(given, str) else name_for(given)


def _place(name: str) -> str:
    return os.path.abspath(name) if os.path.exists(name) else name


def _model_settings(trainer: Any) -> dict[str, Any]:
    base, options = base_of(trainer.model), trainer.args.model_init_kwargs or {}
    name = trainer.given["model_name_or_path"]
    if not name and equals_its_files(base):
        name = base.name_or_path
    settings = {"model_name_or_path": name and _place(name), "model_revision": options.get("revision", "main")}
    if isinstance(trainer.model, PeftModel):
        adapter = trainer.model.active_peft_config
        frozen = next((weight for weight in base.parameters() if _is_frozen_matrix(weight)), None)
        settings |= {"use_peft": True, "dtype": plain(base.dtype if frozen is None else frozen.dtype)}
        settings |= {"lora_r": adapter.r, "lora_alpha": adapter.lora_alpha} if hasattr(adapter, "lora_alpha") else {}
    quantization = getattr(base.config, "quantization_config", None)
    if getattr(quantization, "load_in_4bit", False):
        settings |= {
            "load_in_4bit": True,
            "bnb_4bit_quant_type": quantization.bnb_4bit_quant_type,  # type: ignore[union-attr]
            "use_bnb_nested_quant": quantization.bnb_4bit_use_double_quant,  # type: ignore[union-attr]
        }
    return settings | ({"load_in_8bit": True} if getattr(quantization, "load_in_8bit", False) else {})


def _is_frozen_matrix(weight: nn.Parameter) -> bool:
    return weight.is_floating_point() and not weight.requires_grad


def _start_digest(model: nn.Module, settings: dict[str, Any]) -> str | None:
    """Of the start's files, or else of its weights. A report pools only runs that share it."""
    if name := settings["model_name_or_path"]:
        return model_digest(name, settings["model_revision"])
    return _weights_digest(weight for name, weight in model.named_parameters() if "lora_" not in name)


def _trained_start(trainer: Any) -> str | None:
    """Of the weights that an earlier `train()` of this trainer has left, from which this one starts."""
    trained = (weight for weight in trainer.model.parameters() if weight.requires_grad)
    return _weights_digest(trained) if trainer.state.global_step else None


def _weights_digest(weights: Iterable[torch.Tensor]) -> str:
    """Under ZeRO-3 it is of the main process's shards."""
    hasher = xxhash.xxh3_64()
    for weight in weights:
        hasher.update(getattr(weight, "ds_tensor", weight).detach().cpu().flatten().view(torch.uint8).numpy().data)
    return hasher.hexdigest()
