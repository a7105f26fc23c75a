"""`make test-gpus`: the same jobs on NVIDIA GPUs, under each config that their number allows."""

import json

import pytest
import torch

from tests.kit import layouts
from tests.kit.commands import lines
from tests.kit.exactness import TOLERANCE

PROCESSES = {"single_gpu": 1, "multi_gpu": 2, "zero1": 2, "zero2": 2, "zero3": 2, "zero3_offload": 2}


@pytest.mark.gpu
@pytest.mark.parametrize("config", PROCESSES)
def test_each_config(tmp_path, config):
    if torch.cuda.device_count() < PROCESSES[config]:
        pytest.skip(f"needs {PROCESSES[config]} GPU(s)")
    # Offloading swaps the optimizer for DeepSpeed's Adam, which the SGD loop cannot be compared with.
    offload, folders = config.endswith("offload"), {False: tmp_path / "float32", True: tmp_path / "bfloat16"}
    for bf16, folder in folders.items():
        layouts.launch(folder, config, PROCESSES[config], bf16=bf16, **({"optim": "adamw_torch"} if offload else {}))
    for name in layouts.CASES:
        assert offload or max(layouts.errors(folders[False], name)) < TOLERANCE, name
        # A pass in bfloat16 is too coarse for the float64 loop's tolerance, so there the gradient is compared.
        exact, rounded = (json.loads((folder / name / "facts.json").read_text()) for folder in folders.values())
        assert rounded["gradient"] == pytest.approx(exact["gradient"], rel=0.05), name
    run = folders[True] / "sampled_ppo" / "run"
    facts, metrics = json.loads((run / "run.json").read_text()), lines(run / "metrics.jsonl")
    assert (facts["hardware"]["device"], facts["num_processes"]) == ("cuda", PROCESSES[config])
    assert metrics[0]["kl"] == pytest.approx(0, abs=1e-4) and metrics[-1]["kl"] > 0
