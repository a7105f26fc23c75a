"""Step rewards, from text to each token's advantage, on examples worked out here."""

from statistics import mean, stdev

import pytest

from rlkit.rewards.steps import split_steps
from rlkit.rollouts.filter import is_flat
from tests.kit.models import EOS, VOCABULARY, tiny, tokenizer
from tests.kit.scripted import first_groups, first_rollout, logged, make_trainer

WORDS = tokenizer(merged=[".\n", "\n1", "\n2\n"])


def ids(*tokens):
    return [EOS if token == "$" else WORDS.convert_tokens_to_ids(token) for token in tokens]


@pytest.mark.parametrize(
    ("tokens", "separator", "texts", "ends"),
    [
        (ids(*"1\n2$"), "\n", ["1", "2"], [1, 3]),
        (ids("1", ".\n", "2", "$"), "\n", ["1.", "2"], [1, 3]),
        (ids("3", "\n1", "4", "$"), "\n", ["3", "14"], [1, 3]),
        (ids("1", "\n2\n", "3"), "\n", ["1", "2", "3"], [1, 1, 2]),
        (ids(*"1\n2\n\n3"), "\n\n", ["1\n2", "3"], [4, 5]),
        (ids(*"\n1\n\n2\n$"), "\n", ["1", "2"], [2, 6]),
        (ids(*"12$"), "\n", ["12"], [2]),
        (ids("$"), "\n", [], []),
    ],
)
def test_steps_end_on_the_token_that_completes_their_separator(tokens, separator, texts, ends):
    assert split_steps(tokens, separator, lambda part: WORDS.decode(part, skip_special_tokens=True)) == (texts, ends)


def test_a_separator_of_several_bytes_ends_on_its_last():
    assert split_steps("aкиb".encode(), "ки", lambda part: bytes(part).decode(errors="replace")).ends == [4, 5]


# Step rewards 1, 3 | 5 | 2, masked, 4. The first separator shares a token, the second completion has one step, and
# the last step of the third is cut off.
GROUP = [ids("1", ".\n", "3", "$"), ids(*"5$"), ids(*"2\nx\n4")]
S = {reward: (reward - 3) / (stdev([1, 3, 5, 2, 4]) + 1e-4) for reward in range(1, 6)}
TO_GO = [[S[1] + S[3]] * 2 + [S[3]] * 2, [S[5]] * 2, [S[2] + S[4]] * 2 + [S[4]] * 3]
OWN = [[S[1]] * 2 + [S[3]] * 2, [S[5]] * 2, [S[2]] * 2 + [0, 0, S[4]]]


def first_digit(steps, **_):
    return [[int(step[0]) if step[0].isdigit() else None for step in row] for row in steps]


def trainer_on(tmp_path, outcome=None, group=GROUP, **settings):
    options = {
        "reward_funcs": outcome and (lambda **_: outcome),
        "step_reward_funcs": first_digit,
        "processing_class": WORDS,
        "rollout_func": lambda *_: {"prompt_ids": [[5, 6]] * 3, "completion_ids": group, "logprobs": None},
    }
    sizes = {"per_device_train_batch_size": 3, "gradient_accumulation_steps": 1}
    return make_trainer(tmp_path, tiny(vocab_size=VOCABULARY + 3), None, options, **sizes | settings)


def advantages(trainer):
    return [value for _, row in sorted(first_rollout(trainer).own.items()) for value in row.advantages[row.live]]


def flat(rows):
    return [value for row in rows for value in row]


@pytest.mark.parametrize(("credit", "expected"), [("to_go", TO_GO), ("own", OWN)])
def test_group_credit_with_and_without_an_outcome(tmp_path, credit, expected):
    assert advantages(trainer_on(tmp_path, step_credit=credit)) == pytest.approx(flat(expected))
    shifted = [[value + outcome for value in row] for row, outcome in zip(expected, [1, -1, 0], strict=True)]
    trainer = trainer_on(tmp_path, [2, 0, None], step_credit=credit, scale_rewards="none")
    assert advantages(trainer) == pytest.approx(flat(shifted))


@pytest.mark.parametrize(
    "settings",
    [{"advantage": "batch", "gamma": 0.5}, {"algorithm": "ppo", "lam": 0.5, "beta": 0}],
    ids=["batch", "gae"],
)
def test_over_time_a_steps_reward_lands_on_its_last_token(tmp_path, settings):
    # Token rewards 0 1 0 3+8 | 0 5 | 0 2 0 0 4, halved at each token back. A new critic predicts 0.
    raw = [1.875, 3.75, 5.5, 11, 2.5, 5, 1.25, 2.5, 1, 2, 4]
    expected = [(value - mean(raw)) / stdev(raw) for value in raw]
    assert advantages(trainer_on(tmp_path, [8, 0, 0], **settings)) == pytest.approx(expected)


def test_a_group_is_flat_only_if_its_steps_are_equal_too(tmp_path):
    def flatness(trainer):
        return [is_flat(group, trainer.pipeline.specs.filter) for group in first_groups(trainer)]

    assert flatness(trainer_on(tmp_path, [1, 1, 1])) == [False]
    assert flatness(trainer_on(tmp_path, [1, 1, 1], [ids(*"2\n2$"), ids(*"2$"), ids(*"x$")])) == [True]


@pytest.mark.parametrize("settings", [{"step_credit": "own"}, {"algorithm": "ppo", "num_iterations": 1}], ids=str)
def test_a_tiny_model_learns_from_step_rewards_alone(tmp_path, settings):
    def starts_with_a_digit(steps, **_):
        return [[float(step[0].isdigit()) for step in row] for row in steps]

    options = {"reward_funcs": None, "rollout_func": None, "step_reward_funcs": starts_with_a_digit}
    learning = {"optim": "adamw_torch", "learning_rate": 0.004, "max_steps": 60, "per_device_train_batch_size": 24}
    trainer = make_trainer(tmp_path, tiny(), None, options, **learning | settings)
    trainer.train()
    rewards = logged(trainer, "reward")
    assert mean(rewards[:5]) < 0.45 and mean(rewards[-5:]) > 0.75
