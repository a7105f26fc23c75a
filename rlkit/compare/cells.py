"""One recipe of a sweep, and how the runs on the disk stand to it: to do, finished, or out of date."""

from dataclasses import dataclass, replace
from pathlib import Path

from rlkit.common.errors import InputError
from rlkit.compare.pools import code_versions
from rlkit.jobs.resume import check_sources, standing
from rlkit.jobs.run_start import check_output_dir
from rlkit.recipe.identity import code_fingerprints, data_facts, source_facts
from rlkit.recipe.inputs import Prepared
from rlkit.recipe.key_sets import LENGTH_KEYS
from rlkit.recipe.recipe import Recipe
from rlkit.store.atomic import checkpoints_in
from rlkit.store.corrections import in_words
from rlkit.store.record import Record
from rlkit.store.run_folder import DISCARDED, RunFolder
from rlkit.store.sweep_folder import run_path

FIX = "Pass `--overwrite` to delete those runs and do them again, or undo the change, or use another `output_dir`."


@dataclass(frozen=True)
class State:
    finished: bool = False
    change: str | None = None  # why today's files would not give this run, in words that follow its folder's name
    correction: str | None = None  # what this rlkit would do differently with the same files


class Cell:
    """It runs with several seeds. Its data, models and code are taken as they were when it was made."""

    def __init__(self, label: str, folder: Path, prepared: Prepared) -> None:
        self.label, self.folder, self.recipe = label, folder, prepared.recipe
        self.data, self.sources = data_facts(prepared), source_facts(self.recipe)
        self.code = code_fingerprints(self.recipe)

    def path(self, seed: int) -> Path:
        return run_path(self.folder, seed)

    def check_folder(self, seed: int) -> None:
        check_output_dir(self._recipe_of(seed), RunFolder(self.path(seed)))

    def state(self, seed: int) -> State:
        folder, recipe = RunFolder(self.path(seed)), self._recipe_of(seed)
        if folder.facts().get("status") == DISCARDED:
            return State(change="was being deleted when an earlier sweep was cut off.")
        try:
            found = standing(folder, recipe, self.data, FIX)
            if not found.holds_run:
                return State()
            check_sources(folder, recipe, self.sources, FIX)
        except InputError as error:
            what, offers_fix, _ = str(error).partition(FIX)
            if not offers_fix:  # such as a run of a newer rlkit
                raise
            what = what.removeprefix(str(folder.path)).lstrip("/ ").removesuffix(" Or: ").strip()
            return State(change=what + self._data_file(folder, what))
        record = folder.record()
        if record.facts["status"] != "finished" and not checkpoints_in(folder.path):
            return State()  # it starts from its first step, with today's code
        change = self._edited_code(record) or (None if found.finished else self._not_extensible(folder, record))
        return State(found.finished, change, self._correction(record))

    def _recipe_of(self, seed: int) -> Recipe:
        return replace(self.recipe, settings=self.recipe.settings | {"seed": seed})

    def _data_file(self, folder: RunFolder, what: str) -> str:
        """A sentence that names the file, if it is the data that has changed."""
        facts, settings = folder.facts(), self.recipe.settings
        change = facts.get("data_fingerprint") and Record(facts, {}).forbidden_change(self.data)
        if not change or change not in what:
            return ""
        held_out = settings["eval_dataset_name"] if change.startswith("held-out") else None
        return f" They are read from {name}." if (name := held_out or settings["dataset_name"]) else ""

    def _edited_code(self, record: Record) -> str | None:
        """A run that went on after an edit is not the run that the edited file gives."""
        for file, versions in code_versions(record.facts).items():
            if file in self.code and versions[-1][1] != self.code[file]:
                return f"trained with other code: {file} has been edited since."
            if len(versions) > 1:
                return f"trained with other code: {file} was edited before its step {versions[-1][0]}."
        return None

    def _not_extensible(self, folder: RunFolder, record: Record) -> str | None:
        """Why more steps would not give what a run of that length gives."""
        saved, now = record.settings, self.recipe.settings
        if (key := next((key for key in LENGTH_KEYS if saved[key] != now[key]), None)) is None:
            return None
        shorter = f"holds a shorter run: `{key}` was {saved[key]}, is {now[key]}"
        if not now["lr_scheduler_type"].startswith("constant") or 0 < now["warmup_steps"] < 1:
            return f"{shorter}, and the learning rate's schedule depends on that."
        return None if checkpoints_in(folder.path) else f"{shorter}, and it has no checkpoint to go on from."

    def _correction(self, record: Record) -> str | None:
        if record.uncorrected:
            return in_words(record.uncorrected)
        if record.awaits_upgrade and record.changed_columns(self.data):
            return "rewards get other values from the data's further columns"
        return None


def refusal(changes: dict[Path, str]) -> InputError:
    """Each change once, with the first run that it applies to."""
    first: dict[str, Path] = {}
    for path, change in changes.items():
        first.setdefault(change, path)
    lines = [f"{path} {change}" for change, path in first.items()][:6]
    count = "1 run is" if len(changes) == 1 else f"{len(changes):,} runs are"
    return InputError("\n".join([f"{count} out of date.", *lines, FIX]))
