"""The trainer. `_take_step` shows a whole step, from prompts to gradients."""

import logging
import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import Any

import torch
import trl
from torch import Tensor, nn
from transformers import set_seed
from trl import SyncRefModelCallback

from rlkit.common.errors import InputError, RewardError
from rlkit.common.secrets import reveal
from rlkit.common.timer import Timer
from rlkit.common.world import on_main
from rlkit.config.grpo import GRPOConfig
from rlkit.objective.kl import adapted_beta
from rlkit.policy.adapters import base_of
from rlkit.policy.decoder import Decoder
from rlkit.policy.model_setup import load_processor, load_tokenizer
from rlkit.policy.modes import evaluating, train_without_dropout
from rlkit.policy.precision import keeping_precision
from rlkit.policy.reference import (
    StartingAdapter,
    check_sync,
    check_vocabulary,
    frozen_copy,
    load_chosen,
    load_moved,
    place,
    save_moved,
)
from rlkit.policy.scorer import allow_custom_forward
from rlkit.policy.shards import gathered
from rlkit.policy.start import check_start, choose_scorer, fits_whole, prepare_policy
from rlkit.rewards.text import Text
from rlkit.rollouts.chat_tokenizer import ChatTokenizer
from rlkit.rollouts.checks import check_environments, check_limits, with_prompts
from rlkit.rollouts.environments import Environments
from rlkit.rollouts.episodes import CustomEpisodes, Episodes, SingleTurn
from rlkit.rollouts.evaluation import Evaluation, evaluate_prompts
from rlkit.rollouts.filter import Collected, collect
from rlkit.rollouts.group_metrics import describe_groups, solved_prompts
from rlkit.rollouts.log import RolloutLog, Transcript, logged_groups
from rlkit.rollouts.reader import TurnReader
from rlkit.rollouts.reward_set import RewardSet, as_list, check_named_rewards
from rlkit.rollouts.samplers import PolicySampler, Sampler, context_length
from rlkit.rollouts.seams import Seams
from rlkit.rollouts.source import GroupSource
from rlkit.rollouts.stream import PromptStream, check_dataset, is_chat
from rlkit.rollouts.turns import TurnLoop
from rlkit.rollouts.types import outcomes_of
from rlkit.rollouts.vllm import VLLMSampler, VLLMWeights
from rlkit.store import checkpoints
from rlkit.trainers.overrides import Assignments, refuse_overrides
from rlkit.trainers.saver import ELSEWHERE, checkpoint_names, swapped
from rlkit.trainers.trl_base import TRLBase, measured
from rlkit.update.divergence import divergence
from rlkit.update.guards import check_loss, zero_loss
from rlkit.update.micro_batches import MicroBatch, distribute, micro_batches
from rlkit.update.objective import Objective
from rlkit.update.passes import Models
from rlkit.update.preparation import RolloutReport, prepare_rollout
from rlkit.update.rollout import Rollout
from rlkit.update.rollout_files import load_rollout, save_rollout
from rlkit.update.token_metrics import TokenMetrics

logger = logging.getLogger("rlkit")
PROGRESS_FILE = "rlkit_state.pt"


