"""Count the tokens that episodes send through the model, and time episodes whose environment is slow."""

import tempfile
import time
from functools import partial

from datasets import Dataset

import rlkit
from benchmarks.workloads import TINY, random_model, word_tokenizer
from rlkit.common.terminal import show_table
from rlkit.rollouts.types import trajectories_of

EPISODES, GROUP, TURNS = 64, 8, 4


class Sleeps(rlkit.TextEnvironment):
    def __init__(self, seconds: float) -> None:
        self.seconds = seconds

    def step(self, text: str) -> tuple[str, float, bool]:
        time.sleep(self.seconds)
        return "one two three four five", 0.0, False


def play(seconds: float, **settings: int) -> list[str]:
    """The tokens computed, as a share of those that the episodes hold, and the seconds a turn."""
    sizes = {"per_device_train_batch_size": EPISODES, "num_generations": GROUP, "max_completion_length": 128}
    data = Dataset.from_dict({"prompt": [f"w{20 + row} " * 50 for row in range(EPISODES // GROUP)]})
    with tempfile.TemporaryDirectory() as folder:
        args = rlkit.GRPOConfig(folder, max_turns=TURNS, max_turn_length=16, use_cpu=True, **sizes, **settings)
        words, game, counts = word_tokenizer(TINY["vocab_size"]), partial(Sleeps, seconds), []
        trainer = rlkit.GRPOTrainer(random_model(TINY), None, args, data, None, words, environment_factory=game)
        trainer.model.get_input_embeddings().register_forward_hook(lambda _, ids, __: counts.append(ids[0].numel()))
        start = time.perf_counter()
        rows = trajectories_of(trainer.pipeline.source().draw(trainer.stream.take(len(data)), GROUP))
    held = sum(len(row.prompt_ids) for row in rows[::GROUP]) + sum(len(row.tokens) - 1 for row in rows)
    return [f"{sum(counts) / held:.2f}", f"{(time.perf_counter() - start) / TURNS:.2f}"]


if __name__ == "__main__":
    cases = {
        "no sleep": play(0),
        "each call sleeps for a second, on threads": play(1, max_concurrent_calls=EPISODES),
        "a cache for half of them": play(0, sampling_token_budget=EPISODES // 2 * 192),
    }
    header = [f"{EPISODES} episodes of {TURNS} turns", "times that a token is computed", "seconds a turn"]
    show_table(header, [[name, *figures] for name, figures in cases.items()])
