"""The formulas that were corrected after rlkit 0.2.0, and which older runs each correction would have changed."""

from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

Settings = dict[str, Any]


class Correction(NamedTuple):
    meaning: str
    applies: Callable[[Settings], Any]
    changes_scores: bool = False  # whether the same weights can get another held-out score


def _scaled_its_kl(saved: Settings) -> bool:
    """Subtracting a built-in baseline is linear, so without a scale the two formulas agree."""
    if not saved.get("beta") or saved.get("kl_placement") != "reward" or saved.get("advantage") in ("batch", "gae"):
        return False
    return saved.get("scale_rewards") != "none" or saved.get("advantage") not in ("group", "leave_one_out")


def _trained_in_16_bits(saved: Settings) -> bool:
    dtype = (saved.get("model_init_kwargs") or {}).get("dtype", saved.get("dtype"))
    trained_whole_layers = not saved.get("use_peft") or bool(saved.get("lora_modules_to_save"))
    return dtype in ("bfloat16", "float16", "auto") and trained_whole_layers


CORRECTIONS = {
    "kl_in_reward": Correction("the KL in the reward is not scaled with the reward", _scaled_its_kl),
    "refill": Correction(
        "refill passes over no prompt, and its metrics describe the first draw",
        lambda saved: saved.get("zero_variance") == "refill",
    ),
    "turns": Correction(
        "an episode's turns are read and closed as the template has them, and one that is cut off is answered",
        lambda saved: saved.get("environment") or saved.get("tools"),
        changes_scores=True,
    ),
    "tools_column": Correction(
        "the model sees the schemas in the `tools` column",
        lambda saved: "tools" in saved.get("columns", ()),
        changes_scores=True,
    ),
    "checker": Correction(
        "the `accuracy` reward pays fewer wrong answers, and scores words",
        lambda saved: "accuracy" in (saved.get("reward_funcs") or ()),
        changes_scores=True,
    ),
    "precision": Correction("weights that train are kept in float32", _trained_in_16_bits),
}


def corrections_for(saved: Settings, facts: dict[str, Any]) -> list[str]:
    """The names of those that apply to an older run with these settings and this run.json."""
    known = saved | {"columns": facts.get("column_fingerprints", {}).get("train", {})}
    return [name for name, correction in CORRECTIONS.items() if correction.applies(known)]


def in_words(names: Iterable[str]) -> str:
    return "; ".join(CORRECTIONS[name].meaning for name in names)


def changing_scores(names: Iterable[str]) -> list[str]:
    return [name for name in names if CORRECTIONS[name].changes_scores]
