"""Checks on a trainer's arguments, made before any weights load."""

from typing import Any

import trl

from rlkit.errors import InputError
from rlkit.trainers.config import GRPOConfig


def resolve_args(config_class: type[GRPOConfig], args: Any, model: Any, **refused: Any) -> GRPOConfig:
    for name, value in refused.items():
        if value:
            raise InputError(f"`{name}` is not supported. Use a `rollout_func` that returns an `env_mask`.")
    if args is None:
        name = model if isinstance(model, str) else model.config.name_or_path
        return config_class(f"{name.split('/')[-1]}-{config_class.__name__.removesuffix('Config')}")
    if not isinstance(args, config_class) or args.has_critic != config_class.has_critic:
        given = f"{'trl' if type(args) is trl.GRPOConfig else 'rlkit'}.{type(args).__name__}"
        raise InputError(f"`args` must be an rlkit.{config_class.__name__}, and is a {given}.")
    return args


def check_dataset(dataset: Any, args: GRPOConfig) -> None:
    if dataset is None:
        raise InputError("`train_dataset` is missing. Pass a data set with a `prompt` column.")
    if not hasattr(dataset, "__len__"):
        if args.max_steps < 0:
            raise InputError("An iterable `train_dataset` has no length. Set `max_steps`.")
    elif len(dataset) < args.prompts_per_rollout:
        raise InputError(
            f"There are too few prompts for one batch: {len(dataset)}, where a rollout takes "
            f"{args.prompts_per_rollout}. Add prompts, or lower `per_device_train_batch_size`, "
            "`gradient_accumulation_steps` or `steps_per_generation`."
        )
    columns = list(next(iter(dataset), {}))
    if "prompt" not in columns:
        raise InputError(f"`train_dataset` has no `prompt` column. Its columns: {', '.join(columns)}.")
    for name in ("image", "images"):
        if name in columns:
            raise InputError(f"`train_dataset` has an `{name}` column, and images are not supported.")
