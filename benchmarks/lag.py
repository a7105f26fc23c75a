"""Time a run whose reward sleeps as long as the update takes, with and without `rollout_lag`. Run nothing else."""

import tempfile
import time
from statistics import median
from typing import Any

import trl
from datasets import Dataset
from peft import LoraConfig
from transformers import PrinterCallback

import rlkit
from benchmarks.workloads import TINY, WORDS, random_model, word_tokenizer
from rlkit.common.terminal import say, show_table

SHAPE = TINY | {"hidden_size": 256, "intermediate_size": 1024, "num_hidden_layers": 4, "num_attention_heads": 4}
STEPS = 20


def train(library: Any, sleep: float, steps: int = STEPS, **settings: Any) -> tuple[float, list[dict[str, float]]]:
    """The run's seconds, and its logs."""

    def reward(prompts: list[str], **_: Any) -> list[float]:
        time.sleep(sleep)
        return [row % 2 for row in range(len(prompts))]

    data = Dataset.from_dict({"prompt": [" ".join([word, *WORDS * 8]) for word in WORDS]})
    with tempfile.TemporaryDirectory() as folder:
        sizes = {"per_device_train_batch_size": 32, "max_completion_length": 48, "max_steps": steps, "logging_steps": 1}
        quiet = {"save_strategy": "no", "disable_tqdm": True, "bf16": False, "activation_checkpointing": False}
        options = {
            "processing_class": word_tokenizer(SHAPE["vocab_size"]),
            "peft_config": LoraConfig(r=16, target_modules="all-linear", task_type="CAUSAL_LM"),
        }
        args = library.GRPOConfig(folder, **sizes, **quiet, beta=0.04, **settings)
        trainer = library.GRPOTrainer(random_model(SHAPE), reward, args, data, **options)
        trainer.remove_callback(PrinterCallback)
        start = time.perf_counter()
        trainer.train()
    return time.perf_counter() - start, trainer.state.log_history[:-1]


if __name__ == "__main__":
    logs = train(rlkit, 0, steps=6)[1]
    update = median(log["time/score"] + log["time/update"] for log in logs)
    say(f"Sampling takes {median(log['time/sample'] for log in logs):.2f} s, the update and the reward {update:.2f}.")
    seconds = {"TRL": train(trl, update)[0], "rlkit": train(rlkit, update)[0]}
    seconds["rlkit, rollout_lag: 1"] = train(rlkit, update, rollout_lag=1)[0]
    rows = [(name, f"{own:.1f}", f"{own / seconds['rlkit']:.2f}") for name, own in seconds.items()]
    show_table([f"{STEPS} steps", "seconds", "share of rlkit's"], rows)
