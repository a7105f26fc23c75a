"""What a run says of itself in run.json and recipe.yaml, and how its inputs differ from today's."""

import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from rlkit.common.lists import as_list
from rlkit.store.corrections import changing_scores
from rlkit.store.migrations import trained_after_split_by_rows
from rlkit.store.relocation import split_function


@dataclass
class Record:
    """Both dictionaries are in the newest format. A run may lack any fact that it has not recorded."""

    facts: dict[str, Any]
    settings: dict[str, Any]

    @property
    def awaits_upgrade(self) -> bool:
        """Whether an earlier rlkit was the last to train it, so that its files are migrated only in memory."""
        return self.facts.get("awaits_upgrade", False)

    @property
    def uncorrected(self) -> list[str]:
        """The corrections that apply to the run, and that its first steps, or all of them, went without."""
        return self.facts.get("uncorrected", [])

    @property
    def corrected_after(self) -> int | None:
        """The last step without those corrections, if the run has gone on with them."""
        return self.facts.get("migrated_at_step")

    @property
    def last_edit(self) -> int:
        """The first step with the code as the run last had it. Held-out scores in earlier steps' logs are outdated."""
        return max((change["step"] for change in self.facts.get("code_changes", [])), default=0)

    @property
    def scored_without(self) -> list[str]:
        """The corrections that can change a held-out score, and that the scores in eval.json went without."""
        return changing_scores(self.uncorrected) if self.corrected_after is None else []

    def changed_prompts(self, data: dict[str, Any]) -> str | None:
        """Which prompts or answers differ, in words that follow "a run whose". `data` has today's fingerprints."""
        if self.facts["data_fingerprint"] != data["data_fingerprint"]:
            return "`dataset_name` had other prompts or answers"
        held_out = self.facts.get("held_out_fingerprint", data["held_out_fingerprint"])
        if held_out != data["held_out_fingerprint"] and not self.scored_training_prompts(data):
            return "held-out data had other prompts or answers, so its scores could not be compared"
        return None

    def scored_training_prompts(self, data: dict[str, Any]) -> bool:
        """Whether its held-out rows differ from today's only because an earlier rlkit left out fewer of them."""
        earlier = data.get("earlier_held_out_fingerprint")
        return bool(self.awaits_upgrade and earlier) and self.facts.get("held_out_fingerprint", earlier) == earlier

    def changed_columns(self, data: dict[str, Any]) -> str | None:
        """The same for the data's other columns."""
        for name, before in self.facts.get("column_fingerprints", {}).items():
            now = data["column_fingerprints"].get(name, {})
            if edited := [f"`{column}`" for column in before | now if before.get(column) != now.get(column)]:
                return f"{'training' if name == 'train' else 'held-out'} data had other values in {', '.join(edited)}"
        return None

    def forbidden_change(self, data: dict[str, Any]) -> str | None:
        """Why the run cannot go on with this data. An earlier rlkit guessed the types of the other columns."""
        return self.changed_prompts(data) or (None if self.awaits_upgrade else self.changed_columns(data))

    def held_out_has_changed(self, data: dict[str, Any]) -> bool:
        """rlkit 0.1.0 recorded only the training data, which tells of the held-out rows if one file had both."""
        recorded = self.facts.get("held_out_fingerprint")
        if recorded:
            return recorded != data["held_out_fingerprint"]
        return self.was_split_otherwise(data["data_fingerprint"])

    def was_split_otherwise(self, data_fingerprint: str) -> bool:
        """Whether `test_split_size` may now hold out rows that the run trained on. The fingerprint is today's."""
        return self.own_split is not None and self.facts.get("data_fingerprint") != data_fingerprint

    @property
    def own_split(self) -> Callable[[Sequence[Any], float], list[Any]] | None:
        """If the run applied `test_split_size` in another way: a function from all rows to those that it trained on."""
        return trained_after_split_by_rows if self.facts.get("split_by_rows") else None

    def source_digests(self, key: str, digest_of: Callable[[str, str], str | None]) -> list[str | None]:
        """Of the models or functions that `key` named. rlkit 0.1.0 recorded none, but its files may still be there."""
        if "source_fingerprints" in self.facts:
            return self.facts["source_fingerprints"].get(key, [])
        names = as_list(self.settings.get(key) or None)
        return [digest_of(key, name) if _exists(name) else None for name in names]

    def names_the_same(self, saved: str, now: str) -> bool:
        """Whether two names of a model or a function mean one place. With no digest and no file, its name must do."""
        if now in (saved, os.path.abspath(saved)):
            return True
        is_lost = "source_fingerprints" not in self.facts and os.path.isabs(saved) and not _exists(saved)
        return is_lost and Path(saved).name == Path(now).name


def _exists(name: str) -> bool:
    return os.path.exists(split_function(name)[0])
