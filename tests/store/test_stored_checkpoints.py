"""Checkpoints of every format go on from the middle of a rollout."""

import shutil

import pytest
import torch

import rlkit
from rlkit.store import checkpoints
from rlkit.store.versions import FORMAT_VERSION
from tests.kit import stored
from tests.kit.exactness import TOLERANCE
from tests.kit.scripted import Script, make_trainer


@pytest.mark.parametrize("layout", [(6, 2), (1, 12)], ids=str)
@pytest.mark.parametrize("version", range(1, FORMAT_VERSION + 1))
def test_a_stored_checkpoint_ends_as_an_uninterrupted_run(tmp_path, version, layout):
    checkpoint = shutil.copytree(stored.FOLDER / f"format_{version}", tmp_path / "checkpoint-1")
    assert checkpoints.manifest(checkpoint)["format_version"] == version
    size, steps = layout
    sizes = {
        "per_device_train_batch_size": size,
        "gradient_accumulation_steps": steps,
        "steps_per_generation": 2 * steps,
    }
    trainer = make_trainer(tmp_path, stored.MODEL, Script(**stored.SCRIPT), **stored.SETTINGS | sizes)
    trainer.train(checkpoint)
    assert stored.error_of(trainer.model) < TOLERANCE


def test_the_pickled_arguments_of_format_1_load():
    files = ("format_1/training_args.bin", "format_1_ppo_args.bin")
    grpo, ppo = (torch.load(stored.FOLDER / name, weights_only=False) for name in files)
    assert (type(grpo), grpo.zero_variance) == (rlkit.GRPOConfig, "drop")
    assert (type(ppo), ppo.vf_coef) == (rlkit.PPOConfig, 0.25)
