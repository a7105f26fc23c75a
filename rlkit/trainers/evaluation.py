"""Score the policy on held-out prompts."""

import random
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from transformers import set_seed

from rlkit.policy.modes import evaluating
from rlkit.trainers.drawing import Drawer
from rlkit.trainers.judging import Judge
from rlkit.trainers.rollout import Row
from rlkit.trainers.stream import Prompt
from rlkit.trainers.summaries import describe_rows, mean_and_std
from rlkit.trainers.trl_base import TRLBase


@dataclass
class Evaluation:
    examples: list[dict[str, Any]]
    sampled: list[Row]  # equally many for each example, in order
    greedy: list[Row]  # one for each example where answers are checked, else none
    metrics: dict[str, float]


@contextmanager
def own_randomness(seed: int) -> Iterator[None]:
    """Seed the global generators, which user code may draw from, and put them back afterwards."""
    python, numpy = random.getstate(), np.random.get_state()
    with torch.random.fork_rng(devices=[torch.cuda.current_device()] if torch.cuda.is_initialized() else []):
        set_seed(seed)
        try:
            yield
        finally:
            random.setstate(python)
            np.random.set_state(numpy)


def evaluate_prompts(trainer: TRLBase, judge: Judge, dataset: Iterable[dict[str, Any]], samples: int) -> Evaluation:
    """Draw `samples` seeded completions for each prompt, and a greedy one where answers are checked."""
    args, drawer = trainer.args, Drawer(trainer, judge, held_out=True)
    prompts = [Prompt(index, index, example) for index, example in enumerate(dataset)]

    def batches(rows_each: int) -> list[list[Prompt]]:
        # Any machine that can sample a rollout can sample this many rows at once.
        rows = max(args.per_device_eval_batch_size * args.world_size, args.generation_batch_size)
        step = max(1, rows // rows_each)
        return [prompts[start : start + step] for start in range(0, len(prompts), step)]

    # A `rollout_func` owns its sampling, so there is no greedy answer to ask it for.
    with_greedy = judge.checker and trainer.rollout_func is None
    # Greedy answers come from the trainer's own weights, so they share no batch with a sampler that differs.
    in_pairs = with_greedy and samples == 1 and not (args.use_vllm or args.rollout_dtype)
    # Processes that run one vLLM engine together must draw alike, and all others must not.
    seed = args.seed + args.process_index // args.vllm_tensor_parallel_size

    with own_randomness(seed), evaluating(trainer.model):
        if in_pairs:
            pairs = [pair for some in batches(2) for pair in drawer.draw_pairs(some)]
            sampled, greedy = [pair[0] for pair in pairs], [pair[1] for pair in pairs]
        else:
            sampled = [row for some in batches(samples) for row in drawer.draw(some, samples)]
            greedy = [row for some in batches(1) for row in drawer.draw_greedy(some)] if with_greedy else []
    metrics = {"n": len(prompts), **describe_rows(sampled), **drawer.logged_means()}
    if greedy and judge.checker:
        metrics["accuracy"] = mean_and_std([row.scores[judge.checker] for row in greedy])[0]
    return Evaluation([prompt.example for prompt in prompts], sampled, greedy, metrics)
