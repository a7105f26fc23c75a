"""A sweep from its file to its report: tune each arm, run the seeds, and add more while a verdict is open."""

import os
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from rlkit.common.errors import InputError, counted
from rlkit.common.terminal import note, say
from rlkit.common.yaml_file import layer_of
from rlkit.compare.arms import concerns, outdated_runs, prepare_arm, prepare_arms, unfinished_runs
from rlkit.compare.report import REPORT_FILES, write_report
from rlkit.compare.resources import Resources
from rlkit.compare.results import SweepResult
from rlkit.compare.scheduler import Scheduler, SweepJob
from rlkit.compare.study import Run, read_study
from rlkit.compare.summary import open_arms
from rlkit.compare.sweep_file import Sweep, folder_name, read_sweep
from rlkit.jobs.host import Unfinished, borrowed_process
from rlkit.jobs.keywords import Source, overrides_of, source_of
from rlkit.jobs.stop_signals import stopped_by
from rlkit.recipe.handover import hand_over
from rlkit.recipe.inputs import Prepared
from rlkit.store.atomic import read_json
from rlkit.store.ledger import Ledger
from rlkit.store.run_folder import RunFolder
from rlkit.store.sweep_folder import MANIFEST, read_manifest, run_path, trial_folder, write_manifest

# A tuning run is scored once, on prompts that the final comparison never uses.
TUNING = layer_of({"eval_on_spare": True, "eval_strategy": "no", "eval_steps": None, "keep_best": False}, "the sweep")
FIX = "Rename the arm, or change the sweep's `output_dir`."
RETUNED = "If tuning has now chosen other values, move the arm's `seed-*` folders away. Else rename the arm."


@dataclass(frozen=True)
class Cell:
    """One recipe of the sweep, which runs with several seeds."""

    label: str
    folder: str
    prepared: Prepared
    fix: str = FIX


class Paused(Exception):
    """The sweep cannot go on now, and the same command will take it up again."""


@dataclass
class Stages:
    """Carries out this shard's part of one stage of runs after another."""

    sweep: Sweep
    share: slice
    scheduler: Scheduler
    own: list[Path] = field(default_factory=list)  # the runs of this shard
    outdated: dict[Path, str] = field(default_factory=dict)  # of all shards, in the stages so far

    def todo(self, cells: list[Cell], seeds: list[int]) -> list[tuple[Cell, int]]:
        """Seed by seed, so that a sweep that is cut short has pairs to compare."""
        self.own += [self.path(cell, seed) for cell, seed in self.mine(cells, seeds)]
        left = {c.folder: unfinished_runs(c.prepared, {s: self.path(c, s) for s in seeds}, c.fix) for c in cells}
        for cell in cells:
            self.outdated |= outdated_runs(cell.prepared, [self.path(cell, seed) for seed in seeds])
        if self.outdated and any(left.values()):
            runs = ", ".join(map(str, list(self.outdated)[:6])) + (" and more" if len(self.outdated) > 6 else "")
            raise InputError(
                f"An earlier rlkit trained {runs}, before this correction: {next(iter(self.outdated.values()))}. "
                "New runs cannot be pooled with those. Move them away to have them done again, or change the sweep's "
                "`output_dir`. `rlkit report` shows the sweep as it is."
            )
        return [(cell, seed) for cell, seed in self.mine(cells, seeds) if seed in left[cell.folder]]

    def mine(self, cells: list[Cell], seeds: list[int]) -> list[tuple[Cell, int]]:
        return [(cell, seed) for seed in seeds for cell in cells][self.share]

    def path(self, cell: Cell, seed: int) -> Path:
        return run_path(self.sweep.output_dir, cell.folder, seed)

    def run(self, stage: str, todo: list[tuple[Cell, int]], later: int = 0) -> None:
        say(f"{stage}: {len(todo)} runs to do here, {len(self.scheduler.slots)} at a time.")
        # The runs read copies of their recipes, which an edit during the sweep cannot change.
        with tempfile.TemporaryDirectory() as private:
            jobs = []
            for number, (cell, seed) in enumerate(todo):
                recipe = Path(private, f"{number}.yaml")
                places = self.sweep.output_dir, self.path(cell, seed)
                jobs.append(
                    SweepJob(
                        f"{cell.label}, seed {seed}", recipe, seed, *places, hand_over(cell.prepared.recipe, recipe)
                    )
                )
            if self.scheduler.run(jobs, later):
                raise Paused("Stopped. Run the same command to go on.")

    def require_ended(self, cells: list[Cell], seeds: list[int]) -> None:
        waiting = [run for cell in cells for seed in seeds if not (run := Run.read(self.path(cell, seed))).has_ended]
        for run in (run for run in waiting if run.facts.get("error")):
            raise Paused(f"{run.path} was {run.facts['error']}. Run the same command to go on past that.")
        if waiting:
            raise Paused(f"The next stage waits for {counted(len(waiting), 'run')} to end. Then run each shard again.")


