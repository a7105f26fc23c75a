"""The trainer: prompts -> sample -> reward -> filter -> old and ref -> advantages -> weights -> loss."""

import logging
import math
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from rlkit.errors import InputError
from rlkit.objective.kl import adapted_beta
from rlkit.policy.adapters import base_of
from rlkit.policy.batch import Batch
from rlkit.policy.modes import train_without_dropout
from rlkit.policy.scoring import accept_routines
from rlkit.trainers import checkpoints, reference
from rlkit.trainers.arguments import check_dataset, resolve_args
from rlkit.trainers.batching import MicroBatch, micro_batches
from rlkit.trainers.config import GRPOConfig
from rlkit.trainers.credit import assign_credit, shaped_rewards
from rlkit.trainers.drawing import Drawer
from rlkit.trainers.evaluation import Evaluation, evaluate_prompts
from rlkit.trainers.filtering import Collected, collect
from rlkit.trainers.guards import check_loss
from rlkit.trainers.judging import Judge, as_list
from rlkit.trainers.loading import prepare_policy
from rlkit.trainers.loss import policy_loss
from rlkit.trainers.paths import choose_scorer
from rlkit.trainers.rollout import Rollout, Row
from rlkit.trainers.sampler import Sampler
from rlkit.trainers.stream import PromptStream
from rlkit.trainers.summaries import describe_groups, describe_rows
from rlkit.trainers.tally import Tally
from rlkit.trainers.trl_base import TRLBase

logger = logging.getLogger("rlkit")
PROGRESS_FILE = "rlkit_state.pt"


