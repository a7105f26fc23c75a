"""PPO: the GRPO trainer with a critic."""

from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from rlkit.common.errors import InputError
from rlkit.common.lists import as_list
from rlkit.config.ppo import PPOConfig
from rlkit.policy.adapters import base_of
from rlkit.policy.modes import clone
from rlkit.policy.policy import suited_to
from rlkit.policy.scorer import allow_custom_forward
from rlkit.trainers.grpo_trainer import GRPOTrainer
from rlkit.trainers.overrides import Assignments
from rlkit.update import critic_engines
from rlkit.update.critic import build_critic
from rlkit.update.guards import check_loss, zero_loss
from rlkit.update.micro_batches import MicroBatch
from rlkit.update.passes import Passes


class PPOTrainer(GRPOTrainer):
    """Takes `GRPOTrainer`'s arguments, and `value_model`: a name or a sequence classifier with one label.

    Without it the critic starts from the policy. The trained critic is `trainer.value_model`.
    """

    config_class = PPOConfig
    args: PPOConfig

    def __init__(
        self,
        model: Any = None,
        reward_funcs: Any = None,
        args: PPOConfig | None = None,
        *others: Any,
        value_model: Any = None,
        **named: Any,
    ) -> None:
        model = model if model is not None else getattr(args, "sft_model_path", None)
        if model is None:
            raise InputError("There is no policy to train. Pass `model`, or set `sft_model_path`.")
        rewards = as_list(reward_funcs)
        if (path := getattr(args, "reward_model_path", None)) and path not in rewards:
            rewards = [path, *rewards]
        if isinstance(value_model, nn.Module) and any(value_model is reward for reward in rewards):
            value_model = clone(value_model)  # the reward model must stay frozen
        super().__init__(model, rewards, args, *others, **named)

        spec = self.pipeline.specs.model
        self.value_model = build_critic(value_model, self.model, spec)
        if not any(hasattr(module, "_hf_hook") for module in self.value_model.modules()):  # placed by a `device_map`
            self.value_model.to(self.args.device)
        allow_custom_forward(base_of(self.value_model))
        if self._start.given is not None:  # again, since under an adapter the critic shares the frozen weights
            self.policy.check_start(self._start.given, spec)
        # The two share their batches, so both take only the shortcuts that both can.
        self.policy = replace(self.policy, scorer=suited_to(self.value_model, "critic", self.policy.scorer, spec))
        self._refresh_pipeline()
        self._own_optimizer = self.optimizer  # None unless the user passed one
        self._assignments = Assignments(self)  # now with `value_model`
        self._engine: critic_engines.Replicated | critic_engines.Sharded | None = None

    @property
    def critic(self) -> critic_engines.Replicated | critic_engines.Sharded:
        """Made on first use, when the policy's optimizer exists and DeepSpeed's settings are complete."""
        if self._engine is None:
            kind = critic_engines.Sharded if self.is_deepspeed_enabled else critic_engines.Replicated
            self._engine = kind(self.value_model, self._value_optimizer(), self.policy, self.args.max_grad_norm)
        return self._engine

    def _value_optimizer(self) -> torch.optim.Optimizer:
        """Of the policy's kind and settings, with weight decay on the same kinds of weights."""
        if self._own_optimizer is None:
            kind, settings = self.get_optimizer_cls_and_kwargs(self.args, self.value_model)
            decay = self.args.weight_decay
        else:
            kind, settings = type(self._own_optimizer), dict(self._own_optimizer.defaults)
            decay = settings.pop("weight_decay", 0.0)
            settings.pop("decoupled_weight_decay", None)
        decayed = set(self.get_decay_parameter_names(self.value_model))
        trainable = [(name, p) for name, p in self.value_model.named_parameters() if p.requires_grad]
        groups = [
            {"params": [p for name, p in trainable if (name in decayed) == decays], "weight_decay": decay * decays}
            for decays in (True, False)
        ]
        return kind([group for group in groups if group["params"]], **settings | {"lr": self.args.value_learning_rate})

    def _schedule_factor(self) -> float:
        """Where the policy's learning rate is in its schedule."""
        schedule = self.lr_scheduler
        if isinstance(schedule, torch.optim.lr_scheduler.LambdaLR):
            return schedule.lr_lambdas[0](schedule.last_epoch)
        group = self.optimizer.param_groups[0]
        return group["lr"] / group.get("initial_lr", self.args.learning_rate)

    def _apply_changes(self, in_a_run: bool) -> None:
        super()._apply_changes(in_a_run)
        backbone = base_of(self.value_model)
        if self.args.activation_checkpointing and not backbone.is_activation_checkpointing:
            backbone.activation_checkpointing_enable({"use_reentrant": False})

    def trained_models(self) -> list[nn.Module]:
        return [self.model, self.value_model]

    def passes(self) -> Passes:
        return self.pipeline.passes(self.critic.model if self.is_deepspeed_enabled else self.value_model)

    def learn_from(self, model: nn.Module, batch: MicroBatch) -> Tensor:
        for group in self.critic.optimizer.param_groups:
            group["lr"] = self.args.value_learning_rate * self._schedule_factor()
        loss = zero_loss(self.critic.optimizer) if self.needs_no_pass(batch) else self._critic_loss(batch)
        check_loss(loss, "critic", self.state.global_step + 1)
        self.critic.backward(loss, last=self.accelerator.sync_gradients)
        if self.state.global_step < self.args.value_warmup_steps:
            return torch.zeros_like(loss)  # with no gradient at all, the policy's optimizer leaves it alone
        return super().learn_from(model, batch)

    def _critic_loss(self, batch: MicroBatch) -> Tensor:
        with self.accelerator.autocast():
            values = self.policy.scorer.values(self.critic.model, batch.packed)
        return self.pipeline.objective(self.beta).critic_loss(batch, values, self.token_metrics)

    def save_progress(self, folder: Path) -> None:
        super().save_progress(folder)
        self.critic.save(folder)

    def load_progress(self, folder: Path) -> None:
        super().load_progress(folder)
        self.critic.load(folder)

    def write_model(self, folder: Path, with_critic: bool) -> None:
        """The critic goes into the subfolder `critic`."""
        super().write_model(folder, with_critic)
        if with_critic:
            has_engine = isinstance(self._engine, critic_engines.Sharded)
            critic_engines.export(self.value_model, folder, self.args.should_save, has_engine)
