"""Small runs that sample with vLLM, be it the real one or a stand-in."""

from peft import LoraConfig

from tests.kit.scripted import logged, make_trainer


def accuracy(completion_ids, **_):
    return [float(sum(ids) % 2) for ids in completion_ids]


def lora(**changes):
    return LoraConfig(**{"r": 4, "target_modules": "all-linear"} | changes)


def trainer_on(folder, model, url=None, options=None, **settings):
    """With LoRA, unless `options` say otherwise. Without a `url` the engine is colocated."""
    options = {"rollout_func": None, "reward_funcs": accuracy, "peft_config": lora()} | (options or {})
    server = {"vllm_mode": "server", "vllm_server_base_url": url} if url else {}
    return make_trainer(folder, model, None, options, **{"use_vllm": True, "learning_rate": 0.3} | server | settings)


def recording(drawn):
    """A reward that also keeps each rollout's completions."""

    def reward(completion_ids, **_):
        drawn.append([list(ids) for ids in completion_ids])
        return accuracy(completion_ids)

    return {"reward_funcs": reward}


def assert_draws_follow_the_seed(build, checkpoint):
    """A run repeats and resumes with the same samples, and another seed gives others. `checkpoint` is its first."""

    def drawn(resume=None, **settings):
        build(options=recording(rollouts := []), max_steps=2, **settings).train(resume)
        return rollouts

    first, second = drawn(seed=1, save_strategy="steps", save_steps=1)
    assert first != second and len({*map(tuple, first)}) == len(first)
    assert drawn(seed=1) == [first, second]
    assert drawn(seed=1, resume=checkpoint) == [second]
    assert not {*map(str, drawn(seed=2))} & {str(first), str(second)}


def gaps(trainer):
    """The largest difference between the engine's log-probs and the trainer's, in each step."""
    return logged(trainer, "sampling/sampling_logp_difference/max")


def through_trl(prompts, trainer):
    """A `rollout_func` that samples as TRL's trainer does."""
    ids = trainer.processing_class(prompts)["input_ids"]
    drawn = trainer.vllm_generation.generate(prompts=ids, images=None, num_generations=trainer.num_generations)
    logprobs = [[best[0] for best in row] for row in drawn[2]]
    return {"prompt_ids": drawn[0], "completion_ids": drawn[1], "logprobs": logprobs}
