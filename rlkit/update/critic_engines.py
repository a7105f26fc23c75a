"""Optimise the critic beside the policy: replicated on every process, or sharded by a DeepSpeed engine of its own."""

from copy import deepcopy
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from rlkit.policy.policy import Policy
from rlkit.policy.precision import masters, record_float32, seeding_masters
from rlkit.policy.shards import gathered
from rlkit.update.guards import check_engine_stepped, guard_gradients


class Replicated:
    """Every process holds the whole critic, and they add up their gradients."""

    def __init__(self, critic: nn.Module, optimizer: Any, policy: Policy, max_norm: float) -> None:
        self.model, self.optimizer, self.world, self.max_norm = critic, optimizer, policy.world, max_norm
        self.trainable = {name: p for name, p in critic.named_parameters() if p.requires_grad}
        guard_gradients(optimizer, "critic")
        for parameter in self.trainable.values():
            self.world.copy_from_main(parameter.data)

    def backward(self, loss: Tensor, last: bool) -> None:
        """`loss` is this process's share of the step. After the step's last one, the optimizer steps."""
        loss.backward()
        if not last:
            return
        for parameter in self.trainable.values():
            if parameter.grad is None:
                parameter.grad = torch.zeros_like(parameter)
            self.world.add_up(parameter.grad)
        if self.max_norm > 0:
            nn.utils.clip_grad_norm_(self.trainable.values(), self.max_norm)
        self.optimizer.step()
        self.optimizer.zero_grad()

    def save(self, folder: Path) -> None:
        if self.world.is_main:
            weights = {name: parameter.detach() for name, parameter in self.trainable.items()}
            torch.save({"weights": weights, "optimizer": self.optimizer.state_dict()}, folder / "critic_state.pt")

    def load(self, folder: Path) -> None:
        state = torch.load(folder / "critic_state.pt", map_location="cpu", weights_only=True)
        for name, parameter in self.trainable.items():
            parameter.data.copy_(state["weights"][name])
        self.optimizer.load_state_dict(state["optimizer"])


class Sharded:
    """The critic under the policy's ZeRO settings."""

    def __init__(self, critic: nn.Module, optimizer: Any, policy: Policy, max_norm: float) -> None:
        import deepspeed

        config = deepcopy(policy.accelerator.state.deepspeed_plugin.deepspeed_config)
        config = {key: value for key, value in config.items() if key not in ("optimizer", "scheduler")}
        config.update(gradient_clipping=max_norm, zero_allow_untested_optimizer=True, zero_force_ds_cpu_optimizer=False)
        self.world, self.optimizer = policy.world, optimizer
        guard_gradients(optimizer, "critic")
        with seeding_masters(critic, policy.accelerator.mixed_precision):
            self.model, *_ = deepspeed.initialize(model=critic, optimizer=optimizer, config=config)

    def backward(self, loss: Tensor, last: bool) -> None:
        self.model.set_gradient_accumulation_boundary(last)
        self.model.backward(loss * self.world.size, scale_wrt_gas=False)
        if last:
            self.model.step()
            check_engine_stepped(self.model, "critic")

    def save(self, folder: Path) -> None:
        self.model.save_checkpoint(folder / "critic_state", exclude_frozen_parameters=True)

    def load(self, folder: Path) -> None:
        self.model.load_checkpoint(folder / "critic_state", load_module_strict=False)


def export(critic: Any, run: Path, writes: bool, has_engine: bool) -> None:
    """Save the critic whole in `run`/critic, for plain transformers or PEFT to load. Every process must call this."""
    exact = masters(critic, writes) if has_engine else {}
    with gathered(critic):
        if writes:
            state = {name: exact[name] if name in exact else value.clone() for name, value in _weights(critic).items()}
            critic.save_pretrained(run / "critic", state_dict=state)
    if exact:
        record_float32(critic, run / "critic")


def _weights(critic: nn.Module) -> dict[str, Tensor]:
    adapter = hasattr(critic, "peft_config")
    frozen = {name for name, parameter in critic.named_parameters() if adapter and not parameter.requires_grad}
    return {name: value for name, value in critic.state_dict().items() if name not in frozen or ".lora_" in name}
