"""Count a rollout's forward calls at the shape of `gsm8k_dapo`, on a tiny model, beside stock TRL."""

import random
import tempfile
from typing import Any

import trl
from datasets import Dataset
from transformers import PrinterCallback

import rlkit
from benchmarks.workloads import TINY, WORDS, random_model, word_tokenizer
from rlkit.common.terminal import show_table

PROMPTS, GROUP, LENGTH = 64, 8, 512


def count(library: Any, half_flat: bool = False, **settings: Any) -> tuple[int, int, float]:
    """The calls that sampling makes, the longest completion, and the share of the tokens that are discarded."""
    rng, calls, lengths = random.Random(0), [], []
    texts = [" ".join(rng.choices(WORDS, k=rng.randint(60, 160))) for _ in range(12 * PROMPTS)]
    data = Dataset.from_dict({"prompt": texts, "flat": [half_flat and rng.random() < 0.5 for _ in texts]})

    def reward(completion_ids: list[list[int]], flat: list[bool], **_: Any) -> list[float]:
        lengths.extend(map(len, completion_ids))
        return [0.0 if is_flat else row % 2 for row, is_flat in enumerate(flat)]

    with tempfile.TemporaryDirectory() as folder:
        sizes = {"num_generations": GROUP, "per_device_train_batch_size": 8, "generation_batch_size": PROMPTS * GROUP}
        sizes |= {"max_completion_length": LENGTH, "max_steps": 1, "logging_steps": 1}
        args = library.GRPOConfig(folder, **sizes, bf16=False, save_strategy="no", disable_tqdm=True, **settings)
        model = random_model(TINY)
        trainer = library.GRPOTrainer(model, reward, args, data, processing_class=word_tokenizer(TINY["vocab_size"]))
        trainer.remove_callback(PrinterCallback)
        model.lm_head.register_forward_hook(lambda *_: calls.append(1))  # which neither library's scoring calls
        trainer.train()
    log = trainer.state.log_history[0]
    discarded = log.get("refill/discarded_tokens", 0)
    return len(calls), max(lengths), discarded and discarded / (discarded + log["sampled_tokens"])


if __name__ == "__main__":
    refill = {"half_flat": True, "zero_variance": "refill"}
    cases = {
        "TRL": count(trl),
        "rlkit": count(rlkit),
        "rlkit, refill with half the groups flat": count(rlkit, **refill, refill_ahead=False),
        "the same with refill_ahead": count(rlkit, **refill, refill_ahead=True),
    }
    rows = [(name, calls, most, f"{calls / most:.2f}", f"{lost:.0%}") for name, (calls, most, lost) in cases.items()]
    show_table(["a rollout", "forward calls", "longest completion", "calls / longest", "tokens discarded"], rows)
