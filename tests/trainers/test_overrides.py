"""What users of TRL do to a trainer acts, or is refused by name."""

import functools
import inspect

import pytest
import torch
import transformers
import trl
from datasets import Dataset
from peft import LoraConfig
from trl.extras.profiling import profiling_decorator

from rlkit import GRPOConfig, GRPOTrainer
from rlkit.common.errors import InputError
from rlkit.trainers import overrides
from tests.kit.models import relative_error, tiny, tokenizer, weights
from tests.kit.scripted import BASE, Script, logged, make_trainer, numbered, scripted_reward

METHODS = [name for name, _ in inspect.getmembers(trl.GRPOTrainer, inspect.isroutine) if not name.startswith("__")]
# transformers calls these itself where they apply, or users do.
OCCASIONAL = """create_optimizer_and_scheduler _defer_fsdp_gradient_reduction _sync_replicated_trainable_parameters
    _update_auto_batch_size _mixed_mesh_grad_norm end predict init_hf_repo push_to_hub _push_from_checkpoint
    hyperparameter_search call_model_init _tune_save_checkpoint pop_callback
    log_metrics save_metrics save_state metrics_format get_num_trainable_parameters get_learning_rates
    get_optimizer_group"""


def build(kind, folder, **settings):
    args = GRPOConfig(str(folder), **BASE | settings)
    return kind(tiny(), scripted_reward, args, numbered(), numbered(3), tokenizer(), rollout_func=Script())


def trained(trainer):
    trainer.train()
    return weights(trainer.model)


def test_every_method_of_trls_trainer_is_called_or_its_override_is_refused(tmp_path):
    called = set()

    def spy(name):
        def method(self, *args, **kwargs):
            called.add(name)
            return getattr(super(Spy, self), name)(*args, **kwargs)

        return method

    Spy = type("Spy", (GRPOTrainer,), {name: spy(name) for name in METHODS if name not in overrides.UNUSED_METHODS})
    saving = {"save_strategy": "steps", "save_steps": 1, "eval_strategy": "steps", "eval_steps": 1, "max_grad_norm": 1}
    build(Spy, tmp_path, load_best_model_at_end=True, **saving).train()
    build(Spy, tmp_path, **saving).train(tmp_path / "checkpoint-1")
    assert set(METHODS) - called == {*overrides.UNUSED_METHODS, *OCCASIONAL.split(), "_get_tool_suffix_ids"}


@pytest.mark.parametrize("name", overrides.UNUSED_METHODS)
def test_an_override_that_would_have_no_effect_is_refused_with_what_to_use(tmp_path, name):
    mixin = type("Mixin", (), {name: lambda *_: None})
    with pytest.raises(InputError, match=f"Mine overrides `{name}`.*Instead, .*`"):
        build(type("Mine", (mixin, GRPOTrainer), {}), tmp_path)


@pytest.mark.parametrize("decorator", [profiling_decorator, torch.no_grad()], ids=["trl", "torch"])
def test_an_override_under_a_librarys_decorator_is_refused(tmp_path, decorator):
    with pytest.raises(InputError, match="overrides `_calculate_rewards`"):
        build(type("Mine", (GRPOTrainer,), {"_calculate_rewards": decorator(lambda *_: None)}), tmp_path)


def test_a_patch_on_the_trainer_or_on_trls_class_is_refused(tmp_path, monkeypatch):
    trainer = build(GRPOTrainer, tmp_path)
    trainer._compute_loss = functools.partial(trainer._compute_loss)
    with pytest.raises(InputError, match="`_compute_loss`"):
        trainer.train()
    usual = trl.GRPOTrainer._calculate_rewards
    monkeypatch.setattr(trl.GRPOTrainer, "_calculate_rewards", functools.wraps(usual)(lambda *args: usual(*args)))
    with pytest.raises(InputError, match="`_calculate_rewards`"):
        build(GRPOTrainer, tmp_path)


