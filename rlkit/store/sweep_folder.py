"""A sweep's folder: sweep.json, which holds its design, and a folder for each run."""

import hashlib
import re
from collections.abc import Collection, Iterable
from pathlib import Path
from typing import Any

from rlkit.common.errors import InputError
from rlkit.store.atomic import read_json, to_json
from rlkit.store.ledger import Ledger
from rlkit.store.run_folder import RunFolder
from rlkit.store.versions import is_outdated, refuse_newer, stamped

MANIFEST = "sweep.json"
_REPORTS = re.compile(r"figures|summary\.(md|tex)|.*\.(json|csv|html)")


def folder_names(names: Iterable[str], present: Collection[str]) -> dict[str, str]:
    """A folder for each arm or trial. `present` names what is there already, and a name keeps the folder that it has.

    A name that is unsafe, or that only its case tells from another, gets a hash. So did every name with a capital in
    rlkit 0.2.0 and before.
    """
    folders, taken = {}, {name.lower() for name in present}
    for name in names:
        safe = re.sub(r"[^a-z0-9_=,.+-]", "_", name.lower()).lstrip(".-")[:100]
        hashed = f"{safe}-{hashlib.sha256(name.encode()).hexdigest()[:6]}"
        is_plain = name.isascii() and safe == name.lower() and not _REPORTS.fullmatch(safe)
        is_free = name in present or safe not in taken
        folders[name] = name if is_plain and is_free and hashed not in present else hashed
        taken.add(folders[name].lower())
    return folders


def run_path(cell: Path, seed: int) -> Path:
    """`cell` is the folder of an arm or of a trial."""
    return cell / f"seed-{seed}"


def trial_folder(arm: str, trial: str) -> str:
    return f"{arm}/tuning/{trial}"


def has_begun(run: Path) -> bool:
    """A run that was discarded leaves its folder behind."""
    return RunFolder(run).facts_file.is_file()


def read_manifest(sweep: Path) -> dict[str, Any]:
    """sweep.json, in the newest format."""
    manifest = read_json(sweep / MANIFEST)
    if not {"format_version", "arms", "seeds"} <= manifest.keys():
        raise InputError(f"{sweep / MANIFEST} is damaged, or not a sweep's. Run the sweep again to rewrite it.")
    refuse_newer(manifest, sweep)
    return _migrated(manifest) if is_outdated(manifest) else manifest


def write_manifest(sweep: Path, design: dict[str, Any]) -> None:
    Ledger(sweep).write_text(MANIFEST, to_json(stamped(design), indent=2) + "\n")


def _migrated(manifest: dict[str, Any]) -> dict[str, Any]:
    """A sweep of rlkit 0.1.0 tuned nothing, and gave its verdicts once, after all its seeds."""
    tuning: dict[str, Any] = {"tune": {}, "tuning_seeds": [], "trials": []}
    stopping = {"added_seeds": [], "looks": [len(manifest["seeds"])], "margin": None, "changes": []}
    return stamped(tuning | stopping | manifest)
