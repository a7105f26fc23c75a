"""Time rlkit and stock TRL on the same work, each in a fresh process. Run nothing else meanwhile."""

import argparse
import json
import subprocess
import sys
from pathlib import Path
from typing import Any

from rlkit.data.prompts import load_prompts
from rlkit.data.settings import DataSettings
from rlkit.errors import InputError
from rlkit.terminal import say, show_table

# Every step has two prompts.
STANDARD = {"group": 8, "micro_batch": 16, "length": 48, "half_flat": False, "warm_up": 1, "steps": 3}
STORIES = [[{"role": "user", "content": f"Write a long story about {what}."}] for what in ("a fox", "the sea")]
WORKLOADS: dict[str, dict[str, Any]] = {
    "standard": STANDARD,
    "half_flat": STANDARD | {"half_flat": True},
    "long": STANDARD | {"length": 480, "micro_batch": 4, "warm_up": 0, "steps": 1, "prompts": STORIES},
    "large_group": STANDARD | {"group": 80, "warm_up": 0, "steps": 1},
}
ROWS = {
    "sampling": "sampling, s",
    "reference": "reference, s",
    "update": "update, s",
    "step": "whole step, s",
    "memory": "peak memory, GiB",
    "tokens": "sampled tokens",
}


def gsm8k_prompts(source: str) -> list[Any]:
    config = "main" if source == "openai/gsm8k" else None
    settings = DataSettings(source, config, dataset_prompt_column="question", use_chat_template=True)
    try:
        return load_prompts(settings).train[:8]["prompt"]
    except InputError as error:
        raise SystemExit(f"{error}\nTo use a local copy of GSM8K: make benchmark DATA=train.jsonl") from error


def measure(library: str, workload: dict[str, Any]) -> dict[str, float]:
    command = [sys.executable, str(Path(__file__).with_name("speed_worker.py")), library]
    result = subprocess.run(command, input=json.dumps(workload), capture_output=True, text=True, check=False)
    if result.returncode:
        raise SystemExit(f"{library} failed:\n{result.stderr[-3000:]}")
    return json.loads(result.stdout.splitlines()[-1])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", default="openai/gsm8k", help="GSM8K on the Hub, or a file with a `question` column")
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    options = parser.parse_args()
    prompts = gsm8k_prompts(options.data)
    for name in options.workloads:
        workload = {"prompts": prompts} | WORKLOADS[name]
        ours = measure("rlkit", workload)
        say()
        if name == "large_group":  # to set beside rlkit's own `standard`
            show_table([name, "rlkit"], [(title, f"{ours[key]:.2f}") for key, title in ROWS.items()])
            continue
        theirs = measure("trl", workload)
        cells = [(title, theirs[key], ours[key], theirs[key] / ours[key]) for key, title in ROWS.items()]
        show_table([name, "TRL", "rlkit", "TRL / rlkit"], [(row[0], *(f"{v:.2f}" for v in row[1:])) for row in cells])


if __name__ == "__main__":
    main()
