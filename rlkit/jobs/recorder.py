"""Write metrics.jsonl and rollouts.jsonl while a run trains."""

import time
from collections.abc import Callable, Sequence
from typing import Any

from transformers import TrainerCallback, TrainerControl, TrainerState

from rlkit.rewards.text import text_of
from rlkit.rollouts.log import Transcript, logged_groups
from rlkit.rollouts.types import Turn
from rlkit.store.atomic import last_line
from rlkit.store.run_folder import RunFolder
from rlkit.trainers.grpo_trainer import GRPOTrainer

MAX_CHARACTERS = 4000
MAX_ROLLOUT_BYTES = 8 << 20


def shortened(text: str) -> str:
    half = MAX_CHARACTERS // 2
    return text if len(text) <= MAX_CHARACTERS else f"{text[:half]} [...] {text[-half:]}"


def row_record(row: Transcript) -> dict[str, Any]:
    return {
        "prompt": shortened(text_of(row.prompt.text)),
        "completion": shortened(text_of(row.completion)),
        "reward": row.outcome.reward,
        "rewards": row.outcome.scores,
        **({"turns": turn_records(row.dialogue, shortened)} if row.dialogue else {}),
    }


def turn_records(dialogue: Sequence[Turn], fit: Callable[[str], str] = str) -> list[dict[str, Any]]:
    return [
        {"policy": fit(turn.text), "environment": turn.observation and fit(turn.observation), "reward": turn.reward}
        for turn in dialogue
    ]


class Recorder(TrainerCallback):
    """Add it on the main process only. A step's training and evaluation metrics share one line."""

    def __init__(self, trainer: GRPOTrainer, folder: RunFolder) -> None:
        self.trainer, self.folder = trainer, folder
        self._seconds_before, self._start = 0.0, time.monotonic()
        self._last_step = -1

    def on_train_begin(self, *_: Any, **__: Any) -> None:
        if record := last_line(self.folder.path / "metrics.jsonl"):
            self._seconds_before, self._last_step = record["seconds"], record["step"]
        self._start = time.monotonic()

    def on_step_end(self, args: Any, state: TrainerState, control: TrainerControl, **_: Any) -> None:
        if self.trainer.transcripts:
            self._record_rollout(self.trainer.transcripts, state.global_step)

    def on_log(self, args: Any, state: TrainerState, control: TrainerControl, logs: dict[str, Any], **_: Any) -> None:
        if "train_runtime" in logs:  # transformers' closing summary
            return
        record = {"step": state.global_step, "seconds": self._seconds_before + time.monotonic() - self._start, **logs}
        if state.global_step == self._last_step:
            *earlier, last = self.folder.log("metrics")
            self.folder.rewrite_log("metrics", [*earlier, last | record])
        else:
            self.folder.append_log("metrics", [record])
        self._last_step = state.global_step

    def _record_rollout(self, rows: Sequence[Transcript], step: int) -> None:
        path, group = self.folder.path / "rollouts.jsonl", self.trainer.args.num_generations
        rows = rows[: logged_groups(group) * group]
        extra = [{"group": r.prompt.position, "advantage": r.advantage, "length": r.outcome.length} for r in rows]
        self.folder.append_log(
            "rollouts", [{"step": step, **row_record(row), **more} for row, more in zip(rows, extra, strict=True)]
        )
        if path.stat().st_size > MAX_ROLLOUT_BYTES:
            records = self.folder.log("rollouts")
            kept = set(sorted({record["step"] for record in records})[::2])
            self.folder.rewrite_log("rollouts", [record for record in records if record["step"] in kept])
