"""`make gpu-check`: the same jobs on NVIDIA GPUs, under each config that their number allows."""

import json

import pytest
import torch

from tests.kit import layouts
from tests.kit.commands import lines
from tests.kit.exactness import TOLERANCE

PROCESSES = {"single_gpu": 1, "multi_gpu": 2, "zero1": 2, "zero2": 2, "zero3": 2, "zero3_offload": 2}


@pytest.mark.gpu
@pytest.mark.parametrize("bf16", [False, True])
@pytest.mark.parametrize("config", PROCESSES)
def test_each_config(tmp_path, config, bf16):
    if torch.cuda.device_count() < PROCESSES[config]:
        pytest.skip(f"needs {PROCESSES[config]} GPU(s)")
    # Offloading swaps the optimizer for DeepSpeed's Adam, which the SGD loop cannot be compared with.
    offload = config.endswith("offload")
    layouts.launch(tmp_path, config, PROCESSES[config], bf16=bf16, **({"optim": "adamw_torch"} if offload else {}))
    for name in () if offload else layouts.CASES:
        # In bf16, rounding the weights is itself a good part of so small an update.
        assert max(layouts.errors(tmp_path, name)) < (0.5 if bf16 else TOLERANCE), name
    run = tmp_path / "sampled_ppo" / "run"
    facts, metrics = json.loads((run / "run.json").read_text()), lines(run / "metrics.jsonl")
    assert (facts["hardware"]["device"], facts["num_processes"]) == ("cuda", PROCESSES[config])
    assert metrics[0]["kl"] == pytest.approx(0, abs=1e-4) and metrics[-1]["kl"] > 0
