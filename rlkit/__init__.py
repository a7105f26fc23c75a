"""Reinforcement learning for small language models, on Hugging Face TRL."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from rlkit.config.grpo import GRPOConfig
    from rlkit.config.ppo import PPOConfig
    from rlkit.rollouts.environments import TextEnvironment
    from rlkit.trainers.grpo_trainer import GRPOTrainer
    from rlkit.trainers.ppo_trainer import PPOTrainer

__all__ = ["GRPOConfig", "GRPOTrainer", "PPOConfig", "PPOTrainer", "TextEnvironment"]

# Loaded on first use, so that `rlkit --help` does not wait for torch.
_MODULES = {
    "GRPOConfig": "config.grpo",
    "GRPOTrainer": "trainers.grpo_trainer",
    "PPOConfig": "config.ppo",
    "PPOTrainer": "trainers.ppo_trainer",
    "TextEnvironment": "rollouts.environments",
}


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module 'rlkit' has no attribute {name!r}")
    return getattr(import_module(f"rlkit.{_MODULES[name]}"), name)
