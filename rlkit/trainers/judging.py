"""Build a run's rewards from what the user named, and score rows with them."""

import math
import warnings
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from transformers import PreTrainedTokenizerBase

from rlkit.errors import InputError, nearest
from rlkit.objective.rewards import weighted_sum
from rlkit.rewards.calling import Call, name_of, outcome_scores, step_scores
from rlkit.rewards.models import Ensemble, Placement, RewardModel, StepModel
from rlkit.rewards.registry import ANSWER_CHECKERS
from rlkit.rewards.steps import split_steps
from rlkit.trainers.config import GRPOConfig
from rlkit.trainers.rollout import Row


def as_list(value: Any) -> list[Any]:
    return [] if value is None else list(value) if isinstance(value, list | tuple) else [value]


def is_model(source: Any) -> bool:
    return isinstance(source, str | torch.nn.Module)


def labels_for(args: GRPOConfig, models: int) -> list[str | None]:
    labels = as_list(args.reward_model_label) or [None]
    if len(labels) not in (1, models):
        raise InputError(f"`reward_model_label` names {len(labels)} labels for {models} reward models.")
    return labels * models if len(labels) == 1 else labels


def check_rewards(args: GRPOConfig, sources: Sequence[Any], step_sources: Sequence[Any]) -> None:
    """What can be known before any reward model loads."""
    models = sum(map(is_model, sources))
    if not sources and not step_sources:
        raise InputError("Nothing gives a reward. Set `reward_funcs`, a reward model, or `step_reward_funcs`.")
    if args.reward_ensemble and models < 2:
        raise InputError(f"`reward_ensemble` combines two or more reward models, and there are {models}.")
    outcomes = len(sources) - (models - 1 if args.reward_ensemble else 0)
    for key, expected in (("reward_weights", outcomes), ("step_reward_weights", len(step_sources))):
        weights = getattr(args, key)
        if weights is not None and (len(weights) != expected or not all(map(math.isfinite, weights))):
            raise InputError(f"`{key}` is {weights}. Give one finite weight to each of the {expected} reward(s).")
    if step_sources and args.advantage == "leave_one_out":
        raise InputError("`step_reward_funcs` need `advantage` to be group, batch or gae, not leave_one_out.")
    if args.reward_model_label and not models:
        raise InputError("`reward_model_label` is set, and there is no reward model. Name one, or leave it out.")
    kl_alone = args.beta and args.kl_placement == "reward" and not sources
    if kl_alone and args.advantage == "group" and args.scale_rewards != "none":
        warnings.warn(
            "With step rewards alone, the KL in the reward is the whole outcome, and scaling makes it as large as the "
            "steps' credit whatever `beta` is. Set `scale_rewards: none` or `kl_placement: loss`.",
            stacklevel=2,
        )
    if step_sources and not args.step_separator:
        raise InputError("`step_separator` is empty. Give the text between two steps, such as a line break.")
    if args.zero_variance_reward and not models:
        check_filter_reward(args, list(_named(sources)))


def check_filter_reward(args: GRPOConfig, names: list[str]) -> None:
    if args.zero_variance_reward not in (None, *names):
        raise InputError(
            f"`zero_variance_reward: {args.zero_variance_reward}` is none of the rewards: {', '.join(names)}."
            + nearest(args.zero_variance_reward, names)
        )


def _named(funcs: Sequence[Callable], taken: Sequence[str] = ()) -> dict[str, Callable]:
    named: dict[str, Callable] = {}
    for func in funcs:
        name, copies = name_of(func), 1
        while name in named or name in taken:
            copies += 1
            name = f"{name_of(func)}_{copies}"
        named[name] = func
    return named


class Judge:
    """All the rewards of a run."""

    def __init__(
        self, args: GRPOConfig, sources: Sequence[Any], tokenizers: Sequence[Any], step_sources: Sequence[Any]
    ) -> None:
        check_rewards(args, sources, step_sources)
        if tokenizers and len(tokenizers) != len(sources):
            raise InputError(f"`reward_processing_classes` needs one entry for each of the {len(sources)} rewards.")
        options = {"trust_remote_code": args.trust_remote_code, "dtype": torch.bfloat16 if args.bf16 else torch.float32}
        placement = Placement(args.device, args.per_device_train_batch_size, options)

        funcs = list(sources)
        places = [place for place, source in enumerate(sources) if is_model(source)]
        for place, label in zip(places, labels_for(args, len(places)), strict=True):
            tokenizer = tokenizers[place] if tokenizers else None
            funcs[place] = RewardModel(sources[place], tokenizer, placement, label, args.reward_model_output)
        if args.reward_ensemble:
            members = [funcs[place] for place in places]
            funcs[places[0]] = Ensemble(members, args.reward_ensemble, args.reward_ensemble_std_coef)
            funcs = [func for place, func in enumerate(funcs) if place not in places[1:]]
        steps = [StepModel(s, placement, args.step_separator) if is_model(s) else s for s in step_sources]

        self.funcs = _named(funcs)
        self.step_funcs = _named(steps, list(self.funcs))
        check_filter_reward(args, list(self.funcs))
        self.weights = torch.tensor(args.reward_weights or [1.0] * len(funcs), dtype=torch.float64)
        self.step_weights = torch.tensor(args.step_reward_weights or [1.0] * len(steps), dtype=torch.float64)
        self.separator = args.step_separator
        # The reward that says whether an answer is right, if there is one.
        self.checker = next((name for name in self.funcs if name in ANSWER_CHECKERS), None)

    def score(self, rows: Sequence[Row], call: Call, tokenizer: PreTrainedTokenizerBase) -> None:
        """Fill in the rows' rewards. `call` holds the data set's columns for the same rows."""
        call.columns.update(
            {name: [row.fields[name] for row in rows] for name in rows[0].fields},
            prompts=[row.prompt for row in rows],
            completions=[row.completion for row in rows],
            completion_ids=[list(row.completion_ids) for row in rows],
        )
        scores = outcome_scores(self.funcs, call)
        for index, row in enumerate(rows):
            row.scores = {name: values[index] for name, values in scores.items()}
            row.reward = float(weighted_sum(torch.tensor([*row.scores.values()], dtype=torch.float64), self.weights))
        if self.step_funcs:
            self._score_steps(rows, call, partial(tokenizer.decode, skip_special_tokens=True))
        for column, values in call.extra.items():
            for row, value in zip(rows, values, strict=False):
                row.extra[column] = value

    def _score_steps(self, rows: Sequence[Row], call: Call, decode: Callable[[Sequence[int]], str]) -> None:
        steps = [split_steps(row.completion_ids, self.separator, decode) for row in rows]
        call.columns["steps"] = [step.texts for step in steps]
        scores = step_scores(self.step_funcs, call)
        for index, row in enumerate(rows):
            by_function = torch.tensor([values[index] for values in scores.values()], dtype=torch.float64)
            combined = weighted_sum(by_function.T, self.step_weights)
            row.step_rewards, row.step_ends = combined.tolist(), steps[index].ends
            row.scores.update(zip(scores, by_function.nanmean(dim=1).tolist(), strict=True))
            if not self.funcs:
                row.reward = float(combined.nanmean())  # to report; the advantage is built from the steps
