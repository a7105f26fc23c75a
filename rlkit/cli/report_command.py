"""`rlkit report`"""

from argparse import Namespace
from pathlib import Path

from rlkit.compare.report import write_report
from rlkit.compare.study import read_study


def run(options: Namespace) -> int:
    folders = [Path(name) for name in options.folders]
    write_report(read_study(folders), Path(options.output or (folders[0] if len(folders) == 1 else "report")))
    return 0
