"""`rlkit train`"""

from argparse import Namespace

from rlkit.jobs.resume import load_to_resume
from rlkit.jobs.train import train
from rlkit.recipe.handover import secrets_from_sweep
from rlkit.recipe.recipe import load_recipe


def run(options: Namespace) -> int:
    old_flag = options.overrides.pop("overwrite_output_dir", None)
    overwrite = options.overwrite or (old_flag is not None and old_flag.value is True)
    load = load_recipe if overwrite else load_to_resume
    return train(load(options.recipe, [secrets_from_sweep(), options.overrides]), overwrite)
