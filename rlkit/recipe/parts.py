"""The optional parts of a run, such as an adapter or a critic, whose keys do nothing until one key turns them on."""

from collections.abc import Container, Mapping, Sequence
from dataclasses import dataclass, fields
from typing import Any

from rlkit.common.errors import InputError
from rlkit.common.yaml_file import Layer
from rlkit.config.grpo import GRPOConfig
from rlkit.config.ppo import PPOConfig
from rlkit.recipe.key_types import FIELDS


@dataclass(frozen=True)
class Part:
    name: str
    keys: frozenset[str]
    switch: str
    on: bool | str
    off: bool | None

    def is_on(self, values: Mapping[str, Any]) -> bool:
        by_advantage = self is CRITIC and not values.get("algorithm") and values.get("advantage") == "gae"
        return values.get(self.switch) == self.on or by_advantage

    def setting(self, value: bool | str | None) -> str:
        return f"`{self.switch}: {'null' if value is None else str(value).lower()}`"


_LORA_KEYS = {"use_rslora", "use_dora", *(key for key in FIELDS if key.startswith("lora_"))}
_CRITIC_KEYS = {"value_model", *(f.name for f in fields(PPOConfig))} - {f.name for f in fields(GRPOConfig)}
_4BIT_KEYS = {"use_bnb_nested_quant", *(key for key in FIELDS if key.startswith("bnb_4bit_"))}
ADAPTER = Part("adapter", frozenset(_LORA_KEYS), "use_peft", True, False)
CRITIC = Part("critic", frozenset(_CRITIC_KEYS), "algorithm", "ppo", None)
PARTS = (ADAPTER, CRITIC, Part("4-bit model", frozenset(_4BIT_KEYS), "load_in_4bit", True, False))


def idle_keys(part: Part, values: Mapping[str, Any]) -> list[str]:
    """The keys that ask for something of a part that is off."""
    return [] if part.is_on(values) else [key for key, value in values.items() if key in part.keys and value]


def require_choice(part: Part, idle: Sequence[str], layers: Sequence[Layer], chosen: Container[str]) -> None:
    """Idle keys pass only where the user has turned their part off: in the same file, or over it."""
    for layer in reversed(layers):
        if part.switch in layer or part.switch in chosen:
            return
        if named := [key for key in idle if key in layer]:
            raise InputError(
                f"{layer[named[0]].place}: {', '.join(f'`{key}`' for key in named)} would do nothing, since this run "
                f"has no {part.name}. Set {part.setting(part.on)}. To go without one, leave that out, or set "
                f"{part.setting(part.off)} beside it."
            )
