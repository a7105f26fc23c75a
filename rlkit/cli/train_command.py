"""`rlkit train`"""

from argparse import Namespace

from rlkit.jobs.train import train
from rlkit.recipe.handover import secrets_from_sweep


def run(options: Namespace) -> int:
    old_flag = options.overrides.pop("overwrite_output_dir", None)
    overwrite = options.overwrite or (old_flag is not None and old_flag.value is True)
    train(options.recipe, overwrite=overwrite, **secrets_from_sweep() | options.overrides)
    return 0
