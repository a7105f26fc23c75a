"""What users of TRL do to a trainer: override its methods, and assign to its attributes. Each acts or is refused."""

import inspect
from copy import copy
from dataclasses import fields
from typing import Any

from rlkit.common.errors import InputError
from rlkit.config.presets import PPO_SPELLINGS
from rlkit.config.refusals import REFUSED
from rlkit.rollouts.samplers import SAMPLING_KEYS

_INSTEAD = {
    "override `compute_loss`, or give `surrogate` a function of your own": """_compute_loss
        _get_per_token_logps_and_entropies get_high_entropy_mask get_off_policy_mask get_gamma_weights""",
    "pass a `rollout_func` to sample, and `reward_funcs` to score": """_generate_and_score_completions _generate
        _generate_single_turn _prepare_inputs _prepare_input""",
    "pass an `rlkit.TextEnvironment`, or a `rollout_func` that returns an `env_mask`": """_tool_call_loop
        _get_tool_suffix_ids""",
    "set `chat_template_kwargs`, or pass a `rollout_func`": "_tokenize_prompts",
    "pass `reward_funcs`, which get `log_metric` and `log_extra`": """_calculate_rewards _log_metric
        _log_completion_extra""",
    "put `train_dataset` in the order that you want, or make it iterable, and set `shuffle_dataset=False`": """
        get_train_dataloader get_resumed_dataloader get_batch_samples _get_train_sampler _get_dataloader
        _get_collator_with_removed_columns _remove_unused_columns _set_signature_columns_if_needed""",
    "override `evaluate`": "get_eval_dataloader get_test_dataloader _get_eval_sampler evaluation_loop prediction_step",
}
# The methods that rlkit never calls, or calls without the data that they would act on.
UNUSED_METHODS = {name: advice for advice, names in _INSTEAD.items() for name in names.split()}
_LIBRARIES = ("rlkit.", "trl.", "transformers.", "torch.")

# TRL copies these settings onto the trainer. rlkit reads `args`, and a `rollout_func` may read any copy.
_COPIED = """max_completion_length num_generations num_generations_eval num_iterations epsilon_high scale_rewards
    importance_sampling_level mask_truncated_completions entropy_coef shuffle_dataset chat_template_kwargs
    pad_to_multiple_of vllm_importance_sampling_correction vllm_importance_sampling_mode log_completions
    vllm_importance_sampling_clip_max vllm_importance_sampling_clip_min log_unique_prompts num_completions_to_print
    max_tool_calling_iterations multi_objective_aggregation off_policy_mask_threshold"""
COPIES = {key: [key] for key in _COPIED.split()} | {
    **{key: [key, f"generation_config.{key}"] for key in SAMPLING_KEYS},
    "epsilon": ["epsilon_low"],
    "max_completion_length": ["max_completion_length", "generation_config.max_new_tokens"],
}
# rlkit reads these two on the trainer, where `kl_target` or a callback moves them away from the config.
STARTING_VALUES = ("beta", "reward_weights")
# Read once, when the trainer is built.
FIXED = """tools environment_factories model value_model processing_class reward_funcs reward_func_names
    reward_processing_classes chat_template generation_kwargs loss_type use_vllm vllm_mode vllm_gpu_memory_utilization
    vllm_tensor_parallel_size""".split()
_FIXED_KEYS = """ref_model_name_or_path sync_ref_model eval_kl
    algorithm loss_type model_init_kwargs trust_remote_code cast_lm_head_to_fp32 fast_path stop_token
    stop_token_id step_separator step_reward_weights reward_model_label reward_model_output reward_ensemble
    reward_ensemble_std_coef use_vllm log_completions_hub_repo num_mini_batches total_episodes sft_model_path
    reward_model_path bf16 fp16 deepspeed use_cpu per_device_train_batch_size sampling_token_budget compile_decoder
    gradient_accumulation_steps steps_per_generation generation_batch_size""".split()
