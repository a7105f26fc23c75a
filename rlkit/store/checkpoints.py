"""Which checkpoints are whole. One counts only if its manifest, written last, matches the content of its files."""

import json
import logging
import zipfile
from collections.abc import Sequence
from fnmatch import fnmatchcase
from itertools import takewhile
from pathlib import Path
from typing import Any

from rlkit.common.errors import InputError, counted
from rlkit.store.atomic import checkpoints_in, digest, inside, read_json, write_json
from rlkit.store.corrections import corrections_for
from rlkit.store.file_names import TRAINING_STATE
from rlkit.store.ledger import Ledger
from rlkit.store.versions import is_outdated, refuse_newer, stamped

MANIFEST = "complete.json"
logger = logging.getLogger("rlkit")


def seal(folder: Path, facts: dict[str, Any]) -> None:
    """List a checkpoint's files, with their sizes and digests."""
    files = {path.relative_to(folder).as_posix(): path for path in sorted(folder.rglob("*")) if path.is_file()}
    sizes = {name: path.stat().st_size for name, path in files.items()}
    digests = {name: digest(path) for name, path in files.items()}
    write_json(folder / MANIFEST, stamped({**facts, "files": sizes, "digests": digests}))


def manifest(folder: Path) -> dict[str, Any] | None:
    """complete.json; None if it was never finished, or that file is damaged."""
    facts = read_json(folder / MANIFEST)
    readable = isinstance(facts.get("format_version"), int) and isinstance(facts.get("files"), dict)
    return facts if readable else None


def damage(folder: Path, read: bool = True, skip: Sequence[str] = ()) -> str | None:
    """What is wrong with a checkpoint, or None. Without `read`, only the sizes of its files are checked."""
    facts = manifest(folder)
    if facts is None:
        return f"{folder / MANIFEST} is {'damaged' if (folder / MANIFEST).exists() else 'missing'}"
    for name, size in facts["files"].items():
        if any(fnmatchcase(name, pattern) for pattern in skip):
            continue
        path, expected = folder / name, facts.get("digests", {}).get(name)
        try:
            if not inside(name) or path.stat().st_size != size:
                return f"{path} does not have the size that it was saved with"
            if read and not (digest(path) == expected if expected else _looks_whole(path)):
                return f"{path} does not have the content that it was saved with"
        except OSError as error:
            return f"{path} cannot be read: {error.strerror}"
    return None


def _looks_whole(path: Path) -> bool:
    """For format 1, which has no digests. torch's files carry checksums, and safetensors has only a header."""
    try:
        if path.suffix in (".pt", ".pth", ".bin"):
            with zipfile.ZipFile(path) as archive:
                return archive.testzip() is None
        with path.open("rb") as file:
            if path.suffix == ".safetensors":
                json.loads(file.read(min(int.from_bytes(file.read(8), "little"), path.stat().st_size)))
            elif path.suffix == ".json":
                json.load(file)
    except (ValueError, zipfile.BadZipFile, EOFError):
        return False
    return True


def check_whole(folder: Path, model_only: bool = False) -> None:
    """People delete the optimizer's state from a checkpoint that they keep only as a model."""
    if problem := damage(folder, skip=TRAINING_STATE if model_only else ()):
        raise InputError(f"{folder} is not a complete rlkit checkpoint: {problem}. Use an earlier one.")


def newest_complete(run: Path) -> Path | None:
    for folder in reversed(checkpoints_in(run)):
        if (problem := damage(folder)) is None:
            return folder
        logger.warning("Skipping %s, which is incomplete or damaged: %s.", folder.name, problem)
    return None


def drop_timed(run: Path, newest: str) -> None:
    """Delete the checkpoints that only the clock asked for, now that `newest` follows them."""
    earlier = [folder for folder in checkpoints_in(run) if _number(folder.name) < _number(newest)]
    if timed := list(takewhile(lambda folder: (manifest(folder) or {}).get("timed"), reversed(earlier))):
        ledger = Ledger(run)
        ledger.remove(ledger.owned(*(f"{folder.name}/*" for folder in timed)))


def _number(name: str) -> int:
    return int(name.removeprefix("checkpoint-"))


def prune(run: Path, limit: int | None, keep: set[str]) -> None:
    """Delete all but the newest `limit` complete checkpoints, and those whose names are in `keep`."""
    if limit is None:
        return
    ledger, complete = Ledger(run), [folder.name for folder in checkpoints_in(run) if not damage(folder, read=False)]
    if older := [name for name in complete[::-1][limit:] if name not in keep]:
        ledger.remove(ledger.owned(*(f"{name}/*" for name in older)))


def check_resumable(folder: Path, layout: dict[str, int]) -> None:
    """Refuse a checkpoint that would not go on as if nothing had happened."""
    saved = manifest(folder) or {}
    refuse_newer(saved, folder)
    check_whole(folder)
    for key in ("generation_batch_size", "num_generations", "parts", "num_iterations"):
        if saved[key] != layout[key]:
            raise InputError(
                f"{folder} was saved with {key} {saved[key]}, and this run has {layout[key]}. Keep the global batch: "
                "`per_device_train_batch_size` x `gradient_accumulation_steps` x processes."
            )
    sharded = max(saved["zero_stage"], layout["zero_stage"]) >= 0
    if sharded and any(saved[key] != layout[key] for key in ("processes", "zero_stage")):
        how = f"under ZeRO-{saved['zero_stage']}" if saved["zero_stage"] >= 0 else "without DeepSpeed"
        raise InputError(
            f"{folder} was saved on {counted(saved['processes'], 'process')} {how}, and its optimizer state fits only "
            "that layout. Launch it that way again. Or convert it to a new run, with a fresh optimizer and these "
            f"weights as the reference: it holds whole weights, so pass `--model_name_or_path {folder}` and a new "
            "`--output_dir`."
        )
    if is_outdated(saved):
        logger.warning("An earlier rlkit wrote %s. Training goes on under the formulas of this one.", folder)


def missed_corrections(folder: Path, settings: dict[str, Any], data: dict[str, Any]) -> list[str]:
    """Those that a run with these settings and data facts went without, if an earlier rlkit saved this checkpoint."""
    return corrections_for(settings, data) if is_outdated(manifest(folder) or {}) else []


def origin(folder: Path) -> dict[str, Any]:
    """For the run.json of a run that begins at another folder's checkpoint."""
    return {"step": step_of(folder), "fingerprint": digest(folder / MANIFEST)}


def step_of(folder: Path) -> int:
    return json.loads((folder / "trainer_state.json").read_text())["global_step"]
