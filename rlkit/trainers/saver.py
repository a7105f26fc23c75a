"""How TRL's trainer records, saves and uploads: only whole files, never over a user's, and a stated list to the Hub."""

import time
from abc import abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import trl
from huggingface_hub import CommitOperationAdd
from torch import Tensor, nn
from transformers.utils import PushInProgress
from transformers.utils.hub import hf_api

from rlkit.common.errors import RunError
from rlkit.common.secrets import masked, reveal
from rlkit.common.world import World
from rlkit.config.grpo import GRPOConfig
from rlkit.config.launch import zero_stage
from rlkit.policy.adapters import add_output_layer
from rlkit.policy.precision import masters, record_float32
from rlkit.store import checkpoints
from rlkit.store.atomic import checkpoints_in, writing
from rlkit.store.file_names import MODEL_FILES, TRAINING_STATE, WEIGHTS
from rlkit.store.ledger import CARD, Ledger
from rlkit.store.public import public_checkpoint, public_content
from rlkit.store.run_folder import RunFolder
from rlkit.trainers.recorder import Recorder
from rlkit.trainers.run_record import note_saved, recorded_run
from rlkit.trainers.state_file import StateFile

ELSEWHERE = "or choose another `output_dir`"
# All that goes to the Hub, apart from a recipe and the checkpoints that `hub_strategy` asks for.
UPLOADED = (*MODEL_FILES, *(f"critic/{name}" for name in WEIGHTS), CARD)


@contextmanager
def swapped(settings: Any, **values: Any) -> Iterator[None]:
    """For a while, the object has these attributes. They are set as they are, and not concealed."""
    own = vars(settings)
    usual = {name: own[name] for name in values if name in own}
    own.update(values)
    try:
        yield
    finally:
        for name in values.keys() - usual.keys():
            own.pop(name, None)
        own.update(usual)


def checkpoint_names(run: Path) -> list[str]:
    """The files in the folder that a checkpoint could replace."""
    folders = checkpoints_in(run)
    found = [path for folder in folders for name in (*MODEL_FILES, *TRAINING_STATE) for path in folder.glob(name)]
    return [path.relative_to(run).as_posix() for path in (*found, *(f for f in folders if not f.is_dir()))]


