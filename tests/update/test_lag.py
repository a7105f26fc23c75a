"""`rollout_lag`: which weights sample, what overlaps, and what a checkpoint holds."""

import threading
from copy import deepcopy

import pytest
from transformers import TrainerCallback

from rlkit.common.errors import InputError, RewardError, SamplerFailure
from rlkit.rollouts import vllm_client
from tests.kit import fake_vllm, lagged
from tests.kit.episodes import SETTINGS as EPISODES
from tests.kit.episodes import Parity
from tests.kit.exactness import TOLERANCE
from tests.kit.models import relative_error, tiny, tokenizer, weights, with_lora
from tests.kit.scripted import Script, logged, make_trainer, numbered
from tests.kit.vllm_runs import trainer_on

SAVING = {"save_strategy": "steps", "save_steps": 1}


def trainer_with(folder, model=None, options=None, **settings):
    options = lagged.recording(folder) | (options or {})
    return make_trainer(folder / "run", model or tiny(), None, options, **lagged.SETTINGS | settings)


@pytest.mark.parametrize(
    ("settings", "spec"),
    [
        ({"beta": 0.1}, {"beta": 0.1}),
        ({"zero_variance": "refill", "refill_ahead": True}, {"zero_variance": "refill"}),
        ({"num_iterations": 2, "max_steps": 6}, {"passes": 2, "steps": 6}),
    ],
)
def test_it_gives_the_float64_loops_update_and_not_that_without_a_lag(tmp_path, settings, spec):
    (trainer := trainer_with(tmp_path, **settings)).train()
    assert lagged.error(trainer.model, tiny(), tmp_path, **spec) < TOLERANCE
    assert lagged.error(trainer.model, tiny(), tmp_path, **spec, lag=0) > 20 * TOLERANCE


def test_rewards_run_during_the_update_and_nothing_is_drawn_in_vain(tmp_path):
    updated, seen = [threading.Event() for _ in range(4)], []

    def reward(prompts, trainer_state, **_):
        if number := int(prompts[0]) // 4:
            assert updated[number - 1].wait(60)  # the update on the rollout before, which must not wait for this
        seen.append((number, trainer_state.global_step))
        return [row % 2 for row in range(len(prompts))]

    class Reporter(TrainerCallback):
        def on_step_end(self, args, state, control, **_):
            updated[state.global_step - 1].set()

    (trainer := trainer_with(tmp_path, options={"reward_funcs": reward, "callbacks": [Reporter()]})).train()
    assert seen == [(0, 0), (1, 0), (2, 1), (3, 2)] and logged(trainer, "sampled_prompts") == [4, 8, 12, 16]


def without_times(trainer):
    lines = [line for line in trainer.state.log_history if "reward" in line]
    return [{name: value for name, value in line.items() if "time" not in name} for line in lines]


@pytest.mark.parametrize(
    ("settings", "options"),
    [
        ({"zero_variance": "refill", "refill_ahead": True, "num_iterations": 2, "max_steps": 6}, {}),
        (EPISODES | {"algorithm": "ppo", "num_iterations": 1}, {"environment_factory": Parity, "reward_funcs": None}),
    ],
)
def test_a_resume_takes_the_waiting_rollout_from_the_checkpoint(tmp_path, settings, options):
    (whole := trainer_with(tmp_path, None, options, **settings, **SAVING)).train()
    (resumed := trainer_with(tmp_path / "again", None, options, **settings)).train(tmp_path / "run/checkpoint-3")
    assert relative_error(weights(resumed.model), weights(whole.model), weights(tiny())) == 0
    assert without_times(resumed) == without_times(whole) and not lagged.Replay(tmp_path / "again").calls
    assert repr(resumed.transcripts) == repr(whole.transcripts)  # they hold NaN


