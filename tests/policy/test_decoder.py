"""The running batch: its cache grows with its rows, rows wait when memory is short, and no sample changes."""

from contextlib import nullcontext

import numpy as np
import pytest
import torch
from peft import LoraConfig, get_peft_model

from rlkit.common.errors import InputError
from rlkit.common.world import World
from rlkit.policy import decoder as decoding
from rlkit.policy import slots
from rlkit.policy.attention import allow_layouts
from rlkit.policy.cache import Cache
from rlkit.policy.decoder import Decoder
from rlkit.policy.generation import generate, in_waves
from rlkit.policy.stepper import Stepper
from rlkit.policy.token_budget import TokenBudget, token_bytes
from rlkit.policy.token_choice import Clocks, Draft, Key, Request, SamplingParams
from tests.kit.device import DEVICE, PretendDevice
from tests.kit.models import EOS, tiny, weights, with_lora
from tests.policy.test_sampling import KEYS, PROMPTS, STOPS, count_tokens, ids, play, sample


@pytest.fixture
def caches(monkeypatch):
    """The tokens of every cache that is made."""
    sizes, make = [], Cache.__init__
    monkeypatch.setattr(
        Cache, "__init__", lambda self, *shape: (sizes.append(shape[0] * shape[1]), make(self, *shape))[1]
    )
    monkeypatch.setattr(slots, "LEAST_GROWTH", 16)
    return sizes


@pytest.mark.parametrize("seed", range(8))
def test_no_budget_and_no_order_of_arrival_changes_a_sample(seed, caches, monkeypatch):
    rng, model = np.random.default_rng(seed), tiny("gemma2").eval()
    lengths, budget = rng.integers(1, 60, 12).tolist(), int(rng.choice([1, 100, 200, 400]))
    expected = ids(sample(model, plain=True, max_new_tokens=lengths, stop_ids=(EOS,)))
    monkeypatch.setattr(decoding, "PREFILL_TOKENS", 9)
    drafts = [Draft(Request(*request)) for request in zip(PROMPTS, lengths, KEYS, strict=True)]
    with PretendDevice() if seed % 4 == 0 else nullcontext():
        decoder = Decoder(model.to(DEVICE) if seed % 4 == 0 else model, TokenBudget(budget))
        for some in np.split(np.array(drafts), sorted(rng.integers(0, 12, 3))):
            decoder.slots.add(some)
            decoder.advance(SamplingParams((EOS,)), rng.integers(1, 20))
        decoder.advance(SamplingParams((EOS,)))
    assert ids(draft.sample(True) for draft in drafts) == expected
    assert max(caches) <= max(budget, 80)  # which one row may need


def test_rows_take_cache_for_what_they_write_and_not_for_what_they_may(caches):
    calls = count_tokens(model := tiny().eval())
    longest = max(map(len, ids(sample(model, max_new_tokens=4000, decoder=Decoder(model, TokenBudget(1000))))))
    assert len(calls) == longest and max(caches) <= 12 * 32


def failing(model, most_rows):
    def check(_, inputs):
        if len(inputs[0]) > most_rows or inputs[0].numel() > 20:
            raise torch.OutOfMemoryError("CUDA out of memory.")

    model.model.layers[-1].register_forward_pre_hook(lambda _, inputs: check(_, [inputs[0][..., 0]]))
    return model


def test_rows_wait_when_memory_runs_out():
    expected, model = ids(sample(tiny().eval())), failing(tiny().eval(), most_rows=3)
    assert ids(sample(model)) == expected
    drafts = [Draft(Request(prompt, 12, key)) for prompt, key in zip(PROMPTS, KEYS, strict=True)]
    in_waves(lambda wave: generate(model, wave, SamplingParams(STOPS), {}, False), drafts, TokenBudget(), np.inf)
    assert ids(draft.sample(True) for draft in drafts) == expected
    assert play(model, Decoder(model, TokenBudget())) == play(tiny().eval(), None)
    with pytest.raises(torch.OutOfMemoryError):
        sample(failing(tiny().eval(), most_rows=0))


def test_the_default_budget_is_most_of_what_a_gpu_has_free(monkeypatch):
    decoder = Decoder(model := tiny("qwen2").eval(), TokenBudget())
    sample(model, decoder=decoder)
    cache = decoder.slots.cache
    size = sum(store.nbytes for pair in cache.stores.values() for store in pair) / (cache.slots * cache.capacity)
    assert token_bytes(model) == size

    monkeypatch.setattr(type(model), "device", torch.device("cuda"))
    for name, value in {"mem_get_info": (6e9, 24e9), "memory_reserved": 7e9, "memory_allocated": 3e9}.items():
        monkeypatch.setattr(torch.cuda, name, lambda _, value=value: value)
    assert 5.6e9 < TokenBudget.of(model, None).tokens * size <= 8e9
    assert TokenBudget.of(model, 1000).rows(100) == 10


