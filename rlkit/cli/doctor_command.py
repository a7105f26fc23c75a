"""`rlkit doctor`"""

import sys
from argparse import Namespace
from contextlib import redirect_stdout

from rlkit.common.terminal import note, say
from rlkit.diagnostics.doctor import examine
from rlkit.jobs.inspector import inspector
from rlkit.jobs.resume import load_to_resume
from rlkit.recipe.inputs import prepare
from rlkit.store.atomic import to_json

STYLES = {"ok": "green", "warning": "yellow", "problem": "bold red"}


def run(options: Namespace) -> int:
    with redirect_stdout(sys.stderr):  # users' functions may print
        prepared = prepare(load_to_resume(options.recipe, [options.overrides]))
        for message in prepared.recipe.notes:
            note(message)
        note("Drawing a few rollouts. Nothing is trained or written.", "")
        checks = examine(inspector(prepared, with_reference=True), prepared)
    findings = [{"check": check, **finding._asdict()} for check, found in checks.items() for finding in found]
    if options.json:
        print(to_json({"findings": findings}, indent=2))
    else:
        for finding in findings:
            say(f"\n{finding['check']}: {finding['status']}", STYLES[finding["status"]])
            say(f"  {finding['message']}")
    return int(any(finding["status"] == "problem" for finding in findings))