@pytest.mark.parametrize("lora", [False, True])
def test_a_rollout_whose_reward_failed_is_drawn_again_by_its_own_weights(tmp_path, lora):
    def model():
        return with_lora(tiny()) if lora else tiny()

    def failing(prompts, completion_ids, **_):
        if "8" in prompts:
            raise OSError("the judge is away")
        return list(map(lagged.score, prompts, completion_ids))

    (whole := trainer_with(tmp_path / "whole", model())).train()
    with pytest.raises(RewardError, match="the judge is away"):
        trainer_with(tmp_path, model(), {"reward_funcs": failing}, save_strategy="steps").train()
    (resumed := trainer_with(tmp_path, model())).train(True)
    assert [call["step"] for call in lagged.Replay(tmp_path).calls] == [1, 2]
    assert relative_error(weights(resumed.model), weights(whole.model), weights(model())) == 0


def test_solved_prompts_are_passed_over_as_late_as_the_weights_know_them(tmp_path):
    def reward(prompts, **_):
        seen.append([int(prompt) for prompt in prompts[::3]])
        return [1.0 if prompt == "0" else row % 2 / 2 for row, prompt in enumerate(prompts)]

    seen, options = [], {"reward_funcs": reward, "train_dataset": numbered(5)}
    trainer_with(tmp_path, None, options, skip_solved=0.9, max_steps=3).train()
    assert seen == [[0, 1, 2, 3], [4, 0, 1, 2], [3, 4, 1, 2]]


def test_a_lag_without_its_correction_is_refused(tmp_path):
    with pytest.raises(InputError, match="`rollout_lag`"):
        trainer_with(tmp_path, vllm_importance_sampling_correction=False)
    with pytest.raises(InputError, match="Return `logprobs`"):
        make_trainer(tmp_path, tiny(), Script(), rollout_lag=1).train()


def test_a_server_samples_during_the_update_and_an_outage_changes_no_weight(tmp_path, tiny_llama, monkeypatch):
    def build(name, **options):
        settings = lagged.SETTINGS | {"zero_variance": "refill", "save_strategy": "steps", "vllm_server_timeout": 1}
        return trainer_on(
            tmp_path / name, server.name, server.url, lagged.recording(tmp_path / name) | options, **settings
        )

    class Reporter(TrainerCallback):
        def on_step_end(self, args, state, control, **_):
            updated.set()

    def held_back(path, body):
        """The second rollout is answered only once the first update is over."""
        if body.get("prompt") == tokenizer()("8")["input_ids"]:
            assert updated.wait(60)

    monkeypatch.setattr(vllm_client, "PAUSE", 0.001)
    with fake_vllm.Server(tiny_llama) as server:
        updated = threading.Event()
        start = deepcopy((whole := build("whole", callbacks=[Reporter()])).model)
        server.mishap = held_back
        whole.train()
        assert lagged.error(whole.model, start, tmp_path / "whole", zero_variance="refill") < TOLERANCE

        server.mishap = lambda path, body: "drop" if body.get("prompt") == tokenizer()("17")["input_ids"] else None
        with pytest.raises(SamplerFailure):
            build("broken").train()
        server.mishap = lambda path, body: None
        (resumed := build("broken")).train(True)
    assert relative_error(weights(resumed.model), weights(whole.model), weights(start)) == 0


def test_with_a_server_an_environment_stays_on_the_main_thread(tmp_path, tiny_llama):
    class Watched(Parity):
        def step(self, text):
            threads.add(threading.current_thread())
            return super().step(text)

    threads, options = set(), {"environment_factory": Watched, "reward_funcs": None}
    with fake_vllm.Server(tiny_llama) as server:
        trainer_on(tmp_path, server.name, server.url, options, **EPISODES | {"rollout_lag": 1, "max_steps": 2}).train()
    assert threads == {threading.main_thread()}


def test_a_checkpoint_takes_whatever_a_reward_has_logged(tmp_path):
    def reward(completion_ids, log_extra, **_):
        log_extra("pairs", [{tuple(ids): 1} for ids in completion_ids])
        return list(map(sum, completion_ids))

    trainer_with(tmp_path, None, {"reward_funcs": reward}, max_steps=2, **SAVING).train()
    assert (tmp_path / "run/checkpoint-1/waiting/rollout_0.pt").is_file()
