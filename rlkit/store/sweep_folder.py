"""A sweep's folder: sweep.json, which holds its design, and a folder for each run."""

from pathlib import Path
from typing import Any

from rlkit.common.errors import InputError
from rlkit.store.atomic import read_json, to_json
from rlkit.store.ledger import Ledger
from rlkit.store.versions import is_outdated, refuse_newer, stamped

MANIFEST = "sweep.json"


def run_path(sweep: Path, arm_folder: str, seed: int) -> Path:
    return sweep / arm_folder / f"seed-{seed}"


def trial_folder(arm: str, trial: str) -> str:
    return f"{arm}/tuning/{trial}"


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
