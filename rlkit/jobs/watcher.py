"""Run the monitors during training."""

from typing import Any

from transformers import TrainerCallback, TrainerControl, TrainerState

from rlkit.common.terminal import note
from rlkit.common.world import World
from rlkit.jobs.alarms import new_alarms
from rlkit.jobs.history import History
from rlkit.store.run_folder import RunFolder


class Watcher(TrainerCallback):
    """Add it on every process. `stop_on` holds names of monitors, `hacking` or `health`, or is true for all."""

    def __init__(self, folder: RunFolder, stop_on: list[str] | bool) -> None:
        self.folder, self.stop_on = folder, stop_on
        self.stopped_by: str | None = None

    def on_train_begin(self, args: Any, state: TrainerState, control: TrainerControl, **_: Any) -> None:
        sequence_ratio = args.importance_sampling_level == "sequence"
        self.history = History(args.generation_batch_size, args.num_generations, sequence_ratio)
        self.raised: set[str] = set()
        if state.is_world_process_zero:
            self.raised = {alarm["monitor"] for alarm in self.folder.log("alarms")}
            before = {f"eval_{name}": value for name, value in self.folder.evaluation().get("before", {}).items()}
            for record in (before, *self.folder.log("metrics")):
                self.history.add(record)

    def on_log(self, args: Any, state: TrainerState, control: TrainerControl, logs: dict[str, Any], **_: Any) -> None:
        if "train_runtime" in logs:
            return
        reasons = []
        if state.is_world_process_zero:
            self.history.add(logs)
            for alarm in new_alarms(self.history, self.raised):
                self.raised.add(alarm["monitor"])
                self.folder.append_log("alarms", [{"step": state.global_step, **alarm}])
                note(f"Alarm at step {state.global_step}, {alarm['monitor']}: {alarm['message']}")
                if self.stop_on is True or {alarm["monitor"], alarm["kind"]} & set(self.stop_on or []):
                    reasons.append(alarm["monitor"])
        if self.stop_on and (reasons := World.current().all_gather(reasons)[0]):
            self.stopped_by = reasons[0]
            control.should_save = control.should_training_stop = True
