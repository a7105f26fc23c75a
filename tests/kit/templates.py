"""TRL's chat templates, each with a tokenizer of bytes and its family's control tokens, and a policy that recites."""

import re
from functools import cache
from pathlib import Path

import numpy as np
import trl
from datasets import Dataset
from tokenizers import AddedToken, Tokenizer, decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from rlkit.policy.token_choice import Sample
from rlkit.rollouts.samplers import PolicySampler
from tests.kit.models import tiny
from tests.kit.scripted import make_trainer

FOLDER = Path(trl.__file__).parent / "chat_templates"
NAMES = sorted(path.stem for path in FOLDER.glob("*.jinja"))
SPECIAL = re.compile(
    r"<\|[^\s<>|]+\|>|<\|\w+>|<\w+\|>|<｜[^\s<>｜]+｜>|\[/?[A-Z_]{4,}\]|<(?:start|end)_of_\w+>|</s>|</?(?:assistant|user)>"
)
ORDINARY = re.compile(r"</?(?:think|tool_call|tool_response)>")  # added tokens that are not special, as in Qwen
BUILT_BY_THE_TEMPLATE = {"glm": "<|user|><|observation|>", "phi": "<|user|><|assistant|><|system|>"}
# The model's own end tokens, where they are not just its template's end of turn.
STOPS = {
    "glm": ["<|user|>", "<|observation|>"],
    "gptoss": ["<|return|>", "<|call|>"],
    "gemma4": ["<turn|>", "<|tool_response>"],
    "llama3": ["<|eot_id|>"],
    "llava": ["</s>"],
    "idefics": ["<end_of_utterance>"],
    "smolvlm": ["<end_of_utterance>"],
    "phi3": ["<|end|>"],
    "phi4_mini": ["<|end|>"],
}


def _of_family(table, name, default):
    return next((value for family, value in table.items() if name.startswith(family)), default)


@cache
def words_for(name):
    template = (FOLDER / f"{name}.jinja").read_text()
    core = Tokenizer(models.BPE({byte: n for n, byte in enumerate(sorted(pre_tokenizers.ByteLevel.alphabet()))}, []))
    core.pre_tokenizer, core.decoder = pre_tokenizers.ByteLevel(False, use_regex=False), decoders.ByteLevel()
    text = template + _of_family(BUILT_BY_THE_TEMPLATE, name, "")
    core.add_special_tokens(["<s>", "<pad>", "<|endoftext|>", *sorted(set(SPECIAL.findall(text)))])
    core.add_tokens([AddedToken(token, normalized=False) for token in sorted(set(ORDINARY.findall(text)))])
    ends = {"bos_token": "<s>", "pad_token": "<pad>", "eos_token": "<|endoftext|>"}
    return PreTrainedTokenizerFast(tokenizer_object=core, chat_template=template, **ends)


def own_stops(name):
    return words_for(name).convert_tokens_to_ids(_of_family(STOPS, name, []))


def recite(monkeypatch, words, turns):
    """The policy writes these texts, as far as its budget goes."""

    def sample(_, requests):
        texts = [turns[request.key.turn if request.key else 0] for request in requests]
        rows = [words.encode(text, add_special_tokens=False)[: r.budget] for text, r in zip(texts, requests)]  # noqa: B905
        return [Sample(np.array(ids, np.int32), np.zeros(len(ids)), np.zeros(len(ids)), True) for ids in rows]

    monkeypatch.setattr(PolicySampler, "sample", sample)


def reciting_trainer(folder, monkeypatch, name, turns, row=None, settings=None, **options):
    words = words_for(name)
    recite(monkeypatch, words, turns)
    ids = {"eos_token_id": [words.eos_token_id, *own_stops(name)], "pad_token_id": words.pad_token_id}
    model = tiny(vocab_size=len(words), max_position_embeddings=8192, **ids)
    data = Dataset.from_list([{"prompt": [{"role": "user", "content": "Go."}]} | (row or {})] * 4)
    given = {"rollout_func": None, "reward_funcs": None, "train_dataset": data, "processing_class": words} | options
    return make_trainer(folder, model, None, given, **{"max_completion_length": 600} | (settings or {}))