class GRPOTrainer(TRLBase):
    """Takes the arguments of `trl.GRPOTrainer`, and `step_reward_funcs` for process rewards."""

    config_class = GRPOConfig

    def __init__(
        self,
        model: Any,
        reward_funcs: Any = None,
        args: GRPOConfig | None = None,
        train_dataset: Any = None,
        eval_dataset: Any = None,
        processing_class: Any = None,
        reward_processing_classes: Any = None,
        callbacks: list[Any] | None = None,
        optimizers: tuple[Any, Any] = (None, None),
        quantization_config: Any = None,
        peft_config: Any = None,
        tools: list[Callable] | None = None,
        rollout_func: Callable | None = None,
        environment_factory: Any = None,
        *,
        step_reward_funcs: Any = None,
    ) -> None:
        args = resolve_args(self.config_class, args, model, tools=tools, environment_factory=environment_factory)
        check_dataset(train_dataset, args)
        self.judge = Judge(args, as_list(reward_funcs), as_list(reward_processing_classes), as_list(step_reward_funcs))
        model, peft_config = prepare_policy(model, args, peft_config, quantization_config)
        copied = reference.copy_if_in_memory(model, peft_config) if args.beta else None

        with self.constructing(args, own_reference=copied is not None, loaded=not isinstance(model, str)):
            super().__init__(
                model,
                [*self.judge.funcs.values(), *self.judge.step_funcs.values()],
                args,
                train_dataset,
                eval_dataset,
                processing_class,
                callbacks=callbacks,
                optimizers=optimizers,
                quantization_config=quantization_config if isinstance(model, str) else None,
                peft_config=peft_config,
                rollout_func=rollout_func,
            )
        self.beta = args.beta
        if copied is not None:
            self.ref_model = reference.place(self, copied)
        if self.ref_model is not None:
            accept_routines(getattr(self.ref_model, "module", self.ref_model))
        accept_routines(base_of(self.model))
        if self.aux_loss_enabled:
            logger.warning("The model's router loss is not applied: it would depend on the batch layout.")

        self.eos_token_ids = [id_ for id_ in self.eos_token_ids + as_list(args.stop_token_id) if id_ is not None]
        if self.use_vllm:
            self.vllm_generation.generation_kwargs["stop_token_ids"] = self.eos_token_ids
        self.scorer = choose_scorer(base_of(self.model), args)
        self.sampler = Sampler(args, self.accelerator, self.eos_token_ids, fast=self.scorer.chunk_head)
        seed = args.seed if args.data_seed is None else args.data_seed
        self.stream = PromptStream(train_dataset, bool(args.shuffle_dataset), seed)
        self._start_afresh()

    def _start_afresh(self) -> None:
        self.stream.position = self.sampled_tokens = 0
        self.rollout: Rollout | None = None
        self.collected: Collected | None = None  # what the current step drew, for callbacks to read
        self.tally = Tally()
        self._queue: list[MicroBatch | None] = []
        self._rollout_metrics: dict[str, float] = {}

    # One rollout

    def collect_groups(self) -> Collected:
        """Sample, reward and filter. If that fails, the stream is where it was."""
        drawer, start = Drawer(self, self.judge, self.tally), self.stream.position
        try:
            collected = collect(
                lambda count: drawer.draw(self.stream.take(count), self.args.num_generations),
                self.args,
                self._prompts_left(),
            )
        except Exception:
            self.stream.position = start
            raise
        judged_by = self.args.zero_variance_reward or self.judge.checker
        self._rollout_metrics = {
            **describe_rows(collected.sampled),
            **describe_groups(collected.sampled, collected.flat, judged_by),
            **drawer.logged_means(),
            "refill/rounds": collected.refill_rounds,
        }
        return collected

    def build_rollout(self, rows: Sequence[Row]) -> Rollout:
        """Give the rows that passed the filter their log-probs and advantages."""
        args, rollout = self.args, Rollout.of(rows, self.beta)
        rewards = shaped_rewards(rows, args, has_outcome=bool(self.judge.funcs))
        # Where advantages need no forward pass they come first, since a row of advantage 0 may then need none either.
        needs_pass = args.has_critic or (self.beta and args.kl_placement == "reward") or args.kl_target
        if needs_pass:
            self.score_rollout(rollout, with_old=bool(self.beta) or args.updates_per_rollout > 1)
        if rows:
            assign_credit(rollout, rows, rewards, args)
        other_terms = args.has_critic or args.entropy_coef or (self.beta and args.kl_placement == "loss")
        if args.fast_path and not other_terms:
            rollout.needed &= (rollout.advantages != 0).any(dim=1)
        if not needs_pass:
            self.score_rollout(rollout, with_old=args.updates_per_rollout > 1)

        means = rollout.advantages.sum(dim=1) / rollout.live.sum(dim=1).clamp(min=1)
        for row, mean in zip(rows, means.tolist(), strict=True):
            row.advantage = mean
        return rollout

    def score_rollout(self, rollout: Rollout, with_old: bool) -> None:
        if with_old:
            rollout.old = self.score_rows(rollout, lambda batch: self.scorer.log_probs(self.model, batch).logp)
        if self.beta:
            with reference.reference_of(self) as model:
                rollout.ref = self.score_rows(rollout, lambda batch: self.scorer.log_probs(model, batch).logp)

    def score_rows(self, rollout: Rollout, score: Callable[[Batch], Tensor]) -> Tensor:
        """A per-token value for all needed rows. Every pass is batched alike, so equal models give equal values."""
        values = torch.zeros(rollout.live.shape, device=self.args.device)
        with self.tally.timing("score"), torch.no_grad(), self.accelerator.autocast():
            for part in range(self.args.parts if rollout.needed.any() else 0):
                for micro in micro_batches(rollout, part, self.args, self.scorer.share_prompts):
                    scores = score(micro.batch).float()
                    values[micro.rows, : scores.shape[1]] = scores[: len(micro.rows)]
            return self.accelerator.reduce(values, "sum").cpu().double()

    def _next_rollout(self) -> Rollout:
        args = self.args
        self.collected = collected = self.collect_groups()
        rollout = self.build_rollout(collected.kept)
        self.record_completions(collected.sampled)
        self.sampled_tokens += sum(len(row.completion_ids) for row in collected.sampled)
        self.state.num_input_tokens_seen += sum(len(row.prompt_ids + row.completion_ids) for row in collected.sampled)

        self._rollout_metrics |= self.rollout_metrics(rollout)
        if args.kl_target and args.kl_horizon and (kl := self._rollout_metrics.get("kl/sequence")) is not None:
            self.beta = adapted_beta(self.beta, kl, args.kl_target, rollout.completion_count, args.kl_horizon)
        return rollout

    def rollout_metrics(self, rollout: Rollout) -> dict[str, float]:
        if rollout.old is None or rollout.ref is None or not rollout.completion_count:
            return {}
        return {"kl/sequence": float((rollout.old - rollout.ref).sum()) / rollout.completion_count}

    def _prompts_left(self) -> float:
        """Refill uses prompts up early, and a run that counts in epochs must not go past its last."""
        if self.args.max_steps > 0 or self.stream.epoch_size is None:
            return math.inf
        return math.ceil(self.args.num_train_epochs) * self.stream.epoch_size - self.stream.position

    # One optimizer step

    def training_step(self, model: nn.Module, inputs: Any, num_items_in_batch: Any = None) -> Tensor:
        if not self._queue:
            self._queue = self._begin_step()
        micro = self._queue.pop(0)
        with self.tally.timing("update"):
            loss = torch.zeros((), device=self.args.device) if micro is None else self.learn_from(model, micro)
        if not self._queue:
            self._end_step()
        return loss

    def learn_from(self, model: nn.Module, micro: MicroBatch) -> Tensor:
        return self.backward_step(model, {"micro_batch": micro})

    def compute_loss(self, model: nn.Module, inputs: Any, return_outputs: bool = False, **_: Any) -> Tensor:
        if return_outputs:
            raise InputError("`return_outputs` is not supported: the logits of a whole batch never exist.")
        micro = inputs["micro_batch"]
        self.set_training_mode(self.model)
        loss = policy_loss(micro, self.scorer.log_probs(model, micro.batch), self.args, self.tally)
        check_loss(loss, "policy", self.state.global_step + 1)
        return loss * self.args.world_size  # gradients are averaged over processes, and the weights want their sum

    def set_training_mode(self, model: nn.Module) -> None:
        if self.args.disable_dropout:
            train_without_dropout(model)
        else:
            model.train()

    def _begin_step(self) -> list[MicroBatch | None]:
        args = self.args
        update = self.state.global_step % args.updates_per_rollout
        self.set_training_mode(self.model)
        self.collected = None
        if update == 0 or self.rollout is None:
            self.rollout = self._next_rollout()
        micros = micro_batches(self.rollout, update % args.parts, args, self.scorer.share_prompts)
        # Idle turns come first, because gradients are synchronised in the last one.
        return [*[None] * (args.gradient_accumulation_steps - len(micros)), *micros]

    def _end_step(self) -> None:
        args, metrics = self.args, self.tally.finish()
        if self.rollout_func is None and not self.use_vllm:
            metrics.pop("entropy", None)  # the sampler's covers the rows that the update skips, too
        if self.rollout and self.rollout.beta:
            metrics["beta"] = self.rollout.beta
        totals = {"num_tokens": self.state.num_input_tokens_seen, "sampled_tokens": self.sampled_tokens}
        self.record(metrics | self._rollout_metrics, totals | {"sampled_prompts": self.stream.position})
        self.tally, self._rollout_metrics = Tally(), {}

        if self.state.global_step + 1 == self.state.max_steps and args.logging_strategy != "no":
            self.control.should_log = True  # or the steps since the last log would be lost
        if (self.state.global_step + 1) % args.updates_per_rollout == 0:
            self.rollout = None
            if self._epochs_used_up():
                self.control.should_training_stop = self.control.should_log = True
                self.control.should_save = args.save_strategy != "no"

    def is_done(self) -> bool:
        return super().is_done() or (self.rollout is None and self._epochs_used_up())

    def _epochs_used_up(self) -> bool:
        if self.args.zero_variance != "refill":
            return False
        unused = (math.ceil(self.args.num_train_epochs) - self.args.num_train_epochs) * (self.stream.epoch_size or 0)
        left = self._prompts_left()
        return left < self.args.prompts_per_rollout or left <= unused

    # Resuming

    def train(self, resume_from_checkpoint: Any = None, *args: Any, **kwargs: Any) -> Any:
        if resume_from_checkpoint is True:
            resume_from_checkpoint = checkpoints.newest_complete(Path(self.args.output_dir))
            if resume_from_checkpoint is None:
                raise InputError(f"{self.args.output_dir} holds no complete checkpoint to resume from.")
        if resume_from_checkpoint:
            checkpoints.check_resumable(Path(resume_from_checkpoint), self.layout())
        self._start_afresh()
        self.weights_changed()
        try:
            return super().train(str(resume_from_checkpoint) if resume_from_checkpoint else None, *args, **kwargs)
        finally:
            self.model.train()
            self.weights_changed()  # by `load_best_model_at_end`

    def save_progress(self, folder: Path) -> None:
        if self.args.should_save:
            progress = {"position": self.stream.position, "sampled_tokens": self.sampled_tokens, "beta": self.beta}
            torch.save(progress | {"rollout": self.rollout and vars(self.rollout)}, folder / PROGRESS_FILE)

    def load_progress(self, folder: Path) -> None:
        progress = torch.load(folder / PROGRESS_FILE, weights_only=True)
        self.stream.position, self.sampled_tokens = progress["position"], progress["sampled_tokens"]
        self.beta = progress["beta"]
        self.rollout = progress["rollout"] and Rollout(**progress["rollout"])

    # Held-out prompts

    def evaluate_prompts(self, dataset: Iterable[dict[str, Any]], samples: int | None = None) -> Evaluation:
        if self.is_deepspeed_enabled and self.model_wrapped is self.model:
            self.model.to(self.args.device)  # no engine has placed it yet
        samples = samples or self.args.num_generations_eval or self.args.num_generations
        return evaluate_prompts(self, self.judge, dataset, samples)

    def evaluate(self, eval_dataset: Any = None, ignore_keys: Any = None, metric_key_prefix: str = "eval") -> dict:
        """Held-out `reward`, greedy `accuracy` and the like. The run's random numbers are left alone."""
        dataset = self.eval_dataset if eval_dataset is None else eval_dataset
        dataset = self.eval_dataset[dataset] if isinstance(dataset, str) else dataset
        if dataset is None:
            raise InputError("There are no held-out prompts to evaluate. Pass `eval_dataset`.")
        sets = {f"_{name}": rows for name, rows in dataset.items()} if isinstance(dataset, dict) else {"": dataset}
        metrics = {
            f"{metric_key_prefix}{suffix}_{name}": value
            for suffix, rows in sets.items()
            for name, value in self.evaluate_prompts(rows).metrics.items()
        }
        self.log_evaluation(metrics)
        return metrics

    def predict(self, *args: Any, **kwargs: Any) -> Any:
        raise InputError("`predict` is not supported: there are no labels to predict. Use `evaluate`.")