@borrowed_process()
def sweep(
    source: Source,
    /,
    *,
    jobs: int | None = None,
    gpus: str | Sequence[int] | None = None,
    accelerate_config: str | os.PathLike | None = None,
    shard: str = "0/1",
    **keys: Any,
) -> SweepResult:
    """Train every arm with every seed, and compare the arms. `source` is a path, a bundled name or a dict.

    `keys` are the sweep's own, or recipe keys for all arms. The named arguments are the flags of `rlkit sweep`.
    """
    overrides = overrides_of(keys, "rlkit.sweep", in_process=False)
    design = read_sweep(source_of(source, "rlkit.sweep", in_process=False), overrides)
    _run_stages(design, Resources.of(jobs, gpus, accelerate_config, shard))
    return SweepResult(design.output_dir)


def _run_stages(sweep: Sweep, resources: Resources) -> None:
    stages = Stages(sweep, resources.own_share(), Scheduler(resources.slots(), resources.accelerate_config))
    processes = resources.processes_per_run()
    arms = prepare_arms(sweep, processes)
    for line in dict.fromkeys(line for arm in arms.values() for line in arm.notes):
        note(line)
    for line in concerns(sweep, arms):
        note(f"Warning: {line}")
    say(_size(sweep))
    try:
        if sweep.tune:
            cells = _tuned(stages, processes)
        else:
            cells = [Cell(name, folder_name(name), prepared) for name, prepared in arms.items()]
        _compare(stages, cells)
    except Paused as pause:
        say(str(pause))
        if stages.scheduler.signal:
            raise stopped_by(stages.scheduler.signal) from None
    write_report(read_study([sweep.output_dir]), sweep.output_dir)
    if unfinished := [path for path in stages.own if Run.read(path).status != "finished"]:
        raise Unfinished(
            f"{counted(len(unfinished), 'run')} of the sweep did not finish: see {unfinished[0]}.log. "
            f"`rlkit.load` opens the others' results in {sweep.output_dir}."
        )


def _size(sweep: Sweep) -> str:
    arms, trials, seeds = len(sweep.arms), len(sweep.trials), len(sweep.seeds)
    least = arms * (seeds + trials * len(sweep.tuning_seeds))
    parts = [f"{counted(arms, 'arm')} x {counted(seeds, 'seed')}"]
    if trials:
        parts += [f"after tuning each on {counted(trials, 'setting')} x {counted(len(sweep.tuning_seeds), 'seed')}"]
    most = f", and up to {least + arms * len(sweep.added_seeds)} if verdicts stay open" if sweep.added_seeds else ""
    return f"{', '.join(parts)}: {counted(least, 'run')}{most}."


