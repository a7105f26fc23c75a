"""The doctor's check that the user's own advantage and loss work, by calling them as the first update would."""

from collections.abc import Sequence
from dataclasses import replace

import torch

from rlkit.common.errors import InputError, NonFiniteError, counted
from rlkit.diagnostics.findings import Finding
from rlkit.rollouts.filter import is_flat
from rlkit.rollouts.types import Group
from rlkit.update.pipeline import Pipeline
from rlkit.update.preparation import prepare_rollout
from rlkit.update.token_metrics import TokenMetrics
from rlkit.usercode.methods import Method


def check_methods(pipeline: Pipeline, groups: Sequence[Group], beta: float) -> list[Finding]:
    """No finding if both are built in."""
    specs = pipeline.specs
    chosen = {"advantage": specs.advantage.advantage, "surrogate": specs.loss.surrogate}
    own = " and ".join(f"`{key}` {method}" for key, method in chosen.items() if isinstance(method, Method))
    if not own:
        return []
    kept = [group for group in groups if specs.filter.zero_variance == "keep" or not is_flat(group, specs.filter)]
    # The doctor loads no critic, so the loss gets the advantages of a run without one.
    objective = replace(pipeline.objective(beta), advantage=replace(specs.advantage, has_critic=False))
    try:
        rollout, _ = prepare_rollout(kept, objective, pipeline.passes())
        for part in range(specs.batches.parts if isinstance(specs.loss.surrogate, Method) else 0):
            for batch in pipeline.batcher().micro_batches(rollout, part):
                with pipeline.policy.accelerator.autocast():
                    scores = pipeline.policy.scorer.log_probs(pipeline.policy.model, batch.packed)
                    loss = objective.policy_loss(batch, scores, TokenMetrics())
                # Only through the loss, so that the weights need no room for gradients.
                torch.autograd.grad(loss, [score for score in scores if score.requires_grad], allow_unused=True)
    except (InputError, NonFiniteError) as error:
        return [Finding("problem", str(error))]
    if not rollout.completions:
        return [Finding("warning", f"No completion is left to train on, so {own} could not be tried.")]
    return [Finding("ok", f"{own} gave finite values for {counted(rollout.completions, 'completion')}.")]