class Saving(trl.GRPOTrainer):
    args: GRPOConfig
    hub_model_id: str | None
    push_in_progress: PushInProgress | None = None
    given: dict[str, Any]  # the constructor's arguments, which recipe.yaml names
    # Only a recipe's run sets this, to make its card from the model's name. It also keeps its own run.json.
    describe: Callable[[str], str] | None = None
    _recorded_in: RunFolder | None = None  # on the main process, where this trainer keeps run.json
    _checkpoint_draft: Path | None = None
    _masters: dict[str, Tensor] = {}  # noqa: RUF012
    spared: frozenset[str] = frozenset()  # checkpoints that `save_total_limit` leaves
    _uploading: frozenset[str] = frozenset()  # the checkpoints that `push_in_progress` reads

    @property
    def ledger(self) -> Ledger:
        return Ledger(Path(self.args.output_dir))

    @contextmanager
    def drafting(self, label: str, replaces: Sequence[str], by_name: bool = False) -> Iterator[Path]:
        """Every process gets the draft's path, and the main one moves its files into `output_dir`."""
        draft = self.ledger.draft(label)
        mine = self.args.should_save
        with self.ledger.drafting(label, replaces, by_name) if mine else writing(draft, shown=self.ledger.folder):
            yield draft

    # The record of the run

    def train(self, resume_from_checkpoint: Any = None, *args: Any, **kwargs: Any) -> Any:
        self._saved_at, self._saved_step, self._state_file = time.monotonic(), 0, StateFile()
        with ExitStack() as stack:
            World.current().on_main(lambda: self._start_recording(stack, resume_from_checkpoint))
            return super().train(resume_from_checkpoint, *args, **kwargs)

    def _start_recording(self, stack: ExitStack, checkpoint: str | None) -> None:
        """The recorder stays after training, for the scores of a later `evaluate`."""
        self.remove_callback(Recorder)
        self._recorded_in = None if self.describe else stack.enter_context(recorded_run(self, checkpoint))
        if self.describe or self._recorded_in:
            self.add_callback(Recorder(self, RunFolder(self.ledger.folder)))

    def _note_saved(self, name: str) -> None:
        if self.is_world_process_zero():
            folder = RunFolder(self.ledger.folder)
            note_saved(folder, name, by_this_run=folder == self._recorded_in)

    # The model

    def save_model(self, output_dir: str | None = None, _internal_call: bool = False) -> None:
        """In the config's `output_dir` it replaces only rlkit's own files. Another folder is the caller's choice."""
        if output_dir is None or Path(output_dir).resolve() == self.ledger.folder.resolve():
            self._save_in_run()
        else:
            self.write_model(Path(output_dir), with_critic=not _internal_call)  # a checkpoint has the critic's state
        if self.args.push_to_hub and not _internal_call:
            self.push_to_hub("Model save")

    def write_model(self, folder: Path, with_critic: bool) -> None:
        exact = masters(self.model, self.args.should_save) if self.deepspeed else {}
        with swapped(self, _masters=exact):
            super().save_model(str(folder), _internal_call=True)
        if exact:
            record_float32(self.model, folder)
        add_output_layer(self.model, folder, self.args.should_save)

    def _save(self, output_dir: str | None = None, state_dict: dict | None = None) -> None:
        """DeepSpeed hands over its 16-bit weights, in which a small update rounds away."""
        super()._save(output_dir, state_dict and state_dict | self._masters)

    def _save_in_run(self) -> None:
        with self.drafting("model", [*WEIGHTS, *(f"critic/{name}" for name in WEIGHTS)]) as draft:
            self._write_card(draft)  # first, since PEFT adds to it
            self.write_model(draft, with_critic=True)
        self._note_saved(".")

    def create_model_card(self, *args: Any, **kwargs: Any) -> None:
        with self.drafting("card", []) as draft:
            self._write_card(draft, *args, **kwargs)

    def publish_card(self) -> None:
        self.create_model_card()
        if self.args.push_to_hub and self.is_world_process_zero():
            self._upload(self.ledger.folder, self._described(), "Model card")

    def _write_card(self, folder: Path, model_name: str | None = None, *args: Any, **kwargs: Any) -> None:
        name = model_name or (self.args.hub_model_id or self.ledger.folder.resolve().name).split("/")[-1]
        place = self.hub_model_id or name  # which the card's snippet loads
        if self.describe:
            if self.args.should_save:
                (folder / CARD).write_text(self.describe(place), encoding="utf-8")
            return
        with swapped(self.args, output_dir=str(folder)), swapped(self, hub_model_id=place):
            super().create_model_card(name, *args, **kwargs)

    # Checkpoints

    @abstractmethod
    def save_progress(self, folder: Path) -> None:
        """Add to a checkpoint what transformers does not know of. Every process calls this."""

    def layout(self) -> dict[str, int]:
        """What a checkpoint and the run that resumes it must agree on, and what may differ."""
        args = self.args
        return {
            "processes": args.world_size,
            "zero_stage": zero_stage(args) if self.is_deepspeed_enabled else -1,
            "generation_batch_size": args.generation_batch_size,
            "num_generations": args.num_generations,
            "parts": args.parts,
            "num_iterations": args.num_iterations,
        }

    def save_checkpoint(self) -> None:
        """Save now. Every process must call this, between optimizer steps."""
        self._save_checkpoint(self.model_wrapped, None)

    def save_finished_steps(self) -> None:
        """After a `RewardError`, which every process raises, and between two steps."""
        step = self.state.global_step
        if World.current().on_main(
            lambda: step and checkpoints.damage(self.ledger.folder / f"checkpoint-{step}", read=False)
        ):
            self.save_checkpoint()

    def _get_output_dir(self, trial: Any) -> str:
        return str(self._checkpoint_draft or super()._get_output_dir(trial))

    def _maybe_log_save_evaluate(self, *args: Any, **kwargs: Any) -> None:
        super()._maybe_log_save_evaluate(*args, **kwargs)
        if self.args.save_minutes and self.args.save_strategy != "no" and not self.control.should_training_stop:
            is_due = time.monotonic() > self._saved_at + 60 * self.args.save_minutes
            if World.current().all_gather(is_due and self._saved_step != self.state.global_step)[0]:
                self._write_checkpoint(self.model_wrapped, None, timed=True)

    def _save_checkpoint(self, model: nn.Module, trial: Any) -> None:
        self._write_checkpoint(model, trial, timed=False)

    def _write_checkpoint(self, model: nn.Module, trial: Any, timed: bool) -> None:
        """Which steps get a `timed` one is chance, so it is never the best checkpoint, and is not uploaded."""
        args, state, name = self.args, self.state, f"checkpoint-{self.state.global_step}"
        with self.drafting("checkpoint", [f"{name}/*"], by_name=True) as draft:
            World.current().wait()
            with (
                # transformers would delete older checkpoints, and upload this one, before it is complete.
                swapped(args, save_total_limit=None, push_to_hub=False),
                swapped(self, _checkpoint_draft=draft),
                swapped(state, best_global_step=None if timed else state.best_global_step),
                swapped(state, save_to_json=lambda _: None),
            ):
                super()._save_checkpoint(model, trial)
            self.save_progress(draft / name)
            World.current().wait()
            if state.best_model_checkpoint == str(draft / name):
                state.best_model_checkpoint = str(self.ledger.folder / name)
            if args.should_save:
                self._state_file.write(state, draft / name / "trainer_state.json")
                checkpoints.seal(draft / name, {**self.layout(), "timed": timed})
        if args.push_to_hub and not timed:
            self._push_from_checkpoint(str(self.ledger.folder / name))
        if args.should_save:
            checkpoints.drop_timed(self.ledger.folder, name)
        self._prune(args.save_total_limit or None)
        self._note_saved(name)
        World.current().wait()
        self._saved_at, self._saved_step = time.monotonic(), state.global_step

    def _prune(self, limit: int | None) -> None:
        if self.args.should_save:
            uploading = self._uploading if self.push_in_progress and not self.push_in_progress.is_done() else ()
            checkpoints.prune(
                self.ledger.folder, limit, {Path(self.state.best_model_checkpoint or "").name, *uploading, *self.spared}
            )

    def _load_best_model(self) -> None:
        best = Path(self.state.best_model_checkpoint)
        checkpoints.check_whole(best)
        super()._load_best_model()
        if best.resolve().parent == self.ledger.folder.resolve():
            self._note_saved(best.name)  # so that it is the one to be scored and exported

    def _finalize_training(self, *args: Any, **kwargs: Any) -> Any:
        """With a limit of 1, transformers keeps only the best checkpoint, and deletes the others' folders whole."""
        limit, best = self.args.save_total_limit, self.state.best_model_checkpoint
        with swapped(self.args, save_total_limit=None):
            output = super()._finalize_training(*args, **kwargs)
        self._prune(0 if best and limit == 1 else limit or None)
        return output

    # The Hub

    def init_hf_repo(self, token: str | None = None, private: bool | None = None) -> None:
        with self._talking_to_the_hub():
            super().init_hf_repo(reveal(token or self.args.hub_token), private)

    def push_to_hub(
        self,
        commit_message: str | None = "End of training",
        blocking: bool = True,
        token: str | None = None,
        revision: str | None = None,
        private: bool | None = None,
        **card: Any,
    ) -> Any:
        self.callback_handler.on_push_begin(self.args, self.state, self.control)
        if self.hub_model_id is None:
            self.init_hf_repo(token, private)
        self._save_in_run()
        if not self.is_world_process_zero():
            return None
        self.create_model_card(**card)
        self._finish_current_push()
        options: dict[str, Any] = {"token": token, "revision": revision, "run_as_future": not blocking}
        return self._upload(
            self.ledger.folder, self._described() + self.ledger.owned(*UPLOADED), commit_message, **options
        )

    def _push_from_checkpoint(self, checkpoint_folder: str) -> None:
        args, folder = self.args, Path(checkpoint_folder)
        busy = self.push_in_progress and not self.push_in_progress.is_done()
        if not self.is_world_process_zero() or args.hub_strategy == "end" or (busy and not args.hub_always_push):
            return
        self.callback_handler.on_push_begin(args, self.state, self.control)
        message = f"Training in progress, step {self.state.global_step}"

        def own(*patterns: str) -> list[str]:
            names = self.ledger.owned(*(f"{folder.name}/{pattern}" for pattern in patterns))
            return [name.partition("/")[2] for name in names]

        uploads: list[tuple[Path, list[str], str | None]] = [
            (folder, own(*MODEL_FILES), None),
            (self.ledger.folder, self._described(), None),
        ]
        if args.hub_strategy in ("checkpoint", "all_checkpoints"):
            uploads.append((folder, own("*"), "last-checkpoint" if args.hub_strategy == "checkpoint" else folder.name))
        jobs = [
            self._upload(source, names, message, place, run_as_future=True) for source, names, place in uploads if names
        ]
        self._uploading = (self._uploading if busy else frozenset()) | {folder.name}
        self.push_in_progress = PushInProgress(jobs)  # the Hub's client does its uploads in order

    def _described(self) -> list[str]:
        """The card goes up also if the user has edited it, but a README that rlkit never wrote does not."""
        known, names = self.ledger.entries(), [CARD]
        if self.describe:
            names.append(RunFolder(self.ledger.folder).recipe_file.name)
        return [name for name in names if name in known and (self.ledger.folder / name).is_file()]

    def _upload(
        self, folder: Path, names: list[str], message: str | None, place: str | None = None, **options: Any
    ) -> Any:
        """`place` is the folder on the Hub for a whole checkpoint."""
        token, revision = options.pop("token", None), options.pop("revision", None)
        files: Mapping[str, Path | bytes] = (
            {f"{place}/{name}": content for name, content in public_checkpoint(folder, names).items()}
            if place
            else {name: public_content(folder / name) for name in names}
        )
        with self._talking_to_the_hub():
            return hf_api().create_commit(
                self.hub_model_id,
                [CommitOperationAdd(name, content) for name, content in sorted(files.items())],
                commit_message=message or "Upload the model",
                token=reveal(token or self.args.hub_token),
                revision=revision or self.args.hub_revision,
                **options,
            )

    @contextmanager
    def _talking_to_the_hub(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # the Hub's client raises kinds of its own, and of its HTTP library
            raise RunError(
                f"`push_to_hub` failed: {masked(str(error))} Check `hub_model_id` and the login. "
                f"What has been saved is in {self.ledger.folder}."
            ) from error
