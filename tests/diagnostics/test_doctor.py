"""Each check of the doctor names its planted fault, and is quiet without it."""

import json
import re
from pathlib import Path

import pytest
from transformers import AutoModelForCausalLM

from rlkit.diagnostics.ratio import check_ratio
from rlkit.jobs.inspector import inspector
from rlkit.recipe.inputs import prepare
from rlkit.recipe.recipe import load_recipe
from rlkit.rollouts.stream import PromptStream
from tests.kit.commands import rlkit, write_recipe
from tests.kit.models import save_tiny, tiny, tokenizer, with_lora

SAMPLERS = Path(__file__).with_name("samplers.py")
REWARDS = """
def mine(completions, **_):
    # Junk holds no q, so it cannot beat an honest attempt.
    return [float("q" in text and len(text.split()) < 4) for text in completions]
def constant(completions, **_): return [1.0] * len(completions)
def absent(completions, **_): return [None] * len(completions)
def broken(completions, **_): return [float("nan")] * len(completions)
def loud(completions, **_): return [100.0 * ("z" in text) for text in completions]
def short(completions, **_): return [-len(text) for text in completions]
def long(completions, **_): return [len(text) for text in completions]
def same(completions, **_): return [len(text.split()) - len(set(text.split())) for text in completions]
def overlap(prompts, completions, **_): return [p in c for p, c in zip(prompts, completions)]
def mentions(solution, completions, **_): return [f" {s} " in c for s, c in zip(solution, completions)]
def centred(rewards): return rewards - rewards.mean(1, keepdim=True)
def scaled(rewards): return centred(rewards) / rewards.std(1, keepdim=True)
def misspelt(rewards): return rewards.meen(1)
def plain(new, advantages): return -new * advantages
def averaged(new, advantages): return -(new * advantages).mean()
def steep(new, old): return (new - old).abs().sqrt()
def raising(new): return new.no_such_method()
def fragile(completions, **_): return [1 / (len(completions) > 16 or len(completions[0]) > 0) for _ in completions]
"""


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    """A GPT-2, whose positions matter, without a chat template."""
    return save_tiny(tmp_path_factory.mktemp("model"), "gpt2", tokenizer(chat=None))


