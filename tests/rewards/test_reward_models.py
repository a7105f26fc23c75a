"""Reward models against their own forward pass on one unpadded text."""

from statistics import mean, stdev

import pytest
import torch
from transformers import AutoModel, AutoModelForTokenClassification
from transformers import AutoModelForSequenceClassification as Classifier

from rlkit.common.errors import InputError
from rlkit.rewards.reward_models import Placement, RewardModel, StepModel
from tests.kit.models import CHARACTERS, save_tiny, tiny, tokenizer, with_lora
from tests.kit.scripted import first_rollout, make_trainer

CPU = Placement(torch.device("cpu"), batch_size=2)
OTHER = tokenizer(CHARACTERS[::-1], adds_bos=True, chat="{% for m in messages %}{{ m.content }}#{% endfor %}</s>")
PROMPTS, COMPLETIONS = ["a long prompt", "b", "c "], ["1", " and more", ""]
LABELS = {"id2label": {0: "NEGATIVE", 1: "POSITIVE"}, "label2id": {"NEGATIVE": 0, "POSITIVE": 1}}


@torch.no_grad()
def logits(model, text, special=True):
    return model.eval()(torch.tensor([OTHER(text, add_special_tokens=special).input_ids])).logits[0]


@pytest.mark.parametrize("pad", [0, None])
@pytest.mark.parametrize("kind", ["llama", "gpt2", "bert"])
def test_a_model_tokenizes_the_text_itself_frozen_and_without_dropout(kind, pad):
    model = tiny(kind, auto=Classifier, num_labels=1, pad_token_id=pad)
    scores = RewardModel(model, OTHER, CPU, None, "probability")(PROMPTS, COMPLETIONS)
    assert not model.training and not any(parameter.requires_grad for parameter in model.parameters())
    expected = [logits(model, prompt + text).item() for prompt, text in zip(PROMPTS, COMPLETIONS, strict=True)]
    assert scores == pytest.approx(expected, abs=1e-5)


def test_chat_goes_through_the_reward_models_own_template():
    model = tiny(auto=Classifier, num_labels=1)
    chat = [[{"role": "user", "content": "hi"}]], [[{"role": "assistant", "content": "yo"}]]
    score = RewardModel(model, OTHER, CPU, None, "logit")(*chat)
    assert score == pytest.approx([logits(model, "hi#yo#</s>", special=False).item()], abs=1e-5)


def test_a_classifier_gives_the_named_label_and_is_refused_without_one():
    model = tiny(auto=Classifier, **LABELS)
    expected = logits(model, "ab")
    for output, value in (("probability", expected.softmax(0)[1]), ("logit", expected[1])):
        assert RewardModel(model, OTHER, CPU, "positive", output)(["a"], ["b"]) == pytest.approx([value.item()])
    for label in (None, "GOOD"):
        with pytest.raises(InputError, match="NEGATIVE, POSITIVE"):
            RewardModel(model, OTHER, CPU, label, "logit")


def test_long_text_is_cut_from_the_prompts_side_and_counted():
    model, logged = tiny("gpt2", auto=Classifier, num_labels=1, n_positions=6), {}
    scores = RewardModel(model, OTHER, CPU, None, "logit")(["abcdefgh", "a"], ["12", "1"], logged.__setitem__)
    assert scores[0] == pytest.approx(logits(model, "fgh12").item(), abs=1e-5)
    assert list(logged.values()) == [0.5]


def test_a_step_model_reads_label_1_at_each_steps_last_token(tmp_path):
    options = {"auto": AutoModelForTokenClassification, "num_labels": 2, "n_positions": 8}
    scorer = StepModel(save_tiny(tmp_path, "gpt2", OTHER, **options), CPU, "\n")
    short, long = (logits(tiny("gpt2", **options), text).softmax(-1)[:, 1] for text in ("q:ab\nc\n", "bcde\nf\n"))
    scores = scorer(["q:", "q:", "q:"], [["ab", "c"], [], ["x", "abcde", "f"]])
    assert scores[0] == pytest.approx(short[[5, 7]].tolist())
    assert scores[1:] == [[], [None, pytest.approx(long[5].item()), pytest.approx(long[7].item())]]


@pytest.mark.parametrize(
    ("method", "combine"), [("mean", mean), ("min", min), ("mean_minus_std", lambda s: mean(s) - 0.5 * stdev(s))]
)
def test_an_ensemble_mixes_with_functions_and_logs_its_disagreement(tmp_path, method, combine):
    models = [tiny(seed=seed, auto=Classifier, num_labels=1) for seed in (1, 2)]
    paths = [save_tiny(tmp_path / str(seed), words=OTHER, seed=seed, auto=Classifier, num_labels=1) for seed in (1, 2)]
    rewards = {"reward_funcs": [paths[0], lambda prompts, **_: [1.0] * len(prompts), paths[1]]}
    settings = {"reward_ensemble": method, "reward_ensemble_std_coef": 0.5, "reward_weights": [2, 3], "max_steps": 1}
    trainer = make_trainer(tmp_path, tiny(), None, rewards, **settings)
    trainer.train()
    rows = trainer.transcripts
    scores = [[logits(model, row.prompt.text + row.completion).item() for model in models] for row in rows]
    assert [row.outcome.reward for row in rows] == pytest.approx([2 * combine(pair) + 3 for pair in scores], abs=1e-4)
    disagreement = trainer.state.log_history[0]["rewards/ensemble/disagreement"]
    assert disagreement == pytest.approx(mean(map(stdev, scores)), abs=1e-4)


def test_a_model_without_a_head_is_no_reward_model(tmp_path, tiny_llama):
    for source in (tiny_llama, save_tiny(tmp_path, auto=AutoModel), tiny()):
        with pytest.raises(InputError, match="no trained head"):
            RewardModel(source, OTHER, CPU, "LABEL_1", "logit")


def test_a_head_put_on_a_language_model_works_in_memory_and_as_a_saved_adapter(tmp_path, tiny_llama):
    model = with_lora(Classifier.from_pretrained(tiny_llama, num_labels=1), "SEQ_CLS")
    model.save_pretrained(tmp_path)
    for source in (model, str(tmp_path)):
        assert RewardModel(source, OTHER, CPU, None, "logit")(["a"], ["b"]) == pytest.approx(
            [logits(model, "ab").item()]
        )


def test_clipping_and_the_repetition_penalty_shape_the_reward(tmp_path):
    rollout = {"prompt_ids": [[5]] * 2, "completion_ids": [[6, 7, 6, 7, 6], [6, 7, 8]], "logprobs": None}
    options = {"rollout_func": lambda *_: rollout, "reward_funcs": lambda **_: [9.0, 0.5]}
    sizes = {"num_generations": 2, "per_device_train_batch_size": 1, "scale_rewards": "none"}
    shaping = {"reward_clip": 2, "repetition_penalty_coef": 0.4, "repetition_ngram_size": 2}
    trainer = make_trainer(tmp_path, tiny(), None, options, **sizes | shaping)
    advantages = [row.advantages[0] for row in first_rollout(trainer).own.values()]
    assert advantages == pytest.approx([0.65, -0.65])  # rewards 2 - 0.4 * 0.5 and 0.5
