"""What `rlkit eval` is asked to score, and on which prompts."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from datasets import Dataset

from rlkit.common.errors import InputError
from rlkit.common.yaml_file import Layer, layer_of
from rlkit.config.grpo import GRPOConfig
from rlkit.config.validation import PARAMETERS
from rlkit.data.data_settings import DataSettings
from rlkit.data.prompts import load_prompts
from rlkit.recipe.bundled import bundled
from rlkit.recipe.identity import source_digest
from rlkit.recipe.inputs import Prepared, prepare
from rlkit.recipe.recipe import Recipe, load_recipe
from rlkit.store import checkpoints
from rlkit.store.fingerprints import fingerprint
from rlkit.store.migrations import READING_KEYS, changes_scores, in_words
from rlkit.store.run_folder import RunFolder

# Scoring needs no critic, no filter and no batch of training prompts, whatever the run trained with.
SCORING = {
    "algorithm": None,
    "kl_placement": "reward",
    "kl_estimator": "k1",
    "skip_solved": None,
    "advantage": "batch",
    "scale_rewards": "group",
    "advantage_kwargs": None,
    "multi_objective_aggregation": "sum_then_normalize",
    "surrogate": "clip",
    "surrogate_kwargs": None,
    "loss_type": None,
    "beta": 1.0,  # the KL to the reference is scored
    "sync_ref_model": False,
    **{key: getattr(GRPOConfig, key) for keys in PARAMETERS.values() for key in keys},
    "eval_kl": False,
    "compile_decoder": False,
    "zero_variance": "keep",
    "kl_horizon": None,
    "num_generations": 1,
    "mask_truncated_completions": False,
    "gradient_accumulation_steps": 1,
    "steps_per_generation": 1,
    "num_mini_batches": None,
    "total_episodes": None,
    "deepspeed": None,
    "use_vllm": False,
    "vllm_structured_outputs_regex": None,
    # These follow this machine, not the one that trained.
    "use_cpu": None,
    "bf16": None,
    "fp16": False,
    "tf32": None,
}


@dataclass
class Target:
    prepared: Prepared
    prompts: Dataset
    weights: Path | None  # None for a model as it is
    run: Path | None


def find_target(name: str, overrides: Layer) -> Target:
    """`name` is a run's folder, one of its checkpoints, a recipe (for its starting model), or a model."""
    path = Path(name)
    run = run_of(path)
    source: str | Path | None = None
    start: Layer = {}
    if run:
        source = run / "recipe.yaml"
    elif path.is_file() or name in bundled():
        source = name
    elif not overrides.keys() & {"dataset_name", "eval_dataset_name", "task"}:
        raise InputError(f"`{name}` is no run, checkpoint or recipe. If it is a model, pass `--dataset_name` too.")
    else:
        start = layer_of({"model_name_or_path": name, "reward_funcs": ["accuracy"]}, "command line")

    overrides = dict(overrides)
    if "eval_dataset_name" in overrides and "dataset_name" not in overrides and source is None:
        overrides["dataset_name"] = overrides.pop("eval_dataset_name")
    # Other data replaces the run's held-out prompts too.
    other_data = bool(overrides.keys() & {"dataset_name", "task"})
    cleared = dict.fromkeys(["eval_dataset_name", "test_split_size", "dataset_config"] if other_data else [])
    if other_data:
        cleared |= dict.fromkeys(
            ["dataset_train_split", "dataset_test_split", "dataset_encoding", "eval_dataset_encoding"]
        )
    if run and other_data and (old := RunFolder(run).record().old_defaults()):
        # Other data is read as today, but a model that has trained on bare text still gets that.
        cleared |= {key: getattr(DataSettings, key) for key in old.keys() & READING_KEYS}
        cleared["dataset_allow"] = ["bare_text"]
    cleared |= dict.fromkeys(["success_reward", "zero_variance_reward"] if "reward_funcs" in overrides else [])
    layers = [start, layer_of(SCORING | cleared, "rlkit eval"), overrides]
    args = load_recipe(source, layers).args
    rows = {"num_generations": args.per_device_train_batch_size, "per_device_eval_batch_size": 32}
    recipe = load_recipe(source, [*layers[:2], layer_of(rows, "rlkit eval"), overrides])

    try:
        prepared = prepare(recipe, to_train=False)
    except InputError as error:
        if source and other_data and "column" in str(error):
            hint = (
                "The run's column names apply, unless you pass `--dataset_prompt_column` and `--dataset_answer_column`."
            )
            raise InputError(f"{error} {hint}") from error
        raise
    prompts = prepared.prompts.heldout
    notes = prepared.prompts.notes
    prompts = prepared.prompts.train if prompts is None and other_data else prompts
    if run and other_data and prompts:
        prompts = _unseen(prompts, run, notes)
    if prompts and other_data:
        prompts = prompts.take(min(len(prompts), recipe.data.max_eval_samples))
    if not prompts:
        why = "; those given are all in its training data" * bool(prepared.prompts.overlap)
        raise InputError(f"{name} has no held-out prompts{why}. Pass `--dataset_name` with the prompts to score.")
    scored_on = run and not overrides and RunFolder(run).facts().get("held_out_fingerprint")
    if scored_on and scored_on != fingerprint(prompts):
        notes.append("Warning: the held-out data has changed since the run was scored on it.")
    if run and (record := RunFolder(run).record()).is_old and changes_scores(record.uncorrected):
        corrections = in_words(name for name in record.uncorrected if changes_scores([name]))
        notes.append(f"These scores can differ from those in the run's eval.json, since {corrections}.")
    if run and started_elsewhere(run, recipe):
        raise InputError(
            f"{recipe.model.model_name_or_path} is not the model that the run started from: its files differ. Name "
            "that model with `--model_name_or_path` or `--model_revision`. To score another model, or these weights "
            f"without their start, run `rlkit eval {source} --model_name_or_path MODEL`."
        )
    return Target(prepared, prompts, run and weights_in(path, run), run)