def test_an_override_of_compute_loss_acts_and_is_told_what_its_inputs_lack(tmp_path):
    class Doubled(GRPOTrainer):
        def compute_loss(self, model, inputs, **options):
            return 2 * super().compute_loss(model, inputs, **options)

    class ForTRL(GRPOTrainer):
        def compute_loss(self, model, inputs, **options):
            return inputs["advantages"].sum()

    expected = trained(build(GRPOTrainer, tmp_path, learning_rate=0.1))
    assert relative_error(trained(build(Doubled, tmp_path)), expected, weights(tiny())) < 1e-5
    with pytest.raises(InputError, match=r"no `advantages`.*micro_batch"):
        build(ForTRL, tmp_path).train()


def test_every_attribute_that_trl_sets_acts_or_is_watched(tmp_path):
    args = trl.GRPOConfig(str(tmp_path), use_cpu=True, bf16=False)
    theirs = vars(trl.GRPOTrainer(tiny(), scripted_reward, args, numbered(), None, tokenizer()))
    plain = vars(transformers.Trainer(tiny(), transformers.TrainingArguments(str(tmp_path), use_cpu=True)))
    read = """beta ref_model reward_weights rollout_func eos_token_ids generation_config log_completions log_multimodal
        log_unique_prompts num_completions_to_print"""
    known = {*read.split(), *overrides.COPIES, *overrides.FIXED, *overrides.UNSUPPORTED}
    assert {name for name in theirs.keys() - plain.keys() if not name.startswith("_")} <= known


def digits(completions, **_):
    return [float(sum(map(str.isdigit, completion))) for completion in completions]


def letters(completions, **_):
    return [float(sum(map(str.isalpha, completion))) for completion in completions]


def sampling(folder, options=None, **settings):
    options = {"rollout_func": None, "reward_funcs": [digits, letters]} | (options or {})
    return make_trainer(folder, tiny(), None, options, **{"beta": 0.1, "num_iterations": 2} | settings)


@pytest.fixture(scope="module")
def unchanged(tmp_path_factory):
    return trained(sampling(tmp_path_factory.mktemp("unchanged")))


