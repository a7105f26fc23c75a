"""One rollout of a real trainer whose sampler and passes cost nothing. `bookkeeping.py` runs this."""

import json
import resource
import sys
import tempfile
import time
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any
from unittest.mock import patch

import numpy as np
import psutil
import torch
from datasets import Dataset
from torch import Tensor
from transformers import AutoModelForCausalLM, AutoTokenizer, LlamaConfig, PrinterCallback

import rlkit
from rlkit.policy.batch import PackedBatch
from rlkit.policy.head import Scores
from rlkit.policy.scorer import Scorer
from rlkit.policy.token_choice import Request, Sample
from rlkit.update.pipeline import Pipeline

GROUP, MICRO_BATCH, STEP_LENGTH = 16, 8, 32
TOKENIZER = AutoTokenizer.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct")
WORDS = np.array([id_ for token, id_ in TOKENIZER.vocab.items() if token.removeprefix("Ġ").isalpha() and id_ > 300])
# Each has a KL term, so that no row is skipped, and four updates on the rollout.
SETTINGS: dict[str, dict[str, Any]] = {
    "grpo": {"algorithm": "grpo"},
    "ppo": {"algorithm": "ppo", "num_iterations": 1},
    "refill": {"algorithm": "dapo", "beta": 0.04},
    "steps": {"algorithm": "grpo"},
}


class RandomWords:
    """A sampler that fills every budget, with a line break after each step."""

    def sample(self, requests: Sequence[Request]) -> list[Sample]:
        samples, (line_break,) = [], TOKENIZER.encode("\n", add_special_tokens=False)
        for _, budget, key, _ in requests:
            random = key.generator()
            tokens = random.choice(WORDS, budget).astype(np.int32)
            tokens[STEP_LENGTH::STEP_LENGTH] = line_break
            samples.append(Sample(tokens, *random.random((2, budget), np.float32), exact=True))
        return samples


@dataclass(frozen=True)
class NoPasses(Scorer):
    def log_probs(self, model: Any, batch: PackedBatch) -> Scores:
        logp = self.values(model, batch)
        return Scores(logp, logp.detach())

    def values(self, critic: Any, batch: PackedBatch) -> Tensor:
        return batch.live * list(critic.parameters())[-1].mean()


def build(workload: str, prompts: int, length: int, folder: str) -> Any:
    def reward(completions: list[str], prompts: list[str], **_: Any) -> list[float]:
        """For refill, every other group is flat."""
        flat = [workload == "refill" and int(prompt.split()[0]) % 2 for prompt in prompts]
        return [0.0 if skip else len(text) % 7 / 7 for text, skip in zip(completions, flat, strict=True)]

    def step_reward(steps: list[list[str]], **_: Any) -> list[list[float]]:
        return [[len(step) % 2 for step in row] for row in steps]

    config, kind = (rlkit.PPOConfig, rlkit.PPOTrainer) if workload == "ppo" else (rlkit.GRPOConfig, rlkit.GRPOTrainer)

    processes = int(torch.distributed.is_torchelastic_launched()) + 1
    args = config(
        folder,
        num_generations=GROUP,
        per_device_train_batch_size=MICRO_BATCH,
        generation_batch_size=prompts * GROUP,
        gradient_accumulation_steps=prompts * GROUP // (4 * MICRO_BATCH * processes),
        max_completion_length=length,
        max_steps=4,
        shuffle_dataset=False,
        save_strategy="no",
        disable_tqdm=True,
        use_cpu=True,
        **SETTINGS[workload],
    )
    shape = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
    model = AutoModelForCausalLM.from_config(LlamaConfig(vocab_size=8, max_position_embeddings=1 << 20, **shape))
    data = Dataset.from_dict({"prompt": [f"{number} " + "word " * 100 for number in range(4 * prompts)]})
    steps = step_reward if workload == "steps" else None
    trainer = kind(model, reward, args, data, processing_class=TOKENIZER, step_reward_funcs=steps)
    trainer.policy = replace(trainer.policy, scorer=NoPasses(**vars(trainer.policy.scorer)))
    trainer.remove_callback(PrinterCallback)
    return trainer


def main(workload: str, prompts: int, length: int) -> None:
    with tempfile.TemporaryDirectory() as folder, patch.object(Pipeline, "sampler", lambda _: RandomWords()):
        build(workload, 8, 64, folder).train()  # loads what is loaded on first use
        trainer = build(workload, prompts, length, folder)
        before, start = psutil.Process().memory_info().rss, time.perf_counter()
        trainer.train()
        seconds = time.perf_counter() - start
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    seconds, grown = map(max, zip(*trainer.policy.world.all_gather((seconds, peak - before)), strict=True))
    share = prompts * GROUP * length / trainer.args.world_size
    if trainer.args.should_save:
        print(json.dumps({"seconds": seconds, "bytes": grown, "each": grown / share}))


if __name__ == "__main__":
    main(sys.argv[1], *map(int, sys.argv[2:]))