def _tuned(stages: Stages, processes: int) -> list[Cell]:
    """Each arm with the values that did best on the tuning seeds."""
    sweep = stages.sweep
    trials = [
        Cell(
            f"{arm}, tuning {name}",
            trial_folder(folder_name(arm), folder_name(name)),
            prepare_arm(sweep, arm, layer | TUNING, processes),
        )
        for name, layer in sweep.trials.items()
        for arm in sweep.arms
    ]
    todo = stages.todo(trials, sweep.tuning_seeds)
    _write_manifest(sweep)
    stages.run("Tuning", todo, later=len(range(len(sweep.arms) * len(sweep.seeds))[stages.share]))
    stages.require_ended(trials, sweep.tuning_seeds)

    study, cells = read_study([sweep.output_dir]), []
    for arm in study.arms:
        if (best := arm.best_trial(study.metric)) is None:
            logs = sweep.output_dir / trial_folder(folder_name(arm.name), "")
            problem = f"No setting of arm `{arm.name}` finished on all tuning seeds. See the logs in {logs}."
            if arm is study.arms[0]:
                raise Paused(f"{problem} The other arms need it as their baseline.")
            note(f"{problem} It is left out.")
            continue
        say(f"{arm.name} does best with {best.name}.")
        cells.append(
            Cell(
                arm.name,
                folder_name(arm.name),
                prepare_arm(sweep, arm.name, sweep.trials[best.name], processes),
                RETUNED,
            )
        )
    return cells


def _compare(stages: Stages, cells: list[Cell]) -> None:
    """An arm gets no more seeds once its verdict is in, and the baseline none once all are."""
    sweep, done = stages.sweep, 0
    seeds = sweep.seeds + sweep.added_seeds
    for look in sweep.looks:
        if done:
            stages.require_ended(cells, seeds[:done])
            undecided = open_arms(read_study([sweep.output_dir]), [cell.label for cell in cells], seeds[:done])
            # The report reads every run that is there, so those of an earlier start are brought up to date too.
            undecided += [c.label for c in cells if any(stages.path(c, seed).is_dir() for seed in seeds[done:])]
            if not undecided:
                return
            cells = [cells[0], *(cell for cell in cells if cell.label in undecided)]
        todo = stages.todo(cells, seeds[done:look])
        _write_manifest(sweep)
        stages.run(f"Up to {look} seeds for {', '.join(cell.label for cell in cells)}" if done else "Comparing", todo)
        done = look


def _write_manifest(sweep: Sweep) -> None:
    """sweep.json holds the design and no score, so every shard writes the same file."""
    folder = sweep.output_dir
    if RunFolder(folder).facts_file.exists():
        raise InputError(f"`output_dir` {folder} holds a run. Give the sweep a folder of its own.")
    arms = [{"name": name, "folder": folder_name(name), "settings": own} for name, own in sweep.settings.items()]
    trials = [
        {"name": name, "folder": folder_name(name), "values": {key: entry.value for key, entry in layer.items()}}
        for name, layer in sweep.trials.items()
    ]
    runs = [(folder_name(arm), seed) for arm in sweep.arms for seed in sweep.seeds + sweep.added_seeds]
    runs += [
        (trial_folder(folder_name(a), folder_name(t)), s)
        for a in sweep.arms
        for t in sweep.trials
        for s in sweep.tuning_seeds
    ]
    logs = [f"{run_path(Path(), *run).as_posix()}.log" for run in runs]
    Ledger(folder).require_free([MANIFEST, *REPORT_FILES, *logs], "or choose another `output_dir`")
    earlier = read_json(folder / MANIFEST) and read_manifest(folder)  # which refuses that of a newer rlkit
    manifest = {
        **{key: getattr(sweep, key) for key in ("seeds", "added_seeds", "looks", "margin", "metric", "grid")},
        "arms": arms,
        "tune": {key: [entry.value for entry in options] for key, options in sweep.tune.items()},
        "tuning_seeds": sweep.tuning_seeds,
        "trials": trials,
        "changes": _changes(sweep, earlier) if earlier else [],
    }
    write_manifest(folder, manifest)


def _changes(sweep: Sweep, earlier: dict[str, Any]) -> list[str]:
    """A verdict keeps its error rate only under a design that was fixed beforehand, so later edits are kept."""
    known = earlier["changes"]
    if not any(run.status == "finished" for run in read_study([sweep.output_dir]).runs):
        return known
    names = {"margin": "`margin`", "metric": "`metric`", "looks": "The number of seeds"}
    edited = [key for key in names if earlier[key] != getattr(sweep, key)]
    return known + [f"{names[key]} was changed from {earlier[key] or 'none'}" for key in edited]
