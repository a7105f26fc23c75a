"""Hand a recipe to another process: its settings in a file, and its credentials in the environment."""

import os
from pathlib import Path

from rlkit.common import yaml_file
from rlkit.common.secrets import reveal, without_secrets
from rlkit.common.yaml_file import Layer
from rlkit.recipe.recipe import Recipe
from rlkit.store.atomic import write_text

VARIABLE = "RLKIT_SECRETS"


def hand_over(recipe: Recipe, path: Path) -> dict[str, str]:
    """Write the file, and return the environment variables that go with it."""
    write_text(path, yaml_file.dump(without_secrets(recipe.given)))
    secrets = {key: real for key, value in recipe.given.items() if (real := reveal(value)) is not value}
    return {VARIABLE: yaml_file.dump(secrets | {"env": {name: os.environ[name] for name in recipe.environment}})}


def secrets_from_sweep() -> Layer:
    entries = yaml_file.parse(os.environ.pop(VARIABLE, "{}"), "the sweep", numbered=False).children
    assert isinstance(entries, dict)
    return entries
