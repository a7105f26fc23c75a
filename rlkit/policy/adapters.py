"""Tell PEFT adapters from the models under them."""

from pathlib import Path

from huggingface_hub.errors import HfHubHTTPError
from peft import PeftConfig, PeftModel
from torch import nn
from transformers import PreTrainedModel
from transformers.utils import find_adapter_config_file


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
