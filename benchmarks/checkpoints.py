"""What it costs to check a checkpoint of 1 GB by its content, beside saving it."""

import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from statistics import median

import torch
from safetensors.torch import save_file

from rlkit.common.terminal import show_table
from rlkit.store import checkpoints
from rlkit.store.ledger import Ledger

REPEATS = 3


def seconds(action: Callable[[], object]) -> float:
    start = time.perf_counter()
    action()
    return time.perf_counter() - start


def once(tensors: list[dict[str, torch.Tensor]]) -> tuple[float, float, float]:
    """Weights and Adam's two moments, written as a trainer writes them."""
    with tempfile.TemporaryDirectory(dir=".") as run:
        start = time.perf_counter()
        with Ledger(Path(run)).drafting("checkpoint", by_name=True) as draft:
            (folder := draft / "checkpoint-1").mkdir()
            save_file(tensors[0], folder / "model.safetensors")
            torch.save(tensors[1:], folder / "optimizer.pt")
            sealing = seconds(lambda: checkpoints.seal(folder, {}))
        saving = time.perf_counter() - start - sealing
        return saving, sealing, seconds(lambda: checkpoints.check_whole(Path(run, "checkpoint-1")))


if __name__ == "__main__":
    thirds = [{str(index): torch.rand(8_333_334) for index in range(10)} for _ in range(3)]
    columns = zip(*(once(thirds) for _ in range(REPEATS)), strict=True)
    titles = ["saving, without digests", "taking the digests", "checking them, to resume"]
    show_table(["1 GB", "seconds"], [(title, f"{median(c):.2f}") for title, c in zip(titles, columns, strict=True)])
