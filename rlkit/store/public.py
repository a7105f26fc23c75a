"""A run's files and settings as they may leave the machine: a local file is given by its name, and not by its path."""

import json
import os
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import xxhash

from rlkit.common.secrets import MASK, could_be_credential
from rlkit.store.atomic import to_json
from rlkit.store.checkpoints import MANIFEST
from rlkit.store.file_names import ADAPTER
from rlkit.store.ledger import CARD
from rlkit.store.relocation import PATH_KEYS
from rlkit.store.run_folder import RunFolder, recipe_text

# The pickled config, which holds paths. Nothing reads it to resume.
KEPT_BACK = "training_args.bin"
OWN_ARGUMENTS = ("advantage_kwargs", "surrogate_kwargs")
_PATH_IN_TEXT = re.compile(r"""(?<![\w.<~/-])/[^\s'"`,;]*""")


def public_value(value: Any, is_path: bool = True) -> Any:
    """Without `is_path`, text counts as a path only if it begins with a folder or a file of this machine."""
    if isinstance(value, list):
        return [public_value(item, is_path) for item in value]
    if isinstance(value, dict):
        return {key: public_value(item, is_path) for key, item in value.items()}
    is_local = isinstance(value, str) and os.path.isabs(value) and (is_path or _begins_here(value))
    return Path(value).name or value if is_local else value


def _begins_here(path: str) -> bool:
    """So `/home/me/not-yet-written` is a path, and `/no_think` and `/v1/score` are not."""
    return os.path.exists(Path(*Path(path).parts[:2]))


def public_settings(settings: dict[str, Any]) -> dict[str, Any]:
    public = {key: public_value(value, key in (*PATH_KEYS, "output_dir")) for key, value in settings.items()}
    return public | {key: _own_arguments(settings[key]) for key in OWN_ARGUMENTS if key in settings}


def without_paths(value: Any, parts: int = 1) -> Any:
    """Also inside a text. A path keeps its last `parts`."""
    if isinstance(value, list | tuple):
        return [without_paths(item, parts) for item in value]
    if isinstance(value, dict):
        return {key: without_paths(item, parts) for key, item in value.items()}

    def shortened(found: re.Match) -> str:
        path = "/" + found[0].lstrip("/")
        return "/".join(Path(path).parts[1:][-parts:]) if path != "/" and _begins_here(path) else found[0]

    return _PATH_IN_TEXT.sub(shortened, value) if isinstance(value, str) else value


def _own_arguments(value: Any) -> Any:
    """rlkit cannot know what a user's function takes, so any text that has the form of a credential stays here."""
    if isinstance(value, list):
        return list(map(_own_arguments, value))
    if isinstance(value, dict):
        return {key: _own_arguments(item) for key, item in value.items()}
    public = without_paths(public_value(value, is_path=False))
    return MASK if isinstance(value, str) and public == value and could_be_credential(value) else public


def public_content(file: Path) -> Path | bytes:
    """What to upload for a file of a run's model: the file itself, unless it names local paths."""
    if file == (run := RunFolder(file.parent)).recipe_file:
        return recipe_text(public_settings(run.settings())).encode()
    if file.name == "trainer_state.json":
        state = json.loads(file.read_bytes())
        return json.dumps(state | {"best_model_checkpoint": public_value(state.get("best_model_checkpoint"))}).encode()
    if file.name == ADAPTER[0]:
        return json.dumps(public_value(json.loads(file.read_bytes())), indent=2).encode()
    adapter = file.with_name(ADAPTER[0])
    if file.name == CARD and adapter.is_file():  # PEFT writes the base's name into the card's header
        base = json.loads(adapter.read_bytes()).get("base_model_name_or_path") or ""
        folded = rb"\s+".join(map(re.escape, base.encode().split()))  # YAML may break a long path at a space
        return re.sub(folded, lambda _: public_value(base).encode(), file.read_bytes())
    return file


def public_checkpoint(folder: Path, names: Iterable[str]) -> dict[str, Path | bytes]:
    """What to upload for these files of a checkpoint. Its manifest lists them as they go up, so it still resumes."""
    files = {name: public_content(folder / name) for name in names if name != KEPT_BACK}
    listed = json.loads((folder / MANIFEST).read_bytes())
    for table in ("files", "digests"):
        listed[table].pop(KEPT_BACK, None)
    for name, content in files.items():
        if isinstance(content, bytes):
            listed["files"][name], listed["digests"][name] = len(content), xxhash.xxh3_128_hexdigest(content)
    return files | {MANIFEST: to_json(listed, indent=2).encode()}
