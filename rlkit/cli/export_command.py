"""`rlkit export`"""

from argparse import Namespace
from pathlib import Path

from rlkit.common.terminal import note, say
from rlkit.jobs.export import export


def run(options: Namespace) -> int:
    done = export(Path(options.run), Path(options.folder), options.dtype)
    say(f"Exported {done.weights} in {options.dtype}. Its logits are within {done.gap:.2g} of the trained model's.")
    if done.survives is not None and done.kept_entries is not None:
        say(
            f"{done.survives:.0%} of the update survives the rounding. "
            f"Of the weights that training changed, {done.kept_entries:.0%} still differ from the start."
        )
        if done.survives < 0.9:
            note("Warning: rounding has cost much of what was learnt. Export without `--dtype` to keep it all.")
    elif options.dtype != "float32":
        note("How much of the update survives the rounding is not known: there is no starting model that differs.")
    say(f"The model is in {options.folder}", "bold")
    return 0
