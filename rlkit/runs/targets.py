"""What `rlkit eval` is asked to score, and on which prompts."""

from dataclasses import dataclass
from pathlib import Path

from datasets import Dataset

from rlkit import checkpoints
from rlkit.config.grpo import GRPOConfig
from rlkit.config.validation import PARAMETERS
from rlkit.data.prompts import load_prompts
from rlkit.errors import InputError
from rlkit.rewards.text import text_of
from rlkit.runs.bundled import bundled
from rlkit.runs.folder import RunFolder
from rlkit.runs.identity import fingerprint, source_digest
from rlkit.runs.preparation import Prepared, prepare
from rlkit.runs.recipe import Recipe, load_recipe
from rlkit.runs.yaml_file import Layer, layer_of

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
    if prompts is None and other_data:
        prompts = prepared.prompts.train.take(min(len(prepared.prompts.train), recipe.data.max_eval_samples))
    if not prompts:
        why = "; those given are all in its training data" * bool(prepared.prompts.overlap)
        raise InputError(f"{name} has no held-out prompts{why}. Pass `--dataset_name` with the prompts to score.")
    scored_on = run and not overrides and RunFolder(run).facts().get("held_out_fingerprint")
    if scored_on and scored_on != fingerprint(prompts):
        prepared.prompts.notes.append("Warning: the held-out data has changed since the run was scored on it.")
    if run and "model_name_or_path" not in overrides and started_elsewhere(run, recipe):
        prepared.prompts.notes.append(
            f"Warning: {recipe.model.model_name_or_path} is not the model that the run started from: its files differ. "
            "Pass `--model_name_or_path` with that model."
        )
    if run and other_data and (seen := _trained_on(prompts, run)):
        prepared.prompts.notes.append(
            f"Warning: {seen} of these {len(prompts)} prompts are in the run's training data."
        )
    return Target(prepared, prompts, run and weights_in(path, run), run)


def started_elsewhere(run: Path, recipe: Recipe) -> bool:
    key, model = "model_name_or_path", recipe.model
    [before] = RunFolder(run).facts().get("source_fingerprints", {}).get(key, [None])
    return bool(before) and source_digest(key, model.model_name_or_path, model.model_revision) not in (before, None)


def _trained_on(prompts: Dataset, run: Path) -> int:
    try:
        train = load_prompts(load_recipe(run / "recipe.yaml", [layer_of(SCORING, "rlkit eval")]).data).train
    except InputError:
        return 0  # the run's data is not on this machine
    return len({text_of(prompt) for prompt in prompts["prompt"]}.intersection(map(text_of, train["prompt"])))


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
