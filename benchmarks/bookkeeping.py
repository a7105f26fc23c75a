"""What a rollout costs beside the model's passes, on one process and on two. Run nothing else meanwhile."""

import argparse
import json
import os
import subprocess
import sys
from pathlib import Path

from rlkit.common.terminal import show_table

WORKLOADS = ("grpo", "ppo", "refill", "steps")
# Processes, prompts and tokens a completion. A group has 16 completions, so the usual size is 8.4 million tokens.
USUAL = {"one process": (1, 128, 4096), "two processes": (2, 128, 4096)}
# Ten times the tokens; and about the usual number, in completions ten times as long.
LARGE = {"two, 10x the prompts": (2, 1280, 4096), "two, 10x the length": (2, 12, 40960)}


def measure(workload: str, processes: int, prompts: int, length: int) -> dict[str, float]:
    launcher = ["-m", "torch.distributed.run", "--nproc_per_node", processes, "--master_addr", "127.0.0.1"]
    worker = Path(__file__).with_name("bookkeeping_worker.py")
    command = [sys.executable, *(launcher if processes > 1 else []), worker, workload, prompts, length]
    one_core = {"OMP_NUM_THREADS": "1", "TOKENIZERS_PARALLELISM": "false"}
    result = subprocess.run(list(map(str, command)), env=os.environ | one_core, capture_output=True, text=True)
    if result.returncode:
        raise SystemExit(f"{workload} failed:\n{result.stderr[-3000:]}")
    return json.loads(result.stdout.splitlines()[-1])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=WORKLOADS)
    parser.add_argument("--large", action="store_true", help="also ten times the size, which needs 8 GB")
    options = parser.parse_args()
    for workload in options.workloads:
        sizes = USUAL | LARGE if options.large else USUAL
        results = {name: measure(workload, *size) for name, size in sizes.items()}
        alone = results["one process"]["seconds"]
        rows = [
            [
                name,
                f"{r['seconds']:.1f}",
                f"{r['seconds'] / alone:.2f}",
                f"{r['bytes'] / 2**20:.0f}",
                f"{r['each']:.0f}",
            ]
            for name, r in results.items()
        ]
        show_table([workload, "seconds", "of one process's", "MiB a process", "bytes an own token"], rows)


if __name__ == "__main__":
    main()
