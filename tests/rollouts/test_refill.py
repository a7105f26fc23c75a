"""Which prompts refill trains on, and what its metrics count."""

import random
from statistics import mean
from types import SimpleNamespace

import pytest
from datasets import IterableDataset
from transformers import TrainerCallback

from rlkit.rollouts.stream import PromptStream
from tests.kit.exactness import assert_exact
from tests.kit.models import tiny
from tests.kit.oracle import Spec
from tests.kit.scripted import Script, logged, make_trainer, numbered


def test_the_stream_goes_on_after_the_last_prompt_that_was_needed(tmp_path):
    script, seen = Script(flat=(1, 9)), []

    def rollout(prompts, trainer):
        seen.append([int(prompt) for prompt in prompts[::3]])
        return script(prompts, trainer)

    def reward(prompts, score, log_metric, **_):
        log_metric("number", mean(map(int, prompts)))
        return score

    def column(key, numbers):
        return [script.row(number, member)[key] for number in numbers for member in range(3)]

    def tokens(numbers):
        return sum(map(len, column("completion_ids", numbers)))

    trainer = make_trainer(tmp_path, tiny(), rollout, {"reward_funcs": reward}, zero_variance="refill")
    trainer.train()
    assert seen == [[0, 1, 2, 3], [4, 5], [5, 6, 7, 8], [9, 10, 11, 12], [13, 14]]
    assert logged(trainer, "refill/rounds") == [1, 0, 1]
    assert logged(trainer, "sampled_prompts") == [5, 9, 14]
    assert logged(trainer, "sampled_tokens") == [tokens(range(end)) for end in (5, 9, 14)]
    assert logged(trainer, "refill/discarded_tokens") == [tokens([5]), 0, tokens([14])]

    firsts = [range(start, start + 4) for start in (0, 5, 9)]
    assert logged(trainer, "reward") == pytest.approx([mean(column("score", numbers)) for numbers in firsts])
    assert logged(trainer, "number") == [mean(numbers) for numbers in firsts]
    assert logged(trainer, "frac_reward_zero_std") == [0.25, 0, 0.25]


@pytest.mark.filterwarnings("ignore:Refill did not find")
@pytest.mark.parametrize("seed", range(4))
def test_the_float64_loop_picks_the_same_prompts_wherever_the_flat_groups_are(tmp_path, seed):
    rng = random.Random(seed)
    script = Script(flat=[number for number in range(60) if rng.random() < 0.6])
    spec = Spec(zero_variance="refill", refills=1 + seed % 2, steps=4)
    assert_exact(tmp_path, tiny(), spec, script, zero_variance="refill", max_refill_rounds=spec.refills, max_steps=4)


def test_an_epoch_uses_each_prompt_once(tmp_path):
    settings = {"zero_variance": "refill", "max_steps": -1, "num_train_epochs": 1, "shuffle_dataset": True}
    trainer, used = make_trainer(tmp_path, tiny(), None, {"train_dataset": numbered(30)}, **settings), []
    trainer.add_callback(type("Spy", (TrainerCallback,), {"on_step_end": lambda *_, **__: used.extend(rows())}))

    def rows():
        return [row.prompt.index for row in trainer.transcripts if row.member == 0]

    trainer.train()
    assert len(used) == len(set(used)) == logged(trainer, "sampled_prompts")[-1] > 26


def test_prompts_that_are_given_back_come_again_and_the_data_is_read_once():
    read = []

    def rows():
        for number in range(1000):
            read.append(number)
            yield {"prompt": str(number)}

    spec = SimpleNamespace(shuffle_dataset=False, seed=0, data_seed=None)
    stream, rng, kept = PromptStream(IterableDataset.from_generator(rows), spec), random.Random(0), []
    for _ in range(50):
        prompts = stream.take(rng.randint(1, 8))
        needed = rng.randint(1, len(prompts))
        kept += prompts[:needed]
        stream.give_back(prompts[needed:])
    assert [(int(prompt.text), prompt.position) for prompt in kept] == [(n, n) for n in range(stream.drawn)]
    assert read == list(range(len(read)))
