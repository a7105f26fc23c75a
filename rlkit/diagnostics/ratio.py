"""The doctor's check that the first ratio is 1 and the first KL 0, and its search for the cause when they are not."""

from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from rlkit.diagnostics import causes
from rlkit.diagnostics.causes import TOLERANCE, Evidence, gap
from rlkit.diagnostics.findings import Finding
from rlkit.trainers.batching import micro_batches
from rlkit.trainers.grpo import GRPOTrainer
from rlkit.trainers.rollout import Rollout, Row
from rlkit.trainers.stream import Prompt

PROMPTS, MEMBERS, TOKENS = 4, 2, 48
# A gap in 16-bit training that rounding explains is normal up to this many nats a token.
ROUNDING = 0.05


def check_ratio(trainer: GRPOTrainer, prompts: Sequence[Prompt]) -> list[Finding]:
    rows = _sample(trainer, prompts)
    evidence, ref, again = _measure(trainer, rows)
    ratio, kl, sampler = gap(evidence.trained, again), gap(evidence.trained, ref), evidence.sampler_gap
    sampled = "not reported" if evidence.sampled is None else f"{sampler:.2g}"
    alone = gap(evidence.trained, evidence.logp(evidence.alone))
    measured = (
        f"Mean gaps from the log-probs of `old`: the update's {ratio:.2g}, the reference's {kl:.2g}, the sampler's "
        f"{sampled}, each row's on its own {alone:.2g}."
    )
    largest = max(ratio, kl, sampler, alone)

    if largest <= TOLERANCE:
        if _follows_the_weights(trainer, prompts, evidence):
            return [Finding("ok", f"The ratio is 1 and the KL is 0. {measured}")]
        return [Finding("problem", f"{measured} But after a nudge to the policy they part. {causes.STALE}")]
    for cause in causes.CAUSES:
        if explanation := cause(evidence):
            return [Finding("problem", f"{measured} {explanation}")]
    if explanation := causes.precision(evidence, largest):
        expected = evidence.is_16_bit and largest < ROUNDING and not trainer.args.rollout_dtype
        return [Finding("ok" if expected else "warning", f"{measured} {explanation}")]
    other = (
        causes.STALE if sampler > max(ratio, kl) else "The reference may not be the model that training starts from."
    )
    return [Finding("problem", f"{measured} No single change closes the gap. What is left: {other}")]


def _sample(trainer: GRPOTrainer, prompts: Sequence[Prompt]) -> list[Row]:
    """The starts of a few completions, with the log-probs that the sampler saw."""
    slots = [(prompt, member) for prompt in prompts[:PROMPTS] for member in range(MEMBERS)]
    keys = [(trainer.args.seed, 0, prompt.position, member) for prompt, member in slots]
    texts = [prompt.example["prompt"] for prompt, _ in slots]
    rows = trainer.generate_rows(texts, [prompt.position for prompt, _ in slots], keys, MEMBERS)
    return [
        replace(
            row,
            completion_ids=row.completion_ids[:TOKENS],
            live=(row.live if any(row.live) else [True] * len(row.live))[:TOKENS],
            sampled=(logp := row.sampled or row.own_logp) and logp[:TOKENS],
        )
        for row in rows
    ]


def _measure(trainer: GRPOTrainer, rows: list[Row]) -> tuple[Evidence, Tensor, Tensor]:
    """The passes of a real step: `old` in the evidence, and then `ref` and `new`. All are (live tokens,)."""
    rollout = Rollout.of(rows, trainer.beta)
    trainer.set_training_mode(trainer.model)
    trainer.score_rollout(rollout, with_old=True)
    assert rollout.old is not None and rollout.ref is not None
    new = torch.zeros_like(rollout.old)
    for part in range(trainer.args.parts):
        for micro in micro_batches(rollout, part, trainer.args, trainer.scorer.share_prompts):
            with trainer.accelerator.autocast():
                logp = trainer.scorer.log_probs(trainer.model, micro.batch).logp.detach().double().cpu()
            new[micro.rows, : logp.shape[1]] = logp[: len(micro.rows)]
    live = rollout.live
    sampled = None if rollout.sampled is None else rollout.sampled[live]
    return Evidence(trainer, rows, rollout.old[live], sampled), rollout.ref[live], new[live]


def _follows_the_weights(trainer: GRPOTrainer, prompts: Sequence[Prompt], evidence: Evidence) -> bool:
    """A sampler with weights of its own agrees at the start, so the policy is moved for a moment."""
    if evidence.sampled is None or (trainer.rollout_func is None and not trainer.use_vllm):
        return True
    parameters = [parameter for parameter in trainer.model.parameters() if parameter.requires_grad]
    saved = [parameter.detach().cpu().clone() for parameter in parameters]
    try:
        for parameter in parameters:
            parameter.data += 0.02 * torch.randn_like(parameter)
        trainer.weights_changed()
        return _measure(trainer, _sample(trainer, prompts))[0].sampler_gap <= 10 * TOLERANCE
    finally:
        trainer.weights_changed()
        for parameter, value in zip(parameters, saved, strict=True):
            parameter.data.copy_(value)