class LossInputs(dict):
    """What `compute_loss` gets. An override that was written for TRL learns here what has changed."""

    def __missing__(self, key: str) -> None:
        raise InputError(f"In rlkit, the `inputs` of `compute_loss` hold no `{key}`. Read `inputs['micro_batch']`.")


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
        refuse_overrides(self)
        args = self._checked_args(args, model, quantization_config)
        environments = Environments.of(tools, environment_factory)
        check_limits(environments, args, rollout_func)
        tokenizer = cache(lambda: processing_class or load_tokenizer(model, args.load_options))
        train_dataset = with_prompts(train_dataset, environments, args, tokenizer)
        check_dataset(train_dataset, args)
        if environments:
            check_environments(environments, train_dataset, tokenizer)
        sources = map(as_list, (reward_funcs, reward_processing_classes, step_reward_funcs))
        rewards = RewardSet(args, *sources, environments.rewards if environments else ())  # type: ignore[call-arg]
        chosen = args.ref_model_name_or_path
        # cuDNN's attention builds a graph for every shape, and is reported to give NaN gradients at some lengths.
        torch.backends.cuda.enable_cudnn_sdp(False)
        start = prepare_policy(model, args, peft_config, quantization_config)
        if processing_class is None and isinstance(model, str):
            processing_class = load_processor(model, start.model, args.load_options)
        check_sync(args, has_adapter=start.adapter is not None)
        copied = frozen_copy(start.model, args) if args.needs_reference and not chosen and not start.adapter else None

        with self.constructing(args, start), keeping_precision(start.model):
            super().__init__(
                start.model,
                [*rewards.funcs.values(), *rewards.step_funcs.values()],
                args,
                train_dataset,
                eval_dataset,
                processing_class,
                callbacks=callbacks,
                optimizers=optimizers,
                rollout_func=rollout_func,
            )
        self.rewards, self.reward_weights, self.beta = rewards, rewards.weights, args.beta
        self._environments, self.tools = environments, environments.all_tools if environments else []
        allow_custom_forward(base_of(self.model))
        if self.aux_loss_enabled:
            logger.warning("The model's router loss is not applied: it would depend on the batch layout.")

        stop_ids: list[int] = self.eos_token_ids + as_list(args.stop_token_id)
        if self.tools:  # a model that is not stopped after its calls goes on to make up their results
            stop_ids += Seams(self._chat_tokenizer()).end_of_calls
        self.eos_token_ids: list[int] = [id_ for id_ in dict.fromkeys(stop_ids) if id_ is not None]
        if self.is_deepspeed_enabled and fits_whole(args):
            self.model.to(args.device)  # no engine has placed it yet
        self.scorer = choose_scorer(self.model, args)
        self._set_up_reference(copied)
        self.decoder = self._choose_decoder()
        self.vllm_weights = VLLMWeights(self.vllm_generation) if args.use_vllm else None
        if args.use_vllm:  # a colocated engine has seeded the global generators by rank alone
            set_seed(args.seed + args.process_index)
        self._built_for_chat = is_chat(train_dataset)
        self._start = start
        self.check_start()
        self._assignments = Assignments(self)
        self._start_afresh()

    @classmethod
    def _checked_args(cls, args: Any, model: Any, quantization: Any) -> GRPOConfig:
        kind = cls.config_class
        if args is None:
            name = model if isinstance(model, str) else model.config.name_or_path
            args = kind(f"{name.split('/')[-1]}-{kind.__name__.removesuffix('Config')}")
        if not isinstance(args, kind) or args.has_critic != kind.has_critic:
            given = f"{'trl' if type(args) is trl.GRPOConfig else 'rlkit'}.{type(args).__name__}"
            raise InputError(f"`args` must be an rlkit.{kind.__name__}, and is a {given}.")
        args.resolve()
        if not isinstance(model, str) and (args.model_init_kwargs or quantization):
            raise InputError("`model_init_kwargs` and `quantization_config` act on loading. Pass the model's name.")
        return args

    def _set_up_reference(self, copied: nn.Module | None) -> None:
        args = self.args
        if name := args.ref_model_name_or_path:
            check_vocabulary(name, self.model.config, self.processing_class, args.load_options)
            copied = load_chosen(name, args.load_options | {"dtype": self.model.dtype})
            self.scorer = choose_scorer(
                copied.to(args.device) if fits_whole(args) else copied, args, "reference", self.scorer
            )
        if copied is not None:
            self.ref_model = place(copied, self.accelerator)
        if args.sync_ref_model:
            self.add_callback(SyncRefModelCallback(self.ref_model, self.accelerator))

    def _choose_decoder(self) -> Decoder | None:
        args = self.args
        if args.compile_decoder and not self.scorer.packs:
            raise InputError("`compile_decoder` needs a model that takes a packed row, and this one does not.")
        for_generate = args.cache_implementation or (args.generation_kwargs and not args.use_vllm)
        if self.scorer.packs and for_generate and args.process_index == 0:
            logger.warning("Sampling takes a slower path, for `generation_kwargs` or `cache_implementation`.")
        decoder = Decoder(base_of(self.model), args.sampling_token_budget, args.compile_decoder)
        return decoder if self.scorer.packs else None

    @property
    def reference(self) -> nn.Module | StartingAdapter | None:
        if self.ref_model is not None or self._start.adapter is None:
            return self.ref_model
        return replace(self._start.adapter, engine=self.deepspeed)

    def check_start(self) -> None:
        check_start(
            GRPOTrainer.models(self),
            self._start.given,
            self.args,
            with_reference=self.args.needs_reference and not self.args.ref_model_name_or_path,
        )

    def _start_afresh(self) -> None:
        self.final_evaluation: Evaluation | None = None  # of the finished model, if training has made one
        args = self.args
        seed = args.seed if args.data_seed is None else args.data_seed
        self.stream = PromptStream(self.train_dataset, bool(args.shuffle_dataset), seed)
        self.sampled_tokens = self.rewards.unscored_prompts = 0
        self.rollout: Rollout | None = None
        self.transcripts: list[Transcript] = []  # what the current step drew, for callbacks on the main process
        self.timer, self.token_metrics = Timer(), TokenMetrics()
        self._losses: Iterator[Tensor] | None = None

    # One optimizer step

    def _take_step(self, model: nn.Module) -> Iterator[Tensor]:
        """transformers asks for one micro-batch at a time, so this yields the loss after each backward pass."""
        args, update = self.args, self.state.global_step % self.args.updates_per_rollout
        if update == 0 or self.rollout is None:
            self.scorer = replace(self.scorer, temperature=args.temperature)
            # prompts -> episodes -> rewards -> filter and refill
            source, log = self.group_source(), self._new_log()
            with self.stream.rewinding_on_error(), self._sampler_awake():
                collected = collect(
                    lambda count: source.draw(self.stream.take(count), args.num_generations),
                    args,
                    self.stream.left(args),
                    log.add,
                )
                self.rewards.count_unscored(log.groups)
                self.stream.solved |= solved_prompts(log.groups, args, self.rewards.checker)
            self.stream.give_back(collected.surplus)
            # -> old, ref and values -> advantages
            with self.timer.phase("score"):
                self.rollout, report = prepare_rollout(collected.groups, self.objective(self.beta), self.models())
            self._report_rollout(log, collected, report, source.logged_means())
            del collected  # the update needs no text

        # -> weights -> packed batches -> loss. Idle turns come first, since gradients are synchronised in the last.
        part = update % args.parts
        for _ in range(args.gradient_accumulation_steps - len(self.rollout.plan[part])):
            yield torch.zeros((), device=args.device)
        for batch in micro_batches(self.rollout, part, args, self.scorer.packs):
            with self.timer.phase("update", goes_on=not self.accelerator.sync_gradients):
                loss = self.learn_from(model, batch)
            yield loss

    def training_step(self, model: nn.Module, inputs: Any, num_items_in_batch: Any = None) -> Tensor:
        if self._losses is None:
            self._begin_step()
            self._losses = self._take_step(model)
        loss = next(self._losses)
        if self.accelerator.sync_gradients:
            self._losses = None
            self._end_step()
        return loss

    def learn_from(self, model: nn.Module, batch: MicroBatch) -> Tensor:
        return self.backward_step(model, LossInputs(micro_batch=batch))

    def compute_loss(self, model: nn.Module, inputs: Any, return_outputs: bool = False, **_: Any) -> Tensor:
        if return_outputs:
            raise InputError("`return_outputs` is not supported: the logits of a whole batch never exist.")
        batch = inputs["micro_batch"]
        if self.needs_no_pass(batch):
            return zero_loss(self.optimizer)
        assert self.rollout is not None
        self.set_training_mode()
        scores = self.scorer.log_probs(model, batch.packed)
        loss = self.objective(self.rollout.beta).policy_loss(batch, scores, self.token_metrics)
        check_loss(loss, "policy", self.state.global_step + 1)
        return loss * self.args.world_size  # gradients are averaged over processes, and the weights want their sum

    def needs_no_pass(self, batch: MicroBatch) -> bool:
        """An empty batch is computed only where another process, or DeepSpeed, waits for its passes."""
        return not batch.rows and self.args.world_size == 1 and not self.is_deepspeed_enabled

    def set_training_mode(self) -> None:
        for model in self.trained_models():
            train_without_dropout(model) if self.args.disable_dropout else model.train()

    def trained_models(self) -> list[nn.Module]:
        return [self.model]

    def _begin_step(self) -> None:
        self._apply_changes(in_a_run=True)
        self.timer, self.token_metrics, self.transcripts = Timer(), TokenMetrics(), []
        self.set_training_mode()

    def _end_step(self) -> None:
        args, metrics = self.args, self.token_metrics.finish() | self.timer.metrics()
        if self.rollout_func is None and not args.use_vllm:
            metrics.pop("entropy", None)  # the sampler's covers the rows that the update skips, too
        if self.rollout and self.rollout.beta:
            metrics["beta"] = self.rollout.beta
        solved = {"solved_prompts": len(self.stream.solved)} if args.skip_solved else {}
        totals = {"num_tokens": self.state.num_input_tokens_seen, "sampled_tokens": self.sampled_tokens}
        self.record(metrics, totals | {"sampled_prompts": self.stream.drawn} | solved)
        self.weights_changed()

        if self.state.global_step + 1 == self.state.max_steps and args.logging_strategy != "no":
            self.control.should_log = True  # or the steps since the last log would be lost
        if (self.state.global_step + 1) % args.updates_per_rollout == 0:
            self.rollout = None
            if self.stream.is_used_up(self.args):
                self.control.should_training_stop = self.control.should_log = True
                self.control.should_save = args.save_strategy != "no"

    # The parts of the pipeline, made from the trainer as it is now

    def _chat_tokenizer(self) -> ChatTokenizer:
        chat = ChatTokenizer(self.processing_class, reveal(self.args.chat_template_kwargs or {}))
        return chat.for_tool_calls() if self.tools else chat

    def group_source(self, held_out: bool = False) -> GroupSource:
        args, chat, context = self.args, self._chat_tokenizer(), context_length(self.model)
        reader = TurnReader(chat, self.eos_token_ids)
        episodes: Episodes
        if self.rollout_func is not None:
            episodes = CustomEpisodes(self._call_rollout_func, reader)
        elif self._environments:
            episodes = TurnLoop(self.sampler(), reader, context, self._environments, args, held_out)
        else:
            episodes = SingleTurn(self.sampler(), reader, args.max_completion_length, context)
        self.rewards.set_weights(self.reward_weights)
        return GroupSource(
            args, episodes, self.rewards, chat, self.state, held_out, Timer() if held_out else self.timer
        )

    def sampler(self) -> Sampler:
        policy = PolicySampler(self.model_wrapped, self.accelerator, self.args, self.eos_token_ids, self.decoder)
        return VLLMSampler(self.vllm_weights, policy) if self.vllm_weights else policy

    def objective(self, beta: float) -> Objective:
        return Objective(self.args, beta, self.rewards.named_weights)

    def models(self) -> Models:
        if self.ref_model is not None:
            allow_custom_forward(base_of(getattr(self.ref_model, "module", self.ref_model)))
        return Models(self.accelerator, self.scorer, self.model, self.reference)

    def weights_changed(self) -> None:
        if self.vllm_weights:
            self.vllm_weights.stale = True

    def using_environments(self) -> AbstractContextManager[None]:
        return self._environments.in_use() if self._environments else nullcontext()

    def _sampler_awake(self) -> AbstractContextManager[None]:
        return self.vllm_weights.awake() if self.vllm_weights else nullcontext()

    def _call_rollout_func(self, prompts: list[Text], group_size: int) -> Mapping[str, Any]:
        """The user's function reads the group size from the trainer, also for held-out prompts."""
        if self.vllm_weights:
            self.vllm_weights.sync()
        with swapped(self, num_generations=group_size, num_generations_eval=group_size):
            return self.rollout_func(prompts, self)

    def _apply_changes(self, in_a_run: bool) -> None:
        refuse_overrides(self)
        self._assignments.apply(self, in_a_run)
        check_named_rewards(self.args, list(self.rewards.funcs))
        check_limits(self._environments, self.args, self.rollout_func)
        if not 0 <= self.beta < math.inf:
            raise InputError(f"`trainer.beta` is {self.beta}, and must be 0 or more.")
        if self.args.loss_reads("ref") and self.reference is None:
            raise InputError("The new `surrogate` names `ref`, and the trainer was built without a reference.")
        if self.beta and self.reference is None:
            raise InputError("`beta` was 0 when the trainer was built, so it has no reference. Start with a small one.")

    # Logs, and the length of a run

    def _new_log(self) -> RolloutLog:
        text_groups = math.inf if self.log_completions else logged_groups(self.args.num_generations)
        return RolloutLog(self.args, text_groups, self.args.prompts_per_rollout)

    def _report_rollout(
        self, log: RolloutLog, collected: Collected, report: RolloutReport, of_rewards: dict[str, float]
    ) -> None:
        args = self.args
        groups = describe_groups(log.measured, args, self.rewards.checker) | {"refill/rounds": collected.refill_rounds}
        if args.zero_variance == "refill":
            groups["refill/discarded_tokens"] = collected.discarded_tokens
        self.record(log.metrics() | groups | of_rewards | report.metrics, {})
        self.sampled_tokens += log.tokens
        self.state.num_input_tokens_seen += log.tokens + sum(o.prompt_length for o in outcomes_of(log.groups))
        self.transcripts = log.transcripts(collected.groups, report.advantages)
        if self.log_completions and self.transcripts:
            self.record_completions(self.transcripts)
        if args.kl_target and args.kl_horizon and "kl/sequence" in report.metrics:
            kl = report.metrics["kl/sequence"]
            self.beta = adapted_beta(self.beta, kl, args.kl_target, report.completions, args.kl_horizon)

    def is_done(self) -> bool:
        return super().is_done() or (self.rollout is None and self.stream.is_used_up(self.args))

    # Starting and resuming

    def train(self, resume_from_checkpoint: Any = None, *args: Any, **kwargs: Any) -> Any:
        self._apply_changes(in_a_run=False)
        check_dataset(self.train_dataset, self.args)
        if is_chat(self.train_dataset) != self._built_for_chat:
            raise InputError("`train_dataset` changed between text and chat prompts. Build a new trainer for it.")
        if resume_from_checkpoint is True:
            resume_from_checkpoint = on_main(lambda: checkpoints.newest_complete(Path(self.args.output_dir)))
            if resume_from_checkpoint is None:
                raise InputError(f"{self.args.output_dir} holds no complete checkpoint to resume from.")
        if resume_from_checkpoint:
            on_main(lambda: checkpoints.check_resumable(Path(resume_from_checkpoint), self.layout()))
        if self.args.save_strategy != "no":
            on_main(lambda: self.ledger.require_free(checkpoint_names(self.ledger.folder), ELSEWHERE))
        self.restore_logs(None)
        self._start_afresh()
        self.weights_changed()
        try:
            with self.using_environments():
                output = super().train(str(resume_from_checkpoint) if resume_from_checkpoint else None, *args, **kwargs)
            if self.is_done():
                self.rewards.require_scores()
            return output
        except RewardError:
            if self.args.save_strategy != "no":
                self.save_finished_steps()
            raise
        finally:
            self.model.train()
            self.weights_changed()  # by `load_best_model_at_end`

    def save_progress(self, folder: Path) -> None:
        rollout = self.rollout and save_rollout(self.rollout, folder, self.args.process_index)
        logs = self.pending_logs()
        if self.args.sync_ref_model:
            save_moved(self.ref_model, folder, self.args.should_save)
        if self.args.should_save:
            progress = self.stream.state() | {"sampled_tokens": self.sampled_tokens, "beta": self.beta}
            progress["unscored_prompts"] = self.rewards.unscored_prompts
            torch.save(progress | {"rollout": rollout, "logs": logs}, folder / PROGRESS_FILE)

    def load_progress(self, folder: Path) -> None:
        args, progress = self.args, torch.load(folder / PROGRESS_FILE, weights_only=True)
        self.stream.restore(progress)
        self.rewards.unscored_prompts = progress.get("unscored_prompts")
        self.sampled_tokens, self.beta = progress["sampled_tokens"], progress["beta"]
        if args.sync_ref_model:
            load_moved(self.ref_model, folder)
        self.restore_logs(progress.get("logs"))  # which format 1 lacks
        if progress["rollout"]:
            rollout = load_rollout(progress["rollout"], folder, args.process_index, args.world_size)
            self.rollout = distribute(rollout, args, self.scorer.packs)

    # Held-out prompts

    def evaluate_prompts(self, dataset: Iterable[dict[str, Any]], samples: int | None = None) -> Evaluation:
        self._apply_changes(in_a_run=self.is_in_train)
        if self.is_deepspeed_enabled and self.model_wrapped is self.model:
            self.model.to(self.args.device)  # no engine has placed it yet
        samples = samples or self.args.num_generations_eval or self.args.num_generations
        dataset = with_prompts(dataset, self._environments, self.args, lambda: self.processing_class)
        with evaluating(self.model), self._sampler_awake(), self.using_environments():
            evaluation = evaluate_prompts(self.group_source(held_out=True), dataset, samples)
        if not self.args.eval_kl:
            return evaluation
        with evaluating(self.model), gathered(self.model if self.model_wrapped is self.model else []):
            models = GRPOTrainer.models(self)
            return evaluation.with_kl(divergence(evaluation.sampled, models, self.args, reuse=True)["kl"])

    def evaluate(self, eval_dataset: Any = None, ignore_keys: Any = None, metric_key_prefix: str = "eval") -> dict:
        """Held-out `reward`, greedy `accuracy` and the like. The run's random numbers are left alone."""
        dataset = self.eval_dataset if eval_dataset is None else eval_dataset
        dataset = self.eval_dataset[dataset] if isinstance(dataset, str) else dataset
        if dataset is None:
            raise InputError("There are no held-out prompts to evaluate. Pass `eval_dataset`.")
        sets = {f"_{name}": rows for name, rows in dataset.items()} if isinstance(dataset, dict) else {"": dataset}
        metrics: dict[str, float] = {}
        for suffix, rows in sets.items():
            evaluation = self.evaluate_prompts(rows)
            metrics |= {f"{metric_key_prefix}{suffix}_{name}": v for name, v in measured(evaluation.metrics).items()}
            if rows is self.eval_dataset and self.is_in_train and self.state.global_step >= self.state.max_steps:
                self.final_evaluation = None if self.args.load_best_model_at_end else evaluation
        self.log_evaluation(metrics)
        return metrics

    def predict(self, *args: Any, **kwargs: Any) -> Any:
        raise InputError("`predict` is not supported: there are no labels to predict. Use `evaluate`.")
