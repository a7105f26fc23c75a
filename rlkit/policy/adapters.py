"""Tell PEFT adapters from the models under them."""

from pathlib import Path

from huggingface_hub.errors import HfHubHTTPError
from peft import PeftConfig, PeftModel
from safetensors.torch import load, save_file
from torch import nn
from transformers import PreTrainedModel
from transformers.utils import find_adapter_config_file

from rlkit.policy.shards import gathered

ADAPTER_FILE = "adapter_model.safetensors"


def base_of(model: nn.Module) -> PreTrainedModel:
    """The transformers model inside a PEFT wrapper. Its layers still hold the adapters."""
    return model.get_base_model() if isinstance(model, PeftModel) else model


def add_output_layer(model: nn.Module, folder: Path, writes: bool) -> None:
    """Complete a saved adapter. Every process must call this.

    With LoRA on the embedding, PEFT saves the embedding but not an untied output layer, and so loses its added tokens.
    """
    base = base_of(model)
    head = base.get_output_embeddings()
    on_embedding = hasattr(base.get_input_embeddings(), "lora_embedding_A")
    if not on_embedding or type(head) is not nn.Linear or base.config.tie_word_embeddings:
        return
    with gathered(head):
        if writes:
            name, file = next(name for name, module in model.named_modules() if module is head), folder / ADAPTER_FILE
            extra = {f"{name}.{key}": value.detach().cpu() for key, value in head.named_parameters()}
            save_file(load(file.read_bytes()) | extra, file, {"format": "pt"})


def adapter_base(name: str) -> str | None:
    """The base model, if `name` is a saved adapter and not a whole model."""
    if (Path(name) / "config.json").is_file():
        return None
    try:
        found = find_adapter_config_file(name)
    except (OSError, ValueError, HfHubHTTPError):
        return None  # loading it as a model will say what is wrong with the name
    return PeftConfig.from_pretrained(name).base_model_name_or_path if found else None
