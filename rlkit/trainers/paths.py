"""Decide which shortcuts of the fast path a run can take, and say once which it cannot."""

import logging

from transformers import PreTrainedModel

from rlkit.policy.architectures import why_unverified
from rlkit.policy.scoring import Scorer
from rlkit.trainers.config import GRPOConfig
from rlkit.trainers.launch import zero_stage

logger = logging.getLogger("rlkit")


def choose_scorer(model: PreTrainedModel, args: GRPOConfig, role: str = "policy") -> Scorer:
    unverified = why_unverified(model.config)
    if role == "policy" and not hasattr(model.get_output_embeddings(), "bias"):
        unverified = "its output layer is not a plain linear one"
    fast = args.fast_path and not unverified
    obstacle = None
    if zero_stage(args) == 3:
        obstacle = "ZeRO-3 needs equally many forward calls on every process"
    elif args.activation_checkpointing or model.is_activation_checkpointing:
        obstacle = "activation checkpointing turns the key-value cache off"
    elif (attention := model.config._attn_implementation) not in ("sdpa", "eager"):
        obstacle = f"sharing has not been verified with `attn_implementation: {attention}`"

    if args.fast_path and args.process_index == 0:
        if unverified:
            logger.warning("The %s takes the plain path: %s.", role, unverified)
        elif role == "policy":
            if obstacle:
                logger.warning("Scoring takes the plain path, one prompt per completion: %s.", obstacle)
            if not args.use_vllm and (args.generation_kwargs or args.cache_implementation):
                logger.warning("Sampling takes the plain path, for `generation_kwargs` or `cache_implementation`.")
    return Scorer(args.temperature, fast and not obstacle, fast, args.cast_lm_head_to_fp32)
