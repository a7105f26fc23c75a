"""`make gpu-check`: is the update right on this GPU, and what does it cost? It downloads nothing."""

import argparse
import os
import random
import sys
import tempfile
import time
from copy import deepcopy
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
import transformers
from accelerate.state import AcceleratorState
from transformers import PrinterCallback

from benchmarks.speed import compare, measure
from benchmarks.workloads import QWEN, TINY, ragged, random_model, save_random_model, word_tokenizer
from rlkit.common.terminal import say, show_table
from rlkit.common.yaml_file import layer_of
from rlkit.diagnostics.costs import memory
from rlkit.diagnostics.planner import describe_job
from rlkit.policy.stepper import Stepper
from rlkit.policy.token_choice import Key, Request
from rlkit.recipe.recipe import load_recipe
from tests.kit import oracle
from tests.kit.models import relative_error, weights, with_lora
from tests.kit.scripted import Script, make_trainer

FLOAT32_BOUND = 1e-3
# In bfloat16 the bound is this many times the error of the plain loop, when that computes in bfloat16 too.
BFLOAT16_FACTOR = 2
SLIDING = {"use_sliding_window": True, "sliding_window": 48, "layer_types": ["sliding_attention", "full_attention"]}


class Ragged(Script):
    """Rows that are longer than a GPU kernel's tiles, and than the sliding window."""

    def row(self, number: int, member: int) -> dict[str, Any]:
        prompt, rng = random.Random(number), random.Random(1000 * number + member)
        ids = rng.choices(range(4, 500), k=rng.choice([1, 9, 70, 150]))
        drawn = {"prompt_ids": prompt.choices(range(4, 500), k=prompt.choice([5, 90, 140])), "completion_ids": ids}
        return super().row(number, member) | drawn | {"env_mask": [1] * len(ids)}


def check_update(shape: dict[str, int], device: str, lora: bool, folder: str) -> list[tuple[str, float, float]]:
    """Each check's name, error and bound. The model has two layers of the real width, and a smaller vocabulary."""
    start = random_model(shape | {"num_hidden_layers": 2, "vocab_size": min(shape["vocab_size"], 40000)}, **SLIDING)
    start = (with_lora(start) if lora else start).to(device).eval()
    spec, script, name = oracle.Spec(beta=0.1, steps=2), Ragged(), "LoRA with checkpointing" if lora else "all weights"
    with torch.device(device):
        exact = weights(oracle.train(spec, script, start)[0])
        rounded = weights(oracle.train(spec, script, in_bfloat16(start), precision=torch.float32)[0])
    bounds = {False: FLOAT32_BOUND, True: BFLOAT16_FACTOR * relative_error(rounded, exact, weights(start))}

    if device == "cuda" and not torch.cuda.is_bf16_supported(including_emulation=False):
        del bounds[True]
    results = []
    for bf16, bound in bounds.items():
        AcceleratorState._reset_state(reset_partial_state=True)  # which fixes the precision
        settings = {"bf16": bf16, "beta": 0.1, "max_steps": 2, "activation_checkpointing": lora}
        settings["compile_decoder"] = False
        options = {"processing_class": word_tokenizer(start.config.vocab_size)}
        trainer = make_trainer(folder, deepcopy(start), script, options, use_cpu=device == "cpu", **settings)
        trainer.remove_callback(PrinterCallback)
        if not (trainer.policy.supports_packing and trainer.policy.scorer.fused_head):
            raise SystemExit("The fast path failed its start-up check on this GPU, for the reason above.")
        where = f"{name}, {'bfloat16' if bf16 else 'float32'}"
        results.append((f"sampler's log-probs: {where}", *check_sampler(trainer, start, bf16)))
        if lora:
            trainer.policy = replace(trainer.policy, stepper=Stepper(trainer.policy.stepper.model, wanted=True))
            trainer.pipeline = replace(trainer.pipeline, policy=trainer.policy)
            results.append((f"compiled sampler's log-probs: {where}", *check_sampler(trainer, start, bf16)))
        trainer.train()
        results.append((f"update: {where}", relative_error(weights(trainer.model), exact, weights(start)), bound))
    return results


def in_bfloat16(model: Any) -> Any:
    """A copy that runs under autocast, and gives float32 logits."""

    class Autocast(type(model)):
        def forward(self, ids: torch.Tensor) -> Any:
            with torch.autocast(ids.device.type, torch.bfloat16):
                output = super().forward(ids)
            output.logits = output.logits.float()
            return output

    twin = deepcopy(model)
    twin.__class__ = Autocast
    return twin


@torch.no_grad()
def check_sampler(trainer: Any, start: Any, bf16: bool) -> tuple[float, float]:
    """The mean gap from the float64 model's log-probs, in nats, and its bound."""
    rows = [Ragged().row(number, 0) for number in range(6)]
    requests = [Request(row["prompt_ids"], 20 + 9 * n, Key(0, False, n, 0)) for n, row in enumerate(rows)]
    gaps, exact, rounded = [], deepcopy(start).double(), in_bfloat16(start)
    for row, sample in zip(rows, trainer.pipeline.sampler().sample(requests), strict=True):
        row |= {"completion_ids": sample.tokens.tolist(), "live": range(len(sample.tokens))}
        with torch.device(start.device):
            true, plain = (oracle.log_probs(model, row, 1.0)[0] for model in (exact, rounded))
            gaps.append([float((logp - true).abs().mean()) for logp in (torch.tensor(sample.logp), plain)])
    ours, plain_error = torch.tensor(gaps).mean(dim=0).tolist()
    return ours, BFLOAT16_FACTOR * plain_error if bf16 else FLOAT32_BOUND


