"""`keep_best`: at each evaluation, score prompts that the final score does not use, and save the best model."""

import math
from typing import Any

from datasets import Dataset
from transformers import TrainerCallback, TrainerControl, TrainerState

from rlkit.common.terminal import say
from rlkit.common.world import World
from rlkit.policy.model_setup import load_weights
from rlkit.policy.shards import gathered, unsharded_loading
from rlkit.store.atomic import read_json, write_json
from rlkit.store.run_folder import RunFolder
from rlkit.trainers.grpo_trainer import GRPOTrainer


class BestKeeper(TrainerCallback):
    """`code` has the fingerprints of the user's files. A score competes only with those that the same code gave."""

    def __init__(self, trainer: GRPOTrainer, folder: RunFolder, prompts: Dataset, code: dict[str, str]) -> None:
        self.trainer, self.prompts, self.code = trainer, prompts, code
        self.path, self.world = folder.path / "best", World.current()

    def _record(self) -> dict[str, Any]:
        return self.world.on_main(lambda: read_json(self.path / "best.json"))

    def _score(self) -> dict[str, Any]:
        metrics = self.trainer.evaluate_prompts(self.prompts).metrics
        name = "accuracy" if "accuracy" in metrics else "reward"
        return {"metric": name, "score": metrics[name], "n": metrics["n"], "code_fingerprints": self.code}

    def score_again(self, step: int) -> None:
        """If other code chose the best so far. It replaces the trainer's weights, so the checkpoint must follow.

        One from after the checkpoint's `step` is no longer a model of this run, and loses to the next evaluation.
        """
        record, model = self._record(), self.trainer.model
        if not record or record.get("code_fingerprints") == self.code or record["step"] > step:
            return
        say(f"Scoring {self.path} again, with the code as it is now.")
        with gathered(model, to_modify=True), unsharded_loading():
            load_weights(model, self.path, self.trainer.args.trust_remote_code)
        self.trainer.pipeline.weights_changed()
        record |= self._score()
        with self.trainer.drafting("best", replaces=[]) as draft:
            if self.world.is_main:
                (draft / "best").mkdir()
                write_json(draft / "best" / "best.json", record)

    def on_evaluate(self, args: Any, state: TrainerState, control: TrainerControl, **_: Any) -> None:
        facts, record = {"step": state.global_step, **self._score()}, self._record()
        to_beat = record["score"] if record.get("code_fingerprints") == self.code else None
        if not facts["score"] > (-math.inf if to_beat is None else to_beat):  # which NaN never is
            return
        with self.trainer.drafting("best", replaces=["best/*"]) as draft:
            self.trainer.write_model(draft / "best", with_critic=False)
            if self.world.is_main:
                write_json(draft / "best" / "best.json", facts)
        self.world.wait()

    def announce(self) -> None:
        if (record := self._record()).get("score") is not None and record.get("code_fingerprints") == self.code:
            say(
                f"The best model is in {self.path}: step {record['step']}, with {record['metric']} "
                f"{record['score']:.3f} on the {record['n']} prompts that chose it. `rlkit eval {self.path}` scores it "
                "on the held-out prompts."
            )
