"""The process that runs math-verify, started as a script by `checker.py`. One JSON line in, one JSON line out.

sympy can compute for ever inside C, where no Python handler or thread gets a turn. So each request runs under a timer
whose signal has no handler, and the kernel ends the process. The timer counts CPU time, so a busy machine gives the
same rewards as an idle one. When the parent dies, the input closes and the loop ends.
"""

import json
import logging
import os
import resource
import signal
import sys
from contextlib import suppress

CPU_SECONDS = 3
MEMORY_BYTES = 4 * 2**30


def main() -> None:
    replies = os.fdopen(os.dup(1), "wb", buffering=0)
    os.dup2(2, 1)  # What a library prints must not pass for a reply.
    logging.disable()
    signal.signal(signal.SIGPROF, signal.SIG_DFL)

    from math_verify import LatexExtractionConfig, parse, verify

    def read(latex: str) -> list[object]:
        return parse(f"$\\boxed{{{latex}}}$", [LatexExtractionConfig()], "no_fallback", "first_match", None)

    with suppress(ValueError, OSError):  # macOS refuses this limit, and a lower one may be in force.
        resource.setrlimit(resource.RLIMIT_AS, (MEMORY_BYTES, MEMORY_BYTES))
    with suppress(BrokenPipeError):
        replies.write(b"ready\n")
        for line in sys.stdin:
            gold, answer = json.loads(line)
            signal.setitimer(signal.ITIMER_PROF, CPU_SECONDS)
            parsed = read(gold)
            verdict = bool(parsed) and (answer is None or verify(parsed, read(answer), timeout_seconds=None))
            signal.setitimer(signal.ITIMER_PROF, 0)
            replies.write(b"true\n" if verdict else b"false\n")


if __name__ == "__main__":
    main()