UNSUPPORTED = """environments router_aux_loss_coef aux_loss_enabled
    top_entropy_quantile use_adaptive_entropy use_transformers_continuous_batching
    continuous_batching_config data_collator compute_loss_func compute_metrics preprocess_logits_for_metrics model_init
    label_smoother neftune_noise_alpha""".split()
# These decide which prompts a step gets.
_FIXED_IN_A_RUN = ("train_dataset", "shuffle_dataset", "seed", "data_seed", "num_generations", "num_iterations")


def refuse_overrides(trainer: Any) -> None:
    """Whether a method was replaced in a subclass, on the trainer itself, or on TRL's class."""
    for name, advice in UNUSED_METHODS.items():
        # A decorator from a library can wrap a user's method, and a user's decorator a library's.
        method = getattr(trainer, name)
        modules = [getattr(f, "__globals__", {}).get("__name__", "") for f in (method, inspect.unwrap(method))]
        if not all(module.startswith(_LIBRARIES) for module in modules):
            raise InputError(
                f"{type(trainer).__name__} overrides `{name}`, which would have no effect in rlkit. Instead, {advice}."
            )


class Assignments:
    """Notices what has been assigned to a trainer, or to its `args`, since the last look."""

    def __init__(self, trainer: Any) -> None:
        self._seen = _settings(trainer)

    def apply(self, trainer: Any, in_a_run: bool) -> None:
        """Pass each change on to where rlkit reads it, or raise."""
        if not (changed := self._changed(trainer)):
            return
        for name in changed:
            if reason := _why_not(name, trainer.args.use_vllm, in_a_run):
                raise InputError(f"`trainer.{name}` was changed, which would have no effect in rlkit: {reason}.")
        args, now = trainer.args, _settings(trainer)
        for key, copies in COPIES.items():
            for name in set(copies).intersection(changed):
                setattr(args, key, now[name])
        args.follow([name.removeprefix("args.") for name in self._changed(trainer) if name.startswith("args.")])
        for key in STARTING_VALUES:
            if f"args.{key}" in changed:
                setattr(trainer, key, getattr(args, key))
        for key in (key for key in COPIES if f"args.{key}" in self._changed(trainer)):
            for owner, _, attribute in (name.rpartition(".") for name in COPIES[key]):
                if hasattr(trainer, owner or attribute):
                    setattr(getattr(trainer, owner) if owner else trainer, attribute, getattr(args, key))
        self._seen = _settings(trainer)

    def _changed(self, trainer: Any) -> list[str]:
        now = _settings(trainer)
        return [name for name in now if now[name] is not self._seen.get(name) and now[name] != self._seen.get(name)]


def _why_not(name: str, use_vllm: bool, in_a_run: bool) -> str | None:
    key = name.removeprefix("args.")
    if name in UNSUPPORTED or key in REFUSED:
        return REFUSED.get(key, "it is not supported")
    if name.startswith("generation_config.") and not any(name in copies for copies in COPIES.values()):
        return "set `generation_kwargs` in the config"
    for_vllm = key.startswith("vllm_") and not key.startswith("vllm_importance_sampling")
    if name in FIXED or key in (*_FIXED_KEYS, *PPO_SPELLINGS) or for_vllm or (use_vllm and key == "generation_kwargs"):
        return "it is read once, so give it when you build the trainer"
    if in_a_run and key in _FIXED_IN_A_RUN:
        return "it is read when training starts, so change it between two calls of `train`"
    return None


def _settings(trainer: Any) -> dict[str, Any]:
    names = [*COPIES, "epsilon_low", "train_dataset", *FIXED, *UNSUPPORTED]
    generation = trainer.generation_config.to_dict() if hasattr(trainer, "generation_config") else {}
    values = {
        **{name: getattr(trainer, name) for name in names if hasattr(trainer, name)},
        **{f"generation_config.{key}": value for key, value in generation.items()},
        **{f"args.{field.name}": getattr(trainer.args, field.name) for field in fields(trainer.args)},
    }
    # A copy shows a change that was made in place, such as an `append`.
    return {name: copy(value) if type(value) in (list, dict) else value for name, value in values.items()}
