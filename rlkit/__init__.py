"""Reinforcement learning for small language models, on Hugging Face TRL."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from rlkit.trainers.config import GRPOConfig
    from rlkit.trainers.grpo import GRPOTrainer
    from rlkit.trainers.ppo import PPOTrainer
    from rlkit.trainers.ppo_config import PPOConfig

__all__ = ["GRPOConfig", "GRPOTrainer", "PPOConfig", "PPOTrainer"]

# Loaded on first use, so that `rlkit --help` does not wait for torch.
_MODULES = {"GRPOConfig": "config", "GRPOTrainer": "grpo", "PPOConfig": "ppo_config", "PPOTrainer": "ppo"}


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module 'rlkit' has no attribute {name!r}")
    return getattr(import_module(f"rlkit.trainers.{_MODULES[name]}"), name)
