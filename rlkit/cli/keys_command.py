"""`rlkit keys`, and the page docs/keys.md, which `make docs` writes from the same descriptions."""

from argparse import Namespace
from collections import defaultdict
from dataclasses import MISSING, Field, fields, is_dataclass

from rlkit.common.declarations import Description
from rlkit.common.errors import InputError, nearest
from rlkit.common.terminal import say, show_table
from rlkit.config.grpo import GRPOConfig
from rlkit.config.refusals import REFUSED
from rlkit.config.validation import CHOICES
from rlkit.recipe.key_types import FIELDS, SECTIONS
from rlkit.recipe.spellings import NO_EFFECT, RENAMED, VARIABLES

HEADER = ["key", "default", "meaning"]
PAGE = """# Keys

These are the keys that rlkit adds to TRL's, or changes. [Recipes](recipes.md#trls-keys) has the most used of TRL's own.
`rlkit keys` prints this page, and `rlkit keys WORD` finds any key by its name, also TRL's.

<!-- `make docs` writes this page from the descriptions in the source. -->
"""
# TRL's keys whose own default or description does not hold in a recipe.
CHANGED = {
    "bf16": ("", "Mixed precision. By default it is on where a GPU has it."),
    "dtype": (
        "",
        "What the frozen weights under an adapter are loaded in. Weights that train are kept in float32. The default "
        "is `bfloat16` with LoRA and `bf16`, and else `float32`.",
    ),
    "activation_checkpointing": ("false", "Save memory by computing the activations again in the backward pass."),
    "logging_steps": ("1", "The optimizer steps between two logs."),
    "output_dir": ("", "The run's folder. The default is `outputs/` and the recipe's name."),
    "pad_to_multiple_of": ("auto", "Pad each micro-batch to a multiple of this many tokens. `auto` pads nothing."),
}


def run(options: Namespace) -> int:
    if options.word is None:
        for topic, rows in _by_topic().items():
            say(f"\n{topic}", "bold")
            show_table(HEADER, rows)
        say("\nTRL's keys work too. `rlkit keys WORD` finds any key by its name.")
        return 0
    rows = [row for name, row in _every_key().items() if options.word.lower().replace("-", "_") in name]
    if not rows:
        raise InputError(f"No key has `{options.word}` in its name.{nearest(options.word, FIELDS)}")
    show_table(HEADER, rows)
    return 0


def page() -> str:
    lines = [PAGE.rstrip()]
    for topic, rows in _by_topic().items():
        lines += ["", f"## {topic}", "", f"| {' | '.join(HEADER)} |", "|---|---|---|"]
        lines += [f"| `{key}` | {default and f'`{default}`'} | {meaning} |" for key, default, meaning in rows]
    return "\n".join(lines) + "\n"


def _every_key() -> dict[str, list[str]]:
    """A row for each word that a recipe may hold as a key."""
    own = FIELDS | {field.name: field for field in fields(GRPOConfig) if field.init}  # PPO's `algorithm` is no default
    return (
        {name: _row(field) for name, field in own.items()}
        | {name: [name, *row] for name, row in CHANGED.items()}
        | {name: [name, "", f"Read as `{key}`."] for name, key in RENAMED.items()}
        | {name: [name, "", f"Sets the variable {variable}."] for name, variable in VARIABLES.items()}
        | {name: [name, "", f"Has no effect: {reason}."] for name, reason in NO_EFFECT.items()}
    )


def _by_topic() -> dict[str, list[list[str]]]:
    topics, topic = defaultdict(list), ""
    for owner in dict.fromkeys(owner for section in SECTIONS for owner in reversed(section.__mro__)):
        declared = list(vars(owner).get("__annotations__", ()))
        own = [field for field in fields(owner) if field.name in declared] if is_dataclass(owner) else []
        for field in sorted(own, key=lambda field: declared.index(field.name)):
            if isinstance(text := field.metadata.get("help"), Description):
                topic = text.topic or topic
                topics[topic].append(_row(field))
    return topics


def _row(field: Field) -> list[str]:
    if field.name in REFUSED:
        return [field.name, "", f"Not supported: {REFUSED[field.name]}."]
    default = getattr(field.default, "value", field.default)
    shown = str(default).lower() if isinstance(default, bool) else repr(default).strip("'")
    choices = f" Values: `{'`, `'.join(CHOICES[field.name])}`." if field.name in CHOICES else ""
    meaning = field.metadata.get("help", "").replace("%%", "%")  # as argparse reads it
    return [field.name, "" if default in (None, MISSING) else shown, meaning + choices]
