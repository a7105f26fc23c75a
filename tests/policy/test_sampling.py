"""The sampler against exact distributions, and its two loops against each other."""

from collections import Counter
from itertools import product

import numpy as np
import pytest
import torch
from scipy.stats import chisquare

from rlkit.objective.correction import sampler_correction
from rlkit.policy import decoder as decoding
from rlkit.policy.attention import allow_layouts
from rlkit.policy.decoder import Decoder
from rlkit.policy.generation import generate, waves
from rlkit.policy.merged_layers import PACKED_FROM, merged_linears
from rlkit.policy.token_budget import TokenBudget
from rlkit.policy.token_choice import Draft, Key, Request, SamplingParams
from tests.kit import oracle
from tests.kit.device import DEVICE, PretendDevice
from tests.kit.models import EOS, NOT_PACKING, PACKING, tiny, weights, with_lora

PROMPTS = [[5, 6, 7, 8, 9, 10]] * 4 + [[11]] * 4 + [[12, 13, 14]] * 4
KEYS = [Key(0, False, 0, index) for index in range(12)]
STOPS = (EOS, *range(40, 46))


def sample(model, prompts=PROMPTS, keys=KEYS, plain=False, max_new_tokens=12, decoder=None, **settings):
    budgets = max_new_tokens if isinstance(max_new_tokens, list) else [max_new_tokens] * len(keys)
    drafts = [Draft(Request(*request)) for request in zip(prompts, budgets, keys, strict=True)]
    params = SamplingParams(**{"stop_ids": STOPS} | settings)
    allow_layouts(model)
    generate(model, drafts, params, {}, False) if plain else (decoder or Decoder(model, TokenBudget())).decode(
        drafts, params
    )
    return [draft.sample(exact=True) for draft in drafts]


def ids(samples):
    return [item.tokens.tolist() for item in samples]


def assert_true_log_probs(model, samples, temperature=1.0, prompts=PROMPTS):
    for prompt, item in zip(prompts, samples, strict=True):
        row = {"prompt_ids": prompt, "completion_ids": item.tokens.tolist(), "live": range(len(item.tokens))}
        logp, entropy = oracle.log_probs(model, row, temperature)
        assert [*item.logp, *item.entropy] == pytest.approx(logp.tolist() + entropy.tolist(), abs=1e-4)


@pytest.mark.parametrize("kind", PACKING)
def test_both_loops_draw_the_same_tokens_from_the_models_own_distribution(kind):
    model = tiny(kind).eval()
    samples = sample(model, temperature=0.9)
    assert len({len(item.tokens) for item in samples}) > 2
    assert ids(samples) == ids(sample(model, plain=True, temperature=0.9))
    assert_true_log_probs(model, samples, 0.9)


@pytest.mark.parametrize("kind", NOT_PACKING)
def test_other_models_sample_on_the_plain_loop(kind):
    model = tiny(kind).eval()
    assert_true_log_probs(model, sample(model, plain=True))


def test_a_long_completion():
    model = tiny().eval()
    assert_true_log_probs(model, sample(model, max_new_tokens=150, stop_ids=(99,)))


def test_a_completion_does_not_depend_on_its_batch():
    model = tiny().eval()
    alone = [ids(sample(model, [prompt], [key]))[0] for prompt, key in zip(PROMPTS, KEYS, strict=True)]
    assert alone == ids(sample(model))
    assert len(set(map(tuple, alone))) > 9


@pytest.mark.parametrize("plain", [False, True])
def test_each_request_has_its_own_budget(plain):
    model, budgets = tiny().eval(), list(range(1, 13))
    whole = ids(sample(model, stop_ids=(99,)))
    assert ids(sample(model, plain=plain, max_new_tokens=budgets, stop_ids=(99,))) == [
        tokens[:budget] for tokens, budget in zip(whole, budgets, strict=True)
    ]


def test_a_later_turn_has_random_numbers_of_its_own_and_a_first_those_of_format_1():
    first, second = (Key(3, False, 7, 1, turn).generator().random() for turn in (0, 1))
    assert first == np.random.default_rng((3, 0, 7, 1)).random() != second


def count_tokens(model):
    counts = []
    model.get_input_embeddings().register_forward_hook(lambda _, inputs, __: counts.append(inputs[0].numel()))
    return counts


@pytest.mark.parametrize("prompts", [PROMPTS, PROMPTS[::4] * 4], ids=["in groups", "apart"])
def test_a_prompt_is_read_once_and_finished_rows_are_not_computed(prompts):
    counts = count_tokens(model := tiny().eval())
    lengths = [len(item.tokens) for item in sample(model, prompts)]
    assert counts[0] == 6 + 1 + 3
    assert sum(counts[1:]) == sum(length - 1 for length in lengths)


