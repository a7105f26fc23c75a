"""The cores, GPUs and share of the runs that one `rlkit sweep` has."""

import os
import re
from collections.abc import Iterable
from dataclasses import dataclass
from numbers import Integral
from pathlib import Path
from typing import Any

import torch

from rlkit.common import yaml_file
from rlkit.common.errors import InputError

MOST_CPU_JOBS = 4


@dataclass(frozen=True)
class Resources:
    jobs: int | None = None
    gpus: str | None = None
    accelerate_config: str | None = None
    shard: str = "0/1"

    @classmethod
    def of(cls, jobs: Any, gpus: Any, accelerate_config: Any, shard: Any) -> "Resources":
        """From the command's flags, or from keywords in Python."""
        if jobs is not None and (not isinstance(jobs, Integral) or jobs < 1):
            raise InputError(f"`jobs` is the number of runs at a time, and cannot be {jobs!r}.")
        if gpus is not None and not isinstance(gpus, str):
            gpus = ",".join(map(str, gpus)) if isinstance(gpus, Iterable) else str(gpus)
        return cls(
            None if jobs is None else int(jobs), gpus, accelerate_config and os.fspath(accelerate_config), str(shard)
        )

    def processes_per_run(self) -> int:
        if not self.accelerate_config:
            return 1
        entry = yaml_file.read_mapping(Path(self.accelerate_config)).get("num_processes")
        if entry is None or not isinstance(entry.value, int):
            raise InputError(f"{self.accelerate_config} is no accelerate config with a `num_processes`.")
        return entry.value

    def own_share(self) -> slice:
        match = re.fullmatch(r"(\d+)/(\d+)", self.shard)
        if not match or int(match[1]) >= int(match[2]):
            raise InputError(f"`--shard {self.shard}`: write I/N with I from 0 to N - 1, such as 0/4.")
        return slice(int(match[1]), None, int(match[2]))

    def slots(self) -> list[dict[str, str]]:
        """The GPUs and threads of each run that goes at one time."""
        visible = os.environ.get("CUDA_VISIBLE_DEVICES") or ",".join(map(str, range(torch.cuda.device_count())))
        if self.gpus and not torch.cuda.is_available():
            raise InputError("`--gpus` is given, and torch sees no GPU. Use `--jobs` to share out CPU cores.")
        gpus = [gpu.strip() for gpu in (self.gpus or visible).split(",")] if torch.cuda.is_available() else []
        each = self.processes_per_run()
        teams = [",".join(gpus[start : start + each]) for start in range(0, len(gpus) - each + 1, each)]
        if gpus and not teams:
            raise InputError(f"{self.accelerate_config} needs {each} GPUs for a run, and there are {len(gpus)}.")
        cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
        given = os.environ.get("OMP_NUM_THREADS", "").partition(",")[0].strip()
        chosen = int(given) if given.isdecimal() else 0
        jobs = self.jobs or len(teams) or max(1, min(MOST_CPU_JOBS, cores // (each * (chosen or 1))))
        threads = {"OMP_NUM_THREADS": str(chosen or max(1, cores // (jobs * each)))}
        return [threads | ({"CUDA_VISIBLE_DEVICES": teams[job % len(teams)]} if teams else {}) for job in range(jobs)]