def started_elsewhere(run: Path, recipe: Recipe) -> bool:
    key, model = "model_name_or_path", recipe.model
    [before] = RunFolder(run).facts().get("source_fingerprints", {}).get(key, [None])
    return bool(before) and source_digest(key, model.model_name_or_path, model.model_revision) not in (before, None)


def _unseen(prompts: Dataset, run: Path, notes: list[str]) -> Dataset:
    """Without those that the run trained on. If that is all of them, the user means to score the training data."""
    try:
        recipe = load_recipe(run / "recipe.yaml", [layer_of(SCORING, "rlkit eval")])
        trained = set(map(_question, load_prompts(recipe.data).train["prompt"]))
    except InputError:
        notes.append("The run's own data cannot be read here, so prompts that it trained on are not left out.")
        return prompts
    new = [row for row, prompt in enumerate(prompts["prompt"]) if _question(prompt) not in trained]
    if seen := len(prompts) - len(new):
        left_out = ", and are left out" if new else ""
        notes.append(f"{seen} of these {len(prompts)} prompts are in the run's training data{left_out}.")
    return prompts.select(new) if new else prompts


def _question(prompt: Any) -> str:
    """The same for a text and for that text as a user's message, whatever its spacing."""
    texts = [prompt] if isinstance(prompt, str) else [m["content"] for m in prompt if m["role"] != "system"]
    return " ".join(" ".join(map(str, texts)).split())


def run_of(path: Path) -> Path | None:
    """The folder of the run that `path` is, or is a checkpoint of."""
    return next((folder for folder in (path, path.parent) if path.is_dir() and _holds(folder, path)), None)


def _holds(folder: Path, path: Path) -> bool:
    inside = folder == path or path.name == "best" or path.name.startswith("checkpoint-")
    return inside and bool(RunFolder(folder).facts() or RunFolder(folder).ledger.owned("run.json"))


def weights_in(path: Path, run: Path) -> Path:
    if path != run or RunFolder(run).facts().get("status") == "finished":
        return path
    newest = checkpoints.newest_complete(run)
    if newest is None:
        raise InputError(f"The run in {run} has saved no model yet. Score it when it has a checkpoint.")
    return newest
