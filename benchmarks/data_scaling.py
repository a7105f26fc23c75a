"""Time and peak memory of `load_prompts` as a file grows: python benchmarks/data_scaling.py [ROWS ...]

Each file is read in a fresh process. Growth is linear when the figures per row do not rise with the rows.
"""

import argparse
import csv
import json
import resource
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

from rlkit.data.data_settings import DataSettings
from rlkit.data.prompts import load_prompts

FORMATS = ("csv", "jsonl", "json", "parquet")


def write(path: Path, count: int) -> None:
    question = "A shop has {} apples, and sells 7. How many apples are left at the end of the day?"
    rows = [{"prompt": question.format(n + 7), "solution": str(n), "level": n % 5} for n in range(count)]
    if path.suffix == ".parquet":
        pq.write_table(pa.Table.from_pylist(rows), path)
        return
    with path.open("w", newline="") as file:
        if path.suffix == ".csv":
            writer = csv.DictWriter(file, list(rows[0]))
            writer.writeheader()
            writer.writerows(rows)
        elif path.suffix == ".jsonl":
            file.writelines(json.dumps(row) + "\n" for row in rows)
        else:
            json.dump(rows, file)


def peak_bytes() -> int:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


def measure(path: Path) -> tuple[float, int]:
    """Seconds, and bytes of peak memory above that of the imports."""
    memory, start = peak_bytes(), time.perf_counter()
    load_prompts(DataSettings(dataset_name=str(path), test_split_size=0.01))
    return time.perf_counter() - start, peak_bytes() - memory


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("rows", nargs="*", type=int, default=[100_000, 1_000_000])
    counts = parser.parse_args().rows
    print("| format | rows | file MB | seconds | peak MB | microseconds a row | bytes a row |\n" + "|---" * 7 + "|")
    # Writing gets its own process too: a child inherits its parent's peak memory.
    pool = ProcessPoolExecutor(1, get_context("spawn"), max_tasks_per_child=1)
    with tempfile.TemporaryDirectory() as folder, pool:
        for kind in FORMATS:
            for count in counts:
                path = Path(folder) / f"rows.{kind}"
                pool.submit(write, path, count).result()
                seconds, memory = pool.submit(measure, path).result()
                print(
                    f"| {kind} | {count:,} | {path.stat().st_size / 1e6:.1f} | {seconds:.2f} | {memory / 1e6:.0f} "
                    f"| {seconds / count * 1e6:.1f} | {memory / count:.0f} |",
                    flush=True,
                )


if __name__ == "__main__":
    main()
