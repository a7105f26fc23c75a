"""The sampler that uses the policy's own weights."""

import pytest

from rlkit.policy.token_choice import Key, Request
from tests.kit import oracle
from tests.kit.models import tiny
from tests.kit.scripted import make_trainer


def accuracy(completions, **_):
    return [float(len(completion) % 2) for completion in completions]


def trainer_with(folder, **settings):
    return make_trainer(folder, tiny(), None, {"rollout_func": None, "reward_funcs": accuracy}, **settings)


def test_a_second_turn_on_fewer_rows_with_what_is_left_of_their_budgets(tmp_path):
    sampler = trainer_with(tmp_path).pipeline.sampler()
    first = sampler.sample([Request([5, 6], 3, Key(0, False, 0, member)) for member in range(4)])
    requests = [
        Request([5, 6, *first[row].tokens, 9], left, Key(0, False, 0, row, 1)) for row, left in ((1, 2), (3, 5))
    ]
    second = sampler.sample(requests)
    assert [len(sample.tokens) for sample in second] == [2, 5]
    for request, sample in zip(requests, second, strict=True):
        row = {"prompt_ids": request.ids, "completion_ids": sample.tokens.tolist(), "live": range(request.budget)}
        assert sample.logp == pytest.approx(oracle.log_probs(tiny(), row, 1.0)[0].tolist(), abs=1e-5)
    assert sampler.sample([]) == []
