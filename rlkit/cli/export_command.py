"""`rlkit export`"""

from argparse import Namespace

from rlkit.jobs.export import export


def run(options: Namespace) -> int:
    export(options.run, options.folder, options.dtype, options.overwrite)
    return 0