def planned_gib(workload: dict[str, Any], gpus: int) -> float:
    """Without the runtime, which torch's own figure leaves out too."""
    settings = {
        "model_name_or_path": workload["model"],
        "task": "arithmetic",
        "use_peft": True,
        "lora_target_modules": "all-linear",
        "dtype": workload["settings"]["model_init_kwargs"]["dtype"],
        "bf16": workload["settings"]["bf16"],
        "beta": 0.04,
        "activation_checkpointing": True,
        "per_device_train_batch_size": workload["micro_batch"],
        "gradient_accumulation_steps": len(workload["lengths"]) // workload["micro_batch"],
        "max_completion_length": workload["length"],
    }
    AcceleratorState._reset_state(reset_partial_state=True)
    plan = memory(describe_job(load_recipe(None, [layer_of(settings, "gpu-check")]), gpus, prompt=300))
    return (plan["peak"] - gpus * plan["runtime"]) / 2**30


def check_cost(shape: dict[str, int], on_gpu: bool, folder: Path) -> None:
    bf16 = on_gpu and torch.cuda.is_bf16_supported(including_emulation=False)
    workload = ragged(4 if on_gpu else 2) | {"model": save_random_model(shape, folder), "warm_up": int(on_gpu)}
    workload["settings"] |= {"bf16": bf16, "model_init_kwargs": {"dtype": "bfloat16" if bf16 else "float32"}}
    ours = measure("rlkit", workload)
    planned = planned_gib(workload, int(on_gpu))
    error = planned / ours["memory"] - 1
    say(f"\nThe planner expects {planned:.2f} GiB, and rlkit took {ours['memory']:.2f}: an error of {error:+.0%}.\n")
    theirs = measure("trl", workload)
    compare("ragged", theirs, ours)


def time_rollout(shape: dict[str, int], on_gpu: bool, folder: str) -> None:
    """At the size of `gsm8k_dapo`: 64 prompts x 8 completions of up to 512 tokens, with LoRA."""
    bf16 = on_gpu and torch.cuda.is_bf16_supported(including_emulation=False)
    work, rows = ragged(64 if on_gpu else 1), []
    model = with_lora(random_model(shape).to(torch.bfloat16 if bf16 else torch.float32))
    AcceleratorState._reset_state(reset_partial_state=True)
    options = {"processing_class": (words := word_tokenizer(shape["vocab_size"]))}
    trainer = make_trainer(folder, model, None, options, bf16=bf16, use_cpu=not on_gpu)
    requests = [
        Request(words(work["prompts"][row // 8])["input_ids"], length, Key(0, False, row // 8, row % 8))
        for row, length in enumerate(work["lengths"])
    ]
    for name, wanted in (("eager", False), ("compiled", True)):
        policy = replace(trainer.policy, stepper=Stepper(trainer.policy.stepper.model, wanted))
        sampler, seconds = replace(trainer.pipeline, policy=policy, stop_ids=[]).sampler(), []
        for _ in range(2):
            start, samples = time.perf_counter(), sampler.sample(requests)
            seconds.append(time.perf_counter() - start)
        rows.append((name, *(f"{s:.1f}" for s in seconds), f"{sum(len(s.tokens) for s in samples) / seconds[1]:,.0f}"))
    say()
    show_table([f"a rollout of {len(requests)} rows", "the first, s", "the next, s", "tokens a second"], rows)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--rehearse", action="store_true", help="try this script on a tiny model and the CPU, uncompiled"
    )
    options = parser.parse_args()
    os.environ["CUDA_VISIBLE_DEVICES"] = os.environ.get("CUDA_VISIBLE_DEVICES", "0").split(",")[0]
    if not options.rehearse and not torch.cuda.is_available():
        raise SystemExit("torch sees no NVIDIA GPU. Check `nvidia-smi`, and that torch is a CUDA build.")
    shape, device = (TINY, "cpu") if options.rehearse else (QWEN, "cuda")
    torch.compiler.set_stance("force_eager" if options.rehearse else "default")
    transformers.logging.disable_progress_bar()
    os.environ["TRL_EXPERIMENTAL_SILENCE"] = "1"
    say(f"{'CPU' if options.rehearse else torch.cuda.get_device_name()}, torch {torch.__version__}")
    with tempfile.TemporaryDirectory() as folder:
        results = [row for lora in (True, False) for row in check_update(shape, device, lora, folder)]
        rows = [
            (name, f"{error:.1e}", f"{bound:.1e}", "ok" if error < bound else "FAILED")
            for name, error, bound in results
        ]
        show_table(["against a float64 loop", "error", "bound", ""], rows)
        torch.cuda.empty_cache()
        check_cost(shape, not options.rehearse, Path(folder, "model"))
        time_rollout(shape, not options.rehearse, folder)
    return int(not all(error < bound for _, error, bound in results))


if __name__ == "__main__":
    sys.exit(main())