@pytest.mark.parametrize(
    ("statement", "settings"),
    [
        ("trainer.temperature = 0.5", {"temperature": 0.5}),
        ("trainer.args.temperature = 0.5", {"temperature": 0.5}),
        ("trainer.generation_config.top_k = 3", {"top_k": 3}),
        ("trainer.max_completion_length = 3", {"max_completion_length": 3}),
        ("trainer.epsilon_low = trainer.epsilon_high = 0.01", {"epsilon": 0.01}),
        ("trainer.beta = 2.0", {"beta": 2.0}),
        ("trainer.args.beta = 2.0", {"beta": 2.0}),
        ("trainer.reward_weights = torch.tensor([1.0, -1.0])", {"reward_weights": [1, -1]}),
        ("trainer.reward_weights[1] = 0", {"reward_weights": [1, 0]}),
        ("trainer.args.loss_aggregation = 'constant'", {"loss_aggregation": "constant"}),
        ("trainer.args.surrogate = 'cispo'", {"surrogate": "cispo"}),
        ("trainer.args.kl_placement = 'reward'", {"kl_placement": "reward"}),
        ("trainer.args.kl_target = 1e-4", {"kl_target": 1e-4}),
        ("trainer.scale_rewards = False", {"scale_rewards": "none"}),
        ("trainer.num_iterations = 3", {"num_iterations": 3}),
        ("trainer.shuffle_dataset = True", {"shuffle_dataset": True}),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_an_assignment_trains_like_the_same_setting(tmp_path, unchanged, statement, settings):
    trainer = sampling(tmp_path)
    exec(statement, {"trainer": trainer, "torch": torch})
    result = trained(trainer)
    assert relative_error(result, trained(sampling(tmp_path, **settings)), weights(tiny())) == 0
    assert relative_error(result, unchanged, weights(tiny())) > 1e-4


@pytest.mark.parametrize(
    ("statement", "message"),
    [
        ("trainer.reward_funcs.append(len)", "`trainer.reward_funcs`.*when you build"),
        ("trainer.model = tiny()", "`trainer.model`"),
        ("trainer.compute_metrics = len", "`trainer.compute_metrics`.*not supported"),
        ("trainer.top_entropy_quantile = 0.2", "`trainer.top_entropy_quantile`.*batch layout"),
        ("trainer.args.sync_ref_model = True", "`trainer.args.sync_ref_model`"),
        ("trainer.args.algorithm = 'dapo'", "`trainer.args.algorithm`"),
        ("trainer.generation_config.num_beams = 2", "`trainer.generation_config.num_beams`"),
        ("trainer.args.zero_variance = 'dorp'", "Did you mean `drop`"),
        ("trainer.args.per_device_train_batch_size = 3", "when you build"),
        ("trainer.args.bf16 = True", "`trainer.args.bf16`"),
        ("trainer.args.advantage = 'gae'", "needs a critic"),
        ("trainer.args.zero_variance_reward = 'digit'", "Did you mean `digits`"),
        ("trainer.beta = -1", "0 or more"),
        ("trainer.reward_weights = [1.0]", "Give 2 finite weights"),
        ("trainer.train_dataset = numbered(3)", "too few prompts"),
        ("trainer.train_dataset = chats", "between text and chat"),
    ],
)
def test_an_assignment_that_cannot_act_is_refused(tmp_path, statement, message):
    trainer, chats = sampling(tmp_path), Dataset.from_dict({"prompt": [[{"role": "user", "content": "a"}]] * 4})
    exec(statement, {"trainer": trainer, "tiny": tiny, "numbered": numbered, "chats": chats})
    with pytest.raises(InputError, match=message):
        trainer.train()


@pytest.mark.parametrize("algorithm", ["grpo", "ppo"])
@pytest.mark.parametrize(
    "statement", ["args.activation_checkpointing = True", "model.activation_checkpointing_enable()"]
)
def test_activation_checkpointing_that_is_turned_on_late_changes_no_weight(tmp_path, statement, algorithm):
    late, plain = (make_trainer(tmp_path, tiny(), algorithm=algorithm) for _ in range(2))
    exec(statement, vars(late))
    assert relative_error(trained(late), trained(plain), weights(tiny())) < 1e-4
    assert late.model.is_activation_checkpointing


def test_all_copies_of_a_setting_follow_the_one_that_was_changed(tmp_path):
    trainer = sampling(tmp_path, max_steps=1)
    for owner, value in ((trainer.args, 0.5), (trainer, 1.0), (trainer.generation_config, 0.7)):
        owner.temperature = value
        trainer.train()
        assert [o.temperature for o in (trainer, trainer.args, trainer.generation_config, trainer.policy.scorer)] == [
            value
        ] * 4


def test_beta_can_be_raised_from_0_only_where_there_is_a_reference(tmp_path):
    whole, lora = sampling(tmp_path, beta=0), sampling(tmp_path, {"peft_config": LoraConfig()}, beta=0)
    whole.beta = lora.beta = 0.1
    with pytest.raises(InputError, match="no reference"):
        whole.train()
    lora.train()
    assert logged(lora, "kl")[0] == 0 < logged(lora, "kl")[-1]


def test_a_new_reference_is_used(tmp_path):
    trainer = sampling(tmp_path)
    trainer.ref_model = tiny(seed=1).eval()
    trainer.train()
    assert logged(trainer, "kl")[0] > 0.01


def test_a_new_train_dataset_acts_between_runs_and_is_refused_within_one(tmp_path):
    later = numbered().select(range(100, 200))
    trainer = make_trainer(tmp_path, tiny())
    trainer.train_dataset = later
    expected = trained(make_trainer(tmp_path, tiny(), None, {"train_dataset": later}))
    assert relative_error(trained(trainer), expected, weights(tiny())) == 0

    class Curriculum(transformers.TrainerCallback):
        def on_step_end(self, *_, **__):
            trainer.train_dataset = numbered()

    trainer.add_callback(Curriculum())
    with pytest.raises(InputError, match=r"`trainer\.train_dataset`.*between two calls"):
        trainer.train()
