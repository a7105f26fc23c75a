"""What leaves the machine names no local path."""

from pathlib import Path

import pytest

from rlkit.store.public import public_checkpoint, public_settings
from tests.kit.commands import largest_difference, rlkit, write_recipe
from tests.kit.models import save_tiny


def test_a_path_is_known_also_before_its_file_exists(tmp_path):
    given = {"advantage_kwargs": {"log": str(tmp_path / "later" / "log.txt")}, "system_prompt": "/no_think"}
    assert public_settings(given) == {"advantage_kwargs": {"log": "log.txt"}, "system_prompt": "/no_think"}


@pytest.mark.parametrize("settings", [{"algorithm": "ppo"}, {"load_best_model_at_end": True, "eval_steps": 1}])
def test_a_public_checkpoint_has_no_path_and_resumes_as_the_original(tmp_path, settings):
    project = tmp_path / "private project with a long name that yaml breaks at a space"
    settings = settings | {"use_peft": True, "max_steps": 2, "save_steps": 1, "num_iterations": 2}
    recipe = write_recipe(project, save_tiny(project / "base"), **settings)
    assert rlkit("train", recipe) == 0
    source, copy = project / "run" / "checkpoint-1", tmp_path / "last-checkpoint"
    copy.mkdir()
    for name, content in public_checkpoint(source, [path.name for path in source.iterdir()]).items():
        (copy / name).write_bytes(content.read_bytes() if isinstance(content, Path) else content)
    assert [path.name for path in copy.iterdir() if str(tmp_path).encode() in path.read_bytes()] == []
    assert rlkit("train", recipe, "--output_dir", tmp_path / "again", "--resume_from_checkpoint", copy) == 0
    assert not (tmp_path / "again" / "checkpoint-1").exists()
    assert largest_difference(tmp_path / "again" / "checkpoint-2", project / "run" / "checkpoint-2") == 0
