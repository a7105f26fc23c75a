"""What the monitors cost: replay finished runs through them. python benchmarks/monitors.py RUN [RUN ...]"""

import argparse
import time
from pathlib import Path

from rlkit.common.terminal import show_table
from rlkit.jobs.alarms import new_alarms
from rlkit.jobs.history import History
from rlkit.store.run_folder import RunFolder


def replay(path: Path) -> list[str]:
    recipe, records = RunFolder(path).settings(), RunFolder(path).log("metrics")
    step_size = recipe["per_device_train_batch_size"] * recipe["gradient_accumulation_steps"]
    history = History(step_size, recipe["num_generations"])
    start = time.perf_counter()
    for record in records:
        history.add(record)
        new_alarms(history, raised=set())  # the most work: a run skips a monitor once it has fired
    spent = time.perf_counter() - start
    training = max(record.get("seconds", 0) for record in records)
    return [str(path), f"{1000 * spent / len(records):.2f}", f"{spent / training:.3%}"]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("runs", nargs="+", type=Path)
    show_table(["run", "ms a step", "share of training"], [replay(path) for path in parser.parse_args().runs])
