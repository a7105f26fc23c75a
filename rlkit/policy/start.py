"""Make the policy ready to train, and check on a few tokens that it and its reference are the model that was given."""

import logging
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from peft import PeftModel
from torch import Tensor, nn
from transformers import set_seed

from rlkit.common.errors import InputError
from rlkit.common.world import all_gather
from rlkit.config.grpo import GRPOConfig
from rlkit.config.launch import keeps_masters, zero_stage
from rlkit.policy.adapters import adapter_base, base_of
from rlkit.policy.batch import pack
from rlkit.policy.lora_settings import check_agrees, chosen_in
from rlkit.policy.model_setup import (
    compute_head_in_float32,
    keep_quantized_layers_trainable,
    make_trainable,
    with_new_adapter,
    with_saved_adapter,
)
from rlkit.policy.modes import evaluating
from rlkit.policy.precision import widen_trained
from rlkit.policy.reference import StartingAdapter, using
from rlkit.policy.scorer import Scorer
from rlkit.policy.shards import fetching, gathered
from rlkit.policy.shortcuts import why_no_fused_head, why_not_packed
from rlkit.policy.weights import load_model
from rlkit.update.passes import Models

PROBE_TOKENS = 8
# The mean gap in log-probs, in nats, that rounding may explain: in float32 or TensorFloat-32, and in 16 bits.
ROUNDING = {False: 0.01, True: 0.25}
logger = logging.getLogger("rlkit")


@dataclass(frozen=True)
class Start:
    model: nn.Module
    adapter: StartingAdapter | None = None
    given: Tensor | None = None  # `probe` of the model, before anything was done to it
    head_is_cast: bool = False


def prepare_policy(model: Any, args: GRPOConfig, peft_config: Any, quantization: Any) -> Start:
    name, dropout = model if isinstance(model, str) else None, not args.disable_dropout
    base = name and adapter_base(name)
    adapted = bool(base) or peft_config is not None or isinstance(model, PeftModel)
    set_seed(args.seed)  # for the adapter's first weights
    if name:
        options = args.load_options if adapted else _options_to_train_whole(args)
        model = load_model(base or name, **options | ({"quantization_config": quantization} if quantization else {}))
    if not adapted:
        if not keeps_masters(args):
            widen_trained(model)
        # DeepSpeed would undo a cast of the head. TRL's own way casts it in every pass.
        if cast := args.cast_lm_head_to_fp32 and not keeps_masters(args):
            compute_head_in_float32(model)
        return Start(model, head_is_cast=cast)

    if name and base:
        if peft_config is not None:
            check_agrees(model, name, chosen_in(peft_config), dropout)
        model, peft_config = with_saved_adapter(model, name, dropout), None
    keep_quantized_layers_trainable(model)
    quantized = getattr(base_of(model), "is_quantized", False)
    if fits_whole(args) and not quantized and not hasattr(base_of(model), "hf_device_map"):
        model.to(args.device)
    given = probe(model, args)
    if args.cast_lm_head_to_fp32:
        compute_head_in_float32(base_of(model))
    if peft_config is not None:
        # ZeRO-3 needs all weights in one precision.
        model = with_new_adapter(model, peft_config, dropout, float32=quantized or zero_stage(args) < 3)
    else:
        model = make_trainable(model)
    if not keeps_masters(args):
        widen_trained(model)
    return Start(model, StartingAdapter.of(model, is_new=peft_config is not None), given, args.cast_lm_head_to_fp32)


def _options_to_train_whole(args: GRPOConfig) -> dict[str, Any]:
    options = args.load_options
    if args.world_size > 1 or args.deepspeed_plugin:
        options["device_map"] = None  # each process trains on its own device
    if (args.deepspeed_plugin and args.mixed_precision != "no") or "float64" in str(options["dtype"]):
        return options
    if "float32" not in str(options["dtype"]) and args.process_index == 0:
        logger.warning(
            "Every weight trains, so the model is kept in float32 and not in `dtype: %s`, where small steps would "
            "round away. `bf16` sets the precision of the arithmetic.",
            options["dtype"],
        )
    return options | {"dtype": "float32"}


