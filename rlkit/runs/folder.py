"""A run's folder. Reading it needs no torch. `docs/runs.md` describes the format."""

import json
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from rlkit.errors import InputError
from rlkit.files import read_lines, write_json, write_lines, write_text
from rlkit.runs import yaml_file

FORMAT_VERSION = 1
LOGS = ("metrics.jsonl", "rollouts.jsonl", "alarms.jsonl")
WEIGHTS = ("checkpoint-*", "*.safetensors", "pytorch_model*.bin")
# What `--overwrite` removes. Other files in the folder are the user's.
OWN_FILES = (
    *LOGS,
    *WEIGHTS,
    *("run.json", "eval.json", "report.html", "training_args.bin", "chat_template.jinja", "*.safetensors.index.json"),
    *("config.json", "adapter_config.json", "generation_config.json", "tokenizer.json", "tokenizer_config.json"),
    *("critic", "ref", "best", "completions", "evaluations", "figures", "summary.json", "summary.csv", "samples.csv"),
)


@dataclass(frozen=True)
class RunFolder:
    path: Path

    def _json(self, name: str) -> dict[str, Any]:
        try:
            return json.loads((self.path / name).read_text(encoding="utf-8"))
        except (FileNotFoundError, NotADirectoryError):
            return {}
        except ValueError as error:
            raise InputError(f"{self.path / name} is damaged: {error}. Restore it from a copy.") from error

    def facts(self) -> dict[str, Any]:
        """run.json; empty if the folder holds no run."""
        facts = self._json("run.json")
        if facts.get("format_version", 0) > FORMAT_VERSION:
            raise InputError(f"{self.path} was written by a newer rlkit. Upgrade to open it.")
        return facts

    def update(self, **facts: Any) -> None:
        write_json(self.path / "run.json", self.facts() | {"format_version": FORMAT_VERSION} | facts)

    def settings(self) -> dict[str, Any]:
        return {key: entry.value for key, entry in yaml_file.read_mapping(self.path / "recipe.yaml").items()}

    def save_settings(self, settings: dict[str, Any]) -> None:
        write_text(self.path / "recipe.yaml", "# Every setting of this run.\n" + yaml_file.dump(settings))

    def evaluation(self) -> dict[str, Any]:
        return self._json("eval.json")

    def save_evaluation(self, evaluation: dict[str, Any]) -> None:
        write_json(self.path / "eval.json", evaluation)

    def log(self, name: str) -> list[dict[str, Any]]:
        return read_lines(self.path / f"{name}.jsonl")

    def has_weights(self) -> bool:
        return any(any(self.path.glob(pattern)) for pattern in WEIGHTS)

    def rewind(self, step: int) -> None:
        """Forget what was recorded after a step, which is about to be recorded again."""
        for name in LOGS:
            if (path := self.path / name).exists():
                write_lines(path, [record for record in read_lines(path) if step and record["step"] <= step])
        if "after" in (evaluation := self.evaluation()):
            self.save_evaluation({side: scores for side, scores in evaluation.items() if side == "before"})

    def clear(self) -> None:
        for path in {path for pattern in OWN_FILES for path in self.path.glob(pattern)}:
            if path.is_dir() and not path.is_symlink():
                shutil.rmtree(path)
            else:
                path.unlink()

    def is_busy(self) -> bool:
        try:
            with self.locked() if self.path.is_dir() else nullcontext():
                return False
        except Busy:
            return True

    @contextmanager
    def locked(self) -> Iterator[None]:
        """The operating system holds the lock, so a killed job leaves none behind."""
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            lock = FileLock(self.path / ".lock").acquire(timeout=0)
        except Timeout:
            raise Busy(f"Another job is writing {self.path}. Stop it, or choose another `output_dir`.") from None
        except OSError as error:
            raise InputError(
                f"`output_dir` {self.path} cannot be written: {error.strerror}. Choose another."
            ) from error
        with lock:
            yield


class Busy(InputError):
    """A live job holds the folder."""
