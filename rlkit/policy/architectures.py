"""Which models can take the shortcuts of the fast path."""

from transformers import PreTrainedConfig

# A shortcut depends on how a model caches and on what it does to its logits, and a wrong guess would be silent. So a
# model type is listed only with a test that its shortcuts give the plain path's log-probs and gradients.
VERIFIED = frozenset(
    {
        "bloom",
        "cohere",
        "gemma",
        "gemma2",
        "gemma3_text",
        "gpt2",
        "gpt_neox",
        "granite",
        "lfm2",
        "llama",
        "mistral",
        "olmo2",
        "phi",
        "phi3",
        "qwen2",
        "qwen3",
        "qwen3_moe",
        "smollm3",
    }
)


def why_unverified(config: PreTrainedConfig) -> str | None:
    """The reason that this model must take the plain path, or None."""
    if config.model_type not in VERIFIED:
        return f"its shortcuts have not been verified for `{config.model_type}` models"
    rope = getattr(config, "rope_parameters", None) or {}
    kinds = {entry.get("rope_type") for entry in [rope, *rope.values()] if isinstance(entry, dict)}
    if kinds & {"dynamic", "longrope"}:
        return "this model rescales its positions by the length of the input"
    return None


def logit_transform(config: PreTrainedConfig) -> tuple[float, float | None]:
    """The factor and the soft cap that a verified model applies after its output layer."""
    scale = getattr(config, "logit_scale", 1.0) / getattr(config, "logits_scaling", 1.0)
    return scale, getattr(config, "final_logit_softcapping", None)
