"""A run's files and settings as they may leave the machine: a local file is given by its name, and not by its path."""

import json
import os
from pathlib import Path
from typing import Any

from rlkit.store.file_names import ADAPTER
from rlkit.store.ledger import CARD
from rlkit.store.relocation import PATH_KEYS
from rlkit.store.run_folder import RunFolder, recipe_text


def public_value(value: Any, is_path: bool = True) -> Any:
    """Without `is_path`, text counts as a path only if it names something on this machine."""
    if isinstance(value, list):
        return [public_value(item, is_path) for item in value]
    if isinstance(value, dict):
        return {key: public_value(item, is_path) for key, item in value.items()}
    is_local = isinstance(value, str) and os.path.isabs(value) and (is_path or os.path.exists(value))
    return Path(value).name or value if is_local else value


def public_settings(settings: dict[str, Any]) -> dict[str, Any]:
    return {key: public_value(value, key in (*PATH_KEYS, "output_dir")) for key, value in settings.items()}


def public_content(file: Path) -> Path | bytes:
    """What to upload for a file of a run's model: the file itself, unless it names local paths."""
    if file == (run := RunFolder(file.parent)).recipe_file:
        return recipe_text(public_settings(run.settings())).encode()
    if file.name == ADAPTER[0]:
        return json.dumps(public_value(json.loads(file.read_bytes())), indent=2).encode()
    adapter = file.with_name(ADAPTER[0])
    if file.name == CARD and adapter.is_file():  # PEFT writes the base's name into the card's header
        base = json.loads(adapter.read_bytes()).get("base_model_name_or_path") or ""
        return file.read_bytes().replace(base.encode(), public_value(base).encode())
    return file
