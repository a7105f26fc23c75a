"""Draw a few real rollouts, and run every check on them."""

from rlkit.common.errors import MisalignedRollout
from rlkit.diagnostics.data import check_data
from rlkit.diagnostics.findings import Finding
from rlkit.diagnostics.hackable import check_hackable
from rlkit.diagnostics.ratio import check_ratio
from rlkit.diagnostics.signal import check_signal
from rlkit.diagnostics.tokens import check_tokens
from rlkit.recipe.inputs import Prepared
from rlkit.rewards.registry import ANSWER_CHECKERS
from rlkit.trainers.grpo_trainer import GRPOTrainer

LEAST_PROMPTS = 8
LEAST_COMPLETIONS = 64


def _compares_with_gold(trainer: GRPOTrainer) -> bool:
    of_maths = ANSWER_CHECKERS - {"exact_match", "json_match"}  # which read golds in their own way
    return any(name in of_maths and not hasattr(func, "scores_gym") for name, func in trainer.rewards.funcs.items())


def examine(trainer: GRPOTrainer, prepared: Prepared) -> dict[str, list[Finding]]:
    """The findings of each check. The trainer needs a reference, and is left with its weights."""
    args, source = trainer.args, trainer.group_source()
    prompts = trainer.stream.take(max(LEAST_PROMPTS, LEAST_COMPLETIONS // args.num_generations))
    data = check_data(
        prepared.prompts, _compares_with_gold(trainer), has_environment=bool(prepared.recipe.run.environment)
    )
    try:
        groups = source.draw(prompts, args.num_generations)
    except MisalignedRollout as error:
        message = (
            f"{error} Text tokenizes differently the second time: return the sampled ids, and do not encode again."
        )
        return {"ratio": [Finding("problem", message)], "data": data}
    return {
        "ratio": check_ratio(trainer, prompts),
        "tokens": check_tokens(groups, source, trainer.eos_token_ids),
        "signal": check_signal(groups, args, trainer.rewards),
        "hackable": check_hackable(groups, source, trainer.eos_token_ids[0], has_kl=bool(prepared.recipe.args.beta)),
        "data": data,
    }
