"""The options of TRL and transformers that rlkit does not offer. Each is refused by name, with the reason."""

from dataclasses import MISSING, fields
from typing import Any

from rlkit.common.errors import InputError

_REASONS = {
    "it is computed per micro-batch, so the update would depend on the batch layout": [
        "top_entropy_quantile",
        "router_aux_loss_coef",
    ],
    "the entropy bonus has a fixed `entropy_coef`": [
        "use_adaptive_entropy",
        "entropy_coef_min",
        "entropy_coef_max",
        "entropy_coef_delta",
        "entropy_target",
    ],
    "it casts the trained weights in place; use rlkit's sampler or `use_vllm`": [
        "use_transformers_continuous_batching",
        "transformers_continuous_batching_config",
        "use_transformers_paged",
    ],
    "it replaces the forward pass that rlkit scores with": [
        "torch_compile",
        "torch_compile_backend",
        "torch_compile_mode",
        "use_liger_kernel",
        "liger_kernel_config",
    ],
    "it would make the scored distribution differ from the sampled one": [
        "neftune_noise_alpha",
        "label_smoothing_factor",
    ],
    "models are sharded with DeepSpeed ZeRO only": ["fsdp", "fsdp_config", "parallelism_config"],
    "a checkpoint holds all that an exact resume needs, in one shared folder": [
        "save_only_model",
        "ignore_data_skip",
        "save_on_each_node",
    ],
    "`rlkit train` saves on SIGTERM by itself": ["enable_jit_checkpoint"],
    "averages are always over all processes": ["average_tokens_across_devices"],
    "the `num_tokens` metric counts tokens": ["include_num_input_tokens_seen"],
    "reward functions get every column": ["remove_unused_columns"],
    "prompts come from one stream, in the order of `shuffle_dataset` and `data_seed`, without a data loader": [
        "train_sampling_strategy",
        "length_column_name",
        "dataloader_num_workers",
        "dataloader_persistent_workers",
        "dataloader_prefetch_factor",
        "dataloader_multiprocessing_context",
        "dataloader_in_order",
        "dataloader_drop_last",
    ],
    "evaluation samples and rewards completions in the training precision, and collects no logits or labels": [
        "bf16_full_eval",
        "fp16_full_eval",
        "prediction_loss_only",
        "eval_do_concat_batches",
        "eval_use_gather_object",
        "eval_accumulation_steps",
        "include_for_metrics",
        "batch_eval_metrics",
        "label_names",
        "do_predict",
    ],
    "the batch must hold whole groups; lower `per_device_train_batch_size` instead": ["auto_find_batch_size"],
}
REFUSED = {name: reason for reason, names in _REASONS.items() for name in names}

# Other ways to write "off", some of which transformers itself turns a default into.
_OFF: dict[str, list[Any]] = {"router_aux_loss_coef": [0], "include_num_input_tokens_seen": [False]}

# These have keys of their own, which scoring reads too.
SAMPLING_KEYS = {
    "temperature": "temperature",
    "top_k": "top_k",
    "top_p": "top_p",
    "min_p": "min_p",
    "repetition_penalty": "repetition_penalty",
    "max_new_tokens": "max_completion_length",
    "max_length": "max_completion_length",
    "max_tokens": "max_completion_length",
    "eos_token_id": "stop_token_id",
    "stop_token_ids": "stop_token_id",
    "num_return_sequences": "num_generations",
    "n": "num_generations",
}
# What `generate` applies before a token is drawn. Its other options would be passed over.
GENERATE_OPTIONS = """bad_words_ids begin_suppress_tokens cache_config cache_implementation forced_eos_token_id
    exponential_decay_length_penalty min_new_tokens no_repeat_ngram_size sequence_bias suppress_tokens
    use_cache""".split()


def refuse_unsupported(config: Any) -> None:
    for field in fields(config):
        value = getattr(config, field.name)
        if field.name not in REFUSED:
            continue
        default = field.default if field.default_factory is MISSING else field.default_factory()
        if value != default and (value or default) and value not in _OFF.get(field.name, []):
            raise InputError(f"`{field.name}: {value}` is not supported: {REFUSED[field.name]}. Leave it out.")


def refuse_generation_kwargs(options: dict[str, Any], use_vllm: bool) -> None:
    for name in options:
        if name in SAMPLING_KEYS:
            raise InputError(f"`generation_kwargs` cannot set `{name}`. Set the key `{SAMPLING_KEYS[name]}` instead.")
        if not use_vllm and name not in GENERATE_OPTIONS:
            raise InputError(f"`generation_kwargs` cannot set `{name}`, only {', '.join(sorted(GENERATE_OPTIONS))}.")
