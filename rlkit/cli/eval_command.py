"""`rlkit eval`"""

import sys
from argparse import Namespace
from contextlib import redirect_stdout
from typing import Any

from rlkit.common.errors import InputError
from rlkit.common.terminal import say, show_table
from rlkit.compare.tables import with_interval
from rlkit.jobs.evaluate import evaluate
from rlkit.store.atomic import to_json


def run(options: Namespace) -> int:
    if len(options.targets) > 2:
        raise InputError("`rlkit eval` takes one model or two. `rlkit report` compares any number of runs.")
    with redirect_stdout(sys.stderr):  # users' functions may print
        result = evaluate(*options.targets, k=options.k, output=options.output, **options.overrides)
    if options.json:
        print(to_json(result, indent=2))
        return 0
    if "difference" in result:
        _show_pair(result)
    else:
        show_table(["score", "mean [95% over prompts]"], [(name, _shown(s)) for name, s in result["scores"].items()])
    say(f"\nEvery answer is in {result['answers']}")
    return 0


def _show_pair(result: dict[str, Any]) -> None:
    say(f"A is {result['a']['model']}\nB is {result['b']['model']}\n")
    columns = result["a"]["scores"], result["b"]["scores"], result["difference"]
    rows = [(name, *(_shown(column.get(name)) for column in columns)) for name in columns[0] | columns[1]]
    show_table([f"{result['n']} prompts", "A", "B", "B - A [95%, paired]"], rows)
    say("\nThe intervals cover the choice of prompts and samples. Another training seed can move a score further.")


def _shown(score: dict[str, Any] | None) -> str:
    return with_interval(score["mean"], score["low"], score["high"]) if score else "-"
