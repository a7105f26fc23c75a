"""Draw a few real rollouts, and run every check on them."""

from rlkit.diagnostics.data import check_data
from rlkit.diagnostics.findings import Finding
from rlkit.diagnostics.hackable import check_hackable
from rlkit.diagnostics.ratio import check_ratio
from rlkit.diagnostics.signal import check_signal
from rlkit.diagnostics.tokens import check_tokens
from rlkit.errors import MisalignedRollout
from rlkit.runs.preparation import Prepared
from rlkit.trainers.drawing import Drawer
from rlkit.trainers.grpo import GRPOTrainer

LEAST_PROMPTS = 8
LEAST_COMPLETIONS = 64


def examine(trainer: GRPOTrainer, prepared: Prepared) -> dict[str, list[Finding]]:
    """The findings of each check. The trainer needs a reference, and is left with its weights."""
    args, drawer = trainer.args, Drawer(trainer, trainer.judge)
    prompts = trainer.stream.take(max(LEAST_PROMPTS, LEAST_COMPLETIONS // args.num_generations))
    step, data = args.prompts_per_rollout, check_data(prepared.prompts, checks_answers=bool(trainer.judge.checker))
    try:
        rows = [
            row
            for at in range(0, len(prompts), step)
            for row in drawer.draw(prompts[at : at + step], args.num_generations)
        ]
    except MisalignedRollout as error:
        message = (
            f"{error} Text tokenizes differently the second time: return the sampled ids, and do not encode again."
        )
        return {"ratio": [Finding("problem", message)], "data": data}
    return {
        "ratio": check_ratio(trainer, prompts),
        "tokens": check_tokens(rows, trainer),
        "signal": check_signal(rows, trainer),
        "hackable": check_hackable(rows, prompts, drawer, has_kl=bool(prepared.recipe.args.beta)),
        "data": data,
    }