def probe(model: nn.Module, args: GRPOConfig) -> Tensor | None:
    """The log-probs after a few fixed tokens. None for a policy too large to gather. Every process must call."""
    if not fits_whole(args):
        return None
    with torch.no_grad(), evaluating(model), gathered(model), _autocast(args):
        logits = model(input_ids=_probe_ids(model)[None], use_cache=False).logits
    return logits[0].float().log_softmax(dim=-1).cpu()


@torch.no_grad()
def check_start(models: Models, given: Tensor | None, args: GRPOConfig, with_reference: bool) -> None:
    """Every process must call this."""
    policy = models.policy
    narrow = any(weight.dtype != torch.float32 for weight in policy.parameters())
    tolerance = ROUNDING[narrow or args.mixed_precision != "no"]
    now = None if given is None else probe(policy, args)
    if given is not None and now is not None and (gap := float((now - given).abs().mean())) > tolerance:
        raise InputError(
            f"Setting up the trainer moved the policy's log-probs by {gap:.2g}, so training would not start from your "
            "model. Use a `peft_config` whose adapter starts as the identity, or pass a model that already has it."
        )
    if not with_reference or not fits_whole(args):
        return
    # Through the scorer, as in training: ZeRO-3 learns from a model's first pass which weights to fetch ahead.
    ids = _probe_ids(policy)
    batch = pack(
        [ids[:1].tolist()], [ids[1:].tolist()], np.ones((1, len(ids) - 1), bool), ids.device, models.scorer.packs
    )
    with evaluating(policy), gathered(policy), _autocast(args):
        ours = models.scorer.log_probs(policy, batch).logp
    with using(models.reference) as reference, gathered(policy if reference is policy else []), _autocast(args):
        theirs = models.scorer.log_probs(reference, batch).logp
    if (gap := float((ours - theirs.to(ours.device)).abs().mean()) * args.temperature) > tolerance:
        raise InputError(
            f"The reference's log-probs differ from the starting policy's by {gap:.2g}, so the KL term would pull "
            "toward another model. Save the model and pass its folder, or set `beta` to 0."
        )


def choose_scorer(model: nn.Module, args: GRPOConfig, role: str = "policy", given: Scorer | None = None) -> Scorer:
    """The shortcuts that this model can take, among those that are `given`. Every process must call this."""
    scorer = given or Scorer(args.temperature, args.fast_path, args.fast_path, args.cast_lm_head_to_fp32)
    trials = {"packs": (why_not_packed, "pads its rows, and repeats their prompts")}
    if role != "critic":
        trials["fused_head"] = (why_no_fused_head, "holds the logits of a whole micro-batch")
    for shortcut, (why_not, instead) in trials.items():
        if not getattr(scorer, shortcut):
            continue
        with evaluating(model), fetching(model), _autocast(args):
            own = why_not(base_of(model))
        if reason := next(filter(None, all_gather(own)), None):
            scorer = replace(scorer, **{shortcut: False})
            if args.process_index == 0:
                logger.warning("The %s takes a slower path that %s: %s.", role, instead, reason)
    return scorer


def _probe_ids(model: nn.Module) -> Tensor:
    base = base_of(model)
    highest = min(base.config.get_text_config().vocab_size - 1, 1000)
    return torch.linspace(1, highest, PROBE_TOKENS).long().to(base.device)


def _autocast(args: GRPOConfig) -> torch.autocast:
    narrow = torch.bfloat16 if args.bf16 else torch.float16
    return torch.autocast(args.device.type, narrow, enabled=args.mixed_precision != "no")


def fits_whole(args: GRPOConfig) -> bool:
    return zero_stage(args) < 3 or args.ds3_gather_for_generation