def test_random_numbers_are_the_same_however_early_they_are_made():
    expected, clocks = Key(1, False, 2, 3).generator().standard_exponential((9, 2, 5)), Clocks(Key(1, False, 2, 3))
    first = clocks.between(0, 2, 5)
    clocks.make(7, 5)
    assert np.array_equal(clocks.between(0, 2, 5), first)  # as after a step that ran out of memory
    assert np.array_equal(np.concatenate([first, clocks.between(2, 9, 5)]), expected.astype(np.float32))


def compiling_with(monkeypatch, backend):
    compile_ = torch.compile
    torch.compiler.reset()
    monkeypatch.setattr(
        torch, "compile", lambda function, fullgraph: compile_(function, fullgraph=True, backend=backend)
    )


def test_one_compiled_graph_serves_every_size_of_cache_and_draws_the_same_tokens(monkeypatch, caches):
    graphs, model = [], with_lora(tiny("gemma2")).eval().get_base_model()
    compiling_with(monkeypatch, lambda graph, _: graphs.append(graph) or graph)
    allow_layouts(model)
    stepper = Stepper(model, wanted=True)
    stepper.settle(12, World())
    assert stepper.is_compiled and play(model, Decoder(model, TokenBudget(), stepper)) == play(model, None)
    for rows, length in ((12, 12), (5, 50), (1, 40), (9, 3)):
        options = {"prompts": PROMPTS[:rows], "keys": KEYS[:rows], "max_new_tokens": length, "stop_ids": (EOS,)}
        decoder = Decoder(model, TokenBudget(), stepper)
        assert ids(sample(model, decoder=decoder, **options)) == ids(sample(model, **options))
        model.model.norm.weight.data *= 1.5  # as a training step would change it
    assert len(graphs) == 1


def replaced_by(monkeypatch, change):
    monkeypatch.setattr(torch, "compile", lambda function, fullgraph: lambda *inputs: change(function(*inputs)))
    allow_layouts(model := tiny().eval())
    return model


@pytest.mark.parametrize(
    ("change", "reason"), [(lambda logits: 2 * logits, "log-probs are off"), (lambda _: 1 / 0, "ZeroDivisionError")]
)
def test_a_compiled_step_that_fails_its_trial_is_not_used(monkeypatch, caplog, change, reason):
    stepper = Stepper(model := replaced_by(monkeypatch, change), wanted=None)
    stepper.settle(4, World())
    assert stepper.choice is False and len(caplog.messages) == 1 and reason in caplog.text
    with pytest.raises(InputError, match=reason):
        Stepper(model, wanted=True).settle(4, World())


@pytest.mark.parametrize(
    ("seconds", "saved", "choice"), [(1, None, True), (3, None, False), (3, True, True), (1, False, False)]
)
def test_the_faster_step_is_chosen_unless_a_checkpoint_has_chosen(monkeypatch, seconds, saved, choice):
    stepper, clock = Stepper(replaced_by(monkeypatch, lambda logits: logits), wanted=None), iter([0, 2, 0, seconds])
    monkeypatch.setattr("rlkit.policy.stepper.perf_counter", lambda: next(clock))
    stepper.keep(saved)
    stepper.settle(4, World())
    assert stepper.choice is choice


def test_the_trial_sees_a_step_that_leaves_out_a_new_adapter(monkeypatch):
    model = get_peft_model(tiny(), LoraConfig(target_modules="all-linear", lora_alpha=256)).eval()
    before = weights(model)
    monkeypatch.setattr(torch, "compile", lambda function, fullgraph: leaving_out(function))

    def leaving_out(function):
        def step(*inputs):
            with model.disable_adapter():
                return function(*inputs)

        return step

    allow_layouts(model)
    with pytest.raises(InputError, match="log-probs are off"):
        Stepper(model.get_base_model(), wanted=True).settle(4, World())
    assert all(torch.equal(before[name], value) for name, value in weights(model).items())


def test_a_compiled_step_that_fails_later_gives_way_to_the_eager_one(monkeypatch):
    model = replaced_by(monkeypatch, lambda logits: logits if len(logits) == 4 else 1 / 0)
    (stepper := Stepper(model, wanted=None)).keep(True)
    stepper.settle(4, World())
    assert stepper.choice and ids(sample(model, decoder=Decoder(model, TokenBudget(), stepper))) == ids(sample(model))
    assert stepper.choice is False
