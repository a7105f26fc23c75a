"""What a sweep's run costs beyond its training and scoring. python -m benchmarks.sweep_runs"""

import json
import subprocess
import sys
import tempfile
import time
from itertools import pairwise
from pathlib import Path
from statistics import fmean

from transformers import AutoTokenizer, GPT2Config, GPT2LMHeadModel

from rlkit.store.run_folder import RunFolder

RUNS = 6
MODEL = "distilbert/distilgpt2"


def cost_of_a_run(model: str) -> float:
    """The time from one run's end to the next, less its one step. Scoring two prompts stays in the figure."""
    with tempfile.TemporaryDirectory() as folder:
        settings = {"max_steps": 1, "per_device_train_batch_size": 4, "max_eval_samples": 2, "max_completion_length": 2}
        settings["model_name_or_path"] = model
        sweep = {"base": "keywords", "set": settings, "arms": {"only": {}}, "seeds": RUNS}
        Path(folder, "sweep.yaml").write_text(json.dumps(sweep))
        command = [sys.executable, "-u", "-m", "rlkit", "sweep", "sweep.yaml", "--jobs", "1"]
        with subprocess.Popen(command, cwd=folder, stdout=subprocess.PIPE, text=True) as process:
            ends = [time.monotonic() for line in process.stdout or () if " finished" in line and line.startswith("[")]
        if len(ends) != RUNS:
            raise SystemExit(f"Only {len(ends)} of the {RUNS} runs finished.")
        runs = [RunFolder(Path(folder, f"outputs/sweep/only/seed-{seed}")) for seed in range(2, RUNS + 1)]
        step = fmean(run.log("metrics")[0]["step_time"] for run in runs)
    return fmean(later - earlier for earlier, later in pairwise(ends)) - step


def main() -> None:
    with tempfile.TemporaryDirectory() as tiny:
        GPT2LMHeadModel(GPT2Config(n_layer=2, n_embd=32, n_head=2)).save_pretrained(tiny)
        AutoTokenizer.from_pretrained(MODEL).save_pretrained(tiny)
        for name, model in (("a tiny model in a folder", tiny), (MODEL, MODEL)):
            print(f"With {name}, a run costs {cost_of_a_run(model):.2f} s beyond its training step.")


if __name__ == "__main__":
    main()
