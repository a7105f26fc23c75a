"""Carry out a sweep's runs, each in its own process, a few at a time."""

import os
import re
import signal
import subprocess
import time
from collections import deque
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field
from datetime import timedelta
from pathlib import Path
from statistics import fmean

from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn

from rlkit.common.terminal import console, excerpt, note, say
from rlkit.compare.launcher import Forked, launch
from rlkit.jobs.stop_signals import IN_SWEEP, on_stop_signals
from rlkit.store.atomic import writing
from rlkit.store.ledger import Ledger
from rlkit.store.run_folder import RunFolder

POLL_SECONDS = 0.1
# A person or the system sends these, so they say nothing about a run's settings. A crash ends with another.
KILLS = (signal.SIGKILL, signal.SIGTERM, signal.SIGINT, signal.SIGHUP)


@dataclass(frozen=True)
class SweepJob:
    label: str
    recipe: Path
    seed: int
    sweep: Path
    folder: Path
    secrets: dict[str, str] = field(repr=False)  # environment variables

    @property
    def log(self) -> Path:
        return self.folder.with_name(f"{self.folder.name}.log")


def _start(job: SweepJob, variables: dict[str, str], accelerate_config: str | None) -> subprocess.Popen | Forked:
    words = ["train", str(job.recipe), "--seed", str(job.seed), f"--output_dir={job.folder}"]
    with writing(job.log):
        log = Ledger(job.sweep).claim(job.log.relative_to(job.sweep).as_posix())
        log.touch()
    return launch(words, variables | job.secrets | {IN_SWEEP: "1"}, log, accelerate_config)


def _signal_under_launcher(output: str, error: str) -> int:
    """The signal that ended a run, or 0. `accelerate launch` exits with 1 whatever happened, and only prints it."""
    found = re.search(r"(?:failed \(exitcode: -|CalledProcessError: .* died with <Signals\.\w+: )(\d+)", output)
    if not found and error.startswith("Another process of this job has died"):
        found = re.search(r"exitcode +: -(9) ", output)  # torchrun saw the one that lost its peer end first
    return int(found[1]) if found else 0


def _settle(job: SweepJob, status: int, output: str) -> str:
    """Record a run that died without saying so itself, and return a line on how it ended."""
    folder = RunFolder(job.folder)
    facts = folder.facts()
    if facts.get("status") == "finished":
        return "finished" if status == 0 else f"could not be extended; see {job.log}"
    number = -status if status < 0 else _signal_under_launcher(output, facts.get("error") or "")
    if number in KILLS:
        folder.update(status="interrupted", error=f"killed by signal {number}")
        return "was killed, perhaps for lack of memory" if number == signal.SIGKILL else "was killed"
    if facts.get("status") == "interrupted":
        return "was interrupted"
    if facts.get("status") != "failed" or "versions" not in facts:
        last = output.strip().rpartition("\n")[2]
        folder.update(status="failed", error=f"crashed with signal {number}" if number else last)
    return f"failed: {excerpt(folder.facts()['error'], 200)} (see {job.log})"


class Scheduler:
    """`slots` holds the environment variables of each run that may go at one time."""

    def __init__(self, slots: Sequence[dict[str, str]], accelerate_config: str | None) -> None:
        self.waiting, self.slots, self.accelerate_config = deque[SweepJob](), slots, accelerate_config
        self.running: dict[int, tuple[SweepJob, subprocess.Popen | Forked]] = {}
        self.total, self.ended, self.signal = 0, 0, 0
        self._started: dict[int, float] = {}
        self._logged: dict[int, int] = {}  # the bytes that earlier starts left in a run's log
        self._seconds: list[float] = []  # that each run took

    def run(self, jobs: Sequence[SweepJob], later: int = 0) -> int:
        """Returns the signal that stopped the sweep, or 0. `later` counts the runs that are sure to follow."""
        self.waiting.extend(jobs)
        self.total = self.ended + len(jobs) + later
        columns = (
            BarColumn(20),
            MofNCompleteColumn(),
            TimeElapsedColumn(),
            TextColumn("{task.description}", markup=False),
        )
        bar = Progress(*columns, console=console(), auto_refresh=False, disable=not console().is_terminal)
        with on_stop_signals(self._stop), bar, ExitStack() as afterwards:
            afterwards.callback(self._signal_runs)  # after an error, since the caller's process may live on
            task = bar.add_task("", total=self.total)
            while self.running or (self.waiting and not self.signal):
                self._fill()
                time.sleep(POLL_SECONDS)
                self._collect()
                if not bar.disable:
                    bar.update(task, completed=self.ended, description=self._activity(), refresh=True)
        return self.signal

    def _stop(self, number: int, _: object) -> None:
        self.signal = number
        note("Stopping: the runs save first. Another signal, after a moment, stops them at once.")
        self._signal_runs()

    def _signal_runs(self) -> None:
        for _job, process in self.running.values():
            with suppress(ProcessLookupError):
                # The whole group, since accelerate's one-process launcher would not pass it on.
                (os.killpg if os.getpgid(process.pid) == process.pid else os.kill)(process.pid, signal.SIGTERM)

    def _fill(self) -> None:
        for slot, variables in enumerate(self.slots):
            if slot not in self.running and self.waiting and not self.signal:
                job = self.waiting.popleft()
                if RunFolder(job.folder).is_busy():  # a run of an earlier start is still saving
                    self.waiting.append(job)
                else:
                    self._logged[slot] = job.log.stat().st_size if job.log.exists() else 0
                    self.running[slot] = job, _start(job, variables, self.accelerate_config)
                    self._started[slot] = time.monotonic()

    def _collect(self) -> None:
        for slot, (job, process) in list(self.running.items()):
            if (status := process.poll()) is None:
                continue
            del self.running[slot]
            if status and RunFolder(job.folder).is_busy():
                self.waiting.append(job)
            elif not (status and self.signal):
                self.ended += 1
                self._seconds.append(time.monotonic() - self._started[slot])
                output = job.log.read_bytes()[self._logged[slot] :].decode(errors="replace") if status else ""
                say(f"[{self.ended}/{self.total}] {job.label} {_settle(job, status, output)}{self._time_left()}")

    def _time_left(self) -> str:
        rounds = (self.total - self.ended) / len(self.slots)
        return f". About {timedelta(seconds=round(rounds * fmean(self._seconds)))} left" if rounds else ""

    def _activity(self) -> str:
        def step(job: SweepJob) -> int:
            return RunFolder(job.folder).last_metrics().get("step", 0)

        return "  |  ".join(f"{excerpt(job.label, 40)}: step {step(job)}" for job, _ in self.running.values())
