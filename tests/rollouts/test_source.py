"""What a rollout holds on to, and what it logs."""

import weakref

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from rlkit.common.errors import InputError
from rlkit.rollouts import log
from rlkit.rollouts.filter import collect, in_rounds
from rlkit.rollouts.types import Trajectory
from tests.kit.models import EOS, tiny
from tests.kit.scripted import Script, first_groups, logged, make_trainer, numbered


def test_refill_frees_a_flat_groups_tokens_before_it_draws_again(tmp_path):
    trainer = make_trainer(tmp_path, tiny(), Script(flat=range(1, 12)), zero_variance="refill")
    source, seen, alive = trainer.pipeline.source(), {}, []

    def draw(count):
        alive.append([position for position, tokens in seen.items() if tokens() is not None])
        groups = source.draw(trainer.stream.take(count), 3)
        seen.update({group.prompt.position: weakref.ref(group.trajectories[0]) for group in groups})
        return groups

    assert [group.prompt.position for group in collect(in_rounds(draw), trainer.pipeline.specs.filter).groups] == [
        0,
        12,
        13,
        14,
    ]
    assert alive == [[], [0], [0], [0]]


@pytest.mark.parametrize(("log_completions", "rows"), [(False, 30), (True, 60)])
def test_text_is_kept_for_a_bounded_sample_unless_all_of_it_is_logged(tmp_path, log_completions, rows):
    trainer = make_trainer(
        tmp_path, tiny(), per_device_train_batch_size=30, log_completions=log_completions, max_steps=1
    )
    trainer.train()
    assert [(row.prompt.position, row.member) for row in trainer.transcripts] == [divmod(n, 3) for n in range(rows)]


def test_bigrams_are_counted_in_the_first_whole_groups(tmp_path, monkeypatch):
    monkeypatch.setattr(log, "MEASURED_TOKENS", 1)
    trainer = make_trainer(tmp_path, tiny(vocab_size=99), max_steps=1)
    trainer.rollout_func = lambda prompts, _: {
        "prompt_ids": [[5]] * 12,
        "completion_ids": [[6, 6, 6] if prompt == "0" else [7, 8, 9] for prompt in prompts],
        "logprobs": None,
        "score": [0] * 12,
    }
    trainer.train()
    assert logged(trainer, "completions/repetition") == [0.5]
    assert logged(trainer, "completions/distinct_bigrams") == pytest.approx([1 / 6])
    assert logged(trainer, "completions/distinct") == [2 / 12]


def test_metrics_of_no_reward_and_no_stop_token_are_left_out(tmp_path):
    cut_off = {"prompt_ids": [[5]] * 12, "completion_ids": [[6]] * 12, "logprobs": None, "score": [None] * 12}
    trainer = make_trainer(tmp_path, tiny(), lambda *_: cut_off, {"eval_dataset": numbered(12)}, max_steps=1)
    with pytest.raises(InputError, match="nothing to learn from"):
        trainer.train()
    for prefix, line in (("", trainer.state.log_history[0]), ("eval_", trainer.evaluate())):
        assert line[f"{prefix}rewards/scripted_reward/unscored"] == line[f"{prefix}completions/clipped_ratio"] == 1
        assert not {f"{prefix}reward", f"{prefix}reward_std", f"{prefix}rewards/scripted_reward/mean"} & line.keys()
        assert not [name for name in line if name.endswith(("/std", "terminated_length", "bigrams"))]


@given(st.lists(st.booleans(), max_size=12))
def test_turns_are_the_stretches_that_the_policy_wrote(live):
    turns = Trajectory(np.zeros(1), np.zeros(len(live)), np.array(live, bool), True, "", "", None).turns
    stretches = "".join("x" if flag else " " for flag in live).split()
    assert [turn.stop - turn.start for turn in turns] == list(map(len, stretches))
    assert all(all(live[turn]) for turn in turns)


@pytest.mark.parametrize("kind", [list, tuple, np.array, torch.tensor])
def test_a_rollout_func_may_return_any_kind_of_sequence(tmp_path, kind):
    rows = {"prompt_ids": [5, 6], "completion_ids": [7, EOS, 0], "logprobs": [-1.0, -2.0, 0.0], "env_mask": [1, 1, 1]}
    output = {name: [kind(row)] * 12 for name, row in rows.items()} | {"score": [0] * 12}
    row = first_groups(make_trainer(tmp_path, tiny(), lambda *_: output))[0].trajectories[0]
    assert (row.tokens.tolist(), row.sampler_logp.tolist(), row.stopped) == ([7, EOS], [-1, -2], True)


def test_a_rollout_func_reads_the_group_size_of_its_call_from_the_trainer(tmp_path):
    sizes = []

    def rollout(prompts, trainer):
        sizes.append(trainer.num_generations)
        return Script()(prompts, trainer)

    settings = {"eval_strategy": "steps", "eval_steps": 1, "max_steps": 2}
    make_trainer(tmp_path, tiny(), rollout, {"eval_dataset": numbered(2)}, **settings).train()
    assert sizes == [3, 1, 3, 1]


@pytest.mark.parametrize("output", [None, {"prompt_ids": []}])
def test_a_rollout_func_that_returns_something_else_is_named(tmp_path, output):
    with pytest.raises(InputError, match=r"`rollout_func` must return.*completion_ids"):
        make_trainer(tmp_path, tiny(), lambda *_: output).train()
