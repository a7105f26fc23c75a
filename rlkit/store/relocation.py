"""Find a run's files again after its project has been moved or copied."""

import os
from pathlib import Path
from typing import Any

# A run is read without torch, and so without the keys' declarations. A test holds these lists equal to them.
MODEL_KEYS = ("model_name_or_path", "reward_model_name_or_path", "value_model", "ref_model_name_or_path")
# The first two may name models as well, and the last two something built in.
CODE_KEYS = ("reward_funcs", "step_reward_funcs", "rollout_func", "environment", "tools", "advantage", "surrogate")
PATH_KEYS = (*MODEL_KEYS, "dataset_name", "eval_dataset_name", *CODE_KEYS)


def split_function(name: str) -> tuple[str, str]:
    """`a.py:f` gives `a.py` and `:f`."""
    file, colon, function = name.rpartition(":") if ".py:" in name else (name, "", "")
    return file, colon + function


def relocated(value: Any, run: Path, was: str | None) -> Any:
    """A path or paths of a saved recipe, now that the run which was in the folder `was` is in `run`.

    A file that stands in the same place relative to the run is preferred to the one at the old path.
    """
    if isinstance(value, list):
        return [relocated(item, run, was) for item in value]
    if not isinstance(value, str) or not os.path.isabs(value):
        return value
    (file, function), here = split_function(value), Path(os.path.abspath(run))
    if was:
        places = [os.path.normpath(here / os.path.relpath(file, was))]
    elif os.path.exists(file):
        return value
    else:  # format 1 does not say where the run was, so the longest end of the path is sought above it
        parts = Path(file).parts
        places = [str(above.joinpath(*parts[cut:])) for cut in range(1, len(parts)) for above in (here, *here.parents)]
    return next((place + function for place in places if os.path.exists(place)), value)