@pytest.mark.parametrize("kind", ["llama", "gpt2", "gemma2"])
def test_prompts_share_the_tokens_that_they_start_with(kind):
    system = list(range(5, 17))
    prompts = [[*system, 20], [*system, 21, 22], [*system, 21, 23], system, [*system, 24], [30, *system]]
    counts = count_tokens(model := tiny(kind).eval())
    shared = sample(model, prompts, KEYS[:6])
    assert counts[0] == 13 + 2 + 1 + 1 + 1 + 13
    assert ids(shared) == ids(sample(model, prompts, KEYS[:6], plain=True))
    assert_true_log_probs(model, shared, prompts=prompts)


@pytest.mark.parametrize("seed", range(8))
def test_any_overlap_of_prompts_gives_the_models_own_log_probs(seed, monkeypatch):
    rng, model = np.random.default_rng(seed), tiny("mistral").eval()
    prompts = [rng.choice([5, 6], rng.integers(1, 12), p=[0.85, 0.15]).tolist() for _ in KEYS]
    monkeypatch.setattr(decoding, "PREFILL_TOKENS", int(rng.choice([15, 1000])))
    samples = sample(model, prompts, decoder=Decoder(model, TokenBudget(int(rng.choice([100, 1000])))))
    assert_true_log_probs(model, samples, prompts=prompts)


def test_generate_gets_waves_that_fit_the_budget_and_the_models_positions():
    drafts = [Draft(Request([5] * size, left, None)) for size, left in ((2, 8), (4, 6), (9, 1), (9, 1), (9, 1))]
    assert [len(wave) for wave in waves(drafts, TokenBudget(24), 100)] == [2, 2, 1]
    assert [len(wave) for wave in waves(drafts, TokenBudget(1000), 10)] == [1, 1, 3]


@pytest.mark.parametrize("settings", [{}, {"repetition_penalty": 1.3, "top_k": 20, "top_p": 0.9}], ids=str)
def test_on_a_device_the_host_waits_only_every_few_tokens(settings):
    model, keys = tiny().eval(), [None, *KEYS[1:]]
    options = {"keys": keys, "max_new_tokens": 33, "stop_ids": (99,), **settings}
    expected = ids(sample(model, **options)), ids(sample(model, keys=keys, **settings))
    with PretendDevice(no_float64=True) as device:
        model.to(DEVICE)
        device.waits.clear()
        assert ids(sample(model, **options)) == expected[0]
        # The prefill has three uploads and a read. After it, 8 tokens take one of each.
        assert device.waits.total() == 4 + 2 * 32 // 8, device.waits
        assert ids(sample(model, keys=keys, **settings)) == expected[1]
    assert not device.faults


def test_a_row_that_ends_at_the_models_last_position_does_not_run_past_it():
    model = tiny("gpt2", n_positions=12).eval()
    options = {"max_new_tokens": [12 - len(prompt) for prompt in PROMPTS], "stop_ids": (99,)}
    expected = ids(sample(model, **options))
    with PretendDevice():
        assert ids(sample(model.to(DEVICE), **options)) == expected


def play(model, decoder, turns=3):
    """Episodes of uneven length, in which an observation of two tokens follows each turn."""
    allow_layouts(model)
    episodes = {number: np.array(prompt) for number, prompt in enumerate(PROMPTS)}
    for turn in range(turns):
        going = [number for number in episodes if turn <= number % turns]
        drafts = [Draft(Request(episodes[n], 9, KEYS[n]._replace(turn=turn), n)) for n in going]
        if decoder:
            decoder.decode(drafts, SamplingParams(STOPS))
        else:
            generate(model, drafts, SamplingParams(STOPS), {}, False)
        episodes |= {n: np.append(draft.ids, [7, 8]) for n, draft in zip(going, drafts, strict=True)}
    return [episode[:-2].tolist() for episode in episodes.values()]


@pytest.mark.parametrize("kind", ["llama", "gemma2", "gpt2"])
def test_a_turn_goes_on_from_the_cache(kind):
    model = tiny(kind).eval()
    expected, counts = play(model, None), count_tokens(model)
    assert play(model, Decoder(model, TokenBudget())) == expected
    written = sum(len(episode) - len(prompt) - 1 for episode, prompt in zip(expected, PROMPTS, strict=True))
    assert sum(counts) == 6 + 1 + 3 + written
    assert play(model, Decoder(model, TokenBudget(5 * 48))) == expected  # with room for five, the others are read again
    with PretendDevice():
        assert play(model.to(DEVICE), Decoder(model, TokenBudget())) == expected


