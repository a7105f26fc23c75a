"""A GPU that torch cannot use. The calls are those of a CUDA build of torch beside a driver that is too old."""

import pytest
import torch

from rlkit import GRPOConfig
from rlkit.common.errors import InputError


@pytest.fixture(autouse=True)
def _old_driver(monkeypatch):
    def init():
        raise RuntimeError("The NVIDIA driver on your system is too old (found version 12040). Please update it.")

    monkeypatch.setattr(torch.accelerator, "is_available", lambda: False)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(torch.cuda, "init", init)


def test_it_is_refused_with_the_cause():
    with pytest.raises(InputError, match=r"too old \(found version 12040\). Update the driver.*`use_cpu: true`"):
        GRPOConfig("unused")


def test_the_cpu_may_be_asked_for_and_a_hidden_gpu_is_none(monkeypatch):
    assert GRPOConfig("unused", use_cpu=True).device.type == "cpu"
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 0)
    assert GRPOConfig("unused").use_cpu
