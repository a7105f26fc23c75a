"""The cases of loading a policy that TRL does not cover."""

import logging
from pathlib import Path
from typing import Any

from huggingface_hub.errors import HfHubHTTPError
from peft import PeftConfig, PeftModel, load_peft_weights, set_peft_model_state_dict
from torch import nn
from transformers import PreTrainedModel
from transformers.utils import find_adapter_config_file
from trl.trainer.utils import create_model_from_path

from rlkit.errors import InputError
from rlkit.trainers.config import GRPOConfig

logger = logging.getLogger("rlkit")


def base_of(model: nn.Module) -> PreTrainedModel:
    """The transformers model inside a PEFT wrapper. Its layers still hold the adapters."""
    return model.get_base_model() if isinstance(model, PeftModel) else model


def adapter_base(name: str) -> str | None:
    """The base model, if `name` is a saved adapter and not a whole model."""
    if (Path(name) / "config.json").is_file():
        return None
    try:
        found = find_adapter_config_file(name)
    except (OSError, ValueError, HfHubHTTPError):
        return None  # loading it as a model will say what is wrong with the name
    return PeftConfig.from_pretrained(name).base_model_name_or_path if found else None


def load_options(args: GRPOConfig) -> dict[str, Any]:
    options = {"trust_remote_code": args.trust_remote_code, "dtype": "float32", **(args.model_init_kwargs or {})}
    return options | {"device_map": None} if args.world_size > 1 or args.use_cpu else options


def load_weights(policy: Any, folder: Path, args: GRPOConfig) -> None:
    """Put a run's or a checkpoint's weights into its policy. The reference stays the starting model."""
    if isinstance(policy, PeftModel):
        set_peft_model_state_dict(policy, load_peft_weights(str(folder), device="cpu"))
    else:
        options = {"dtype": policy.dtype, "device_map": None, "trust_remote_code": args.trust_remote_code}
        policy.load_state_dict(create_model_from_path(str(folder), **options).state_dict())


def prepare_policy(model: Any, args: GRPOConfig, peft_config: Any, quantization: Any) -> tuple[Any, Any]:
    """Load a saved adapter onto its base, and make it trainable. Returns the model and PEFT config to give TRL."""
    if not isinstance(model, str) and (args.model_init_kwargs or quantization):
        raise InputError("`model_init_kwargs` and `quantization_config` act on loading. Pass the model's name instead.")
    if isinstance(model, str) and (base := adapter_base(model)):
        options = load_options(args) | ({"quantization_config": quantization} if quantization else {})
        if peft_config is not None:
            logger.warning("%s is an adapter: training goes on with its own LoRA settings.", model)
        model = PeftModel.from_pretrained(create_model_from_path(base, **options), model, is_trainable=True)
        peft_config = None
    if isinstance(model, PeftModel):
        if list(model.peft_config) not in (["default"], ["default", "ref"]):
            raise InputError("The model must hold one adapter, named `default`. Load it without `adapter_name`.")
        model.set_adapter("default")
        model.active_peft_config.inference_mode = False
    config = model.active_peft_config if isinstance(model, PeftModel) else peft_config
    if getattr(config, "is_prompt_learning", False):
        raise InputError("`peft_config`: prompt and prefix tuning are not supported. Use LoRA.")
    return model, peft_config