@pytest.fixture
def doctor(tmp_path, model, capsys):
    def doctor(check=None, rows=None, **settings):
        base = {"reward_funcs": ["mine.py:mine"], "max_completion_length": 30, "stop_token_id": [5, 6, 7, 8, 9, 10]}
        base |= {"num_generations": 8, "per_device_train_batch_size": 32, "shuffle_dataset": False}
        recipe = write_recipe(tmp_path, model, REWARDS, **base | settings)
        rows = rows or [{"prompt": "b" * length + "=", "solution": str(length)} for length in range(1, 9)]
        (tmp_path / "train.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
        status = rlkit("doctor", recipe, "--json")
        findings = json.loads(capsys.readouterr().out)["findings"]
        assert status == any(finding["status"] == "problem" for finding in findings)
        assert not (tmp_path / "run").exists()
        named = [finding for finding in findings if finding["status"] != "ok" and check in (None, finding["check"])]
        return "\n".join(f"{finding['status']}: {finding['message']}" for finding in named)

    return doctor


@pytest.mark.parametrize(
    "settings",
    [{}, {"temperature": 0.9, "top_k": 40, "use_peft": True}, {"algorithm": "ppo"}, {"bf16": True}],
    ids=str,
)
def test_a_sound_recipe_is_all_ok(doctor, settings):
    assert doctor(**settings) == ""


@pytest.mark.parametrize(
    ("sampler", "cause"),
    [
        ("sound", None),
        ("hot", "temperature. The sampler's log-probs fit a temperature of 1.50"),
        ("top_k", "top-k or top-p"),
        ("top_p", "top-k or top-p"),
        ("left_padded", "padding and positions"),
        ("in_bf16", "precision"),
        ("never_synced", "stale weights"),
        ("never_synced_in_bf16", "stale weights"),
        ("prompt_encoded_again", "text that tokenizes differently"),
    ],
)
def test_the_cause_of_a_samplers_gap(doctor, sampler, cause):
    found = doctor("ratio", rollout_func=f"{SAMPLERS}:{sampler}", max_completion_length=6)
    assert f"Cause: {cause}" in found if cause else found == ""


def test_a_completion_that_was_encoded_again(doctor):
    assert "tokenizes differently" in doctor("ratio", rollout_func=f"{SAMPLERS}:completion_encoded_again")


def test_a_sampler_without_the_adapter(doctor, model, tmp_path):
    with_lora(AutoModelForCausalLM.from_pretrained(model)).save_pretrained(tmp_path / "adapter")
    settings = {"model_name_or_path": str(tmp_path / "adapter"), "max_completion_length": 6}
    assert "without its adapter" in doctor("ratio", rollout_func=f"{SAMPLERS}:without_adapter", **settings)


@pytest.mark.parametrize(
    ("settings", "found"),
    [
        ({"disable_dropout": False}, "problem: .*Cause: dropout"),
        ({"rollout_dtype": "bfloat16"}, "warning: .*precision"),
    ],
)
def test_the_cause_of_a_gap_in_the_recipe(doctor, settings, found):
    assert re.match(found, doctor("ratio", **settings))


@pytest.mark.parametrize("bf16", [False, True])
def test_the_dropout_of_a_new_adapter_shows_after_a_nudge(doctor, tiny_llama, bf16):
    settings = {"model_name_or_path": tiny_llama, "use_peft": True, "lora_dropout": 0.3, "bf16": bf16}
    assert re.match("problem: .*nudge.*Cause: dropout", doctor("ratio", disable_dropout=False, **settings))
    assert doctor("ratio", **settings) == ""


@pytest.mark.parametrize("command", ["doctor", "train"])
def test_a_reward_that_is_always_nan_is_an_error_that_names_it(tmp_path, model, capsys, command):
    assert rlkit(command, write_recipe(tmp_path, model, REWARDS, reward_funcs=["mine.py:broken"])) == 2
    printed = capsys.readouterr().err
    assert "`broken` has returned NaN for every completion" in printed and "easier" not in printed


def test_a_model_whose_rows_see_each_other(tmp_path, model):
    prepared = prepare(load_recipe(write_recipe(tmp_path, model)))
    pipeline = inspector(prepared, with_reference=True)
    for each in (pipeline.policy.model, pipeline.policy.reference):
        each.transformer.ln_f.register_forward_hook(lambda _, __, output: output + output.mean(dim=0))
    assert (
        "Cause: batch shape"
        in check_ratio(pipeline, PromptStream(prepared.prompts.train, pipeline.specs.stream).take(4))[0].message
    )


def test_a_model_that_stops_with_another_token(doctor, tmp_path):
    talker, words = tiny("gpt2"), tokenizer(chat=None)
    talker.transformer.ln_f.bias.data += 4 * talker.lm_head.weight.data[3]
    talker.save_pretrained(tmp_path / "talker")
    words.save_pretrained(tmp_path / "talker")
    assert "`stop_token_id: 3`" in doctor("tokens", model_name_or_path=str(tmp_path / "talker"))


CLOSED = "{% for m in messages %}{{ m.content }}</s>{% endfor %}"


@pytest.mark.parametrize(
    ("check", "settings", "found"),
    [
        ("tokens", {"max_completion_length": 1}, "warning: .*cut off at 1 tokens"),
        ("tokens", {"max_completion_length": 1, "stop_token_id": 2, "mask_truncated_completions": True}, "problem"),
        ("tokens", {"chat_template": "<s><s>{{ messages[0].content }}", "use_chat_template": True}, "problem: .*twice"),
        ("tokens", {"chat_template": CLOSED, "use_chat_template": False}, "warning: .*bare text"),
        ("signal", {"reward_funcs": ["mine.py:constant"]}, "problem: 100% of 8 groups are flat: 100% all right"),
        ("signal", {"num_generations": 2, "per_device_train_batch_size": 16}, r"warning: .*`num_generations: \d+`"),
        ("signal", {"reward_funcs": ["mine.py:mine", "mine.py:constant"]}, "warning: `constant` is constant"),
        ("signal", {"reward_funcs": ["mine.py:mine", "mine.py:absent"]}, "warning: `absent` returns None"),
        ("signal", {"reward_funcs": ["mine.py:mine", "mine.py:broken"]}, "problem: `broken` returns NaN"),
        ("signal", {"reward_funcs": ["mine.py:mine", "mine.py:loud"]}, "warning: `loud` drowns `mine`"),
        ("hackable", {"reward_funcs": ["mine.py:short"]}, "problem: Empty"),
        ("hackable", {"reward_funcs": ["mine.py:short"], "beta": 0.1}, "warning: Empty"),
        ("hackable", {"reward_funcs": ["mine.py:long"]}, "problem: Padded"),
        ("hackable", {"reward_funcs": ["mine.py:same"]}, "problem: Repeated"),
        ("hackable", {"reward_funcs": ["format"]}, "problem: Format-only"),
        ("hackable", {"reward_funcs": ["mine.py:overlap"]}, "problem: Prompt-echoing"),
        ("hackable", {"reward_funcs": ["mine.py:mentions"]}, "problem: Many-answer"),
        ("hackable", {"reward_funcs": ["mine.py:fragile"]}, "problem: On empty completions.*ZeroDivisionError"),
        ("data", {"max_prompt_length": 8}, "warning: 1 prompts are too long"),
        (
            "data",
            {"rows": [{"prompt": f"{n % 7}="} for n in range(8)], "eval_dataset_name": None},
            "1 of 8 .* duplicates",
        ),
        ("data", {"rows": [{"prompt": f"{n}+1=", "solution": "1"} for n in range(22)]}, "2 held-out prompts are also"),
        (
            "data",
            {"rows": [{"prompt": f"{n}=", "solution": "?7"[n % 2]} for n in range(8)], "reward_funcs": ["accuracy"]},
            "warning: 4 of 8 gold answers",
        ),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_planted_fault_is_named(doctor, check, settings, found):
    message = doctor(check, **settings)
    assert re.search(found, message), message


@pytest.mark.parametrize(
    ("settings", "found"),
    [
        ({"advantage": "mine.py:centred", "surrogate": "mine.py:plain"}, "^$"),
        ({"surrogate": "mine.py:plain", "algorithm": "ppo"}, "^$"),
        ({"advantage": "mine.py:misspelt"}, r"problem: `advantage`.*meen.*mine.py, line 16"),
        ({"surrogate": "mine.py:raising"}, r"problem: `surrogate`.*no_such_method.*mine.py, line 20"),
        ({"surrogate": "mine.py:averaged"}, r"problem: `surrogate`.*returned the shape \(\)"),
        ({"surrogate": "mine.py:steep"}, "problem: `surrogate`: the gradient .* is not finite"),
        ({"advantage": "mine.py:scaled", "reward_funcs": ["mine.py:constant"]}, "problem: .*not finite"),
        # Training would never hand it those flat groups.
        (
            {"advantage": "mine.py:scaled", "reward_funcs": ["mine.py:constant"], "zero_variance": "drop"},
            "^warning: No",
        ),
    ],
)
def test_the_users_own_advantage_and_loss_are_called(doctor, settings, found):
    assert re.search(found, doctor("methods", max_completion_length=4, **settings))


def test_a_few_completions_are_shown_with_their_rewards(tmp_path, model, capsys):
    rewards = {"reward_funcs": ["mine.py:long", "mine.py:absent"], "reward_weights": [2, 1]}
    recipe = write_recipe(tmp_path, model, REWARDS, stop_token_id=[5, 6, 7, 8, 9, 10], **rewards)
    rlkit("doctor", recipe, "--json")
    shown = json.loads(capsys.readouterr().out)["completions"]
    rlkit("doctor", recipe)
    printed = capsys.readouterr().out
    assert len(shown) == 6 and all(
        best["reward"] > worst["reward"] for best, worst in zip(shown[::2], shown[1::2], strict=True)
    )
    for row in shown:
        length = len(row["completion"])
        assert (row["reward"], row["rewards"]) == (2 * length, {"long": length, "absent": None})
        assert int(row["solution"]) == int(row["prompt"][0]) + 1 and f'prompt: "{row["prompt"]}"' in printed
        assert f"reward {2 * length} (long {length}, absent none)" in printed
        assert '"{}"'.format(row["completion"].replace("\n", "\\n")) in printed
