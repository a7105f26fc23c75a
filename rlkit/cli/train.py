"""`rlkit train`"""

from argparse import Namespace

from rlkit.runs.handover import secrets_from_sweep
from rlkit.runs.recipe import load_recipe
from rlkit.runs.resuming import load_to_resume
from rlkit.runs.training import train


def run(options: Namespace) -> int:
    old_flag = options.overrides.pop("overwrite_output_dir", None)
    overwrite = options.overwrite or (old_flag is not None and old_flag.value is True)
    load = load_recipe if overwrite else load_to_resume
    return train(load(options.recipe, [secrets_from_sweep(), options.overrides]), overwrite)
