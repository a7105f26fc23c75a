"""`rlkit eval`"""

import sys
from argparse import Namespace
from contextlib import redirect_stdout
from itertools import count
from pathlib import Path

from rlkit.compare.scorecard import score_model
from rlkit.compare.tables import with_interval
from rlkit.errors import InputError
from rlkit.files import to_json, write_json, write_lines
from rlkit.runs.inspecting import inspector
from rlkit.runs.targets import find_target
from rlkit.terminal import note, say, show_table


def run(options: Namespace) -> int:
    target = find_target(options.target, options.overrides)
    for message in target.prepared.prompts.notes:
        note(message)
    folder = Path(options.output or (target.run or Path()) / "evaluations")
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise InputError(f"{folder} cannot be written: {error.strerror}. Pass another `--output`.") from error
    model, data = str(target.weights or target.prepared.recipe.model.model_name_or_path), target.prepared.recipe.data
    note(f"Scoring {model} on {len(target.prompts)} prompts, with {options.k} samples each.", "")

    trainer = inspector(target.prepared, target.weights, with_reference=True)
    with redirect_stdout(sys.stderr):  # users' functions may print
        scores, answers = score_model(trainer, target.prompts, options.k)
    number = next(number for number in count(1) if not (folder / f"scores-{number}.json").exists())
    answers_file = folder / f"answers-{number}.jsonl"
    result = {
        "model": model,
        "data": data.eval_dataset_name or data.dataset_name or data.task,
        "n": len(target.prompts),
        "k": options.k,
        "temperature": trainer.args.temperature,
        "seed": trainer.args.seed,
        "answers": str(answers_file),
        "scores": {name: vars(score) for name, score in scores.items()},
    }
    write_lines(answers_file, answers)
    write_json(folder / f"scores-{number}.json", result)
    if options.json:
        print(to_json(result, indent=2))
    else:
        rows = [(name, with_interval(score.mean, score.low, score.high)) for name, score in scores.items()]
        show_table(["score", "mean [95% over prompts]"], rows)
        say(f"\nEvery answer is in {answers_file}")
    return 0
