"""What `rlkit.sweep` gives, and `rlkit.load`. Neither needs torch to read a folder."""

import os
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

from rlkit.common.errors import InputError
from rlkit.compare.study import read_study
from rlkit.compare.summary import summarise
from rlkit.jobs.run_result import RunResult
from rlkit.store.atomic import read_json
from rlkit.store.run_folder import RunFolder
from rlkit.store.sweep_folder import MANIFEST

if TYPE_CHECKING:
    import pandas as pd


class SweepResult(os.PathLike):
    """A sweep as it was when this object was made. It can stand for its folder wherever a path is wanted."""

    def __init__(self, folder: str | os.PathLike) -> None:
        self.path = Path(os.path.abspath(folder))
        self._study = read_study([self.path])
        # A sweep that has yet to write its report is summarised as far as it has come.
        self.summary: dict[str, Any] = read_json(self.path / "summary.json") or summarise(self._study)

    @cached_property
    def scores(self) -> "pd.DataFrame":
        """Every held-out score, also from before and during training. The tuning runs are left out."""
        import pandas as pd

        rows = [
            (arm.name, seed, int(step), metric, value)
            for arm in self._study.arms
            for seed, run in arm.runs.items()
            for metric in run.held_out_metrics
            for step, value in run.curve(f"eval_{metric}", "step")
        ]
        return pd.DataFrame(rows, columns=["arm", "seed", "step", "metric", "value"])

    def __fspath__(self) -> str:
        return str(self.path)

    def __repr__(self) -> str:
        return f"<rlkit sweep in {self.path}: {', '.join(arm.name for arm in self._study.arms)}>"


def load(folder: str | os.PathLike) -> RunResult | SweepResult:
    """Open the `output_dir` of a run or of a sweep."""
    path = Path(folder).expanduser()
    if (path / MANIFEST).is_file():
        return SweepResult(path)
    if not path.is_dir() or not RunFolder(path).facts():
        raise InputError(f"{path} holds no run and no sweep. Name the `output_dir` of one.")
    return RunResult(path)
