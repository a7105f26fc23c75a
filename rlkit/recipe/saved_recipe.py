"""Read a recipe file, which may be one that a run has saved."""

from pathlib import Path

from rlkit.common.yaml_file import Layer, layer_of, read_mapping
from rlkit.data.survey import survey
from rlkit.store.run_folder import RunFolder, is_runs_recipe, recipe_outside_its_run


def read_recipe(path: Path) -> Layer:
    """A run's own recipe follows its project to a new place, and keeps the defaults that the run had."""
    layer = read_mapping(path)
    saved = {key: entry.value for key, entry in layer.items()}
    if is_runs_recipe(path):
        today = RunFolder(path.parent).repeatable_recipe(saved, survey)
    else:
        today = recipe_outside_its_run(path, saved)
    kept = {key: entry for key, entry in layer.items() if key in today}  # with their line numbers, for messages
    changed = {key: value for key, value in today.items() if key not in saved or saved[key] != value}
    return kept | layer_of(changed, str(path)) if changed else kept
