"""Runs under `accelerate launch`: carries out the jobs of a JSON file, so that one launch serves many tests."""

import gc
import json
import sys
from pathlib import Path

import tests.kit.haste  # noqa: F401
from rlkit.common.fast_imports import importing_libraries

with importing_libraries():
    import torch
    from accelerate.utils import gather_object
    from peft import AutoPeftModelForCausalLM
    from transformers import AutoModelForCausalLM, TrainerCallback

    from rlkit.cli.main import main
    from rlkit.policy.shards import unsharded_loading
    from tests.kit import lagged
    from tests.kit.pictures import Looking, rows
    from tests.kit.scripted import Script, logged, make_trainer
    from tests.kit.teachers import hinted_rows


class RowsHeld(TrainerCallback):
    """The rows whose tokens this process has, after each step that leaves a rollout unfinished."""

    def __init__(self, trainer, held):
        self.trainer, self.held = trainer, held

    def on_step_end(self, *_, **__):
        if self.trainer.rollout:
            self.held.append(sorted(self.trainer.rollout.own))


def train(job):
    model = job["model"]
    if job["in_memory"]:  # as a script that loads its model before it builds the config
        with unsharded_loading():
            model = (AutoPeftModelForCausalLM if model.endswith("adapter") else AutoModelForCausalLM).from_pretrained(
                model
            )
    options = job["options"] | (lagged.recording(job["samples"]) if "samples" in job else {})
    options |= {"train_dataset": hinted_rows()} if job.get("hints") else {}
    script = Script(**job["script"])
    if model == job["model"] and Path(model, "processor_config.json").is_file():
        script, options = Looking(**job["script"]), options | {"train_dataset": rows(), "processing_class": None}
    trainer = make_trainer(job["folder"], model, script, options, **job["settings"])
    held = []
    trainer.add_callback(RowsHeld(trainer, held))
    trainer.train(job.get("resume"))
    trainer.save_model()
    engines = [trainer.model_wrapped, *([trainer.critic.model] if trainer.args.has_critic else [])]
    facts = {
        "processes": torch.distributed.get_world_size() if torch.distributed.is_initialized() else 1,
        "wrapper": type(trainer.model_wrapped).__name__,
        "stages": [engine.zero_optimization_stage() for engine in engines if trainer.is_deepspeed_enabled],
        "packs": trainer.policy.supports_packing,
        "whole": sum(bool(getattr(weight, "ds_persist", True)) for weight in trainer.model.parameters()),
        "gradient": float(logged(trainer, "grad_norm")[0]),
        "held": gather_object([held]),
    }
    if trainer.args.should_save:
        Path(job["folder"], "facts.json").write_text(json.dumps(facts))


if __name__ == "__main__":
    for job in json.loads(Path(sys.argv[1]).read_text()):
        gc.freeze()  # or each job's collection looks through what the earlier ones left
        if isinstance(job, list):
            assert main(job) == 0
        else:
            train(job)
