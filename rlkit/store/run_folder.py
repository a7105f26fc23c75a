"""A run's folder. Reading it needs no torch. `docs/runs.md` describes the format."""

import logging
import os
from collections.abc import Container, Iterable, Iterator
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from rlkit.common import yaml_file
from rlkit.common.errors import InputError, RunError
from rlkit.common.secrets import conceal, masked, without_secrets
from rlkit.store import migrations
from rlkit.store.atomic import (
    append_lines,
    read_json,
    read_lines,
    to_json,
    write_json,
    write_lines,
    writing,
)
from rlkit.store.file_names import RECIPE_HEADER
from rlkit.store.ledger import Ledger
from rlkit.store.relocation import PATH_KEYS, relocated
from rlkit.store.versions import FORMAT_VERSION, refuse_newer

LOGS = ("metrics", "rollouts", "alarms")
WEIGHTS = ("checkpoint-*", "*.safetensors", "pytorch_model*.bin")
logger = logging.getLogger("rlkit")


@dataclass
class Record:
    """What a run says of itself, in run.json and recipe.yaml."""

    facts: dict[str, Any]
    settings: dict[str, Any]

    @property
    def is_old(self) -> bool:
        return is_old(self.facts)

    @property
    def uncorrected(self) -> list[str]:
        """The corrections that apply to the run, and that its first steps, or all of them, went without."""
        return (
            migrations.corrections_for(self.settings, self.facts) if self.is_old else self.facts.get("uncorrected", [])
        )

    def old_defaults(self) -> dict[str, Any]:
        """What it needs to go on as it began, if an earlier rlkit began it. Finding out may take reading its data."""
        kept = migrations.old_defaults(self.settings) if self.is_old else self.facts.get("old_defaults", {})
        return kept | ({"legacy_data": True} if self.settings.get("legacy_data") else {})


def is_old(facts: dict[str, Any]) -> bool:
    """Whether an earlier rlkit was the last to train the run."""
    return facts.get("format_version", FORMAT_VERSION) < FORMAT_VERSION


def last_code(facts: dict[str, Any]) -> dict[str, str]:
    """The fingerprint of each of the user's files, as the run last had it."""
    return facts.get("code_fingerprints", {}) | {c["file"]: c["fingerprint"] for c in facts.get("code_changes", [])}


@dataclass(frozen=True)
class RunFolder:
    path: Path

    @property
    def ledger(self) -> Ledger:
        return Ledger(self.path)

    def facts(self) -> dict[str, Any]:
        """run.json; empty if the folder holds no run, or if that file is damaged and has no copy."""
        file = self.path / "run.json"
        facts = read_json(file)
        if not isinstance(facts.get("format_version"), int) and file.is_file():
            facts = read_json(self.ledger.private / "run.json")
            if self.ledger.owned("run.json"):
                logger.warning("%s is damaged, %s.", file, "so its copy is used" if facts else "and is skipped")
        refuse_newer(facts, self.path)
        return facts

    def update(self, **changes: Any) -> None:
        facts = {"format_version": FORMAT_VERSION} | self.facts() | changes
        for file in (self.ledger.claim("run.json"), self.ledger.private / "run.json"):
            write_json(file, facts)

    def record(self) -> Record:
        return Record(self.facts(), self.settings() if (self.path / "recipe.yaml").is_file() else {})

    def record_failure(self, status: str, error: str) -> None:
        """Any process may call this. The first error is kept, since the others only follow from it."""
        with suppress(OSError, InputError, RunError):  # such as the full disk that is being reported
            (self.ledger.private / "failed").touch(exist_ok=False)
            self.update(status=status, error=masked(error))

    def forget_failure(self) -> None:
        (self.ledger.private / "failed").unlink(missing_ok=True)

    def settings(self) -> dict[str, Any]:
        """With what was detected, the paths where their files are now, and none of the secrets of format 1."""
        entries = yaml_file.read_mapping(self.path / "recipe.yaml")
        settings = {key: without_secrets(conceal(entry.value, key)) for key, entry in entries.items()}
        facts = self.facts()
        settings = migrations.with_later_keys(settings) if facts else settings
        return facts.get("detected", {}) | settings | self.relocated(settings)

    def relocated(self, settings: dict[str, Any]) -> dict[str, Any]:
        """The paths among these saved settings that have moved with the run."""
        was = read_json(self.path / "run.json").get("folder")
        paths = {key: relocated(settings[key], self.path, was) for key in PATH_KEYS if key in settings}
        if was and settings.get("output_dir") == was:
            paths["output_dir"] = os.path.abspath(self.path)
        return {key: value for key, value in paths.items() if value != settings[key]}

    def save_settings(self, settings: dict[str, Any], detected: Container[str] = ()) -> None:
        chosen = {key: value for key, value in settings.items() if key not in detected}
        self.ledger.write_text("recipe.yaml", RECIPE_HEADER + yaml_file.dump(chosen))

    def evaluation(self) -> dict[str, Any]:
        file = self.path / "eval.json"
        evaluation = read_json(file)
        if not evaluation and file.is_file() and file.read_bytes().strip() != b"{}":
            logger.warning("%s is damaged, and is skipped.", file)
        return evaluation

    def save_evaluation(self, evaluation: dict[str, Any]) -> None:
        self.ledger.write_text("eval.json", to_json(evaluation, indent=2) + "\n")

    def log(self, name: str) -> list[dict[str, Any]]:
        return [record for record in read_lines(self.path / f"{name}.jsonl") if "step" in record]

    def append_log(self, name: str, records: Iterable[dict[str, Any]]) -> None:
        """The run has made sure at its start that a file of this name is its own."""
        file = self.path / f"{name}.jsonl"
        append_lines(file if file.exists() else self.ledger.claim(file.name), records)

    def rewrite_log(self, name: str, records: Iterable[dict[str, Any]]) -> None:
        write_lines(self.ledger.claim(f"{name}.jsonl"), records)

    def has_weights(self) -> bool:
        return any(any(self.path.glob(pattern)) for pattern in WEIGHTS)

    def rewind(self, step: int) -> None:
        """Forget what was recorded after a step, which is about to be recorded again.

        A run that starts again from its first step keeps its logs under other names.
        """
        for name in LOGS:
            if (self.path / f"{name}.jsonl").exists():
                records = self.log(name)
                if records and not step:
                    append_lines(self.ledger.claim(f"{name}.earlier.jsonl"), records)
                self.rewrite_log(name, [record for record in records if step and record["step"] <= step])
        if "after" in (evaluation := self.evaluation()):
            self.save_evaluation({side: scores for side, scores in evaluation.items() if side == "before"})

    def clear(self) -> None:
        """Delete what rlkit wrote here."""
        self.ledger.remove(self.ledger.owned("*"))
        (self.ledger.private / "run.json").unlink(missing_ok=True)

    def is_busy(self) -> bool:
        try:
            with self.locked() if (self.ledger.private / "lock").exists() else nullcontext():
                return False
        except InputError as error:
            return isinstance(error, Busy)

    @contextmanager
    def locked(self) -> Iterator[None]:
        """The operating system holds the lock, so a killed job leaves none behind."""
        self.ledger.begin()
        with writing(self.path):
            try:
                lock = FileLock(self.ledger.private / "lock").acquire(timeout=0)
            except Timeout:
                raise Busy(f"Another job is writing {self.path}. Stop it, or choose another `output_dir`.") from None
        with lock:
            yield


class Busy(InputError):
    """A live job holds the folder."""
