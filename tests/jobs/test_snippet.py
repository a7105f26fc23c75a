"""The code on an export's card is run, and must give the model the ids that training sampled from."""

import json
import re
import shutil
from pathlib import Path

import pytest
from datasets import Dataset
from transformers import GenerationMixin

from rlkit.rollouts.samplers import PolicySampler
from tests.kit.commands import ROOT, rlkit, write_recipe
from tests.kit.models import CHAT, save_tiny, tokenizer
from tests.kit.scripted import make_trainer
from tests.kit.templates import words_for

AWKWARD = 'Say "it\'s" \\n {{ 1 }}\n```\n""" + str(1 / 0) + """ caf\xe9'
CODE = '''
def digits(completions, **_): return [float(len(str(text))) for text in completions]

def add(a: int) -> int:
    """Add one.

    Args:
        a: The number.
    """
    return a + 1

class Counter:
    def reset(self, **row): pass

    def count(self) -> int:
        """Count on."""
        return 1
'''
SCHEMA = {"type": "function", "function": {"name": "look", "description": "Look.", "parameters": {"type": "object"}}}
USER = {"role": "user", "content": "1+1="}
CONTINUED = {"continue_final_message": True}


def snippets_ids(folder, row, monkeypatch):
    """Only the question is put in, as a reader would."""
    code = re.search(r"^(`{3,})python\n(.*?)\n\1$", (folder / "README.md").read_text(), re.DOTALL | re.MULTILINE)[2]
    given, generate = [], GenerationMixin.generate

    def briefly(model, **inputs):
        given.append(inputs["input_ids"][0].tolist())
        return generate(model, **inputs | {"max_new_tokens": 1})

    monkeypatch.setattr(GenerationMixin, "generate", briefly)
    monkeypatch.chdir(folder.parent)
    for name, value in row.items():
        code = code.replace(repr(f"Write your {name} here."), repr(value))
    exec(code, {})
    return given[0]


@pytest.fixture
def sampled(monkeypatch):
    """The ids of the prompts that the trainer samples from."""
    seen, sample = [], PolicySampler.sample

    def watched(sampler, requests):
        seen.extend([*map(int, request.ids)] for request in requests)
        return sample(sampler, requests)

    monkeypatch.setattr(PolicySampler, "sample", watched)
    return seen


@pytest.mark.parametrize(
    ("template", "row", "settings"),
    [
        (None, {}, {"use_chat_template": False}),
        (None, {}, {"use_chat_template": False, "prompt_template": "<s>q: {prompt}"}),
        (None, {}, {"system_prompt": "Answer in one word.", "chat_template": "?" + CHAT}),
        (
            "qwen3",
            {"my hint": "two"},
            {"system_prompt": AWKWARD, "prompt_template": "\\boxed{x} {prompt}\n'''{my hint}"},
        ),
        ("qwen3", {}, {"use_chat_template": True, "chat_template_kwargs": {"enable_thinking": False}}),
        ("qwen3", {"prompt": [{"role": "system", "content": "From the data."}, USER], "tools": [SCHEMA]}, {}),
        ("qwen3", {}, {"tools": ["mine.py:add"], "environment": "mine.py:Counter"}),
        (
            None,
            {"prompt": [USER, {"role": "assistant", "content": "Begin the reply here."}]},
            {
                "chat_template_kwargs": CONTINUED,
                "chat_template": "{% for m in messages %}{{ m.content }}\n{% endfor %}",
            },
        ),
    ],
    ids=["bare", "one start token", "system", "awkward text", "options", "columns", "tools", "continued"],
)
def test_the_snippet_gives_the_trainers_ids(tmp_path, monkeypatch, sampled, template, row, settings):
    words = words_for(template) if template else tokenizer(adds_bos=True)
    base = save_tiny(tmp_path / "base", words=words, vocab_size=len(words), max_position_embeddings=4096)
    small = {"max_steps": 1, "eval_dataset_name": None, "num_generations": 2, "per_device_train_batch_size": 2}
    recipe = write_recipe(tmp_path, base, CODE, **small | settings)
    (tmp_path / "train.jsonl").write_text(json.dumps({"prompt": "1+1="} | row) + "\n")
    assert rlkit("train", recipe) == 0
    (tmp_path / "mine.py").unlink()  # an export needs none of the user's code
    assert rlkit("export", tmp_path / "run", tmp_path / "model") == 0
    assert snippets_ids(tmp_path / "model", row | {"prompt": "1+1="}, monkeypatch) == sampled[0]


def test_a_python_trainers_system_message_comes_from_its_data(tmp_path, tiny_llama, monkeypatch, sampled):
    data = Dataset.from_list([{"prompt": [{"role": "system", "content": "be brief"}, USER]}] * 8)
    given = {
        "train_dataset": data,
        "rollout_func": None,
        "reward_funcs": lambda completions, **_: [1.0] * len(completions),
    }
    trainer = make_trainer(tmp_path / "run", tiny_llama, trainer_options=given, max_steps=1)
    trainer.train()
    trainer.save_model()
    assert rlkit("export", tmp_path / "run", tmp_path / "model") == 0
    assert snippets_ids(tmp_path / "model", {"prompt": "1+1="}, monkeypatch) == sampled[0]


def test_the_rows_own_system_messages_stay_off_the_card(tmp_path, tiny_llama):
    recipe = write_recipe(tmp_path, tiny_llama, max_steps=1, eval_dataset_name=None)
    rows = [{"prompt": [{"role": "system", "content": f"patient {n}"}, USER]} for n in range(4)]
    (tmp_path / "train.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    assert rlkit("train", recipe) == 0
    card = (tmp_path / "run" / "README.md").read_text()
    assert "patient" not in card and "Add your system message" in card


def test_an_older_run_that_gave_a_chat_model_bare_text_gets_bare_text(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(ROOT / "tests" / "store" / "release_0_2", tmp_path / "project"))
    assert rlkit("export", "run", "exported") == 0
    vocabulary = json.loads(Path("model/tokenizer.json").read_text())["model"]["vocab"]
    assert snippets_ids(Path("exported").resolve(), {"prompt": "1+1="}, monkeypatch) == [vocabulary[c] for c in "1+1="]
