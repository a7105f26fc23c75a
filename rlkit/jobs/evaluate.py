"""Score a run, a checkpoint or a model on held-out prompts, and store every answer."""

import os
from dataclasses import replace
from itertools import count
from numbers import Integral
from pathlib import Path
from typing import Any

from rlkit.common.errors import InputError
from rlkit.common.terminal import note
from rlkit.common.yaml_file import Layer, layer_of
from rlkit.jobs.host import borrowed_process
from rlkit.jobs.inspector import inspector
from rlkit.jobs.keywords import overrides_of
from rlkit.jobs.scorecard import score_model
from rlkit.jobs.targets import Target, find_target, run_of, without_its_start
from rlkit.jobs.trainer_folder import is_trainers, known_start, require_objects, saved_weights
from rlkit.store.atomic import write_json, write_lines
from rlkit.store.ledger import Ledger
from rlkit.store.run_folder import RunFolder


@borrowed_process()
def evaluate(
    target: str | os.PathLike, /, k: int = 4, *, output: str | os.PathLike | None = None, **keys: Any
) -> dict[str, Any]:
    """Score a run, a checkpoint, a recipe's starting model or any model, with `k` samples for each prompt.

    `keys` are recipe keys. It returns what it writes to `scores-N.json`, in `output` or else in `evaluations/`.
    """
    if not isinstance(target, str | os.PathLike):
        raise InputError(f"rlkit.evaluate takes a run, a path or a name, and not a {type(target).__name__}.")
    if not isinstance(k, Integral) or k < 1:
        raise InputError(f"`k` is the number of samples for each prompt, and cannot be {k!r}.")
    k = int(k)
    found, has_start = _find(os.path.expanduser(target), overrides_of(keys, "rlkit.evaluate"))
    recipe, data = found.prepared.recipe, found.prepared.recipe.data
    for message in found.prepared.prompts.notes:
        note(message)
    # Scores in a run's folder are in its ledger, so that `--overwrite` takes them away with the run.
    in_run = found.run and not output
    ledger = Ledger(found.run if found.run and in_run else Path(output or "evaluations").expanduser())
    prefix = "evaluations/" if in_run else ""
    ledger.begin()
    ledger.require_free(_free_names(ledger.folder, prefix), "or pass another `--output`")
    model = str(found.weights or recipe.model.model_name_or_path)
    note(f"Scoring {model} on {len(found.prompts)} prompts, with {k} samples each.", "")

    try:
        pipeline = inspector(found.prepared, found.weights, with_reference=True)
    except InputError as error:
        if not found.weights:
            raise
        raise InputError(f"{error} {without_its_start(found)}") from error
    scores, answers = score_model(pipeline, found.prompts, k)
    scores_name, answers_name = _free_names(ledger.folder, prefix)
    result = {
        "model": model,
        "data": data.eval_dataset_name or data.dataset_name or data.task,
        "n": len(found.prompts),
        "k": k,
        "temperature": recipe.args.temperature,
        "seed": recipe.args.seed,
        "answers": str(ledger.folder / answers_name),
        "scores": {name: vars(score) for name, score in scores.items() if has_start or not name.startswith("kl")},
    }
    with ledger.drafting(f"eval-{os.getpid()}") as draft:
        (draft / prefix).mkdir(exist_ok=True)
        write_lines(draft / answers_name, answers)
        write_json(draft / scores_name, result)
    return result


def _find(name: str, overrides: Layer) -> tuple[Target, bool]:
    """The target, and whether there is a starting model to measure its KL from."""
    run = run_of(Path(name))
    if run:
        require_objects(run, overrides)
    if not run or not is_trainers(run):
        return find_target(name, overrides), True

    # The trainer's weights are scored as a model of their own, with the start as the reference.
    folder, weights = RunFolder(run), saved_weights(Path(name), run)
    start = known_start(run, weights)
    models = {"model_name_or_path": os.path.abspath(weights)}
    if start and not folder.facts()["adapter_given"] and not folder.settings().get("ref_model_name_or_path"):
        models["ref_model_name_or_path"] = start
    overrides = dict(overrides)
    for key, meant in (("model_name_or_path", "ref_model_name_or_path"), ("eval_dataset_name", "dataset_name")):
        if key in overrides and meant not in overrides:
            overrides[meant] = overrides.pop(key)
    target = find_target(str(folder.recipe_file), layer_of(models, "rlkit eval") | overrides)
    notes, has_start = target.prepared.prompts.notes, bool(target.prepared.recipe.args.ref_model_name_or_path)
    if folder.settings().get("dataset_name"):
        notes.append("The run's own data was an object in Python, so prompts that it trained on are not left out.")
    if not has_start:
        notes.append("No KL is scored, since the starting model's files are not known. Pass `--model_name_or_path`.")
    return replace(target, run=run), has_start


def _free_names(folder: Path, prefix: str) -> list[str]:
    pairs = ([f"{prefix}scores-{number}.json", f"{prefix}answers-{number}.jsonl"] for number in count(1))
    return next(names for names in pairs if not any(os.path.lexists(folder / name) for name in names))
