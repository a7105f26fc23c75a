"""`rlkit sweep`"""

from argparse import Namespace
from pathlib import Path

from rlkit.common.errors import InputError
from rlkit.common.terminal import note, say, show_table
from rlkit.compare.arms import concerns, prepare_arms
from rlkit.compare.gradients import KINDS, compare_gradients, why_not
from rlkit.compare.sweep import sweep as run_sweep
from rlkit.compare.sweep_file import Sweep, read_sweep


def run(options: Namespace) -> int:
    if options.gradients:
        if options.overwrite:
            raise InputError("`--overwrite` has no effect with `--gradients`, which writes nothing. Leave it out.")
        checkpoint = Path(options.checkpoint) if options.checkpoint else None
        return _show_gradients(read_sweep(options.sweep, options.overrides), checkpoint)
    if options.checkpoint:
        raise InputError("`--checkpoint` goes with `--gradients`. To train from it, set `model_name_or_path`.")
    flags = {name: getattr(options, name) for name in ("jobs", "gpus", "accelerate_config", "shard", "overwrite")}
    run_sweep(options.sweep, **flags, **options.overrides)
    return 0


def _show_gradients(sweep: Sweep, checkpoint: Path | None) -> int:
    arms = prepare_arms(sweep, to_train=False)
    for line in concerns(sweep, arms):
        note(f"Warning: {line}")
    baseline, *others = arms
    for name in others:
        if reason := why_not(arms[name], arms[baseline]):
            note(f"Arm `{name}` is left out: {reason}.")
            del arms[name]
    rows = [
        [name, f"{found.norm:.4g}", "-" if found.cosine is None else f"{found.cosine:.4f}"]
        + [f"{found.shares[kind]:.1%}" for kind in KINDS]
        for name, found in compare_gradients(arms, checkpoint, sweep.seeds[0]).items()
    ]
    show_table(["arm", "gradient norm", "cosine to baseline", *KINDS], rows)
    say("\nThe last four columns are each kind of completion's share of the token weights.")
    say("The weights do not move here, so clipping and the optimizer's settings cannot show.")
    if checkpoint is None and any(arm.recipe.args.beta for arm in arms.values()):
        say("The KL is 0 at the start. Pass `--checkpoint` to see what its settings do.")
    return 0
