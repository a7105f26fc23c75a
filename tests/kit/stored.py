"""The checkpoints in tests/store/inside_a_rollout, and the runs that they come from.

A released rlkit wrote each format's: never regenerate them. All stopped after the first of a rollout's four updates.
"""

from transformers import AutoModelForCausalLM

from tests.kit import oracle
from tests.kit.commands import ROOT
from tests.kit.models import relative_error, weights
from tests.kit.oracle import Spec
from tests.kit.scripted import Script

FOLDER = ROOT / "tests" / "store" / "inside_a_rollout"
FORMAT_1 = ROOT / "tests" / "store" / "format_1"  # a project with a stopped run of rlkit 0.1.0
MODEL = str(FORMAT_1 / "model")
SCRIPT = {"unscored": True, "env_mask": True, "logprobs": True}
SETTINGS = {"zero_variance": "drop", "beta": 0.1, "steps_per_generation": 4, "num_iterations": 2, "max_steps": 6}
SPEC = Spec(zero_variance="drop", beta=0.1, prompts=8, parts=2, passes=2, steps=6)


def error_of(trained):
    """The distance from an uninterrupted float64 run."""
    start = AutoModelForCausalLM.from_pretrained(MODEL)
    return relative_error(weights(trained), weights(oracle.train(SPEC, Script(**SCRIPT), start)[0]), weights(start))
