"""Read a recipe file, which may be one that a run has saved."""

from pathlib import Path

from rlkit.common.yaml_file import Layer, layer_of, read_mapping
from rlkit.store.migrations import with_later_keys
from rlkit.store.run_folder import RunFolder


def read_recipe(path: Path) -> Layer:
    """The recipe that a run has saved follows its project to a new place, and keeps the defaults that it had."""
    layer = read_mapping(path)
    if path.name == "recipe.yaml" and path.with_name("run.json").exists():
        folder, saved = RunFolder(path.parent), {key: entry.value for key, entry in layer.items()}
        record = folder.record()
        today = with_later_keys(saved) | folder.relocated(saved) | (record.old_defaults() if record.is_old else {})
        changed = {key: value for key, value in today.items() if key not in saved or saved[key] != value}
        layer |= layer_of(changed, str(path)) if changed else {}
    return layer
