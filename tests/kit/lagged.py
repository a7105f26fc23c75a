"""Runs with real sampling, whose reward writes down the samples for the float64 loop."""

import json
import os
from pathlib import Path

from tests.kit import oracle
from tests.kit.commands import lines
from tests.kit.models import relative_error, tokenizer, weights

SETTINGS = {"rollout_lag": 1, "learning_rate": 0.3, "max_steps": 4, "stop_token_id": [40, 41, 42]}


def score(prompt, ids):
    return 0.5 if int(prompt) % 3 == 1 else sum(ids) / 100


def recording(folder):
    """Options for a trainer with groups of three."""

    def reward(prompts, completion_ids, trainer_state, **_):
        rows = [[prompts[at], completion_ids[at : at + 3]] for at in range(0, len(prompts), 3)]
        Path(folder).mkdir(parents=True, exist_ok=True)
        with Path(folder, f"samples-{os.getpid()}.jsonl").open("a") as file:
            file.write(json.dumps({"step": trainer_state.global_step, "groups": rows}) + "\n")
        return list(map(score, prompts, completion_ids))

    return {"rollout_func": None, "reward_funcs": reward}


class Replay:
    """A prompt that refill gave back was sampled again later, and that time counts."""

    def __init__(self, folder):
        self.calls = sorted(
            (c for file in Path(folder).glob("samples-*") for c in lines(file)), key=lambda c: c["step"]
        )
        self.groups = {int(prompt): group for call in self.calls for prompt, group in call["groups"]}

    def row(self, number, member):
        ids = self.groups[number][member]
        row = {"prompt_ids": tokenizer()(str(number))["input_ids"], "completion_ids": ids, "logprobs": None}
        return row | {"score": score(number, ids), "env_mask": [1] * len(ids)}


def error(trained, start, folder, **spec):
    """From the float64 loop, which works out the older weights' log-probs itself."""
    expected, _ = oracle.train(oracle.Spec(**{"lag": 1, "rate": 0.3, "steps": 4} | spec), Replay(folder), start)
    return relative_error(weights(trained), weights(expected), weights(start))
