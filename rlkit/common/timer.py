"""How long each phase of a step takes, and what to change if it runs out of memory."""

import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager

import torch

from rlkit.common.errors import RunError, is_out_of_memory

MICRO_BATCH = "Lower `per_device_train_batch_size`, and raise `gradient_accumulation_steps` by the same factor"
MEMORY_ADVICE = {
    "sample": "while sampling, with a single row. Lower `max_completion_length` or `vllm_gpu_memory_utilization`",
    "reward": f"in a reward. {MICRO_BATCH}. With `refill`, a lower `sampling_token_budget` leaves more too",
    "score": f"while scoring. {MICRO_BATCH}",
    "update": f"in the update. {MICRO_BATCH}; or set `activation_checkpointing` or `use_peft`, or shard with ZeRO",
}


class Timer:
    def __init__(self) -> None:
        self.seconds = dict.fromkeys(MEMORY_ADVICE, 0.0)
        self._thread = threading.current_thread()  # another must not wait for this one's work on the device

    @contextmanager
    def phase(self, name: str, goes_on: bool = False) -> Iterator[None]:
        """If the phase `goes_on` in a later call, this one does not wait for the device."""
        start = time.perf_counter()
        try:
            yield
        except Exception as error:
            if is_out_of_memory(error):
                raise RunError(f"Out of memory {MEMORY_ADVICE[name]}. `rlkit plan` estimates what fits.") from error
            raise
        if torch.cuda.is_initialized() and not goes_on and threading.current_thread() is self._thread:
            torch.cuda.synchronize()
        self.seconds[name] += time.perf_counter() - start

    def add(self, other: "Timer") -> None:
        self.seconds = {name: seconds + other.seconds[name] for name, seconds in self.seconds.items()}

    def metrics(self) -> dict[str, float]:
        phases = {f"time/{name}": seconds for name, seconds in self.seconds.items()}
        return phases | {"step_time": sum(phases.values())}
