"""One micro-batch's share of the policy's loss."""

import torch
from torch import Tensor

from rlkit.objective.correction import Correction, sampler_correction
from rlkit.objective.kl import k3, kl_loss
from rlkit.objective.surrogates import RATIOS, SURROGATES, Surrogate
from rlkit.policy.head import Scores
from rlkit.trainers.batching import MicroBatch
from rlkit.trainers.config import GRPOConfig
from rlkit.trainers.tally import Tally


def policy_loss(micro: MicroBatch, scores: Scores, args: GRPOConfig, tally: Tally) -> Tensor:
    rollout, live, new = micro.rollout, micro.batch.live, scores.logp
    on_policy = args.updates_per_rollout == 1 or rollout.old is None or not micro.rows
    old = new.detach() if rollout.old is None or on_policy else micro.take(rollout.old)

    ratio = RATIOS[args.importance_sampling_level](new, old, live)
    advantages = micro.take(rollout.advantages)
    surrogate = SURROGATES[args.surrogate](new, ratio, advantages, args.epsilon, args.epsilon_high, args.delta)
    loss = surrogate.loss

    if rollout.sampled is not None:
        sampled = micro.take(rollout.sampled)
        bounds = args.vllm_importance_sampling_clip_min, args.vllm_importance_sampling_clip_max
        correction = sampler_correction(old, sampled, live, args.vllm_importance_sampling_mode, *bounds)
        _tally_sampler(tally, old - sampled, correction, micro.counted & ~sampled.isnan())
        if args.vllm_importance_sampling_correction:
            loss = loss * correction.weights
    if rollout.ref is not None:
        ref = micro.take(rollout.ref)
        tally.mean("kl", k3(new.detach() - ref), micro.counted)
        if args.kl_placement == "loss":
            loss = loss + rollout.beta * kl_loss(new, old, ref, args.kl_estimator, args.use_bias_correction_kl)
    if args.entropy_coef:
        loss = loss - args.entropy_coef * scores.entropy

    tally.mean("entropy", scores.entropy, micro.counted)
    tally.mean("approx_kl", k3(old - new.detach()), micro.counted)
    tally.summary("ratio", ratio, micro.counted, empty=1.0)
    _tally_clipping(tally, surrogate, micro.counted, args.surrogate)
    return (micro.weights * loss).sum()


def _tally_clipping(tally: Tally, surrogate: Surrogate, counted: Tensor, kind: str) -> None:
    low, high = surrogate.clipped_low, surrogate.clipped_high
    tally.mean("clip_ratio/low_mean", low, counted)
    tally.mean("clip_ratio/high_mean", high, counted)
    tally.mean("clip_ratio/region_mean", low | high, counted)
    lengths = counted.sum(dim=1)
    tally.extreme("clip_ratio/low_min", (low & counted).sum(dim=1) / lengths, lengths > 0, min)
    tally.extreme("clip_ratio/high_max", (high & counted).sum(dim=1) / lengths, lengths > 0, max)
    if kind == "cispo":
        tally.mean("cispo_clip_ratio", high, counted)


def _tally_sampler(tally: Tally, gap: Tensor, correction: Correction, counted: Tensor) -> None:
    tally.mean("sampling/sampling_logp_difference/mean", gap.abs(), counted)
    tally.extreme("sampling/sampling_logp_difference/max", gap.abs(), counted, max)
    tally.summary("sampling/importance_sampling_ratio", correction.weights, counted, empty=1.0)
    tally.mean("sampling/frac_modified_importance_sampling_ratio", correction.out_of_bounds, counted)
    tally.effective_share("sampling/effective_sample_size", correction.weights.to(torch.float32), counted)