def test_saved_generation_settings_do_not_leak():
    model = tiny().eval()
    expected = ids(sample(model))
    model.generation_config.update(do_sample=True, top_k=1, temperature=0.1, repetition_penalty=5.0, min_new_tokens=9)
    assert ids(sample(model)) == ids(sample(model, plain=True)) == expected


def test_greedy_decoding_with_a_repetition_penalty_is_transformers_own():
    model = tiny().eval()
    options = {"max_new_tokens": 12, "repetition_penalty": 1.5}
    expected = [
        model.generate(torch.tensor([prompt]), eos_token_id=list(STOPS), **options)[0, len(prompt) :].tolist()
        for prompt in PROMPTS[::4]
    ]
    mixed = ids(sample(model, keys=[None if index % 4 == 0 else key for index, key in enumerate(KEYS)], **options))
    assert mixed[::4] == expected
    assert mixed[1::4] == ids(sample(model, **options))[1::4] != expected


@pytest.mark.parametrize("packed_from", [0, PACKED_FROM])
@pytest.mark.parametrize("kind", ["llama", "gpt2", "qwen2", "gemma2"])
def test_merging_changes_neither_the_samples_nor_one_bit_of_the_weights(kind, packed_from, monkeypatch):
    monkeypatch.setattr("rlkit.policy.merged_layers.PACKED_FROM", packed_from)
    model = with_lora(tiny(kind)).eval().get_base_model()
    before = weights(model)
    with merged_linears(model, torch.float32, 12):
        merged = sample(model)
    assert ids(merged) == ids(sample(model))
    assert_true_log_probs(model, merged)
    assert all(torch.equal(before[name], value) for name, value in weights(model).items())


def next_distribution(model, prefix, temperature=1.0, top_k=0, top_p=1.0, min_p=0.0):
    probabilities = (model(torch.tensor([prefix])).logits[0, -1].double() / temperature).softmax(0).tolist()
    ranked = sorted(range(5), key=lambda token: -probabilities[token])[: top_k or 5]
    total, kept = sum(probabilities[token] for token in ranked), []
    for token in ranked:
        mass = sum(probabilities[other] for other in kept) / total
        if mass < top_p and probabilities[token] >= min_p * max(probabilities):
            kept.append(token)
    return {token: probabilities[token] / sum(probabilities[other] for other in kept) for token in kept}


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"temperature": 0.6},
        {"top_k": 3},
        {"top_p": 0.7},
        {"min_p": 0.4},
        {"temperature": 2.0, "top_k": 4, "top_p": 0.8},
    ],
    ids=str,
)
def test_frequencies_match_the_exact_distribution(settings):
    model, count = tiny(vocab_size=5).eval(), 6000
    exact = {}
    for first, p in next_distribution(model, [3, 4], **settings).items():
        seconds = {None: 1.0} if first == EOS else next_distribution(model, [3, 4, first], **settings)
        exact |= {(first, second)[: 1 if second is None else 2]: p * q for second, q in seconds.items()}
    keys = [Key(1, False, 0, index) for index in range(count)]
    drawn = Counter(
        map(tuple, ids(sample(model, [[3, 4]] * count, keys, max_new_tokens=2, stop_ids=(EOS,), **settings)))
    )
    assert drawn.keys() <= exact.keys()
    assert chisquare([drawn[key] for key in exact], [count * p for p in exact.values()]).pvalue > 1e-3


@pytest.mark.parametrize(
    ("mode", "reward"),
    # A token's weight does not correct for the other tokens, so it does little where the reward is their joint parity.
    [("token_truncate", sum), ("sequence_truncate", sum), ("sequence_truncate", lambda pair: sum(pair) % 3)],
)
def test_the_corrected_gradient_is_closer_to_the_exact_one(mode, reward):
    model = tiny(vocab_size=5).eval()
    rows = [
        {"prompt_ids": [3, 4], "completion_ids": list(pair), "live": [0, 1]} for pair in product(range(5), repeat=2)
    ]
    new = torch.stack([oracle.log_probs(model, row, 1.0)[0] for row in rows])
    sampled = torch.stack([oracle.log_probs(model, row, 0.6)[0] for row in rows]).detach()
    rewards = torch.tensor([float(reward(row["completion_ids"])) for row in rows])

    def gradient(objective):
        return torch.autograd.grad(objective, model.lm_head.weight, retain_graph=True)[0]

    exact = gradient((new.sum(dim=1).exp() * rewards).sum())
    terms = (sampled.sum(dim=1).exp() * (rewards - rewards.mean()))[:, None] * new
    correction = sampler_correction(new, sampled, torch.ones(25, 2).bool(), mode, None, 3.0)
    assert (gradient((terms * correction.weights).sum()) - exact).norm() < 0.7 * (gradient(terms.sum()) - exact).norm()
