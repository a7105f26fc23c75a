"""`rlkit eval`"""

import sys
from argparse import Namespace
from contextlib import redirect_stdout

from rlkit.common.terminal import say, show_table
from rlkit.compare.tables import with_interval
from rlkit.jobs.evaluate import evaluate
from rlkit.store.atomic import to_json


def run(options: Namespace) -> int:
    with redirect_stdout(sys.stderr):  # users' functions may print
        result = evaluate(options.target, options.k, output=options.output, **options.overrides)
    if options.json:
        print(to_json(result, indent=2))
    else:
        rows = [(name, with_interval(s["mean"], s["low"], s["high"])) for name, s in result["scores"].items()]
        show_table(["score", "mean [95% over prompts]"], rows)
        say(f"\nEvery answer is in {result['answers']}")
    return 0
