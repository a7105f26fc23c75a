"""The calls on which rlkit depends. vllm_answers.json has a real server's answers, from `make vllm-check`."""

import json
import re
from pathlib import Path

import httpx2
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM

from tests.kit.models import save_tiny

RECORDED = Path(__file__).with_name("vllm_answers.json")
CONTEXT, MOST_RANK = 128, 16


def save_model(folder, **changes):
    """The smallest Llama that vLLM's attention kernels take."""
    sizes = {"hidden_size": 64, "head_dim": 32, "intermediate_size": 64, "initializer_range": 0.1}
    return save_tiny(folder, **sizes | changes)


def answers(url, model, folder):
    """From a server of `save_model`'s model, with LoRA and processed log-probs. Paths are replaced by names."""
    for rank in (2, 2 * MOST_RANK):
        adapted = get_peft_model(AutoModelForCausalLM.from_pretrained(model), LoraConfig(r=rank))
        adapted.save_pretrained(folder / f"rank-{rank}")
    sample = {"model": "a", "prompt": [5, 6, 7], "max_tokens": 3, "temperature": 0, "logprobs": 0, "ignore_eos": True}
    sample |= {"return_token_ids": True, "return_tokens_as_token_ids": True}
    load, unload, complete = "/v1/load_lora_adapter", "/v1/unload_lora_adapter", "/v1/completions"
    calls = {
        "health": ("/health", None),
        "models": ("/v1/models", None),
        "no route": ("/server_info", None),
        "unknown model": (complete, sample),
        "no folder": (load, {"lora_name": "a", "lora_path": str(folder / "none")}),
        "rank": (load, {"lora_name": "a", "lora_path": str(folder / f"rank-{2 * MOST_RANK}")}),
        "load": (load, {"lora_name": "a", "lora_path": str(folder / "rank-2")}),
        "load again": (load, {"lora_name": "a", "lora_path": str(folder / "rank-2")}),
        "greedy": (complete, sample),
        "cut": (complete, sample | {"temperature": 1, "top_k": 1, "n": 2, "seed": 1}),
        "stop": (complete, sample | {"stop_token_ids": list(range(40))}),
        "too long": (complete, sample | {"prompt": [5] * (CONTEXT - 2)}),
        "far too long": (complete, sample | {"prompt": [5] * (CONTEXT + 2)}),
        "unload": (unload, {"lora_name": "a"}),
        "unload again": (unload, {"lora_name": "a"}),
    }
    found = {}
    for name, (path, body) in calls.items():
        response = httpx2.request("POST" if body else "GET", url + path, json=body, timeout=120)
        text = response.text.replace(str(model), "MODEL").replace(str(folder), "FOLDER")
        found[name] = {"status": response.status_code, "body": json.loads(text) if text.startswith("{") else text}
    return found


def essentials(answer):
    """What rlkit reads of an answer."""
    status, body = answer["status"], answer["body"]
    if "choices" in body:
        keys = ("index", "token_ids", "finish_reason")
        rows = [(*map(c.get, keys), [round(x, 3) for x in c["logprobs"]["token_logprobs"]]) for c in body["choices"]]
        return status, rows
    if "data" in body:
        return status, [(card["id"], card["root"], card["max_model_len"]) for card in body["data"]]
    return status, re.findall("already been loaded|lora a failed|max_lora_rank", json.dumps(body))
