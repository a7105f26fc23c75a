"""`rlkit eval`"""

import os
import sys
from argparse import Namespace
from contextlib import redirect_stdout
from itertools import count
from pathlib import Path

from rlkit.common.terminal import note, say, show_table
from rlkit.compare.tables import with_interval
from rlkit.jobs.inspector import inspector
from rlkit.jobs.scorecard import score_model
from rlkit.jobs.targets import find_target
from rlkit.store.atomic import to_json, write_json, write_lines
from rlkit.store.ledger import Ledger


def run(options: Namespace) -> int:
    target = find_target(options.target, options.overrides)
    for message in target.prepared.prompts.notes:
        note(message)
    folder = Path(options.output or (target.run or Path()) / "evaluations")
    # Scores in a run's folder are in its record, so that `--overwrite` takes them away with the run.
    in_run = target.run and not options.output
    ledger, prefix = (Ledger(folder.parent), "evaluations/") if in_run else (Ledger(folder), "")
    ledger.begin()
    ledger.require_free(_free_names(ledger.folder, prefix), "or pass another `--output`")
    model, data = str(target.weights or target.prepared.recipe.model.model_name_or_path), target.prepared.recipe.data
    note(f"Scoring {model} on {len(target.prompts)} prompts, with {options.k} samples each.", "")

    pipeline = inspector(target.prepared, target.weights, with_reference=True)
    with redirect_stdout(sys.stderr):  # users' functions may print
        scores, answers = score_model(pipeline, target.prompts, options.k)
    scores_name, answers_name = _free_names(ledger.folder, prefix)
    answers_file = ledger.folder / answers_name
    result = {
        "model": model,
        "data": data.eval_dataset_name or data.dataset_name or data.task,
        "n": len(target.prompts),
        "k": options.k,
        "temperature": target.prepared.recipe.args.temperature,
        "seed": target.prepared.recipe.args.seed,
        "answers": str(answers_file),
        "scores": {name: vars(score) for name, score in scores.items()},
    }
    with ledger.drafting(f"eval-{os.getpid()}") as draft:
        (draft / prefix).mkdir(exist_ok=True)
        write_lines(draft / answers_name, answers)
        write_json(draft / scores_name, result)
    if options.json:
        print(to_json(result, indent=2))
    else:
        rows = [(name, with_interval(score.mean, score.low, score.high)) for name, score in scores.items()]
        show_table(["score", "mean [95% over prompts]"], rows)
        say(f"\nEvery answer is in {answers_file}")
    return 0


def _free_names(folder: Path, prefix: str) -> list[str]:
    pairs = ([f"{prefix}scores-{number}.json", f"{prefix}answers-{number}.jsonl"] for number in count(1))
    return next(names for names in pairs if not any(os.path.lexists(folder / name) for name in names))
