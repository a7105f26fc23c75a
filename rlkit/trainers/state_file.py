"""A checkpoint's trainer_state.json. transformers copies and encodes the whole log for each one, which is slow."""

import json
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any

from transformers import TrainerState


@dataclass
class StateFile:
    """Encodes each line of the log once."""

    _log: list[dict[str, Any]] | None = None
    _encoded: list[str] = field(default_factory=list)

    def write(self, state: TrainerState, path: Path) -> None:
        lines: list[dict[str, Any]] = state.log_history or []
        if lines is not self._log or len(lines) < len(self._encoded):
            self._log, self._encoded = lines, []
        self._encoded += map(json.dumps, lines[len(self._encoded) :])
        others = json.dumps(asdict(replace(state, log_history=[])), indent=2, sort_keys=True)
        log = ",\n".join(self._encoded)
        path.write_text(others.replace('"log_history": []', f'"log_history": [\n{log}\n]', 1) + "\n", encoding="utf-8")
