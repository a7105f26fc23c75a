"""A trainer to look at a model with: it trains nothing and writes nothing."""

import tempfile
from copy import copy
from dataclasses import replace
from pathlib import Path

from safetensors import SafetensorError

from rlkit.common.errors import InputError
from rlkit.policy.adapters import adapter_base
from rlkit.policy.model_setup import load_weights
from rlkit.recipe.inputs import Prepared, build_trainer
from rlkit.recipe.model_checks import check_has_weights
from rlkit.trainers.grpo_trainer import GRPOTrainer


def inspector(prepared: Prepared, weights: Path | None = None, with_reference: bool = False) -> GRPOTrainer:
    """With `weights`, a run's folder or a checkpoint, the policy has those and the reference stays the start."""
    recipe = prepared.recipe
    if recipe.args.world_size > 1 or recipe.args.deepspeed_plugin:
        raise InputError("This command runs in one process. Start it without `accelerate launch` and `deepspeed`.")
    if weights:
        if not weights.is_dir():
            raise InputError(f"There is no folder {weights}. Name a run or a checkpoint.")
        check_has_weights("checkpoint", str(weights))
        if recipe.has_adapter != bool(adapter_base(str(weights))):
            raise InputError(f"{weights} and {recipe.name} disagree on `use_peft`. Name a checkpoint of this recipe.")

    args = copy(recipe.args)
    args.output_dir, args.report_to, args.push_to_hub = tempfile.gettempdir(), [], False
    args.log_completions, args.log_completions_hub_repo = False, None
    args.eval_strategy, args.load_best_model_at_end, args.lr_scheduler_type = "no", False, "constant"
    args.beta = args.beta or float(with_reference)
    trainer = build_trainer(replace(prepared, recipe=replace(recipe, args=args)))
    if weights:
        try:
            load_weights(trainer.model, weights, args.trust_remote_code)
        except SafetensorError as error:
            raise InputError(f"The weights in {weights} are damaged ({error}). Name a checkpoint instead.") from error
    trainer.set_training_mode()
    return trainer
