"""`make gpu-check`'s own checks, rehearsed on a CPU."""

import torch
from accelerate.state import AcceleratorState

from benchmarks import gpu_check
from benchmarks.workloads import TINY
from rlkit.policy import segments


def test_the_gpu_check_passes_a_right_update_and_fails_a_wrong_one_in_both_precisions(tmp_path, monkeypatch):
    @torch.compiler.set_stance("force_eager")
    def verdicts():
        try:
            return [error < bound for _, error, bound in gpu_check.check_update(TINY, "cpu", True, str(tmp_path))]
        finally:
            AcceleratorState._reset_state(reset_partial_state=True)

    assert verdicts() == [True] * 6
    attend = segments.Segments.attend  # the start-up check is too short to meet the sliding window
    monkeypatch.setattr(segments.Segments, "attend", lambda *a: attend(*a[:-1], a[-1]._replace(window=None)))
    assert verdicts() == [False] * 6
