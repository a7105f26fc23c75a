"""The uses of private names of TRL and its Trainer. `tests/trainers/test_trl_options.py` pins them."""

import copy
import math
import reprlib
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import transformers
import trl
from torch import Tensor, nn
from torch.utils.data import DataLoader
from trl.trainer.utils import redact_secrets

from rlkit.errors import InputError, MisalignedRollout
from rlkit.policy.choosing import Key, Sample
from rlkit.trainers import checkpoints
from rlkit.trainers.config import GRPOConfig
from rlkit.trainers.guards import check_engine_stepped, guard_gradients
from rlkit.trainers.launch import zero_stage
from rlkit.trainers.loading import load_options
from rlkit.trainers.privacy import without_secrets
from rlkit.trainers.rollout import Row, ending
from rlkit.trainers.sampler import Sampler


@dataclass
class _Request:
    """What rlkit's sampler needs and gives, and TRL's `_generate` has no place for."""

    keys: Sequence[Key]
    samples: list[Sample] | None = None


class TRLBase(trl.GRPOTrainer, ABC):
    """TRL's trainer, with its hooks opened up for `GRPOTrainer`."""

    args: GRPOConfig
    sampler: Sampler
    control: transformers.TrainerControl
    eos_token_ids: list[int]
    num_generations: int
    num_generations_eval: int
    _metrics: dict[str, dict[str, list[float]]]

    @staticmethod
    @contextmanager
    def constructing(args: GRPOConfig, own_reference: bool, loaded: bool) -> Iterator[None]:
        """Hide from TRL's constructor the settings that rlkit has already acted on."""
        saved = args.beta, args.reward_weights, args.model_init_kwargs
        args.beta, args.reward_weights = 0.0 if own_reference else args.beta, None
        args.model_init_kwargs = None if loaded else load_options(args)
        try:
            yield
        finally:
            args.beta, args.reward_weights, args.model_init_kwargs = saved

    @property
    def text_tokenizer(self) -> transformers.PreTrainedTokenizerBase:
        return self._tokenizer

    # Sampling

    def generate_rows(
        self, prompts: list[Any], positions: Sequence[int], keys: Sequence[Key], group_size: int
    ) -> list[Row]:
        """Complete prompts with vLLM, a `rollout_func` or rlkit's sampler.

        Every process must pass equally many prompts.
        """
        self._request = request = _Request(keys)
        with self._scratch_metrics(group_size):
            prompt_ids, ids, masks, completions, logps, _, extras, *_ = self._generate(prompts)
        lists = [value for value in (prompt_ids, ids, masks, logps, *extras.values()) if isinstance(value, list)]
        if any(len(value) != len(prompts) for value in lists):
            raise InputError(f"`rollout_func` got {len(prompts)} prompts, and each list that it returns needs as many.")

        rows = []
        for index, tokens in enumerate(ids):
            tokens, own = [int(token) for token in tokens], masks[index] if masks else [1] * len(tokens)
            sampled = logps[index] if logps and logps[index] is not None and len(logps[index]) else None
            if len(own) != len(tokens) or (sampled is not None and len(sampled) != len(tokens)):
                raise MisalignedRollout(
                    f"`rollout_func`, row {index}: `logprobs` and `env_mask` need one entry per token."
                )
            end = ending(tokens, own, self.eos_token_ids)
            masked = end is None and self.args.mask_truncated_completions
            row = Row(
                position=positions[index],
                prompt=prompts[index],
                completion=completions[index],
                prompt_ids=[int(token) for token in prompt_ids[index]],
                completion_ids=tokens[:end],
                live=[bool(flag) and not masked for flag in own[:end]],
                stopped=end is not None,
                sampled=None if sampled is None else [math.nan if p is None else float(p) for p in sampled[:end]],
                own_logp=request.samples[index].logp if request.samples else None,
                fields={name: v[index] if isinstance(v, list) else v for name, v in extras.items()},
                entropy=request.samples[index].entropy if request.samples else None,
            )
            rows.append(row)
        return rows

    @contextmanager
    def _scratch_metrics(self, group_size: int) -> Iterator[None]:
        """TRL would count each refill round as a rollout of its own, and the rows that only even out the processes."""
        saved = self._metrics, self.state.num_input_tokens_seen, self.num_generations, self.num_generations_eval
        self._metrics = {mode: defaultdict(list) for mode in saved[0]}
        self.num_generations = self.num_generations_eval = group_size
        try:
            yield
        finally:
            self._metrics, self.state.num_input_tokens_seen, self.num_generations, self.num_generations_eval = saved

    def weights_changed(self) -> None:
        """TRL sends vLLM the weights when the step changes. Call this if they change within one."""
        self._last_loaded_step = -1

    def _tokenize_prompts(self, prompts: list[Any]) -> tuple[list[list[int]], None, dict]:
        ids, images, _ = super()._tokenize_prompts(prompts)
        if images:
            raise InputError("Prompts with images are not supported. Give text prompts.")
        start = self._tokenizer.bos_token_id
        # Text that went through a chat template already has the start token that the tokenizer adds.
        doubled = [isinstance(prompt, str) and row[:2] == [start] * 2 for prompt, row in zip(prompts, ids, strict=True)]
        return [row[1:] if twice else row for row, twice in zip(ids, doubled, strict=True)], None, {}

    def _generate_single_turn(self, prompt_ids: list[list[int]], *args: Any, **kwargs: Any) -> tuple[Any, Any, Any]:
        request = self._request
        context = getattr(self.model.config.get_text_config(), "max_position_embeddings", None) or math.inf
        for ids in prompt_ids:
            if not 0 < len(ids) <= context - self.args.max_completion_length:
                raise InputError(
                    f"The prompt {reprlib.repr(self._tokenizer.decode(ids))} has {len(ids)} tokens. A prompt needs "
                    f"one at least, and room for `max_completion_length` more in the model's {context}."
                )
        if self.use_vllm and None not in request.keys:
            return super()._generate_single_turn(prompt_ids, *args, **kwargs)
        request.samples = self.sampler.sample(self.model_wrapped, prompt_ids, request.keys)
        logps = [sample.logp for sample in request.samples] if self.args.rollout_dtype else None
        return [sample.ids for sample in request.samples], logps, None

    # The optimizer loop

    def get_train_dataloader(self) -> DataLoader:
        """Empty items, one per micro-batch of an epoch. The prompts come from the trainer's own stream."""
        args = self.args
        if hasattr(self.train_dataset, "__len__"):
            steps = len(self.train_dataset) // args.prompts_per_rollout * args.updates_per_rollout
        else:
            steps = args.max_steps
        ticks: Any = range(steps * args.gradient_accumulation_steps)
        # With a generator of its own, starting an epoch leaves the global random state alone.
        return DataLoader(ticks, collate_fn=lambda _: {}, generator=torch.Generator())

    def _prepare_inputs(self, inputs: Any) -> Any:
        return inputs

    def backward_step(self, model: nn.Module, inputs: dict[str, Any]) -> Tensor:
        """Run `compute_loss` and the backward pass, without TRL's rollout buffer."""
        loss = transformers.Trainer.training_step(self, model, inputs)
        if self.is_deepspeed_enabled and self.accelerator.sync_gradients and not self.args.fp16:
            check_engine_stepped(model, "policy")
        return loss

    def _prepare_for_training(self, max_steps: int, *args: Any, **kwargs: Any) -> Any:
        prepared = super()._prepare_for_training(max_steps, *args, **kwargs)
        self.state.compute_steps(self.args, max_steps)  # a checkpoint brings its own intervals
        if not self.args.fp16:  # there the loss scaler overflows on purpose, and skips the step itself
            guard_gradients(self.optimizer, "policy")
        return prepared

    def is_done(self) -> bool:
        return self.state.global_step >= self.state.max_steps

    def _run_epoch(self, *args: Any, **kwargs: Any) -> None:
        if self.is_done():  # resumed from the last step's checkpoint, where transformers would take one step more
            self.control.should_training_stop = True
        else:
            super()._run_epoch(*args, **kwargs)

    # Logging

    def record(self, metrics: dict[str, float], totals: dict[str, float]) -> None:
        """Queue values for the next log, which shows the mean of `metrics` and the latest of `totals`."""
        for name, value in metrics.items():
            self._metrics["train"][name].append(value)
        self._metrics["train"].update({name: [value] for name, value in totals.items()})

    def record_completions(self, rows: Sequence[Row]) -> None:
        """Fill the table that TRL's `log_completions` prints and stores."""
        extra = {column for row in rows for column in row.extra}
        self._logs.update(
            prompt=redact_secrets([row.prompt for row in rows]),
            completion=redact_secrets([row.completion for row in rows]),
            rewards={name: [row.scores[name] for row in rows] for name in rows[0].scores},
            advantages=[row.advantage or 0.0 for row in rows],
            extra={column: redact_secrets([row.extra.get(column) for row in rows]) for column in sorted(extra)},
        )

    def log_evaluation(self, metrics: dict[str, float]) -> None:
        transformers.Trainer.log(self, dict(metrics))
        self.control = self.callback_handler.on_evaluate(self.args, self.state, self.control, metrics)

    # Checkpoints

    @abstractmethod
    def save_progress(self, folder: Path) -> None:
        """Add to a checkpoint what transformers does not know of. Every process calls this."""

    @abstractmethod
    def load_progress(self, folder: Path) -> None:
        """Read back what `save_progress` wrote."""

    def layout(self) -> dict[str, int]:
        """What a checkpoint and the run that resumes it must agree on, and what may differ."""
        args = self.args
        return {
            "processes": args.world_size,
            "zero_stage": zero_stage(args) if self.is_deepspeed_enabled else -1,
            "generation_batch_size": args.generation_batch_size,
            "num_generations": args.num_generations,
            "parts": args.parts,
            "num_iterations": args.num_iterations,
        }

    def save_checkpoint(self) -> None:
        """Save now. Every process must call this, between optimizer steps."""
        self._save_checkpoint(self.model_wrapped, None)

    def _save_checkpoint(self, model: nn.Module, trial: Any) -> None:
        run, args = Path(self._get_output_dir(trial)), self.args
        folder = run / f"checkpoint-{self.state.global_step}"
        if args.should_save:
            checkpoints.clear(folder)
        self.accelerator.wait_for_everyone()
        # transformers would delete older checkpoints before this one is complete.
        limit, args.save_total_limit = args.save_total_limit, None
        try:
            super()._save_checkpoint(model, trial)
        finally:
            args.save_total_limit = limit
        self.save_progress(folder)
        self.accelerator.wait_for_everyone()
        if args.should_save:
            checkpoints.seal(folder, self.layout())
            checkpoints.prune(run, limit, self.state.best_model_checkpoint)
        self.accelerator.wait_for_everyone()

    def _load_optimizer_and_scheduler(self, checkpoint: str | None) -> None:
        super()._load_optimizer_and_scheduler(checkpoint)
        if checkpoint is None:
            return
        schedule = self.lr_scheduler
        if isinstance(schedule, torch.optim.lr_scheduler.LambdaLR):
            # The saved rate is that of the old `max_steps`, which may have been raised.
            schedule._last_lr = [
                base * factor(schedule.last_epoch)
                for base, factor in zip(schedule.base_lrs, schedule.lr_lambdas, strict=True)
            ]
            for group, rate in zip(schedule.optimizer.param_groups, schedule._last_lr, strict=True):
                group["lr"] = rate
        self.load_progress(Path(checkpoint))

    def _save(self, output_dir: str | None = None, state_dict: dict | None = None) -> None:
        # transformers pickles the arguments beside the weights.
        args, self.args = self.args, copy.copy(self.args)
        self.args.__dict__.update(without_secrets(vars(args)), hub_token=None)
        try:
            super()._save(output_dir, state_dict)
        finally:
            self.args = args
