"""The script of a process that judges model text. It loads a file, and answers each JSON line with that file's `reply`.

sympy can compute for ever inside C, where no Python handler or thread gets a turn. So each request runs under a timer
whose signal has no handler, and the kernel ends the process. The timer counts CPU time, so a busy machine gives the
same rewards as an idle one. When the parent dies, the input closes and the loop ends.

sympy's parser and some of reasoning-gym's scorers pass text to `eval`. Here they get `evaluate` in its place.
"""

import ast
import json
import logging
import os
import re
import resource
import runpy
import signal
import sys
from contextlib import suppress
from typing import Any

MEMORY_BYTES = 4 * 2**30
# No attribute, subscript, lambda or comprehension, by which code could reach anything that it was not given.
_SYNTAX = (
    *(ast.Expression, ast.Constant, ast.List, ast.Tuple, ast.Name, ast.Load, ast.Call),
    *(ast.BinOp, ast.operator, ast.UnaryOp, ast.unaryop, ast.Compare, ast.cmpop),
)
_MATHS = {"Symbol", "Function", "Integer", "Float", "Rational", "sqrt", "cbrt", "root", "abs", "pow", "min", "max"}


def evaluate(source: str, *scopes: dict[str, Any]) -> Any:
    """`eval` for literals, arithmetic, and the symbols and mathematical functions in `scopes`. Anything else raises."""
    import sympy

    tree = ast.parse(source.strip(), mode="eval")
    for node in ast.walk(tree):
        texts = [part.value for part in getattr(node, "args", ()) if isinstance(part, ast.Constant)]
        if not isinstance(node, _SYNTAX) or not all(re.fullmatch(r"[\w.+-]*", str(text)) for text in texts):
            raise ValueError("The text is not a formula.")
    names = {
        name: value
        for scope in scopes
        for name, value in scope.items()
        if name in _MATHS or isinstance(value, sympy.Atom | sympy.FunctionClass)
    }
    return eval(compile(tree, "<formula>", "eval"), {"__builtins__": {}}, names)


def main(file: str, cpu_seconds: str) -> None:
    replies = os.fdopen(os.dup(1), "wb", buffering=0)
    os.dup2(2, 1)  # What a library prints must not pass for a reply.
    logging.disable()
    os.environ["OPENBLAS_NUM_THREADS"] = "1"  # Each of numpy's threads would reserve a part of the memory limit.
    reply = runpy.run_path(file)["reply"]
    for name, module in list(sys.modules.items()):
        if name == "sympy.parsing.sympy_parser" or name.startswith("reasoning_gym."):
            vars(module)["eval"] = evaluate
    signal.signal(signal.SIGPROF, signal.SIG_DFL)
    with suppress(ValueError, OSError):  # macOS refuses this limit, and a lower one may be in force.
        resource.setrlimit(resource.RLIMIT_AS, (MEMORY_BYTES, MEMORY_BYTES))
    with suppress(BrokenPipeError):
        replies.write(b"ready\n")
        for line in sys.stdin:
            signal.setitimer(signal.ITIMER_PROF, float(cpu_seconds))
            result = reply(*json.loads(line))
            signal.setitimer(signal.ITIMER_PROF, 0)
            replies.write(json.dumps(result).encode() + b"\n")


if __name__ == "__main__":
    main(*sys.argv[1:])
